// Our own GEMM on both paths, on small integers: every result is exact, so a wrong layout cannot hide in a tolerance.
#include <pullback/backends/cuda/gemm.h>
#include <pullback/ops/random.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/unary.h>

#include <pullback/backends/cuda/gemm/product.cuh>

#include "testing.h"

#define PRODUCT_TEST_CASE(name)                                                        \
  TEST_CASE("product: " DOCTEST_TOSTR(PB_PATH) ": " name* doctest::test_suite("gpu") * \
            doctest::skip(!has_cuda() || !use_path(path)))

namespace pb::cuda::PB_PATH {
namespace {

const TensorOptions bf16{DType::bf16, Device::cuda}, fp32{DType::fp32, Device::cuda};

/// [batches, lines, depth] of -1, 0 and 1.
Tensor integers(Index batches, Index lines, Index depth, bool transposed) {
  const Shape shape{batches, transposed ? depth : lines, transposed ? lines : depth};
  const Tensor stored = round(uniform(shape, fp32, -1.49, 1.49)).copy(bf16);
  return transposed ? stored.transposed() : stored;
}

Tensor exact_product(const Tensor& a, const Tensor& b) {
  const Tensor c = empty({a.size(0), a.size(1), b.size(1)}, fp32);
  gemm(current_stream(), c, a.copy(fp32), b.copy(fp32).transposed());
  return c;
}

/// A dense matrix, fetched as one that is gathered.
template <bool Transposed>
struct Picked {
  static constexpr bool transposed = Transposed;

  // NOLINTNEXTLINE(google-explicit-constructor)
  Picked(const Tensor& m)
      : data(static_cast<const BFloat16*>(m.address())),
        lines(static_cast<int>(m.size(1))),
        depths(static_cast<int>(m.size(2))) {}

  using Line = int;
  __device__ int line(int index, int /*batch*/) const { return index; }
  __device__ int2 depth(int k, int batch) const { return {k, batch}; }
  __device__ const BFloat16* at(int line, int2 k) const {
    const int within = Transposed ? k.x * lines + line : line * depths + k.x;
    return line < lines && k.x < depths ? data + k.y * lines * depths + within : nullptr;
  }

  const BFloat16* data;
  int lines, depths;
};

/// Both parts of the epilogue store what they get, each split and batch below the one before.
template <class A, class B, int Cols>
struct Stored {
  static constexpr int tile_cols = Cols;
  A a;
  B b;
  Output<float> exact;
  Output<BFloat16> rounded;
  Extent sizes;

  __host__ __device__ Extent extent() const { return sizes; }

  template <class T>
  __device__ Output<T> own(Output<T> all, const Work& work) const {
    all.rows = sizes.rows, all.data = all.at((work.split * sizes.batches + work.batch) * sizes.rows, 0);
    return all;
  }
  __device__ __forceinline__ void use(auto& sums, const Work& work, int row) const {
    own(exact, work).store(row, work.col, sums);
  }
  __device__ void write(const Work& work, int row, int col, Eight sums) const {
    own(rounded, work).store(row, col, sums);
  }
};

template <class A, class B, int Cols>
void check_products() {
  // The largest gives each block several tiles, and the last split of the second has no steps.
  for (const Extent e : {Extent{8, 8, 8}, Extent{136, 264, 200, 3, 2}, Extent{4232, 2312, 328}}) {
    const Tensor a = integers(e.batches, e.rows, e.depth, A::transposed);
    const Tensor b = integers(e.batches, e.cols, e.depth, B::transposed);
    const Tensor exact = full({e.splits, e.batches, e.rows, e.cols}, 999, fp32), rounded = exact.copy(bf16);
    launch_product(current_stream(), Stored<A, B, Cols>{a, b, exact.as_matrix(), rounded.as_matrix(), e});
    CHECK(testing::identical(sum(exact, 0), exact_product(a, b)));
    CHECK(testing::identical(rounded, exact.copy(bf16)));
  }
}

PRODUCT_TEST_CASE("dense operands lie either way round") {
  check_products<Dense<>, Dense<>, widest_tile>();
  check_products<Dense<true>, Dense<true>, widest_tile>();
  check_products<Dense<>, Dense<true>, 64>();
}

PRODUCT_TEST_CASE("gathered operands do too, and mix with dense ones") {
  check_products<Picked<false>, Dense<>, widest_tile>();
  check_products<Picked<true>, Picked<true>, 64>();
}

}  // namespace
}  // namespace pb::cuda::PB_PATH
