// What `ttt` does to its three matrices between products. A block takes a strip of 32 columns of one matrix, so column
// norms stay inside a block. A sum over a whole matrix is left as one part for each strip, for the next kernel to add.
#pragma once

#include <pullback/ops/ttt.h>

#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/reduce.cuh>

namespace pb::cuda::fast_weights {

inline constexpr float update_eps = ops::Ttt::update_eps, column_eps = ops::Ttt::column_eps;
inline constexpr int strip_warps = 8, strip_threads = 32 * strip_warps;
/// To a processor, so that the 384 strips of 16 heads of 256 run at once.
inline constexpr int strip_blocks = 3;

/// W0, W1 and W2 of every batch row, or tensors of their shapes. An absent one has null data.
template <class T>
struct Matrices {
  struct Batch {
    T* data;
    Index batch_stride;
    int row_stride;
  } w0, w1, w2;
};

struct Strips {
  Index batch;
  int d, dh, per_matrix = (std::max(d, dh) + 31) / 32;

  Grid grid() const { return {batch * 3 * per_matrix, strip_threads}; }
};

/// A thread's share of its block's strip: one column, and every `strip_warps`-th row.
class Strip {
 public:
  template <class T>
  struct Column {
    T* top;
    int stride;
    __device__ T& operator[](int row) const { return top[Index{row} * stride]; }
  };

  __device__ explicit Strip(Strips strips) : count_(strips.per_matrix) {
    batch_ = blockIdx.x / count_ / 3;
    matrix_ = blockIdx.x / count_ % 3;
    column_ = blockIdx.x % count_ * 32 + threadIdx.x % 32;
    const bool inside = column_ < (matrix_ == 1 ? strips.d : strips.dh);
    rows_ = !inside ? 0 : matrix_ == 1 ? strips.dh : strips.d;
  }

  __device__ bool has_column() const { return rows_ > 0; }

  template <class T>
  __device__ Column<T> of(const Matrices<T>& all) const {
    const auto one = matrix_ == 0 ? all.w0 : matrix_ == 1 ? all.w1 : all.w2;
    return {one.data != nullptr ? one.data + batch_ * one.batch_stride + column_ : nullptr, one.row_stride};
  }

  /// Calls `use(row, load(row))` for each row. Loads go in batches, since none could pass a store that `use` makes.
  template <class Load, class Use>
  __device__ void sweep(Load load, Use use) const {
    constexpr int depth = sizeof(load(0)) > sizeof(float) ? 4 : 8;
    for (int first = threadIdx.x / 32; first < rows_; first += depth * strip_warps) {
      decltype(load(first)) values[depth];
#pragma unroll  // with no branch, which would make each load wait for the last
      for (int i = 0; i < depth; ++i)
        values[i] = load(first + i * strip_warps < rows_ ? first + i * strip_warps : first);
#pragma unroll
      for (int i = 0; i < depth; ++i) {
        if (first + i * strip_warps < rows_) use(first + i * strip_warps, values[i]);
      }
    }
  }

  __device__ static float column_sum(float part) {
    __shared__ float parts[strip_warps][32];
    __syncthreads();  // an earlier call may still be reading
    parts[threadIdx.x / 32][threadIdx.x % 32] = part;
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < strip_warps; ++warp) sum += parts[warp][threadIdx.x % 32];
    return sum;
  }

  __device__ static void leave_sum(float* sums, float part) {
    const float sum = block_reduce<Sum>(part);
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
  }
  /// Of what the blocks of this matrix left.
  __device__ float matrix_sum(const float* sums) const {
    const float* first = sums + blockIdx.x / count_ * count_;
    float sum = 0;
    for (unsigned i = threadIdx.x % 32; i < count_; i += 32) sum += first[i];
    return warp_reduce<Sum>(sum);
  }

 private:
  unsigned count_, batch_, matrix_;
  int column_, rows_;
};

/// X, the step that an update adds to W: `direction` over its norm; or `direction` itself, if `squares` is null.
struct Step {
  Matrices<float> direction;
  const float* squares;

  __device__ float scale(const Strip& strip) const {
    return squares != nullptr ? 1 / (sqrtf(strip.matrix_sum(squares)) + update_eps) : 1;
  }
};

template <int N>
struct Floats {
  float items[N];
};

/// Makes the first state, and the targets that are not absent.
template <class T>
__global__ void __launch_bounds__(strip_threads, strip_blocks)
    load_weights(Strips strips, Matrices<T> weights, Matrices<float> state, Matrices<T> operands,
                 Matrices<float> targets) {
  const Strip strip(strips);
  const auto w = strip.of(weights), narrow = strip.of(operands);
  const auto wide = strip.of(state), target = strip.of(targets);
  float squares = 0;
  strip.sweep([&](int row) { return convert<float>(w[row]); },
              [&](int row, float value) {
                wide[row] = value;
                narrow[row] = convert<T>(value);
                squares += value * value;
              });
  squares = Strip::column_sum(squares);
  if (target.top != nullptr && strip.has_column() && threadIdx.x < 32) target[0] = sqrtf(squares);
}

/// Copies or adds, where both matrices are present.
template <class To, class From>
__global__ void __launch_bounds__(strip_threads, strip_blocks)
    transfer(Strips strips, Matrices<To> targets, Matrices<From> sources, bool add) {
  const Strip strip(strips);
  const auto to = strip.of(targets);
  const auto from = strip.of(sources);
  if (to.top == nullptr || from.top == nullptr) return;
  strip.sweep([&](int row) { return convert<float>(from[row]) + (add ? convert<float>(to[row]) : -0.0F); },
              [&](int row, float value) { to[row] = convert<To>(value); });
}

static __global__ void __launch_bounds__(strip_threads, strip_blocks)
    sum_products(Strips strips, Matrices<float> left, Matrices<float> right, float* sums) {
  const Strip strip(strips);
  const auto a = strip.of(left), b = strip.of(right);
  float sum = 0;
  strip.sweep([&](int row) { return a[row] * b[row]; }, [&](int /*row*/, float product) { sum += product; });
  Strip::leave_sum(sums, sum);
}

/// The next state, which may overwrite this one: Y = W + X, with its columns scaled to the targets.
template <class T>
__global__ void __launch_bounds__(strip_threads, strip_blocks)
    take_step(Strips strips, Matrices<float> state, Step step, Matrices<float> targets, Matrices<float> next,
              Matrices<T> operands) {
  const Strip strip(strips);
  const auto w = strip.of(state), u = strip.of(step.direction), wide = strip.of(next);
  const auto narrow = strip.of(operands);
  const float scale = step.scale(strip), target = strip.has_column() ? strip.of(targets)[0] : 0;
  const auto load = [&](int row) { return w[row] + scale * u[row]; };
  float squares = 0;
  strip.sweep(load, [&](int /*row*/, float y) { squares += y * y; });
  const float factor = target / (sqrtf(Strip::column_sum(squares)) + column_eps);
  strip.sweep(load, [&](int row, float y) {
    wide[row] = y * factor;
    narrow[row] = convert<T>(y * factor);
  });
}

/// Takes the gradient of the next state to dY, adds that to the gradient of this state, and sums dY times the step's
/// direction.
static __global__ void __launch_bounds__(strip_threads, strip_blocks)
    take_step_vjp(Strips strips, Matrices<float> state, Step step, Matrices<float> targets, Matrices<float> d_next,
                  Matrices<float> d_state, float* sums) {
  const Strip strip(strips);
  const auto w = strip.of(state), u = strip.of(step.direction), g = strip.of(d_next), dw = strip.of(d_state);
  const float scale = step.scale(strip), target = strip.has_column() ? strip.of(targets)[0] : 0;
  float squares = 0, along = 0;
  strip.sweep([&](int row) { return Floats<2>{w[row] + scale * u[row], g[row]}; },
              [&](int /*row*/, const Floats<2>& loaded) {
                const auto [y, gradient] = loaded.items;
                squares += y * y;
                along += y * gradient;
              });
  const float norm = sqrtf(Strip::column_sum(squares)), factor = target / (norm + column_eps);
  along = Strip::column_sum(along);
  const float radial = norm > 0 ? along / (norm + column_eps) / norm : 0;
  float sum = 0;
  strip.sweep([&](int row) { return Floats<3>{g[row] - radial * (w[row] + scale * u[row]), u[row], dw[row]}; },
              [&](int row, const Floats<3>& loaded) {
                const auto [across, direction, so_far] = loaded.items;
                g[row] = factor * across;
                dw[row] = so_far + factor * across;
                sum += factor * across * direction;
              });
  Strip::leave_sum(sums, sum);
}

/// dU, from the gradient of U / (|U| + eps) and the sums of that times U. Also copies W, to lie next to dU.
template <class T>
__global__ void __launch_bounds__(strip_threads, strip_blocks)
    normalize_vjp(Strips strips, Matrices<float> d_normalized, Step update, const float* sums, Matrices<T> d_update,
                  Matrices<T> operands, Matrices<T> copies) {
  const Strip strip(strips);
  const auto d = strip.of(d_normalized), u = strip.of(update.direction);
  const auto du = strip.of(d_update), w = strip.of(operands), copy = strip.of(copies);
  const float norm = sqrtf(strip.matrix_sum(update.squares)), scale = 1 / (norm + update_eps);
  const float along = strip.matrix_sum(sums), radial = norm > 0 ? along * scale / norm : 0;
  strip.sweep([&](int row) { return Floats<2>{scale * (d[row] - radial * u[row]), convert<float>(w[row])}; },
              [&](int row, const Floats<2>& loaded) {
                du[row] = convert<T>(loaded.items[0]);
                copy[row] = convert<T>(loaded.items[1]);
              });
}

}  // namespace pb::cuda::fast_weights
