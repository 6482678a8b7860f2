#include <pullback/io/safetensors_stream.h>
#include <pullback/lm/hub/adapter_names.h>
#include <pullback/lm/hub/small_files.h>
#include <pullback/lm/merge.h>
#include <pullback/lm/model_files.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/matmul.h>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;

void replace_rows(const Tensor& table, const std::vector<Index>& tokens, const Tensor& rows) {
  for (Index i = 0; i < std::ssize(tokens); ++i) assign(table.narrowed(0, tokens[i], 1), rows.narrowed(0, i, 1));
}

Tensor folded(const Tensor& weight, const Lora& lora, DType dtype) {
  return (weight + lora.scale * matmul(lora.b, lora.a)).copy({dtype});
}

Tensor merged(const ModelFiles& files, const std::string& name, DType dtype) {
  const ModelFolder& base = files.base;
  const std::optional<Adapter>& adapter = files.adapter;
  const std::string module = name.substr(0, name.rfind('.'));
  const Lora lora = adapter && base.projections().contains(name) ? adapter->load(module) : Lora{};
  const DType working = lora.a.defined() ? DType::fp32 : dtype;
  const Tensor weight = base.is_nf4(name, files.quant) ? nf4_dequantize(base.load_nf4(name, Device::cpu), working)
                                                       : base.load(name, {working});
  if (adapter && name == embedding_weight)
    replace_rows(weight, adapter->config().embedding_tokens, adapter->load_rows(module));
  if (adapter && name == head_weight) replace_rows(weight, adapter->config().head_tokens, adapter->load_rows(module));
  return lora.a.defined() ? folded(weight, lora, dtype) : weight;
}

/// From the name in the files of a matrix outside the text model, to that of its module in the adapter.
using ForeignModules = std::map<std::string, std::string>;

ForeignModules place_foreign(const Adapter& adapter, const ModelFolder& base) {
  std::map<std::string, NamedTensors::value_type> weights;
  for (const auto& entry : base.foreign(DType::fp32)) weights.emplace(without_wrappers(entry.first), entry);
  ForeignModules placed;
  for (const std::string& module : adapter.foreign_changes()) {
    const Lora lora = adapter.load_foreign(module);
    const auto found = weights.find(without_wrappers(module) + ".weight");
    const bool fits = lora.a.defined() && found != weights.end() && is_float(found->second.second.dtype()) &&
                      found->second.second.shape() == Shape{lora.b.shape()[0], lora.a.shape()[1]};
    require<InputError>(fits, adapter.path().native(), ": the adapter changes ", module,
                        ", which is outside the text model and not LoRA on a matrix of the base; merge it with PEFT");
    placed[found->second.first] = module;
  }
  return placed;
}

/// This comes last, so that a folder with weights is complete.
void write_weights(const fs::path& out, const ModelFolder& base, DType dtype,
                   const std::function<Tensor(const std::string&)>& weight,
                   const std::function<Tensor(const std::string&)>& foreign_weight) {
  const std::optional<Checkpoint>& checkpoint = base.checkpoint();
  NamedTensors outline = base.foreign(dtype);
  for (const auto& [name, shape] : base.tensors()) {
    outline[base.names().stored(name)] = Tensor::placeholder(shape, {base.dtype_in(dtype, name)});
  }
  const auto stored_weight = [&](const std::string& stored) {
    return base.names().is_foreign(stored) ? foreign_weight(stored) : weight(base.names().ours(stored));
  };
  stream_safetensors(out / (checkpoint ? checkpoint_name : "model.safetensors"), outline, stored_weight,
                     checkpoint ? checkpoint->file().metadata() : Metadata{{"format", "pt"}});
}

}  // namespace

void detail::save_weights(const fs::path& out, const NamedTensors& weights, const ModelFolder& base, DType dtype) {
  const auto weight = [&](const std::string& name) {
    const TensorOptions options{base.dtype_in(dtype, name)};
    // A constant, such as `layer_scalar`, is no parameter.
    return weights.contains(name) ? weights.at(name).detached().copy(options) : base.load(name, options);
  };
  write_weights(out, base, dtype, weight, [&](const std::string& stored) { return base.load_foreign(stored, dtype); });
}

void save_model(const fs::path& out, const Decoder& decoder, const ModelFolder& base,
                const std::optional<std::string>& chat_template) {
  const DType dtype = decoder.options().dtype == DType::bf16 ? DType::bf16 : DType::fp32;
  const NamedTensors weights = decoder.parameters();
  for (const auto& [name, weight] : weights) {
    require(base.tensors().contains(name), "save_model: the base has no place for ", name,
            "; for an adapter, call save_adapter and then merge");
  }
  std::optional<StoredTemplate> chat;
  if (chat_template) chat = with_variants({*chat_template, "chat template"}, base);
  write_files(out, whole_model_files(base, chat, dtype));
  detail::save_weights(out, weights, base, dtype);
}

MergeResult merge(const ModelSource& source, const fs::path& out, std::optional<DType> asked,
                  const std::function<bool()>& stop) {
  require<InputError>(!asked || asked == DType::bf16 || asked == DType::fp32, "merge writes bf16 or fp32, not ",
                      asked.value_or(DType::fp32));
  const ModelFiles files({source.model, source.adapter, source.quant.value_or(Quant::none)});
  const DType dtype = asked.value_or(files.base.dtype());
  const SmallFiles others = whole_model_files(files.base, files.adapter_template(), dtype);
  const ForeignModules adapted = files.adapter ? place_foreign(*files.adapter, files.base) : ForeignModules();
  const auto heed_stop = [&] { require(!stop || !stop(), "merge: stopped, and nothing was written"); };
  const auto weight = [&](const std::string& name) {
    heed_stop();
    return merged(files, name, files.base.dtype_in(dtype, name));
  };
  const auto foreign_weight = [&](const std::string& stored) {
    heed_stop();
    Tensor original = files.base.load_foreign(stored, dtype);
    if (!files.adapter || !adapted.contains(stored)) return original;
    return folded(original.copy({}), files.adapter->load_foreign(adapted.at(stored)), original.dtype());
  };

  std::error_code error;
  const bool made = make_folder(out);
  if (const fs::directory_iterator entry(out, error); entry != fs::directory_iterator()) {
    fail<InputError>(out.native(), ": the folder is not empty: it holds ", entry->path().filename().native(),
                     "; empty it, or choose another --out");
  }
  require<InputError>(!error, out.native(), ": cannot list it: ", error.message());
  try {
    write_files(out, others);
    write_weights(out, files.base, dtype, weight, foreign_weight);
  } catch (...) {
    for (const auto& [name, bytes] : others) fs::remove(out / name, error);
    fs::remove(out / further_templates, error);
    if (made) fs::remove(out, error);
    throw;
  }
  return {files.quant, files.trained_on()};
}

}  // namespace pb::lm
