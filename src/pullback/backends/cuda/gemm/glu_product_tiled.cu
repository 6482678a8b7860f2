#include <pullback/backends/cuda/gemm/glu_product.h>

#include <pullback/backends/cuda/gemm/product.cuh>
#include <pullback/backends/cuda/kit/glu.cuh>

namespace pb::cuda {
namespace PB_PATH {
namespace {

struct GateAndUp {
  Output<BFloat16> gate, up;
};

GateAndUp halves_of(const Tensor& both) {
  if (!both.defined()) return {both, both};
  const Index width = both.cols() / 2;
  return {both.narrowed(1, 0, width), both.narrowed(1, width, width)};
}

template <class Gate>
struct GluProduct {
  static constexpr int tile_cols = widest_tile;
  Dense<> a;
  Halves b;
  GateAndUp both;
  Output<BFloat16> hidden;
  int depth;

  __host__ __device__ Extent extent() const { return {hidden.rows, Halves::cols(hidden.cols), depth}; }

  __device__ static int pair_distance() { return Halves::width; }
  __device__ void write(const Work& /*work*/, int row, int tile_col, Eight gate, Eight up) const {
    const int col = Halves::own(tile_col);
    both.gate.store(row, col, gate);
    both.up.store(row, col, up);
    hidden.store(row, col, make_pack<BFloat16, 8>([&](int i) { return Gate(gate[i]).value * up[i]; }));
  }
};

/// In pairs of bf16, as PyTorch rounds them. In fp32, the VJP's epilogue would outlast a product of depth 1,024.
__device__ Eight times(Eight a, Eight b) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a.pairs[i]) : "r"(b.pairs[i]), "r"(0x80008000U));
  return a;
}

template <class Gate>
struct GluProductVjp {
  static constexpr int tile_cols = widest_tile;
  Dense<> a;
  Dense<true> b;
  GateAndUp both, d_both;
  Output<BFloat16> hidden;
  int depth;

  struct Inputs {
    Eight gate, up;
  };

  __host__ __device__ Extent extent() const { return {both.gate.rows, both.gate.cols, depth}; }

  __device__ Inputs read(int row, int col) const { return {both.gate.load(row, col), both.up.load(row, col)}; }
  __device__ void write(const Work& /*work*/, int row, int col, Eight dh, Inputs in) const {
    const auto value = make_pack<BFloat16, 8>([&](int i) { return Gate(in.gate[i]).value; });
    const auto slope = make_pack<BFloat16, 8>([&](int i) { return Gate(in.gate[i]).slope; });
    d_both.gate.store(row, col, times(slope, times(in.up, dh)));
    d_both.up.store(row, col, times(value, dh));
    hidden.store(row, col, times(value, in.up));
  }
};

template <class F>
void with_gate(GluActivation activation, const F& f) {
  if (activation == GluActivation::gelu_tanh) return f.template operator()<GluGate<GluActivation::gelu_tanh>>();
  f.template operator()<Silu>();
}

}  // namespace
}  // namespace PB_PATH

template <>
void glu_product<PB_PATH::path>(Stream stream, const Glu& glu, const Tensor& x, const Tensor& gate, const Tensor& up) {
  using namespace PB_PATH;
  with_gate(glu.activation, [&]<class Gate>() {
    launch_product(stream,
                   GluProduct<Gate>{x, {{gate, up}}, halves_of(glu.both), glu.hidden, static_cast<int>(x.cols())});
  });
}

template <>
void glu_product_vjp<PB_PATH::path>(Stream stream, const Glu& glu, const Tensor& g, const Tensor& w,
                                    const Tensor& d_both) {
  using namespace PB_PATH;
  with_gate(glu.activation, [&]<class Gate>() {
    launch_product(stream, GluProductVjp<Gate>{g, w.transposed(), halves_of(glu.both), halves_of(d_both), glu.hidden,
                                               static_cast<int>(g.cols())});
  });
}

}  // namespace pb::cuda
