// A scale for each row is applied in one of two ways: by cuBLASLt's epilogue, which only Hopper has, or by a pass over
// the result. The second has the faster product, so a training step times both.
#include <pullback/autograd/kernel_run.h>
#include <pullback/backends/cuda/gemm/autotune.h>
#include <pullback/backends/cuda/gemm/fp8.h>
#include <pullback/core/settings.h>

#include <mutex>

namespace pb::cuda {
namespace {

constexpr double least_tuned_flop = 0x1p30, most_tuned_flop = 0x1p42;

/// The first of `ways` to make a product of these sizes, unless another has been found faster.
std::size_t fastest_way(Stream stream, const std::array<Index, 3>& sizes, const Candidates& ways) {
  const double flop = 2 * static_cast<double>(sizes[0] * sizes[1]) * static_cast<double>(sizes[2]);
  if (deterministic() || flop < least_tuned_flop || flop > most_tuned_flop) return 0;
  static std::mutex mutex;
  static auto* const chosen = new std::map<std::array<Index, 3>, std::size_t>;
  std::unique_lock lock(mutex);
  if (const auto found = chosen->find(sizes); found != chosen->end()) return found->second;
  lock.unlock();
  if (!detail::is_training() || !may_autotune(stream) || !ways.queue(0)) return 0;
  const std::size_t way = autotune(stream, ways);
  lock.lock();
  return (*chosen)[sizes] = way;
}

}  // namespace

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
  std::size_t way = 1;
  if (use_path(KernelPath::sm90))
    way = bias.defined() ? 0 : fastest_way(stream, {c.rows(), c.cols(), a.bytes.cols()}, {2, queue});
  if (!queue(way)) queue(1);
}

}  // namespace pb::cuda
