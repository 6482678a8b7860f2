// A scale for each row is applied in one of two ways: by cuBLASLt's epilogue, which only Hopper has, or by a pass over
// the result. The second has the faster product, so a training step times both.
#include <pullback/backends/cuda/gemm/fp8.h>
#include <pullback/backends/cuda/gemm/fusion.h>

namespace pb::cuda {

void fp8_gemm(Stream stream, const Buffer& c, const Fp8Matrix& a, const Fp8Matrix& b, const Tensor& bias) {
  const auto without_row_scales = [&](const Tensor& to) {
    require(try_cublas_fp8(stream, to, {a.bytes}, b), "cuBLASLt has no fp8 kernel for the product of ", a.bytes,
            " and the transpose of ", b.bytes);
  };
  if (!a.scales.defined()) return without_row_scales(c);
  const auto queue = [&](std::size_t way) {
    if (way == 0) return try_cublas_fp8(stream, c, a, b, bias);
    // A power of two changes no rounding, but a bias must be added before it.
    const Tensor unscaled = bias.defined() ? empty(c.shape(), c.options(DType::fp32)) : Tensor(c);
    without_row_scales(unscaled);
    apply_scales(stream, c, {unscaled, a.scales}, bias);
    return true;
  };
  const Fusion fusion{"fp8", c.rows(), c.cols(), a.bytes.cols()};
  const bool is_timed = !bias.defined() && fusion.flop() >= 0x1p30 && fusion.flop() <= 0x1p42;
  std::size_t way = use_path(KernelPath::sm90) ? 0 : 1;
  if (way == 0 && is_timed) way = fastest_way(stream, fusion, {2, queue}).value_or(0);
  if (!queue(way)) queue(1);
}

}  // namespace pb::cuda
