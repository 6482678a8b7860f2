// The probe on real models: sound runs are clean, and each planted fault is named where it is.
#include <pullback/autograd/dispatch.h>
#include <pullback/autograd/tape.h>
#include <pullback/autograd/unfused.h>
#include <pullback/check/activations.h>
#include <pullback/check/probe_run.h>
#include <pullback/check/replay.h>
#include <pullback/core/settings.h>
#include <pullback/lm/adapter.h>
#include <pullback/lm/model.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/attention.h>
#include <pullback/ops/cross_entropy.h>
#include <pullback/ops/gated_attention.h>
#include <pullback/ops/gather.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/random.h>
#include <pullback/ops/split_rope.h>
#include <pullback/ops/stacked_linear.h>
#include <pullback/ops/swiglu.h>

#include <cmath>

#include "lm/small_model.h"
#include "testing.h"

using namespace pb;
using namespace pb::testing;

namespace {

lm::Decoder tiny_qlora(TensorOptions options) {
  const std::filesystem::path folder = "tests/cases/tiny-qwen2";
  return lm::load_model({folder, folder / "adapter", lm::Quant::nf4}, options).decoder;
}

ProbeReport probe_loss(const lm::Decoder& decoder, Index length, const ProbeOptions& options = {},
                       bool recompute = false) {
  seed(1);
  const auto draw = [&] { return randint({1, length}, 0, decoder.config().vocabulary, decoder.options().device); };
  const Tensor ids = draw(), targets = draw();
  return probe_run([&] { return decoder.loss(ids, targets, {.recompute = recompute}); }, options);
}

/// Of the loss that `probe_loss` takes over 15 tokens. The first norm's weight is left wanting one.
Tensor first_norm_gradient(const lm::Decoder& decoder) {
  seed(1);
  const Tensor ids = randint({1, 15}, 0, 320), targets = randint({1, 15}, 0, 320);
  const Tensor weight = decoder.parameters().at("model.layers.0.input_layernorm.weight").set_wants_grad();
  Tape tape;
  return tape.backward(decoder.loss(ids, targets)).take(weight);
}

/// The first row of this op in this module. There must be one.
const ProbeRow& row_of(const ProbeReport& report, const std::string& module, const std::string& op, Pass pass) {
  const auto found = std::ranges::find_if(
      report.rows, [&](const ProbeRow& row) { return row.module == module && row.op == op && row.pass == pass; });
  REQUIRE_MESSAGE(found != report.rows.end(), "no ", op, " in ", module);
  return *found;
}

/// Whether the model's projections run as `stacked_linear`, in place of `nf4_linear` and `swiglu`.
bool is_stacked(TensorOptions options) { return options == TensorOptions{DType::bf16, Device::cuda}; }

enum class Runs : std::uint8_t { all, stacked, unstacked };

/// Plants `fault`, which gets the op and a function that runs its true kernel.
template <class Op, class Fault>
void check_named(Device device, Pass pass, const std::string& module, Fault fault, Runs runs = Runs::all) {
  const OpDef& def = op_def<Op>();
  const OpDef::Kernels& kernels = pass == Pass::forward ? def.forward : def.vjp;
  const OpDef::Kernel sound = device == Device::cpu ? kernels.cpu : kernels.cuda;
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    if (runs != Runs::all && is_stacked({dtype, device}) != (runs == Runs::stacked)) continue;
    CAPTURE(dtype);
    const TempDir folder;
    const lm::Decoder decoder = tiny_qlora({dtype, device});
    Case saved;
    {
      const auto planted = replace_kernel<Op>(device, pass, [&](Op& op) { fault(op, [&] { sound(&op); }); });
      const ProbeReport report = probe_loss(decoder, 15, {.failures = folder.path});
      REQUIRE(!report.passed());
      CHECK_MESSAGE(report.failure().starts_with(text("FAIL ", def.name, " (", pass, ") in ", module, '\n')),
                    report.failure());
      for (const ProbeRow& row : report.rows) {
        if (row.status == Status::fail) CHECK_MESSAGE(row.op == def.name, row.module, ": ", row.detail);
      }
      saved = load_case(report.case_file, builtin_ops());
      CHECK(replay(saved).report.count(Status::fail) > 0);
    }
    const Report mended = replay(saved).report;
    CHECK_MESSAGE(mended.passed(), mended.failures());
  }
}

/// Projections in NF4, with biases and norms' weights that matter.
struct QuantisedWeights : lm::WeightSource {
  using WeightSource::WeightSource;

  Tensor weight(const std::string& /*name*/, const Shape& shape, lm::Initial initial) override {
    return normal(shape, options, initial.mean, initial.deviation > 0 ? initial.deviation : 0.3);
  }
  Projection projection(const std::string& name, const Shape& shape, lm::Initial initial, const Tensor& bias) override {
    return {nf4_quantize(weight(name, shape, initial)), options.dtype, bias};
  }
};

/// One layer on 15 tokens, in memory that has just held 16.
void check_13_points(lm::DecoderConfig config, Device device) {
  config.layers = {"attention"};
  config.rope_theta = 1e6;
  config.qkv_bias = true;
  const TensorOptions options{DType::bf16, device};
  seed(2);
  const lm::Decoder decoder(config, QuantisedWeights(options));
  for (const auto& [name, projection] : decoder.projections()) {
    projection->add_lora(8, 2);
    assign(projection->lora().b, normal(projection->lora().b.shape(), options, 0, 0.02));
  }
  const Tensor longer = randint({1, 16}, 0, config.vocabulary, device);
  Tape tape;
  tape.backward(decoder.loss(longer, longer));

  const std::string layer = "model.layers.0";
  const auto probe = [&](bool fusions) {
    const ProbeReport report = probe_loss(decoder, 15, {.scopes = {layer, "model.norm"}, .fusions = fusions});
    CHECK_MESSAGE(report.passed(), report.failure());
    std::vector<std::string> results;
    for (const ProbeRow& row : report.rows) {
      if (row.pass == Pass::vjp) continue;
      results.push_back(row.module + ' ' + row.op);
      CHECK_MESSAGE(row.accumulated < 2e-2, results.back());
    }
    CHECK(row_of(report, layer + ".input_layernorm", "rms_norm", Pass::vjp).accumulated < 5e-2);
    return results;
  };
  probe(true);
  // A projection's result is the sum with its adapter's.
  const std::vector<std::string> parts = probe(false);
  auto next = parts.begin();
  for (const char* point :
       {".input_layernorm rms_norm", ".self_attn rope", ".self_attn rope", ".self_attn clone", ".self_attn attention",
        ".self_attn.o_proj add", ".post_attention_layernorm add", ".post_attention_layernorm rms_norm",
        ".mlp.gate_proj add", ".mlp.up_proj add", ".mlp swiglu", ".mlp.down_proj add", " add"}) {
    next = std::find(next, parts.end(), layer + point);
    REQUIRE_MESSAGE(next != parts.end(), "no ", layer + point, " in its place among ", comma_separated(parts));
    ++next;
  }
}

}  // namespace

DEVICE_TEST_CASE("the probe finds nothing in a sound run") {
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const lm::Decoder decoder = tiny_qlora({dtype, device});
    for (const Index length : {1, 15, 33}) {
      CAPTURE(dtype);
      CAPTURE(length);
      const ProbeReport report = probe_loss(decoder, length, {}, length == 15);
      CHECK_MESSAGE(report.passed(), report.failure());
      const std::string projection = is_stacked({dtype, device}) ? "o_proj" : "v_proj";
      const ProbeRow& last = row_of(report, "model.layers.0.self_attn." + projection, "nf4_linear", Pass::vjp);
      CHECK(last.accumulated > last.error);
      CHECK(last.accumulated < (dtype == DType::fp32 ? 1e-4 : 0.2));
    }
  }
}

DEVICE_TEST_CASE("the probe names RoPE on neighbouring pairs") {
  const auto fault = [](auto& op, auto sound) {
    const Scoped style(op.style, RopeStyle::interleaved);
    sound();
  };
  const std::string module = "model.layers.0.self_attn";
  if (device == Device::cpu) check_named<ops::Rope>(device, Pass::forward, module, fault);
  if (device == Device::cuda) check_named<ops::SplitRope>(device, Pass::forward, module, fault);
}

DEVICE_TEST_CASE("the probe names dropped biases") {
  const auto fault = [](ops::Nf4Linear& op, auto sound) {
    const Scoped<Tensor> bias(op.bias, {});
    sound();
  };
  check_named<ops::Nf4Linear>(device, Pass::forward, "model.layers.0.self_attn.q_proj", fault, Runs::unstacked);
  const auto stacked_fault = [](ops::StackedLinear& op, auto sound) {
    const std::vector<Tensor> biases = op.biases.tensors();
    for (Field& bias : op.biases) bias.set(zeros(bias.shape(), bias.options()));
    sound();
    for (std::size_t i = 0; i < biases.size(); ++i) op.biases[i].set(biases[i]);
  };
  check_named<ops::StackedLinear>(device, Pass::forward, "model.layers.0.self_attn", stacked_fault, Runs::stacked);
}

DEVICE_TEST_CASE("the probe names a reduction that loses lanes") {
  check_named<ops::RmsNorm>(device, Pass::forward, "model.layers.0.input_layernorm", [](ops::RmsNorm& op, auto) {
    std::vector<double> values = op.x.to_vector();
    const std::vector<double> weight = op.weight.to_vector();
    const std::size_t width = weight.size();
    for (std::size_t row = 0; row < values.size(); row += width) {
      double squares = 0;
      for (std::size_t i = 0; i < width; ++i) squares += i % 32 < 28 ? values[row + i] * values[row + i] : 0;
      const double scale = 1 / std::sqrt(squares / static_cast<double>(width) + op.eps);
      for (std::size_t i = 0; i < width; ++i) values[row + i] *= scale * weight[i];
    }
    assign(op.y, tensor(values, op.y.shape()));
  });
}

DEVICE_TEST_CASE("the probe names attention with no causal mask") {
  check_named<ops::Attention>(device, Pass::forward, "model.layers.0.self_attn", [](ops::Attention& op, auto sound) {
    const Scoped causal(op.causal, false);
    sound();
  });
}

DEVICE_TEST_CASE("the probe names a wrong VJP") {
  const auto swap_halves = [](ops::Swiglu& op, auto sound) {
    sound();
    std::swap(op.gate.grad, op.up.grad);
  };
  check_named<ops::Swiglu>(device, Pass::vjp, "model.layers.1.mlp", swap_halves, Runs::unstacked);
  const auto shrink_gated = [](ops::StackedLinear& op, auto sound) {
    sound();
    if (op.mlp) op.x.grad = Tensor(op.x.grad) * 0.7;
  };
  check_named<ops::StackedLinear>(device, Pass::vjp, "model.layers.1.mlp", shrink_gated, Runs::stacked);
  check_named<ops::Attention>(device, Pass::vjp, "model.layers.1.self_attn", [](ops::Attention& op, auto sound) {
    sound();
    op.q.grad = Tensor(op.q.grad) * 0.9;
  });
}

DEVICE_TEST_CASE("a gradient that cancels is allowed its rounding, and no more") {
  // An offset in v changes neither the gradient of q nor that of k, but is in all the terms that they sum.
  const auto probe = [&](DType dtype, double offset, const std::function<void(ops::Attention&)>& fault) {
    seed(4);
    const Shape shape{1, 33, 2, 64};
    const Tensor q = normal(shape, {dtype, device}).set_wants_grad(),
                 k = normal(shape, {dtype, device}).set_wants_grad();
    const Tensor v = normal(shape, {dtype, device}, offset);
    const OpDef::Kernels& kernels = op_def<ops::Attention>().vjp;
    const auto planted = replace_kernel<ops::Attention>(device, Pass::vjp, [&](ops::Attention& op) {
      (device == Device::cpu ? kernels.cpu : kernels.cuda)(&op);
      fault(op);
    });
    return probe_run([&] { return attention(q, k, v, {.causal = true}); });
  };
  for (const auto& [dtype, offset, factor] : {std::tuple{DType::fp32, 1000.0, 0.99}, {DType::bf16, 30.0, 0.7}}) {
    CAPTURE(dtype);
    const ProbeReport sound = probe(dtype, offset, [](ops::Attention&) {});
    CHECK_MESSAGE(sound.passed(), sound.failure());
    const auto shrink = [factor = factor](ops::Attention& op) { op.q.grad = Tensor(op.q.grad) * factor; };
    CHECK(probe(dtype, offset, shrink).failure().starts_with("FAIL attention (vjp)\n  grad.q"));
    const auto lose_last_key = [](ops::Attention& op) { fill(op.k.grad.narrowed(1, 32, 1), 0); };
    CHECK(probe(dtype, offset, lose_last_key).failure().starts_with("FAIL attention (vjp)\n  grad.k"));
  }
}

DEVICE_TEST_CASE("so is that of a fused op whose reference is a composition") {
  const auto probe = [&](double factor) {
    seed(4);
    const Shape shape{1, 33, 2, 64};
    const TensorOptions bf16{DType::bf16, device};
    const Tensor q = normal(shape, bf16).set_wants_grad(), k = normal(shape, bf16), v = normal(shape, bf16, 30);
    const Tensor gate = normal(shape, bf16);
    // Where there are no fused kernels, these stand for them, and read a rounded output as those do.
    const bool has_kernels = device == Device::cuda && use_path(KernelPath::sm80);
    const auto parts = [&] { return swiglu(gate, attention(q, k, v, {.causal = true}), GluActivation::sigmoid); };
    const auto fused = replace_kernel<ops::GatedAttention>(device, Pass::forward, [&](ops::GatedAttention& op) {
      has_kernels ? op_def<ops::GatedAttention>().forward.cuda(&op) : assign(op.o, parts());
    });
    const auto planted = replace_kernel<ops::GatedAttention>(device, Pass::vjp, [&](ops::GatedAttention& op) {
      if (has_kernels) {
        op_def<ops::GatedAttention>().vjp.cuda(&op);
      } else {
        Tape tape;
        const Tensor y = parts();
        op.q.grad = tape.backward({{y, op.o.grad.copy(bf16)}})[q].copy(op.q.options());
      }
      op.q.grad = Tensor(op.q.grad) * factor;
    });
    return probe_run([&] { return gated_attention(q, k, v, gate, {.causal = true}); });
  };
  const ProbeReport sound = probe(1);
  CHECK_MESSAGE(sound.passed(), sound.failure());
  CHECK(probe(0.7).failure().starts_with("FAIL gated_attention (vjp)\n  grad.q"));
}

DEVICE_TEST_CASE("with fusions off, the probe shows the parts and runs no fused kernel") {
  const lm::Decoder decoder = tiny_qlora({DType::bf16, device});
  const OpDef::Kernels& kernels = op_def<ops::Nf4Linear>().forward;
  const auto planted = replace_kernel<ops::Nf4Linear>(device, Pass::forward, [&](ops::Nf4Linear& op) {
    (device == Device::cpu ? kernels.cpu : kernels.cuda)(&op);
    fill(op.y, 0);
  });
  const ProbeReport report = probe_loss(decoder, 15, {.fusions = false}, true);
  CHECK_MESSAGE(report.passed(), report.failure());
  const auto forward_ops = [&](const std::string& module) {
    std::vector<std::string> names;
    for (const ProbeRow& row : report.rows) {
      if (row.module == module && row.pass == Pass::forward) names.push_back(row.op);
    }
    return comma_separated(names);
  };
  CHECK(forward_ops("model.layers.0.mlp.up_proj").starts_with("nf4_dequantize, linear, linear, "));
  CHECK(forward_ops("lm_head").ends_with("matmul, reshape, cross_entropy"));
  CHECK(row_of(report, "model.layers.0.mlp.up_proj", "linear", Pass::vjp).error > 0);
  CHECK(!probe_loss(decoder, 15).passed());
}

DEVICE_TEST_CASE("fused ops and their parts give the same loss and gradients") {
  seed(5);
  const TensorOptions options{DType::fp32, device};
  const auto leaf = [&](const Shape& shape) { return normal(shape, options, 0, 0.3).set_wants_grad(); };
  const Tensor x = leaf({2, 3, 16}), bias = leaf({24}), a = leaf({4, 16}), b = leaf({24, 4}), head = leaf({7, 24});
  const Nf4Tensor weight = nf4_quantize(normal({24, 16}, options));
  const Tensor targets = tensor(std::vector<int>{0, 6, 2, 3, 2, 1}, {2, 3}, device);
  const auto results = [&](bool as_parts) {
    const Unfused unfused(as_parts);
    seed(6);
    Tape tape;
    const Tensor loss = linear_cross_entropy(nf4_linear(x, weight, bias, {a, b, 1.5, 0.25}), head, targets, 2);
    const Gradients gradients = tape.backward(loss);
    return std::vector{loss, gradients[x], gradients[bias], gradients[a], gradients[b], gradients[head]};
  };
  const std::vector<Tensor> fused = results(false), parts = results(true);
  for (std::size_t i = 0; i < fused.size(); ++i) CHECK(relative_error(parts[i], fused[i]) < 1e-5);
}

TEST_CASE("the probe's unquantised error is that against a whole run of the plain model in fp64") {
  const std::filesystem::path folder = "tests/cases/tiny-qwen2";
  const lm::Decoder quantised = tiny_qlora({});
  const lm::Decoder plain = lm::load_model({folder, folder / "adapter", lm::Quant::none}, {DType::fp64}).decoder;
  const double error = relative_error(first_norm_gradient(quantised), first_norm_gradient(plain));
  REQUIRE(error > 0.01);
  const auto original = [&](const Tensor& packed) {
    for (const auto& [name, tensor] : quantised.state()) {
      if (tensor.address() == packed.address()) return plain.state().at(name);
    }
    return Tensor();
  };
  for (const bool fusions : {true, false}) {
    const ProbeReport report = probe_loss(quantised, 15, {.fusions = fusions, .unquantized = original});
    CHECK_MESSAGE(report.passed(), report.failure());
    CHECK(report.rows.back().accumulated < 1e-4);
    CHECK(report.rows.back().unquantized.value_or(0) / error == doctest::Approx(1).epsilon(1e-3));
  }
}

TEST_CASE("the probe carries an error forward without blaming later ops, and shows NaN") {
  seed(3);
  const Tensor x = normal({4, 32}).set_wants_grad(), w = normal({32, 32});
  const auto f = [&] { return linear(swiglu(x, x), w); };
  {
    const auto planted = replace_kernel<ops::Swiglu>(Device::cpu, Pass::forward, [](ops::Swiglu& op) {
      op.cpu();
      assign(op.y, op.y.detached() * 1.5);
    });
    const ProbeReport report = probe_run(f);
    const ProbeRow& later = row_of(report, "", "linear", Pass::forward);
    CHECK(later.status == Status::pass);
    CHECK(later.accumulated == doctest::Approx(0.5).epsilon(1e-4));
  }
  const auto planted =
      replace_kernel<ops::Swiglu>(Device::cpu, Pass::forward, [](ops::Swiglu& op) { fill(op.y, NAN); });
  const ProbeReport report = probe_run(f);
  CHECK(report.failure().starts_with("FAIL swiglu (forward)\n"));
  CHECK(report.rows[0].has_nan);
  CHECK(row_of(report, "", "linear", Pass::forward).detail.ends_with("in.x already held NaN"));
}

TEST_CASE("the probe's accumulated error is that against a whole run in fp64") {
  const lm::Decoder narrow = tiny_qlora({DType::bf16}), wide = tiny_qlora({DType::fp64});
  wide.copy_from(narrow);
  const double error = relative_error(first_norm_gradient(narrow), first_norm_gradient(wide));
  CHECK(probe_loss(narrow, 15).rows.back().accumulated / error == doctest::Approx(1).epsilon(1e-3));
}

DEVICE_TEST_CASE("activations are compared inside fused ops too") {
  lm::DecoderConfig config = small_config;
  config.head_size = 16;
  config.qk_norm = true;
  const lm::Decoder decoder = lively_decoder(config, {DType::fp32, device});
  const auto weight = [&](const std::string& name) { return decoder.parameters().at("model." + name + ".weight"); };
  const Tensor ids = randint({2, 5}, 0, config.vocabulary, device);
  const Tensor n = rms_norm(embedding(weight("embed_tokens"), ids), weight("layers.0.input_layernorm"));
  NamedTensors expected;
  for (const std::string at : {"layers.0.self_attn.q", "layers.0.self_attn.k"}) {
    const Tensor flat = linear(n, weight(at + "_proj"));
    expected["model." + at + "_proj"] = flat.copy({});
    expected["model." + at + "_norm"] = rms_norm(lm::as_heads(flat, 16), weight(at + "_norm")).copy({});
  }
  const Report report = compare_activations([&] { decoder(ids); }, expected, 1e-5);
  CHECK_MESSAGE(report.count(Status::pass) == 4, report.failures());
}

TEST_CASE("the probe keeps to its scopes, and refuses to check nothing") {
  const lm::Decoder decoder = tiny_qlora({});
  const ProbeReport report = probe_loss(decoder, 5, {.scopes = {"model.layers.1.mlp"}});
  for (const ProbeRow& row : report.rows) CHECK(row.module.starts_with("model.layers.1.mlp"));
  CHECK(report.rows.back().pass == Pass::vjp);
  CHECK_ERROR(probe_loss(decoder, 5, {.scopes = {"model.lay"}}), "no op ran in the scope \"model.lay\"");
  CHECK_ERROR(probe_run([] { return ones({2}); }), "ran no op");
}

DEVICE_TEST_CASE("the probe shows 13 points of a Qwen2-1.5B layer") {
  check_13_points({.vocabulary = 512, .width = 1536, .ffn = 8960, .heads = 12, .kv_heads = 2, .head_size = 128},
                  device);
}
