// The ops round kda in its layer, against plain ops. Their samples hold each kernel to the CPU's.
#include <pullback/check/gradcheck.h>
#include <pullback/pullback.h>

#include <cmath>

#include "testing.h"

using namespace pb;
using testing::identical;

namespace {

void check_same(const CheckedFunction& fused, const CheckedFunction& plain, const std::vector<Tensor>& inputs) {
  const Report report = compare(fused, plain, inputs);
  CHECK_MESSAGE(report.passed(), report.failures());
  CHECK(report.count(Status::pass) > std::ssize(inputs));
}

}  // namespace

DEVICE_TEST_CASE("l2_norm and gated_rms_norm have the outputs and the gradients of plain ops") {
  const TensorOptions options{DType::fp32, device};
  const Tensor x = normal({5, 3, 24}, options), gate = normal(x.shape(), options), weight = normal({24}, options);
  check_same([&] { return l2_norm(x, 3); }, [&] { return x * rsqrt(sum(x * x, -1, true) + 3); }, {x});
  check_same([&] { return gated_rms_norm(x, gate, weight, 0.5); },
             [&] { return x * rsqrt(mean(x * x, -1, true) + 0.5) * weight * sigmoid(gate); }, {x, gate, weight});
  CHECK(l2_norm(zeros({8}, options)).to_vector() == std::vector(8, 0.0));
}

DEVICE_TEST_CASE("kda_gate has the output and the gradients of plain ops, in both forms") {
  const TensorOptions options{DType::fp32, device};
  for (const double spread : {1, 300}) {
    const Tensor x = normal({2, 40, 3, 8}, options, 0, spread), a_log = normal({3}, options),
                 bias = normal({3, 8}, options);
    const auto rate = [&] { return reshape(exp(a_log), {3, 1}); };
    check_same([&] { return kda_gate(x, a_log, bias); }, [&] { return -1 * rate() * softplus(x + bias); },
               {x, a_log, bias});
    check_same([&] { return kda_gate(x, a_log, bias, -5); }, [&] { return -5 * sigmoid(rate() * (x + bias)); },
               {x, a_log, bias});
  }
}

DEVICE_TEST_CASE("causal_conv1d has the output and the gradients of shifted sums") {
  const TensorOptions options{DType::fp32, device};
  for (const Index taps : {1, 4, 7}) {
    const Tensor x = normal({2, 19, 12}, options), weight = normal({12, taps}, options), bias = normal({12}, options);
    const auto plain = [&] {
      const Tensor padded = concat({zeros({2, taps - 1, 12}, options), x}, 1);
      Tensor total = bias;
      for (Index w = 0; w < taps; ++w)
        total = total + slice(padded, 1, w, w + 19) * reshape(slice(weight, 1, w, w + 1), {12});
      return total;
    };
    check_same([&] { return causal_conv1d(x, weight, bias, {ConvActivation::none}); }, plain, {x, weight, bias});
    check_same([&] { return causal_conv1d(x, weight, bias); }, [&] { return silu(plain()); }, {x, weight, bias});
  }
}

DEVICE_TEST_CASE("causal_conv1d of packed sequences sees neither other sequences nor later tokens") {
  const TensorOptions options{DType::fp32, device};
  const Tensor x = normal({1, 2051, 8}, options), weight = normal({8, 3}, options), bias = normal({8}, options);
  const auto packed = [&] {
    return causal_conv1d(x, weight, bias, {.cu_seqlens = tensor({0, 781, 781, 2048}, device)});
  };
  const auto alone = [&](Index begin, Index end) { return causal_conv1d(slice(x, 1, begin, end), weight, bias); };
  check_same(packed, [&] { return concat({alone(0, 781), alone(781, 2048), zeros({1, 3, 8}, options)}, 1); },
             {x, weight, bias});

  const Tensor before = packed();
  fill(x.narrowed(1, 500, 281), NAN);
  fill(x.narrowed(1, 2048, 3), NAN);
  const Tensor after = packed();
  CHECK(identical(after.narrowed(1, 0, 500), before.narrowed(1, 0, 500)));
  CHECK(identical(after.narrowed(1, 781, 1270), before.narrowed(1, 781, 1270)));
}
