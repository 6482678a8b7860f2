// The passes over memory that a layer makes besides its projections, so that one that is not fused shows.
#include <pullback/autograd/observer.h>
#include <pullback/autograd/unfused.h>
#include <pullback/lm/model.h>
#include <pullback/ops/random.h>

#include <set>

#include "testing.h"

namespace pb::lm {
namespace {

/// The calls within one layer. It leaves out views, and the ops that projections are made of.
struct Passes : Observer {
  explicit Passes(int layer) : prefix(text("model.layers.", layer, '.')) {}

  void before(const OpEvent& event) override {
    static const std::set<std::string> ignored{"reshape", "split", "linear", "concat"};
    const std::string op = text(event.op.def().name), scope = text(event.scope, '.');
    if (!scope.starts_with(prefix)) return;
    if (op == "rms_norm") norms.insert(scope.substr(prefix.size(), scope.size() - prefix.size() - 1));
    if (event.depth == 0 && !ignored.contains(op)) ops += (ops.empty() ? "" : " ") + op;
  }

  std::string prefix, ops;
  std::set<std::string> norms;  ///< The modules that ran an `rms_norm`, at any depth.
};

Passes passes_of(const std::string& family, int layer, Device device, const ForwardOptions& options = {}) {
  const Model model = load_model({"tests/cases/tiny-" + family}, {DType::fp32, device});
  const Tensor ids = randint({1, 5}, 0, 100, device);
  Passes passes(layer);
  const ObserverScope observing(passes);
  model.decoder(ids, options);
  return passes;
}

DEVICE_TEST_CASE("a layer of each family makes the passes that Llama's does") {
  const std::string llama = "add_rms_norm split_rope attention add_rms_norm swiglu";
  for (const char* family :
       {"llama", "qwen2", "qwen3", "mistral", "phi3", "smollm3", "gemma3", "gemma3_text", "gemma4_text"}) {
    CHECK_MESSAGE(passes_of(family, 1, device).ops == llama, std::string(family));
  }
  CHECK_EQ(passes_of("qwen3_5", 2, device).ops, "add_rms_norm gated_split_rope gated_attention add_rms_norm swiglu");
  // The per-layer input reads the residual stream with no norm before it, so the MLP's norm makes the sum.
  for (int layer = 1; layer < 4; ++layer) CHECK_EQ(passes_of("gemma4", layer, device).ops, llama + " rms_norm swiglu");
}

DEVICE_TEST_CASE("with gradient checkpointing, a layer of each family ends in one pass, as Llama's does") {
  const auto ops_of = [&](const char* family) { return passes_of(family, 1, device, {.recompute = true}).ops; };
  const std::string body = "rms_norm split_rope attention add_rms_norm swiglu ";
  CHECK_EQ(ops_of("llama"), body + "add");
  for (const char* family : {"gemma3", "gemma3_text", "gemma4_text"})
    CHECK_MESSAGE(ops_of(family) == body + "rms_norm", std::string(family));
  CHECK_EQ(ops_of("gemma4"), body + "rms_norm swiglu rms_norm");
}

DEVICE_TEST_CASE("with fusions off, each norm runs under its own name") {
  const Unfused unfused;
  const std::string first = "input_layernorm, post_attention_layernorm, post_feedforward_layernorm, ";
  const std::string rest = "pre_feedforward_layernorm, self_attn.k_norm, self_attn.q_norm";
  CHECK_EQ(comma_separated(passes_of("gemma3_text", 1, device).norms), first + rest);
  CHECK_EQ(comma_separated(passes_of("gemma4", 1, device).norms),
           first + "post_per_layer_input_norm, " + rest + ", self_attn.v_norm");
}

}  // namespace
}  // namespace pb::lm
