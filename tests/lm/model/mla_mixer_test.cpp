#include <pullback/lm/model/presets.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/softmax.h>
#include <pullback/ops/unary.h>
#include <pullback/ops/view.h>

#include <cmath>

#include "lm/model/mixer_checks.h"
#include "testing.h"

namespace pb::lm {
namespace {

using namespace testing;

/// A YaRN setting, and what transformers 5.27's DeepSeek-V3 makes of it for 16 rotary channels and theta = 10000.
struct Stretch {
  Yarn yarn;
  std::array<double, 8> frequencies;
  double table_gain, score_gain;
};

const std::array<Stretch, 3> stretches{
    {{{.factor = 40, .original_context = 4096},
      {1, 0.31622776, 0.1, 0.023914725, 0.0051249997, 0.00084986218, 2.4999999e-05, 7.9056945e-06},
      1,
      1.873854207},
     {{.factor = 4, .original_context = 256, .mscale = 0.707, .mscale_all_dim = 1.3},
      {1, 0.25693506, 0.0625, 0.013834965, 0.0024999999, 0.00079056947, 0.00025000001, 7.9056947e-05},
      0.930345718,
      1.392915158},
     {{.factor = 8, .original_context = 64, .mscale = 2, .mscale_all_dim = 0},
      {1, 0.22399466, 0.041666664, 0.0039528473, 0.00125, 0.00039528473, 0.00012500001, 3.9528473e-05},
      1.207944154,
      1}}};
const Stretch& stretch = stretches[1];

/// Full-rank queries; a query rank and YaRN; no rotation. All have grouped heads.
std::vector<DecoderConfig> variants() {
  DecoderConfig config = small_config;
  config.layers = {"mla"};
  std::vector all(3, config);
  all[0].mla = {.kv_rank = 5, .nope_size = 3, .rope_size = 4, .value_size = 6};
  all[1].mla = {.query_rank = 6, .kv_rank = 8, .nope_size = 8, .rope_size = 16, .value_size = 8, .yarn = stretch.yarn};
  all[2].mla = {.kv_rank = 4, .nope_size = 4, .rope_size = 2, .value_size = 4, .rotary = false};
  return all;
}

/// The layer from unfused ops, with the weights found by name. It leaves rotated pairs where they were, which changes
/// no score.
Tensor plain_layer(const DecoderConfig& c, const NamedTensors& weights, const Tensor& x) {
  const MlaConfig m = settings_of<MlaConfig>(c);
  const Index b = x.size(0), t = x.size(1), pairs = m.rope_size / 2;
  std::vector<double> angles, mask;
  for (Index i = 0; i < t * pairs; ++i) {
    const Index position = m.rotary ? i / pairs : 0, pair = i % pairs;
    const double plain = std::pow(c.rope_theta, -static_cast<double>(pair) / static_cast<double>(pairs));
    angles.push_back(static_cast<double>(position) * (m.yarn ? stretch.frequencies.at(pair) : plain));
  }
  for (Index i = 0; i < t * t; ++i) mask.push_back(i % t > i / t ? -1e30 : 0);
  const Tensor angle = tensor(angles, {t, pairs}).copy(x.options()), future = tensor(mask, {t, t}).copy(x.options());

  const auto weight = [&](const std::string& name) { return weights.at(name + ".weight"); };
  const auto norm = [&](const Tensor& h, const std::string& name) {
    return h * rsqrt(mean(h * h, -1, true) + 1e-6) * weight(name);
  };
  const auto project = [&](const Tensor& h, const std::string& name) { return matmul(h, transpose(weight(name))); };
  const auto heads = [&](const Tensor& h, Index size) {  // [B, kv_heads, group or 1, T, size]
    return permute(reshape(h, {b, t, c.kv_heads, -1, size}), {0, 2, 3, 1, 4});
  };
  const auto turn = [&](const Tensor& h, Index start) {
    const Tensor even = slice(h, -1, start, h.cols(), 2), odd = slice(h, -1, start + 1, h.cols(), 2);
    return concat({even * cos(angle) - odd * sin(angle), even * sin(angle) + odd * cos(angle)}, -1) *
           (m.yarn ? stretch.table_gain : 1);
  };

  const Tensor q = heads(
      m.query_rank > 0 ? project(norm(project(x, "q_a_proj"), "q_a_layernorm"), "q_b_proj") : project(x, "q_proj"),
      m.nope_size + m.rope_size);
  const Tensor narrow = project(x, "kv_a_proj_with_mqa");
  const Tensor kv =
      heads(project(norm(slice(narrow, -1, 0, m.kv_rank), "kv_a_layernorm"), "kv_b_proj"), m.nope_size + m.value_size);
  const Tensor scores = matmul(slice(q, -1, 0, m.nope_size), transpose(slice(kv, -1, 0, m.nope_size))) +
                        matmul(turn(q, m.nope_size), transpose(turn(reshape(narrow, {b, 1, 1, t, -1}), m.kv_rank)));
  const double scale = (m.yarn ? stretch.score_gain : 1) / std::sqrt(m.nope_size + m.rope_size);
  const Tensor mixed = matmul(softmax(scores * scale + future), slice(kv, -1, m.nope_size, kv.cols()));
  return project(reshape(permute(mixed, {0, 3, 1, 2, 4}), {b, t, -1}), "o_proj");
}

TEST_CASE("yarn: the tables and the scale of transformers") {
  RopeCache cache(Device::cpu);
  for (const Stretch& s : stretches) {
    const RopeTables tables = cache.rows(1, 1, 16, Rope{.yarn = s.yarn});
    for (std::size_t i = 0; i < s.frequencies.size(); ++i) {
      const double cosine = tables.cos.row<float>(0)[i], sine = tables.sin.row<float>(0)[i];
      CHECK(std::abs(std::atan2(sine, cosine) / s.frequencies[i] - 1) < 1e-6);
      CHECK(std::abs(std::hypot(sine, cosine) - s.table_gain) < 1e-6);
    }
    CHECK(std::abs(s.yarn.score_gain() - s.score_gain) < 1e-8);
  }
  CHECK(identical(cache.rows(0, 5, 16, Rope()).sin, rope_tables(5, 16, Device::cpu).sin));
}

DEVICE_TEST_CASE("mla layer: it has the output and the gradients of plain ops") {
  for (const DecoderConfig& config : variants()) {
    check_against_plain_ops("mla", config, device, std::bind_front(plain_layer, config));
  }
}

TEST_CASE("mla layer: each variant passes gradcheck") { check_decoder_gradients(variants(), 7); }

DEVICE_TEST_CASE("mla layer: a cache, and packing, give the states of the plain forward") {
  std::vector<DecoderConfig> configs = variants();
  for (const Index head_size : {64, 128}) {
    configs.push_back(configs[0]);
    configs.back().mla.reset();
    configs.back().head_size = head_size;
  }
  for (const DecoderConfig& config : configs) {
    for (const DType dtype : {DType::fp32, DType::bf16}) {
      const double tolerance = dtype == DType::bf16 ? 2e-2 : 1e-5;
      const Decoder model = lively_decoder(config, {dtype, device});
      check_decoder_cache(model, some_ids(7, device), {2, 1, 3, 1}, tolerance);
      check_packing(model, some_ids(7, device), {0, 2, 6}, tolerance);
    }
  }
}

TEST_CASE("mla layer: a checkpoint keeps every setting") {
  for (const DecoderConfig& config : variants()) check_checkpoint(config);
}

TEST_CASE("mla layer: default sizes suit the fast kernels, and senseless ones are refused") {
  const auto head = [](const DecoderConfig& config) {
    const MlaConfig m = settings_of<MlaConfig>(config);
    return Shape{m.nope_size + m.rope_size, m.value_size};
  };
  for (const char* name : {"tiny", "llama-124m"}) CHECK_EQ(head(preset(name).model), Shape{64, 64});
  CHECK_EQ(head({.width = 2048, .head_size = 128}), Shape{192, 128});

  const auto build = [](const MlaConfig& sizes) {
    DecoderConfig config = variants()[0];
    config.mla = sizes;
    return Decoder(config, {});
  };
  CHECK_ERROR(build({0, 0, 4, 4, 4}), "kv_rank");
  CHECK_ERROR(build({-1, 4, 4, 4, 4}), "query_rank");
  CHECK_ERROR(build({0, 4, 4, 3, 4}), "rope_size", "even");
  CHECK_ERROR(build({0, 4, 200, 64, 4}), "at most 256");
  CHECK_ERROR(build({0, 4, 4, 4, 4, false, Yarn{}}), "yarn needs rotary");
  CHECK_ERROR(build({0, 4, 4, 4, 4, true, Yarn{.factor = 0.5}}), "mla.yarn.factor must be at least 1");
}

}  // namespace
}  // namespace pb::lm
