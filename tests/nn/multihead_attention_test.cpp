#include <pullback/check/gradcheck.h>
#include <pullback/nn/multihead_attention.h>

#include "nn/wave.h"
#include "testing.h"

using namespace pb;
using namespace pb::testing;

namespace {

/// Its parameters, in alphabetical order, are waves of frequency 1, 2 and so on.
MultiheadAttention of_waves(TensorOptions options, const MultiheadAttentionOptions& layer = {}) {
  MultiheadAttention made(4, 2, options, layer);
  for (int i = 0; const auto& [name, w] : made.parameters()) assign(w, wave(w.shape(), ++i, options));
  return made;
}

std::string names_of(const Module& module) {
  std::vector<std::string> names;
  for (const auto& [name, w] : module.state()) names.push_back(name);
  return comma_separated(names);
}

}  // namespace

// The expected values are those of torch.nn.MultiheadAttention in fp64.
DEVICE_TEST_CASE("multi-head attention follows PyTorch's") {
  const TensorOptions options = widest(device);
  const auto check = [&](const Tensor& y, const std::vector<double>& expected) {
    CHECK_LT(relative_error(y, tensor(expected, {1, 2, 4})), tolerance_of(device));
  };
  const Tensor x = wave({1, 2, 4}, 0.3, options);
  const AttentionOptions masked{.mask = tensor({true, false, true}, device)};
  const MultiheadAttention packed = of_waves(options), apart = of_waves(options, {.key_width = 3, .value_width = 5});
  check(packed(x, {.causal = true}), {0.4425653609158051, 2.2418268464708317, 4.252286983817202, 2.079915382528248,
                                      0.22532060032457665, 2.0026788480783826, 2.923034440036468, 2.776593359381713});
  check(packed(x, wave({1, 3, 4}, 0.4, options), wave({1, 3, 4}, 0.5, options), masked),
        {-1.9657015661386101, 3.465269163029413, 3.6443397021502992, 3.114625240900677, -1.7693663984714596,
         3.372802645399697, 3.670998897123231, 3.057328492482873});
  check(apart(x, wave({1, 3, 3}, 0.4, options), wave({1, 3, 5}, 0.5, options), masked),
        {-2.2733212079501373, 2.7730239922531923, 3.575542151803816, 1.5590158430126726, -1.8573842497689395,
         3.217902406372446, 4.083357228288199, 2.126750394412675});
  CHECK_EQ(names_of(packed), "in_proj_bias, in_proj_weight, out_proj.bias, out_proj.weight");
  CHECK_EQ(names_of(MultiheadAttention(4, 2, options, {.bias = false, .key_width = 3})),
           "k_proj_weight, out_proj.weight, q_proj_weight, v_proj_weight");
}

TEST_CASE("multi-head attention has the right gradients, and drops weights only in training") {
  const TensorOptions fp64{DType::fp64};
  const MultiheadAttention layer = of_waves(fp64, {.dropout = 0.5});
  const Tensor x = wave({2, 3, 4}, 0.3, fp64), memory = wave({2, 5, 4}, 0.4, fp64);
  CHECK(gradcheck([&] { return std::vector{layer(x), layer(x, memory, memory)}; }, layer.parameters()).passed());
  CHECK(!identical(layer(x), layer(x)));
  layer.set_training(false);
  CHECK(identical(layer(x), of_waves(fp64)(x)));
}

TEST_CASE("multi-head attention refuses wrong sizes, at its caller's line") {
  const Child<MultiheadAttention> layer("layer", std::make_shared<MultiheadAttention>(4, 2));
  const Tensor x = ones({1, 2, 4});
  CHECK_ERROR(MultiheadAttention(5, 2), "multiple of heads", text("attention_test.cpp:", __LINE__));
  CHECK_ERROR(layer(ones({2, 4})), "query must have shape [batch, tokens, 4]", text("attention_test.cpp:", __LINE__));
  CHECK_ERROR(layer(x, x, ones({1, 3, 4})), "attention: v must", text("attention_test.cpp:", __LINE__));
  CHECK_ERROR(layer(x, AttentionOptions{.dropout = 0.5}), "constructor");
}
