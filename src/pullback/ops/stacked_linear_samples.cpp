#include <pullback/ops/detail/stack_spec.h>
#include <pullback/ops/stacked_linear.h>

#include <cmath>

namespace pb::ops {
namespace {

using Spec = detail::StackSpec;

void add_mlp_samples(Samples& s) {
  for (const Index block_size : {0, 32}) {
    s.test(Spec{"2x5", 16, {24, 24, 8}, {}, block_size}.mlp_words());
    s.test(Spec{"19", 24, {16, 16, 24}, {8, 8, 8}, block_size, true}.mlp_words());
    s.test(Spec{"17", 16, {48, 16}, {3, 17}, block_size}.mlp_words() + " activation=gelu_tanh");
    s.test(Spec{"21", 16, {16, 16, 8}, {4, 0, 5}, block_size, false, false, 0.25}.mlp_words());
  }
  s.test(Spec{"9", 16, {32, 8}, {}, 0, true}.mlp_words());
  s.test(Spec{"9", 16, {16, 16, 8}, {0, 0, 4}}.mlp_words());
  s.test(Spec{"9", 16, {16, 16, 8}, {0, 4, 0}}.mlp_words());
  s.test(Spec{"7", 13, {5, 5, 3}, {1, 2, 3}, 0, true}.mlp_words());
  s.large(Spec{"1031", 520, {1096, 1096, 520}}.mlp_words());
  s.large(Spec{"1031", 520, {2192, 264}, {}, 0, true}.mlp_words() + " activation=gelu_tanh");
  s.large(Spec{"1031", 520, {1096, 1096, 520}, {16, 16, 16}, 64}.mlp_words());
  s.large(Spec{"1031", 520, {1096, 1096, 520}, {64, 64, 64}, 64, true}.mlp_words());
  s.large(Spec{"300", 520, {2192, 520}, {4, 0}, 64}.mlp_words() + " activation=gelu_tanh");
  s.large(Spec{"1031", 520, {1096, 1096, 520}, {16, 16, 16}, 64, false, false, 0.05}.mlp_words());
  s.refuses("M=2 X=8 out_features=8 weights=8x8 mlp=true", "gate and up of one size");
  s.refuses("M=2 X=8 out_features=7,8 weights=7x8,8x3 mlp=true", "one layer of an even size");
  s.refuses("M=2 X=8 out_features=8,16,8 weights=8x8,16x8,8x12 mlp=true", "gate and up of one size");
  s.refuses("M=2 X=8 out_features=16,8 weights=16x8,8x16 mlp=true", "weights.1 must have shape [8, 8]");
  s.refuses("M=2 X=16 out_features=16,8 weights=16x8,8x8 mlp=true gated=true", "exclude each other");
}

void add_residual_samples(Samples& s) {
  s.test(Spec{"2x5", 16, {24}}.words() + " +residual R=24");
  s.test(Spec{"9", 16, {8, 8}, {4, 3}, 0, true}.words() + " +residual R=16");
  s.test(Spec{"9", 16, {16, 16, 8}, {4, 4, 4}, 32}.mlp_words() + " +residual R=8");
  s.test(Spec{"7", 13, {5}, {}, 0, true, true}.words() + " +residual R=5");
  s.large(Spec{"1031", 520, {1096, 1096, 520}}.mlp_words() + " +residual R=520");
  s.large(Spec{"1031", 520, {264}, {16}, 64, true}.words() + " +residual R=264");
  s.refuses("M=2 X=8 out_features=8 weights=8x8 +residual R=7", "residual must have the 8 columns");
}

/// Rows of x from 2^-20 to 2^20, and every seventh all zeros.
void spread_rows(Draw& d) {
  const Index width = d.size("X");
  d.map("x", [width](Index i, double x) {
    const Index row = i / width;
    return row % 7 == 3 ? 0 : std::ldexp(x, static_cast<int>(row * 11 % 41) - 20);
  });
}

void add_fp8_samples(Samples& s) {
  const auto test = [&](const std::string& words, const Filler& filler = {}) {
    s.test(words + " fp8=true", filler).no_gradcheck("fp8 rounds the cotangent too, so the VJP is no derivative");
  };
  const auto large = [&](const std::string& words, const Filler& filler = {}) { s.large(words + " fp8=true", filler); };
  for (const Index block_size : {0, 32}) {
    test(Spec{"2x9", 32, {48}, {}, block_size}.words());
    test(Spec{"19", 48, {32, 16, 16}, {8, 0, 3}, block_size, true}.words(), spread_rows);
    test(Spec{"17", 64, {16}, {5}, block_size, false, true}.words() + " activation=gelu_tanh");
    test(Spec{"21", 32, {64, 64, 32}, {4, 4, 17}, block_size, true}.mlp_words());
  }
  test(Spec{"18", 32, {128, 48}}.mlp_words() + " activation=gelu_tanh");
  test(Spec{"18", 32, {16, 16}, {4, 0}, 32, true, false, 0.25}.words());
  test(Spec{"18", 32, {64, 64, 32}, {4, 4, 4}, 0, false, false, 0.25}.mlp_words());
  test(Spec{"7", 13, {5, 0, 2}, {1, 2, 3}, 0, true}.words());
  large(Spec{"1031", 528, {528, 144, 144}, {}, 0, true}.words());
  large(Spec{"1031", 528, {1104}}.words(), spread_rows);
  large(Spec{"1031", 1536, {1536, 256, 256}, {16, 0, 64}, 64, true}.words(), spread_rows);
  large(Spec{"700", 1104, {272}, {}, 0, false, true}.words());
  large(Spec{"700", 1104, {272}, {16}, 64, false, true}.words());
  large(Spec{"1031", 528, {1104, 1104, 528}}.mlp_words());
  large(Spec{"1031", 528, {1104, 1104, 528}, {16, 16, 16}, 64}.mlp_words());
  large(Spec{"300", 528, {2208, 272}, {64, 4}, 64, true}.mlp_words() + " activation=gelu_tanh");
  // Rows too long for shared memory, and more layers than one launch takes.
  large(Spec{"40", 16, {50016, 50016, 16}, {0, 0, 4}}.mlp_words());
  large(Spec{"40", 50016, {32}}.words());
  large(Spec{"130", 208, {16, 32, 16, 16, 80, 16, 16, 16, 16, 48}, {16, 1, 0, 9, 16, 15, 8, 2, 7, 4}, 64}.words());
  // The adapters' gradients take three passes if x or the cotangent is large.
  large(Spec{"3100", 80, {2064}, {5}, 64}.words());
  large(Spec{"3100", 2064, {48, 32}, {16, 5}, 64}.words());
  large(Spec{"300", 528, {528, 144}, {16, 16}, 64, false, false, 0.05}.words());
}

}  // namespace

void StackedLinear::samples(Samples& s) {
  s.fill([](Draw& d) {
    d.integers("packed", 0, 256);
    d.uniform("absmax", 0.5, 3);
    d.integers("keys", 0, Index{1} << 40);
  });
  for (const Index block_size : {0, 32}) {
    s.test(Spec{"2x5", 16, {24, 8, 8}, {8, 8, 8}, block_size, true}.words());
    s.test(Spec{"19", 40, {8}, {24}, block_size, false, true}.words());
    s.test(Spec{"", 8, {8, 16}, {}, block_size, true, true}.words());
    s.test(Spec{"17", 24, {16}, {}, block_size}.words());
    s.test(Spec{"7", 13, {5, 0, 2}, {1, 2, 3}, block_size, true, true}.words());
    s.test(Spec{"21", 40, {8, 8, 8}, {1, 0, 12}, block_size}.words());
    s.test(Spec{"35", 40, {16, 8, 8}, {4, 0, 11}, block_size, true, false, 0.25}.words());
  }
  s.test(Spec{"18", 24, {8}, {5}, 0, false, true, 0.4}.words());
  s.test(Spec{"18", 24, {8, 8}, {16, 3}, 0, false, true, 0.4}.words());
  for (const Spec& spec :
       {Spec{"19", 24, {8}, {5}, 32, false, true}, Spec{"9", 16, {8}, {}, 0, false, true},
        Spec{"18", 24, {8}, {5}, 0, false, true, 0.4}, Spec{"9", 16, {8}, {17}, 0, false, true, 0.4}}) {
    s.test(spec.words() + " activation=gelu_tanh");
  }
  s.test(Spec{"9", 16, {8}, {3}, 0, false, true}.words() + " activation=sigmoid");
  // Ranks above 16 take other kernels on the GPU.
  s.test(Spec{"18", 24, {8}, {17}, 0, false, false, 0.4}.words());
  s.test(Spec{"18", 24, {8, 8}, {35, 8}, 0, false, true, 0.4}.words());
  s.test(Spec{"18", 24, {8, 8}, {40, 3}}.words());
  s.test(Spec{"7", 13, {5, 2}, {1, 2}, 0, false, false, 0.4}.words());
  s.large(Spec{"1031", 1536, {1536, 256, 256}, {16, 16, 16}, 64, true}.words());
  s.large(Spec{"300", 520, {2568, 2568}, {16, 16}, 64}.words());
  s.large(Spec{"300", 264, {6408, 1000}, {16, 20}, 64}.words());  // a block merges several steps of rows
  s.large(Spec{"4500", 72, {1544}, {12}, 64}.words());            // dA has more than 128 partial sums
  s.large(Spec{"5000", 1096, {264}, {16}, 4096, false, true}.words());
  s.large(Spec{"700", 1096, {264}, {16}, 64, false, true}.words() + " activation=gelu_tanh");
  s.large(Spec{"515", 2048, {768}, {}, 0, false, true}.words());
  s.large(Spec{"130", 1024, {2048, 2048}}.words());
  s.large(Spec{"130", 200, {16, 8, 24, 8, 8, 32, 8}, {64, 40, 8, 72, 16, 128, 8}, 0, true, true}.words());
  s.large(Spec{"1031", 1536, {1536, 256, 256}, {4, 0, 16}, 64, true, false, 0.05}.words());
  s.large(Spec{"700", 1096, {264}, {12}, 64, false, true, 0.1}.words());
  s.large(Spec{"700", 1096, {264}, {100}, 64, false, true}.words());
  s.large(Spec{"300", 520, {1032, 1032}, {256, 64}, 64, false, false, 0.1}.words());
  s.large(Spec{"130", 200, {16, 8, 24, 8, 8, 32, 8, 8, 8, 8}, {16, 1, 0, 9, 16, 15, 8, 2, 7, 4}, 0, true, true, 0.5}
              .words());
  add_mlp_samples(s);
  add_residual_samples(s);
  add_fp8_samples(s);

  s.refuses("M=2 X=8 weights=8x8", "out_features");
  s.refuses("M=2 X=8 out_features=8", "either weights");
  s.refuses("M=2 X=9 out_features=8 weights=8x4 gated=true", "two halves");
  s.refuses("M=2 X=8 out_features=8 weights=8x8 activation=sigmoid", "needs gated");
  s.refuses("M=2 X=8 out_features=8,8 weights=8x8,7x8", "weights.1 must have shape");
  s.refuses("M=2 X=8 out_features=8,8 weights=8x8,8x8 biases=8", "biases has 1 items");
  s.refuses("M=2 X=8 out_features=8 packed=31 absmax=1", "packed must be uint8[32]");
  s.refuses("M=2 X=8 out_features=8 weights=8x8 lora_a=8x8", "go together");
  s.refuses("M=2 X=8 out_features=8 weights=8x8 lora_a=8x8 lora_b=8x16", "lora_b.0 must have shape");
  const std::string adapted = "M=2 X=8 out_features=8 weights=8x8 lora_a=8x8 lora_b=8x8 ";
  s.refuses(adapted + "lora_dropout=0.5", "needs a key");
  s.refuses(adapted + "keys=2,2", "keys has 2 items, but there are 1 adapters");
  s.refuses(adapted + "keys=3", "must have shape [2]");
  s.refuses(adapted + "keys=2 lora_dropout=1.5", "lora_dropout");

  // The gate and up projections of Qwen2-1.5B. The weights cost one product each way, the adapters two and then four.
  constexpr double weight_flop = 4.0 * 8192 * 8960 * 1536, lora_flop = 4.0 * 8192 * 16 * (8960 + 1536);
  s.bench("stacked_linear", Spec{"8192", 1536, {8960, 8960}, {16, 16}, 64}.words())
      .work({.flop = weight_flop + lora_flop}, {.flop = weight_flop + 2 * lora_flop});
}

}  // namespace pb::ops
