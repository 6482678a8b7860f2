#include <pullback/check/case.h>

namespace pb {
namespace {

/// An empty tensor takes no room in the file, yet an op may loop over its other axes.
void require_bounded(const Tensor& tensor) {
  constexpr Index most = Index{1} << 20;
  if (tensor.numel() > 0) return;
  Index others = 1;
  for (const Index size : tensor.shape()) others *= std::max<Index>(size, 1);
  require<InputError>(others <= most, "an empty tensor's other sizes may multiply to at most ", most, ", got ", tensor);
}

void add_tensor(Case& loaded, const std::string& key, const Tensor& tensor) {
  const std::size_t dot = key.find('.');
  const std::string kind = key.substr(0, dot), name = key.substr(dot + 1);
  require<InputError>(dot != std::string::npos && (kind == "in" || kind == "cot" || kind == "out" || kind == "grad"),
                      "its name must start with in., cot., out. or grad.");
  require_bounded(tensor);
  const FieldDef& field = loaded.field(name);
  const bool is_input = field.role == Role::input, is_output = field.role == Role::output;
  if (kind == "in") {
    require<InputError>(is_input || field.has(Flag::held), name, " is not an input");
    loaded.inputs[name] = tensor;
  } else if (kind == "cot") {
    require<InputError>(is_output && field.differentiable(), name, " is not a differentiable output");
    require<InputError>(is_float(tensor.dtype()), "a cotangent must be a float tensor, got ", tensor);
    loaded.cotangents[name] = tensor;
  } else {
    require<InputError>(kind != "out" || is_output || field.has(Flag::mutated), name, " is not an output");
    require<InputError>(kind != "grad" || (is_input && field.differentiable()), name, " is not a differentiable input");
    loaded.expected[key] = tensor;
  }
}

std::string take(Metadata& notes, const std::string& key, const std::string& otherwise) {
  const auto found = notes.extract(key);
  return found ? found.mapped() : otherwise;
}

/// In a file, an arithmetic op's `number` of 0 and its absence are the same: release 0.1 wrote either for both.
void settle_number(Case& loaded) {
  const std::vector<AttrDef>& attrs = loaded.op->attrs;
  if (attrs.size() != 1 || attrs[0].name != "number" || attrs[0].kind != AttrDef::Kind::optional_real) return;
  const std::string given = loaded.make_op(DType::fp64).attrs(), zero = R"({"number":0.0})";
  if (given == zero && loaded.inputs.contains("a") && loaded.inputs.contains("b")) loaded.attrs = "{}";
  if (given == AnyOp(*loaded.op).attrs() && loaded.inputs.size() == 1) loaded.attrs = zero;
}

Case read_case(const Safetensors& file, const Registry& registry) {
  Case loaded{.notes = file.metadata()};
  const std::string ours = text(Case::format_version), version = take(loaded.notes, "format_version", ours);
  require<InputError>(version == ours, "its format_version is ", version, ", but this program reads version ", ours);
  require<InputError>(loaded.notes.contains("op"), "this is not a case file: its metadata names no op");
  loaded.op = &registry.at(take(loaded.notes, "op", ""));
  loaded.attrs = take(loaded.notes, "attrs", "{}");
  loaded.make_op(DType::fp64);
  for (const std::string& key : file.names()) {
    try {
      add_tensor(loaded, key, file.load(key));
    } catch (Error& error) {
      error.wrap(text("tensor \"", key, "\": "));
      throw;
    }
  }
  for (const auto& [key, tensor] : loaded.expected) {
    require<InputError>(key.starts_with("out.") || !loaded.cotangents.empty(), "it has ", key,
                        ", but no cotangent (cot.NAME) to compute that from");
  }
  settle_number(loaded);
  return loaded;
}

}  // namespace

AnyOp Case::make_op(DType dtype) const {
  AnyOp made(*op);
  const auto holds_floats = [](const auto& input) { return is_float(input.second.dtype()); };
  const auto is_dtype = [](const AttrDef& attr) { return attr.name == "dtype"; };
  if (std::ranges::none_of(inputs, holds_floats) && std::ranges::any_of(op->attrs, is_dtype)) {
    made.set_attr("dtype", to_string(dtype));
  }
  made.set_attrs(attrs);
  return made;
}

const FieldDef& Case::field(std::string_view name) const {
  const std::string_view stem = name.substr(0, name.find('.'));
  std::vector<std::string> valid;
  for (const FieldDef& def : op->fields) {
    if (def.name == stem && def.is_list == (stem != name)) return def;
    valid.push_back(def.is_list ? def.name + ".N" : def.name);
  }
  fail<InputError>(op->name, " has no tensor \"", name, "\"; it has ", comma_separated(valid));
}

DType Case::input_dtype(std::string_view name, DType dtype) const {
  const DType stored = inputs.at(std::string(name)).dtype();
  const FieldDef& def = field(name);
  if (!is_float(stored)) return stored;
  if (def.has(Flag::fixed_dtype)) return is_float(def.dtype) ? def.dtype : stored;
  return stored == DType::fp32 || def.has(Flag::wide) ? widened(dtype) : dtype;
}

Case load_case(const std::filesystem::path& path, const Registry& registry) {
  const Safetensors file(path);
  try {
    return read_case(file, registry);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    fail<InputError>(path.string(), ": ", error.what());
  }
}

void save_case(const std::filesystem::path& path, const Case& saved) {
  NamedTensors tensors = saved.expected;
  for (const auto& [name, tensor] : saved.inputs) tensors["in." + name] = tensor;
  for (const auto& [name, tensor] : saved.cotangents) tensors["cot." + name] = tensor;
  for (const auto& [name, tensor] : tensors) require_bounded(tensor);
  Metadata metadata = saved.notes;
  metadata["format_version"] = text(Case::format_version);
  metadata["op"] = saved.op->name;
  metadata["attrs"] = saved.attrs;
  save_safetensors(path, tensors, metadata);
}

}  // namespace pb
