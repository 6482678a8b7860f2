#include <pullback/backends/cuda/gemm.h>
#include <pullback/backends/cuda/gemm/fusion.h>
#include <pullback/backends/cuda/kit/sum.h>
#include <pullback/backends/cuda/loss/linear_cross_entropy.h>

#include <pullback/backends/cuda/kit/two_pass.cuh>
#include <pullback/backends/cuda/loss/targets.cuh>

namespace pb::ops {
namespace {

using namespace cuda;

struct ReducedTargets : Targets {
  LossReduction reduction;
  float* share;  ///< On the device: for a mean, 1 over the number of rows that count; else 1.
};

constexpr int counting_threads = 1024;

/// One block.
__global__ void __launch_bounds__(counting_threads)
    count_targets(ReducedTargets targets, Index rows, Fault bad_target) {
  Index count = 0;
  for (Index row = threadIdx.x; row < rows; row += counting_threads) count += targets.checked(row, bad_target);
  count = Team{counting_threads}.reduce(count, [](Index a, Index b) { return a + b; });
  if (targets.reduction != LossReduction::mean) count = 1;
  if (threadIdx.x == 0) *targets.share = 1 / static_cast<float>(std::max(count, Index{1}));
}

/// Each row's term of the loss, and the `cotangent` (or 1) times its gradient, unless `dlogits` is null. A
/// row of `dlogits` may start where that row of `logits` does.
template <class Z, class T, int N, class Cap>
__global__ void __launch_bounds__(two_pass_threads, 2)
    cross_entropy_rows(TwoPass<Pack<Z, N>> passes, ReducedTargets targets, const Z* logits, Index stride, float* losses,
                       const float* cotangent, T* dlogits, Index dstride, Cap cap) {
  const Index row = passes.row(), target = passes.live() ? targets.classes[row] : -1;
  const Z* z = logits + row * stride;
  const bool counts = targets.counts(target), owns_target = counts && passes.owns(target / N);
  const float picked = owns_target ? convert<float>(z[target]) : 0, share = *targets.share;
  const auto load = [&](Index pack) { return Pack<Z, N>::load(z + pack * N); };
  const Normalizer n = Normalizer::of(passes, load, cap);
  if (owns_target) losses[row] = (logf(n.total) + (n.top - cap(picked))) * share;
  if (!counts && passes.live() && passes.owns(0)) losses[row] = 0;
  if (!dlogits) return;

  T* dz = dlogits + row * dstride;
  if (counts && targets.reduction == LossReduction::none) cotangent += row;
  const float factor = (cotangent ? *cotangent * share : share) / n.total;
  passes.second(load, [&](Index pack, const Pack<Z, N>& values) {
    make_pack<T, N>([&](int i) {
      return counts ? fast_exp(cap(values[i]) - n.top) * factor * cap.slope(values[i]) : 0;
    }).store(dz + pack * N);
  });
  __syncwarp();  // keeps the compiler from moving the next store above the pack that it corrects
  if (owns_target) dz[target] = convert<T>((fast_exp(cap(picked) - n.top) - n.total) * factor * cap.slope(picked));
}

/// The targets of one call, checked and counted on the device.
class Loss {
 public:
  Loss(Stream stream, const Tensor& classes, Index limit, Index ignored, Fault bad_target,
       LossReduction reduction = LossReduction::mean)
      : stream_(stream),
        share_(empty({}, classes.options(DType::fp32))),
        terms_(empty({classes.numel()}, share_.options())),
        targets_{{classes.data<std::int32_t>(), limit, ignored}, reduction, share_.data<float>()} {
    launch(count_targets, {1, counting_threads}, stream, targets_, classes.numel(), bad_target);
  }

  /// `logits` and `dlogits` (which may be absent) are matrices for the rows from `first` on.
  template <class Z, class T, int N, class Cap = Uncapped>
  void add(Index first, const Tensor& logits, const Buffer& dlogits, const Tensor& cotangent = {}, Cap cap = {}) const {
    const TwoPass<Pack<Z, N>> passes(logits.rows(), logits.cols() / N);
    ReducedTargets targets = targets_;
    targets.classes += first;
    launch(cross_entropy_rows<Z, T, N, Cap>, passes.grid(), stream_, passes, targets, logits.data<Z>(),
           logits.stride(0), terms_.data<float>() + first, cotangent.data<float>(), dlogits.data<T>(),
           dlogits.defined() ? dlogits.stride(0) : 0, cap);
  }

  void write(const Buffer& loss) const {
    if (targets_.reduction == LossReduction::none) return assign(loss, terms_.reshaped(loss.shape()));
    sum_into(stream_, loss, terms_, Reduction(terms_.shape(), {}));
  }

 private:
  Stream stream_;
  Buffer share_, terms_;
  ReducedTargets targets_;
};

Loss whole_loss(Stream stream, const CrossEntropy& op) {
  Loss loss(stream, op.targets, op.logits.cols(), op.ignore_index,
            fault("cross_entropy: targets holds {0}, outside [0, {1})"), op.reduction);
  const Tensor dlogits = op.logits.grad.defined() ? op.logits.grad.as_matrix() : Tensor();
  with_row_packs(op.logits.dtype(), op.logits.cols(),
                 [&]<class T, int N>() { loss.add<T, T, N>(0, op.logits.as_matrix(), dlogits, op.loss.grad); });
  return loss;
}

template <class T, int N>
__global__ void scale_packs(const float* from, const float* factor, T* to, Index packs) {
  const Index pack = thread_index();
  if (pack >= packs) return;
  const auto values = Pack<float, N>::load(from + pack * N);
  make_pack<T, N>([&](int i) { return values[i] * *factor; }).store(to + pack * N);
}

void scale_into(Stream stream, const Buffer& to, const Tensor& from, const Tensor& factor) {
  if (!to.defined()) return;
  with_float(to.dtype(), [&]<class T>() {
    with_pack<float>(to.numel() % pack_size<float> == 0, [&]<int N>() {
      launch(scale_packs<T, N>, per_item(to.numel() / N), stream, from.data<float>(), factor.data<float>(),
             to.data<T>(), to.numel() / N);
    });
  });
}

// The logits stay in fp32: at a few hundred, bf16 is spaced by 1 or 2, which moves the gradients by 3 to 6%. Their
// gradient, in x's dtype, overwrites them, which leaves room for larger chunks than a buffer of its own would.
void through_logits(Stream stream, const LinearCrossEntropy& op) {
  constexpr int pack = pack_size<float>;
  const Tensor &x = op.x, &weight = op.weight, &dx = op.dx, &dweight = op.dweight;
  const Index rows = x.rows(), classes = weight.size(0), padded = round_up(classes, pack),
              stride = round_up(classes, 64);
  const LogitChunks chunks(rows, stride * size_of(DType::fp32), 128);
  const Loss total(stream, op.targets, classes, op.ignore_index, bad_linear_target());
  const Tensor scratch = empty({chunks.room, stride}, x.options(DType::fp32));
  const Shape dz_strides{stride * size_of(DType::fp32) / size_of(x.dtype()), 1};
  for (Index first = 0; first < rows; first += chunks.rows) {
    const Index count = std::min(chunks.rows, rows - first);
    const Tensor inputs = x.as_matrix().narrowed(0, first, count), z = scratch.view({count, padded}, {stride, 1});
    const Tensor dz = dx.defined() || dweight.defined() ? z.reinterpreted(x.dtype(), z.shape(), dz_strides) : Tensor();
    gemm(stream, z.narrowed(1, 0, classes), inputs, weight.transposed());
    if (padded > classes) fill(z.narrowed(1, classes, padded - classes), -HUGE_VAL);
    with_float(x.dtype(), [&]<class T>() {
      if (!op.logit_cap) return total.add<float, T, pack>(first, z, dz);
      total.add<float, T, pack>(first, z, dz, {}, SoftCap(*op.logit_cap));
    });
    if (dx.defined()) gemm(stream, dx.as_matrix().narrowed(0, first, count), dz.narrowed(1, 0, classes), weight);
    if (!dweight.defined()) continue;
    gemm(stream, dweight, dz.narrowed(1, 0, classes).transposed(), op.counted_rows(first, count),
         {.accumulate = first > 0});
  }
  total.write(op.loss);
}

}  // namespace

void CrossEntropy::cuda(Stream stream) { whole_loss(stream, *this).write(loss); }

void CrossEntropy::cuda_vjp(Stream stream) { whole_loss(stream, *this); }

void LinearCrossEntropy::cuda(Stream stream) {
  const TensorOptions fp32 = x.options(DType::fp32);
  const Index rows = x.rows(), classes = weight.size(0), width = x.cols();
  if (x.wants_grad()) dx = empty(x.shape(), fp32);
  if (weight.wants_grad()) dweight = rows > 0 ? empty(weight.shape(), fp32) : zeros(weight.shape(), fp32);
  const auto run = [&]<KernelPath Path>() {
    if constexpr (Path == KernelPath::general) {
      through_logits(stream, *this);
    } else {
      cuda::linear_cross_entropy<Path>(stream, *this);
    }
  };
  const bool tiles = x.dtype() == DType::bf16 && width % 8 == 0 && std::min(rows, width) > 0 &&
                     std::max({rows, classes, width}) <= Index{1} << 30;
  if (!tiles) return through_logits(stream, *this);
  const Index variant = dx.defined() + 2 * dweight.defined() + 4 * logit_cap.has_value();
  run_fused_or_not(stream, {op_name, rows, classes, width, variant}, run);
}

void LinearCrossEntropy::cuda_vjp(Stream stream) {
  scale_into(stream, x.grad, dx, loss.grad);
  scale_into(stream, weight.grad, dweight, loss.grad);
}

}  // namespace pb::ops
