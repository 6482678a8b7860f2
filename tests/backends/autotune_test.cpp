// Autotuning among cuBLASLt's algorithms. A shape is tuned once in a process, so each test has shapes of its own.
#include <pullback/config.h>
#if PB_WITH_CUDA

#include <pullback/backends/cuda/gemm/autotune.h>
#include <pullback/pullback.h>

#include <cmath>

#include "nondeterministic.h"
#include "testing.h"

using namespace pb;

namespace {

/// A layer with an adapter: one product adds a bias, and the large ones accumulate.
struct Layer {
  Layer(Index rows, DType dtype) : options{dtype, Device::cuda}, x(draw({rows, 1024})), dy(draw({rows, 768})) {}
  Tensor draw(const Shape& shape) const { return normal(shape, options, 0, 0.1); }
  Tensor forward() const { return lora_linear(x, weight, bias, lora); }

  std::vector<Tensor> train() {
    x.set_wants_grad();
    Tape tape;
    const Tensor y = forward();
    const Gradients gradients = tape.backward({{y, dy}});
    return {y.detached(), gradients[x], gradients[lora.a], gradients[lora.b]};
  }

  TensorOptions options;
  Tensor x, dy, weight = draw({768, 1024}), bias = draw({768});
  Lora lora{draw({32, 1024}).set_wants_grad(), draw({768, 32}).set_wants_grad()};
};

}  // namespace

TEST_CASE("autotuning leaves the default only for a candidate that is clearly and typically faster") {
  CHECK(cuda::clearly_fastest({}) == 0);
  CHECK(cuda::clearly_fastest({{1, 0.9, 0.8}, {1, 0.9, 0.8}, {1, 0.9, 0.8}}) == 2);
  CHECK(cuda::clearly_fastest({{1, 0.98}, {1, 0.98}, {1, 0.98}}) == 0);
  CHECK(cuda::clearly_fastest({{1, 0.5}, {1, 1.1}, {1, 1.1}}) == 0);
  CHECK(cuda::clearly_fastest({{1, 0.9}, {2, 1.8}, {3, 2.7}}) == 1);  // the clock falls
  CHECK(cuda::clearly_fastest({{1, 0.5}, {1, 0.5}, {1, 0.5}, {1, 2}, {1, HUGE_VAL}}) == 0);
}

GPU_TEST_CASE("autotuning leaves sums and biases right, is run once, and does not reach deterministic mode") {
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    Layer layer(1096, dtype);
    const Index before = cuda::autotune_count();
    const std::vector<Tensor> expected = layer.train();
    CHECK(cuda::autotune_count() == before);
    {
      const testing::Nondeterministic mode;
      const std::vector<Tensor> tuning = layer.train();
      const Index after = cuda::autotune_count();
      CHECK(after > before);
      const std::vector<Tensor> tuned = layer.train();
      CHECK(cuda::autotune_count() == after);
      for (std::size_t i = 0; i < expected.size(); ++i) {
        CHECK(testing::relative_error(tuning[i], expected[i]) < (dtype == DType::fp32 ? 1e-5 : 1e-2));
        CHECK(testing::identical(tuned[i], tuning[i]));
      }
    }
    const std::vector<Tensor> again = layer.train();
    for (std::size_t i = 0; i < expected.size(); ++i) CHECK(testing::identical(again[i], expected[i]));
  }
}

GPU_TEST_CASE("new shapes outside training are not autotuned") {
  const testing::Nondeterministic mode;
  const Index before = cuda::autotune_count();
  for (const Index rows : {6001, 6002, 6003}) {
    const Layer layer(rows, DType::bf16);
    for (int i = 0; i < 64; ++i) layer.forward();
  }
  CHECK(cuda::autotune_count() == before);
}

GPU_TEST_CASE("a capture does not autotune, and does not prevent it later") {
  Layer layer(1112, DType::bf16);
  layer.train();  // so that the capture finds its memory in the cache
  const testing::Nondeterministic mode;
  const Index before = cuda::autotune_count();
  cudaGraph_t graph = nullptr;
  REQUIRE(cudaStreamBeginCapture(current_stream(), cudaStreamCaptureModeRelaxed) == cudaSuccess);
  CHECK_NOTHROW(layer.train());
  REQUIRE(cudaStreamEndCapture(current_stream(), &graph) == cudaSuccess);
  cudaGraphDestroy(graph);
  CHECK(cuda::autotune_count() == before);
  layer.train();
  CHECK(cuda::autotune_count() > before);
}

#endif
