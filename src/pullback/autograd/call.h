// Calling an op, and recording it if this thread has a tape.
#pragma once

#include <pullback/core/op.h>
#include <pullback/core/settings.h>

namespace pb {

/// Checks the inputs, and sets the outputs.
void call(OpRef op, Location where = {});

/// Typed: `call(ops::RmsNorm{.x = h, .weight = w}).y`.
template <class Op>
  requires requires { Op::op_name; }
Op call(Op op, Location where = {}) {
  call(op_ref(op), where);
  return op;
}

/// By name: `call(registry.at("rms_norm"), {{"x", h}, {"weight", w}}, R"({"eps": 1e-5})")`. Returns the outputs.
NamedTensors call(const OpDef& def, const NamedTensors& inputs, std::string_view attrs = "{}", Location where = {});

}  // namespace pb
