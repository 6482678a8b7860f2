// One pass each way, in strips of the matrix [B T, HV K]. A pack lies within one head.
#include <pullback/ops/kda_gate.h>
#include <pullback/backends/cuda/kda/kda_gate.cuh>
#include <pullback/backends/cuda/kit/occupancy.cuh>
#include <pullback/backends/cuda/kit/strips.cuh>

namespace pb::ops {
namespace {

using namespace cuda;

/// Blocks on a multiprocessor, and the rows that a thread loads before it computes.
constexpr int resident = 3, batch = 4;

template <class T>
struct Problem {
  Strips strips;
  Index cols, head_size;
  const T* x;
  const float *a_log, *dt_bias;
  float lower_bound;
};

template <class T, int N, bool Bounded>
__global__ void __launch_bounds__(Strips::threads, resident) gate_forward(Problem<T> p, float* g) {
  const Index column = p.strips.pack() * N, end = p.strips.end_row();
  const GateCurve<Bounded> curve{expf(p.a_log[column / p.head_size]), p.lower_bound};
  const auto bias = Pack<float, N>::load(p.dt_bias + column);
  for (Index first = p.strips.first_row(); first < end; first += 2 * batch) {
    Pack<T, N> x[2 * batch];
#pragma unroll
    for (int r = 0; r < 2 * batch; ++r) x[r] = Pack<T, N>::load(p.x + std::min(first + r, end - 1) * p.cols + column);
#pragma unroll
    for (int r = 0; r < 2 * batch; ++r) {
      const auto result = make_pack<float, N>([&](int i) { return curve(x[r][i] + bias[i]); });
      if (first + r < end) result.store(g + (first + r) * p.cols + column);
    }
  }
}

template <class T, int N, bool Bounded>
__global__ void __launch_bounds__(Strips::threads, blocks_to_fit(resident, 2))
    gate_backward(Problem<T> p, const float* cotangents, T* dx, float* dlogs, float* dbiases) {
  const Index column = p.strips.pack() * N, end = p.strips.end_row();
  const GateCurve<Bounded> curve{expf(p.a_log[column / p.head_size]), p.lower_bound};
  const auto bias = Pack<float, N>::load(p.dt_bias + column);
  float dlog = 0, dbias[N] = {};
  for (Index first = p.strips.first_row(); first < end; first += batch) {
    Pack<T, N> x[batch];
    Pack<float, N> dg[batch];
#pragma unroll
    for (int r = 0; r < batch; ++r) {
      const Index at = std::min(first + r, end - 1) * p.cols + column;
      x[r] = Pack<T, N>::load(p.x + at);
      dg[r] = Pack<float, N>::load(cotangents + at);
    }
#pragma unroll
    for (int r = 0; r < batch; ++r) {
      const bool live = first + r < end;
      float dz[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const auto gradients = curve.pull_back(x[r][i] + bias[i], dg[r][i]);
        dz[i] = gradients.z;
        dlog += live ? gradients.a_log : 0;
        dbias[i] += live ? dz[i] : 0;
      }
      if (dx && live) make_pack<T, N>([&](int i) { return dz[i]; }).store(dx + (first + r) * p.cols + column);
    }
  }
  p.strips.store_sum(dlog, dlogs, 0, 1);
#pragma unroll
  for (int i = 0; i < N; ++i) p.strips.store_sum(dbias[i], dbiases, i, N);
}

template <class T, int N>
Problem<T> problem_of(const KdaGate& op) {
  const Index cols = op.dt_bias.numel();
  return {Strips(op.x.size(0) * op.x.size(1), cols / N, resident),
          cols,
          op.x.cols(),
          op.x.data<T>(),
          op.A_log.data<float>(),
          op.dt_bias.data<float>(),
          static_cast<float>(op.lower_bound.value_or(0))};
}

}  // namespace

void KdaGate::cuda(Stream stream) {
  with_strip_pack(x.dtype(), x.cols(), [&]<class T, int N>() {
    const Problem<T> p = problem_of<T, N>(*this);
    launch(lower_bound ? gate_forward<T, N, true> : gate_forward<T, N, false>, p.strips.grid(), stream, p,
           g.data<float>());
  });
}

void KdaGate::cuda_vjp(Stream stream) {
  with_strip_pack(x.dtype(), x.cols(), [&]<class T, int N>() {
    const Problem<T> p = problem_of<T, N>(*this);
    const PartialSums dlogs(A_log.grad, {p.strips.bands(), A_log.numel(), x.cols() / N}, {0, 2});
    const PartialSums dbiases = p.strips.partials_for(dt_bias.grad);
    launch(lower_bound ? gate_backward<T, N, true> : gate_backward<T, N, false>, p.strips.grid(), stream, p,
           g.grad.data<float>(), x.grad.data<T>(), dlogs.data(), dbiases.data());
    dlogs.add_up(stream);
    dbiases.add_up(stream);
  });
}

}  // namespace pb::ops
