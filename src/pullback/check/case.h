// Cases: one call of an op, as data.
#pragma once

#include <pullback/core/registry.h>
#include <pullback/io/safetensors.h>

namespace pb {

/// In a file, the tensors are "in.NAME", "cot.NAME", "out.NAME" and "grad.NAME", and the rest is metadata.
struct Case {
  static constexpr int format_version = 1;

  const OpDef* op = nullptr;
  std::string attrs = "{}";  ///< A JSON object. The attributes that it leaves out keep their defaults.
  NamedTensors inputs;
  NamedTensors cotangents;  ///< By the output's name. With none, the case has no backward pass.
  NamedTensors expected;    ///< By "out.NAME" or "grad.NAME". A `mutated` input counts as an output.
  Metadata notes;

  /// The op with its attributes and no tensors. If it has no float input, an attribute "dtype" defaults to `dtype`.
  AnyOp make_op(DType dtype) const;
  /// The field behind a tensor's name, such as "x" or "parts.1". An unknown name is an `InputError`.
  const FieldDef& field(std::string_view name) const;
  /// What an input becomes when `dtype` is under test: BF16 and F64 follow it, F32 stays at least fp32, and the field
  /// may insist on more.
  DType input_dtype(std::string_view name, DType dtype) const;
};

/// A file that is no case, or that names what `registry` or its op lacks, is an `InputError`.
Case load_case(const std::filesystem::path& path, const Registry& registry);
void save_case(const std::filesystem::path& path, const Case& saved);

}  // namespace pb
