#include <pullback/backends/cuda/gemm.h>
#include <pullback/backends/cuda/kit/sum.h>
#include <pullback/ops/cross_entropy.h>
#include <pullback/backends/cuda/kit/two_pass.cuh>

namespace pb::ops {
namespace {

using namespace cuda;

struct Targets {
  const std::int32_t* classes;
  Index limit, ignored;
  LossReduction reduction;
  float* share;  ///< On the device: for a mean, 1 over the number of rows that count; else 1.

  /// A target out of range is reported once, and then treated as ignored.
  __device__ bool counts(Index target) const { return target != ignored && target >= 0 && target < limit; }
};

constexpr int counting_threads = 1024;

/// One block.
__global__ void __launch_bounds__(counting_threads) count_targets(Targets targets, Index rows, Fault bad_target) {
  Index count = 0;
  for (Index row = threadIdx.x; row < rows; row += counting_threads) {
    const Index target = targets.classes[row];
    count += targets.counts(target);
    if (target != targets.ignored && !targets.counts(target)) bad_target.report(target, targets.limit);
  }
  count = Team{counting_threads}.reduce(count, [](Index a, Index b) { return a + b; });
  if (targets.reduction != LossReduction::mean) count = 1;
  if (threadIdx.x == 0) *targets.share = 1 / static_cast<float>(std::max(count, Index{1}));
}

/// What the softmax sees of a logit z, and the slope of that.
struct Uncapped {
  __device__ float operator()(float z) const { return z; }
  __device__ float slope(float /*z*/) const { return 1; }
};

struct SoftCap {
  float cap, inverse;

  /// The columns that pad a row hold -inf, and must not count.
  __device__ float operator()(float z) const { return __fmul_rn(tanhf(z * inverse), z == -INFINITY ? INFINITY : cap); }
  __device__ float slope(float z) const {
    const float t = tanhf(z * inverse);
    return fmaf(-t, t, 1);
  }
};

/// Each row's term of the loss, and the `cotangent` (or 1) times its gradient, unless `dlogits` is null. A
/// row of `dlogits` may start where that row of `logits` does.
template <class Z, class T, int N, class Cap>
__global__ void __launch_bounds__(two_pass_threads, 2)
    cross_entropy_rows(TwoPass<Pack<Z, N>> passes, Targets targets, const Z* logits, Index stride, float* losses,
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
        targets_{classes.data<std::int32_t>(), limit, ignored, reduction, share_.data<float>()} {
    launch(count_targets, {1, counting_threads}, stream, targets_, classes.numel(), bad_target);
  }

  /// `logits` and `dlogits` (which may be absent) are matrices for the rows from `first` on.
  template <class Z, class T, int N, class Cap = Uncapped>
  void add(Index first, const Tensor& logits, const Buffer& dlogits, const Tensor& cotangent = {}, Cap cap = {}) const {
    const TwoPass<Pack<Z, N>> passes(logits.rows(), logits.cols() / N);
    Targets targets = targets_;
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
  Targets targets_;
};

Loss whole_loss(Stream stream, const CrossEntropy& op) {
  Loss loss(stream, op.targets, op.logits.cols(), op.ignore_index,
            fault("cross_entropy: targets holds {0}, outside [0, {1})"), op.reduction);
  const Tensor dlogits = op.logits.grad.defined() ? op.logits.grad.as_matrix() : Tensor();
  with_row_packs(op.logits.dtype(), op.logits.cols(),
                 [&]<class T, int N>() { loss.add<T, T, N>(0, op.logits.as_matrix(), dlogits, op.loss.grad); });
  return loss;
}

constexpr Index most_scratch = Index{832} << 20;

/// The rows that the scratch holds. It grows with `rows`, so that the longest batch is the one that needs most memory.
Index rows_in_scratch(Index rows, Index row_bytes) {
  const Index fitting = std::max<Index>(most_scratch / row_bytes, 1);
  return std::min(rows, fitting < 256 ? fitting : fitting / 128 * 128);
}

/// The fewest chunks that fit, evenly sized and in whole GEMM tiles.
Index rows_per_chunk(Index rows, Index room) {
  return rows > room ? std::min(round_up(ceil_div(rows, ceil_div(rows, room)), 128), room) : rows;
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

}  // namespace

void CrossEntropy::cuda(Stream stream) { whole_loss(stream, *this).write(loss); }

void CrossEntropy::cuda_vjp(Stream stream) { whole_loss(stream, *this); }

// The logits stay in fp32: at a few hundred, bf16 is spaced by 1 or 2, which moves the gradients by 3 to 6%. Their
// gradient, in x's dtype, overwrites them, which leaves room for larger chunks than a buffer of its own would.
void LinearCrossEntropy::cuda(Stream stream) {
  constexpr int pack = pack_size<float>;
  const Index rows = x.rows(), classes = weight.size(0), padded = round_up(classes, pack);
  const Index stride = round_up(classes, 64), room = rows_in_scratch(rows, stride * size_of(DType::fp32));
  const Index chunk = rows_per_chunk(rows, room);
  const TensorOptions fp32 = x.options(DType::fp32);
  if (x.wants_grad()) dx = empty(x.shape(), fp32);
  if (weight.wants_grad()) dweight = rows > 0 ? empty(weight.shape(), fp32) : zeros(weight.shape(), fp32);

  const Loss total(stream, targets, classes, ignore_index,
                   fault("linear_cross_entropy: targets holds {0}, outside [0, {1})"));
  const Tensor scratch = empty({room, stride}, fp32);
  const Shape dz_strides{stride * size_of(DType::fp32) / size_of(x.dtype()), 1};
  for (Index first = 0; first < rows; first += chunk) {
    const Index count = std::min(chunk, rows - first);
    const Tensor inputs = x.as_matrix().narrowed(0, first, count), z = scratch.view({count, padded}, {stride, 1});
    const Tensor dz = dx.defined() || dweight.defined() ? z.reinterpreted(x.dtype(), z.shape(), dz_strides) : Tensor();
    gemm(stream, z.narrowed(1, 0, classes), inputs, weight.transposed());
    if (padded > classes) fill(z.narrowed(1, classes, padded - classes), -HUGE_VAL);
    with_float(x.dtype(), [&]<class T>() {
      if (!logit_cap) return total.add<float, T, pack>(first, z, dz);
      total.add<float, T, pack>(first, z, dz, {},
                                SoftCap{static_cast<float>(*logit_cap), static_cast<float>(1 / *logit_cap)});
    });
    if (dx.defined()) gemm(stream, dx.as_matrix().narrowed(0, first, count), dz.narrowed(1, 0, classes), weight);
    if (!dweight.defined()) continue;
    gemm(stream, dweight, dz.narrowed(1, 0, classes).transposed(), counted_rows(first, count),
         {.accumulate = first > 0});
  }
  total.write(loss);
}

void LinearCrossEntropy::cuda_vjp(Stream stream) {
  scale_into(stream, x.grad, dx, loss.grad);
  scale_into(stream, weight.grad, dweight, loss.grad);
}

}  // namespace pb::ops
