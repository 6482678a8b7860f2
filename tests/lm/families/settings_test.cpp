// Keys of config.json that are null, or that stand in two places. The numbers are those of transformers 5.27.
#include <pullback/lm/families/family.h>
#include <pullback/lm/hub/model_folder.h>
#include <pullback/lm/merge.h>

#include "lm/tiny_qwen2.h"

namespace pb::lm {
namespace {

using namespace testing;
using nlohmann::json;

/// A family's case, with some keys of its config.json set, or with the value "absent" removed.
struct ChangedCase : FolderCopy {
  ChangedCase(std::string_view family, const std::map<std::string, json>& changes)
      : FolderCopy(text("tests/cases/tiny-", family)) {
    json config = read_json(path / "config.json");
    for (const auto& [key, value] : changes) {
      const json::json_pointer place('/' + key);
      config[place] = value;
      if (value == "absent") config[place.parent_pointer()].erase(place.back());
    }
    write_file(path / "config.json", config.dump());
  }

  /// Of the case's first text.
  double loss(Device device) const {
    const std::vector<Token> ids = read_json(path / "expected.json").at("texts").at(0).at("ids");
    const Index length = std::ssize(ids) - 1;
    const Tensor row = tensor(ids, {1, length + 1}, device);
    const Model model = load_model({path}, {DType::fp32, device});
    return model.decoder.loss(row.narrowed(1, 0, length), row.narrowed(1, 1, length)).item();
  }
};

DEVICE_TEST_CASE("a top-level original_max_position_embeddings holds only where all layers have one RoPE") {
  constexpr const char* key = "original_max_position_embeddings";
  const json bare{{"rope_type", "yarn"}, {"factor", 4.0}, {"rope_theta", 1e4}};
  json yarn = bare;
  yarn[key] = 16;
  const json by_type{{"full_attention", yarn}, {"sliding_attention", {{"rope_type", "default"}, {"rope_theta", 1e4}}}};
  for (const auto& [family, place, rope, loss] : std::vector<std::tuple<std::string, std::string, json, double>>{
           {"gemma3_text", "rope_parameters", by_type, 7.608070},
           {"gemma3_text", "rope_scaling", bare, 7.595166},
           {"gemma4_text", "rope_parameters", by_type, 6.429522},
           {"mistral", "rope_scaling", yarn, 6.508862}}) {
    INFO(text(family, ' ', place));
    CHECK_LT(std::abs(ChangedCase(family, {{place, rope}, {key, 200}}).loss(device) - loss), 1e-4);
  }
}

TEST_CASE("a key that is null has its family's default, unless null is a setting") {
  const auto described = [](const char* family, const char* key, const json& value) {
    return read_architecture(JsonFields::read(ChangedCase(family, {{key, value}}).path / "config.json")).description;
  };
  for (const char* family : {"gemma3_text", "gemma4_text"})
    CHECK(described(family, "hidden_activation", nullptr).layers[0].mlp().activation == GluActivation::gelu_tanh);
  CHECK(described("gemma3_text", "head_dim", nullptr).layers[0].attention().head_size == 256);
  CHECK(described("gemma4_text", "hidden_size_per_layer_input", nullptr).per_layer_embedding.has_value());
  CHECK(described("phi3", "rms_norm_eps", nullptr).last_norm.eps == 1e-5);
  Description smollm3 = described("smollm3", "rope_theta", nullptr);
  CHECK(smollm3.layers[0].attention().rope.value_or(Rope()).theta == 2e6);

  CHECK(!described("mistral", "sliding_window", nullptr).layers[0].attention().window);
  CHECK(described("mistral", "sliding_window", "absent").layers[0].attention().window == 4096);
  CHECK(!described("smollm3", "tie_word_embeddings", nullptr).tied);
}

TEST_CASE("where the two tie_word_embeddings disagree, the head is tied unless one is stored") {
  for (const auto& [family, outer, inner] :
       std::vector<std::tuple<std::string, json, json>>{{"qwen3_5", true, false},
                                                        {"qwen3_5", false, true},
                                                        {"qwen3_5", "absent", true},
                                                        {"qwen3_5", true, "absent"},
                                                        {"gemma3", "absent", false},
                                                        {"gemma4", true, false}}) {
    INFO(text(family, ' ', outer.dump(), ' ', inner.dump()));
    const ChangedCase base(family, {{"tie_word_embeddings", outer}, {"text_config/tie_word_embeddings", inner}});
    const auto check_merged = [&](bool tied) {  // it must load in either class of transformers
      const TempDir out;
      merge({base.path}, out.path);
      const json config = read_json(out.path / "config.json");
      CHECK(config.at("tie_word_embeddings") == tied);
      CHECK(config.at("text_config").at("tie_word_embeddings") == tied);
    };
    const double expected = read_json(base.path / "expected.json").at("texts").at(0).at("loss");
    CHECK_LT(std::abs(base.loss(Device::cpu) - expected), 1e-4);
    check_merged(true);

    const ModelFolder folder(base.path);
    const Description& d = folder.config();
    base.edit("model.safetensors", [&](NamedTensors& all) {
      all[folder.names().stored(head_weight)] = zeros({d.vocabulary, d.width}, {DType::bf16});
    });
    CHECK_LT(std::abs(base.loss(Device::cpu) - std::log(d.vocabulary)), 1e-4);  // all logits are 0
    check_merged(false);
  }
  const ChangedCase untied("qwen3_5", {{"tie_word_embeddings", false}, {"text_config/tie_word_embeddings", false}});
  CHECK_ERROR(ModelFolder(untied.path), "lm_head.weight is missing");
  CHECK_ERROR(ModelFolder(ChangedCase("gemma3", {{"tie_word_embeddings", false}}).path), "lm_head.weight is missing");
}

}  // namespace
}  // namespace pb::lm
