// One kernel reduces the middle axis of [outer, length, inner], whatever the sizes and the operation. Where the
// outputs are too few to fill the GPU, the axis is cut into pieces, and the same kernel reduces their results.
#include <pullback/backends/cuda/kit/sum.h>
#include <pullback/ops/statistics.h>
#include <pullback/backends/cuda/kit/team.cuh>
#include <pullback/backends/cuda/map.cuh>

#include <limits>

namespace pb::cuda {
namespace {

using ops::Reduction;

/// Results in their accumulator's type A, or rounded to bf16.
template <class A>
struct Results {
  explicit Results(const Buffer& y) : data(y.address()), rounded(y.dtype() == DType::bf16) {}

  __device__ void set(Index at, A value) const {
    if (rounded) {
      static_cast<BFloat16*>(data)[at] = convert<BFloat16>(value);
    } else {
      static_cast<A*>(data)[at] = value;
    }
  }

  void* data;
  bool rounded;
};

template <class A>
struct Adder {
  using State = A;
  Results<A> y;
  A divisor;

  __device__ static A identity() { return 0; }
  __device__ static A lift(A value, Index /*position*/) { return value; }
  __device__ static A combine(A a, A b) { return a + b; }
  __device__ void finish(Index at, A total) const { y.set(at, total / divisor); }
};

/// Finds the greatest element. For the least, it reverses the order of the values on the way in and out.
template <class A>
struct Chooser {
  struct State {
    A value;
    Index position;
  };
  Results<A> y;
  Index* index;
  bool greatest;

  __device__ A ordered(A value) const {
    if constexpr (std::is_integral_v<A>) {
      return greatest ? value : ~value;  // the lowest integer has no negative
    } else {
      return greatest ? value : -value;
    }
  }
  __device__ static State identity() {
    using Limits = std::numeric_limits<A>;
    return {Limits::has_infinity ? -Limits::infinity() : Limits::lowest(), INT64_MAX};
  }
  __device__ State lift(A value, Index position) const { return {ordered(value), position}; }
  __device__ static State lift(State chosen, Index /*position*/) { return chosen; }
  __device__ static State combine(State a, State b) {
    const bool a_reaches = a.value >= b.value || a.value != a.value,
               b_reaches = b.value >= a.value || b.value != b.value;
    return (a_reaches == b_reaches ? a.position < b.position : a_reaches) ? a : b;
  }
  __device__ void finish(Index at, State chosen) const {
    y.set(at, ordered(chosen.value));
    index[at] = chosen.position;
  }
};

/// Means and variances in one pass, by Chan's form of Welford's algorithm, in which nothing cancels.
struct Welford {
  struct alignas(16) State {
    float count, mean, squares, unused;
  };
  float* mean;
  Results<float> variance;
  float divisor;
  State* states = nullptr;  ///< If given, the results go here, to be reduced further.

  __device__ static State identity() { return {0, 0, 0, 0}; }
  __device__ static State lift(float value, Index /*position*/) { return {1, value, value - value, 0}; }  // inf: NaN
  __device__ static State lift(State state, Index /*position*/) { return state; }
  __device__ static State combine(State a, State b) {
    const float count = a.count + b.count, gap = b.mean - a.mean;
    const float step = a.count == 0 ? gap : gap * __fdividef(b.count, count);
    return {count, a.mean + step, a.squares + b.squares + gap * a.count * step, 0};
  }
  __device__ void finish(Index at, State state) const {
    if (states) {
      states[at] = state;
      return;
    }
    if (mean) mean[at] = state.mean;
    variance.set(at, state.squares / divisor);
  }
};

/// Keeps the greatest element so far, and the sum of the exponentials relative to it.
struct LogAdder {
  struct State {
    float top, total;
  };
  Results<float> y;

  __device__ static State identity() { return {-INFINITY, 0}; }
  __device__ static State lift(float value, Index /*position*/) { return {value, 1}; }
  __device__ static State lift(State state, Index /*position*/) { return state; }
  __device__ static State combine(State a, State b) {
    const State high = a.top < b.top ? b : a, low = a.top < b.top ? a : b;
    return {high.top, high.total + low.total * (low.top == high.top ? 1 : expf(low.top - high.top))};
  }
  __device__ void finish(Index at, State state) const { y.set(at, state.top + logf(state.total)); }
};

struct IntegerMultiplier {
  using State = Index;
  Results<Index> y;

  __device__ static Index identity() { return 1; }
  __device__ static Index lift(Index value, Index /*position*/) { return value; }
  __device__ static Index combine(Index a, Index b) { return a * b; }
  __device__ void finish(Index at, Index total) const { y.set(at, total); }
};

/// fraction 2^exponent, times so many zeros. No order of the factors overflows it, and any one can be divided out.
struct alignas(16) Product {
  float fraction, exponent, zeros;

  __device__ static Product of(float x) {
    if (x == 0) return {copysignf(1, x), 0, 1};
    int exponent = 0;
    const float fraction = frexpf(x, &exponent);
    return {fraction, static_cast<float>(exponent), 0};
  }
  __device__ float value() const {
    return zeros > 0 ? 0 * fraction : ldexpf(fraction, static_cast<int>(fminf(fmaxf(exponent, -300), 300)));
  }
};

struct Multiplier {
  using State = Product;
  Results<float> y;
  Product* whole = nullptr;  ///< If given, the results go here.

  __device__ static Product identity() { return {1, 0, 0}; }
  __device__ static Product lift(float value, Index /*position*/) { return Product::of(value); }
  __device__ static Product lift(Product state, Index /*position*/) { return state; }
  __device__ static Product combine(Product a, Product b) {
    const Product both = Product::of(a.fraction * b.fraction);
    return {both.fraction, a.exponent + b.exponent + both.exponent, a.zeros + b.zeros};
  }
  __device__ void finish(Index at, Product state) const {
    if (!whole) return y.set(at, state.value());
    whole[at] = state;
  }
};

/// The cotangent times the product of all factors but x.
struct ProductGradient {
  __device__ float operator()(float cotangent, float x, float fraction, float exponent, float zeros) const {
    const Product own = Product::of(x);
    return cotangent * Product{fraction / own.fraction, exponent - own.exponent, zeros - own.zeros}.value();
  }
};

constexpr int block_threads = 256, loads_in_flight = 4;

/// The input as packs, [outer, steps, columns]. A tile of `width` x `depth` threads takes `width` columns of a piece.
struct Tiling {
  Tiling(Index outer, Index length, Index inner, int pack)
      : outer(outer), fold(inner == 1), steps(fold ? length / pack : length), columns(fold ? 1 : inner / pack) {
    const auto threads_for = [](Index items, Index most) { return Team::for_row(items, 1, most).size; };
    // A small input, such as partial sums, is bound by latency. Tiles one sector wide issue all their loads at once.
    const bool small = steps <= loads_in_flight * block_threads / 2 && outer * columns < 8 * sm_count();
    const int least_width = threads_for(columns, pack == 1 ? 32 : small ? 2 : 8);
    depth = threads_for(ceil_div(steps, loads_in_flight), block_threads / least_width);
    width = threads_for(columns, std::min(32, block_threads / depth));
    strips = ceil_div(columns, width);
    // Enough pieces to fill the GPU, if each thread still gets 16 steps. More than 1,024 would cost a sum accuracy.
    const Index filling = Index{sm_count()} * 2048 / (outer * strips * width * depth);
    pieces = std::max({std::min(filling, steps / (16 * depth)), ceil_div(steps, 1024 * depth), Index{1}});
    piece = round_up(ceil_div(steps, pieces), depth);
  }

  Index outer;
  bool fold;  ///< Packs lie along the reduced axis, so their elements are combined too.
  Index steps, columns, strips, pieces, piece;
  int width, depth;
};

/// Combines the values in each column of a tile, for the threads of its first row.
template <class Reducer, class State>
__device__ State over_depth(State value, int width, int tile) {
  for (int distance = width; distance < std::min(tile, 32); distance *= 2)
    value = Reducer::combine(value, shuffle_xor(value, distance));
  if (tile <= 32) return value;
  __shared__ State of_thread[block_threads];
  __syncthreads();  // an earlier call may still be reading
  of_thread[threadIdx.x] = value;
  __syncthreads();
  if ((threadIdx.x & (tile - 1)) < width) {
    for (int other = 32; other < tile; other += 32) value = Reducer::combine(value, of_thread[threadIdx.x + other]);
  }
  return value;
}

/// Writes [outer, pieces, inner] to `partial` if there is one, else the results.
template <class Reducer, class T, int N>
__global__ void __launch_bounds__(block_threads)
    reduce_pieces(const T* x, Tiling t, Reducer reducer, typename Reducer::State* partial) {
  const Team tile{t.width * t.depth};
  const int level = tile.rank() / t.width;
  const Index part = tile.index() / t.strips, column = tile.index() % t.strips * t.width + tile.rank() % t.width;
  const bool live = part < t.outer * t.pieces && column < t.columns;
  const Index first = part % t.pieces * t.piece, last = live ? std::min(first + t.piece, t.steps) : 0;
  x += (part / t.pieces * t.steps * t.columns + column) * N;

  typename Reducer::State states[N];
#pragma unroll
  for (auto& state : states) state = Reducer::identity();
  for (Index batch = first + level; batch < last; batch += loads_in_flight * t.depth) {
    Pack<T, N> packs[loads_in_flight];
#pragma unroll
    for (int k = 0; k < loads_in_flight; ++k) {
      const Index step = batch + k * t.depth;
      if (step < last) packs[k] = Pack<T, N>::load(x + step * t.columns * N);
    }
#pragma unroll
    for (int k = 0; k < loads_in_flight; ++k) {
      const Index step = batch + k * t.depth;
      if (step >= last) break;
#pragma unroll
      for (int i = 0; i < N; ++i)
        states[i] = Reducer::combine(states[i], reducer.lift(packs[k][i], t.fold ? step * N + i : step));
    }
  }

  if (t.fold) {
#pragma unroll
    for (int i = 1; i < N; ++i) states[0] = Reducer::combine(states[0], states[i]);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (t.fold && i > 0) break;
    const auto state = over_depth<Reducer>(states[i], t.width, tile.size);
    const Index at = t.fold ? part : (part * t.columns + column) * N + i;
    if (!live || level > 0) continue;
    if (partial) {
      partial[at] = state;
    } else {
      reducer.finish(at, state);
    }
  }
}

template <int N, class Reducer, class T>
void reduce_packs(Stream stream, const Reducer& reducer, const T* x, Index outer, Index length, Index inner) {
  using State = typename Reducer::State;
  const Tiling t(outer, length, inner, N);
  const Grid grid = Team{t.width * t.depth}.grid(outer * t.pieces * t.strips, block_threads);
  if (t.pieces == 1) return launch(reduce_pieces<Reducer, T, N>, grid, stream, x, t, reducer, nullptr);
  const Tensor workspace = empty({outer, t.pieces, inner, sizeof(State)}, {DType::uint8, Device::cuda});
  auto* partial = static_cast<State*>(workspace.address());
  launch(reduce_pieces<Reducer, T, N>, grid, stream, x, t, reducer, partial);
  reduce_packs<1>(stream, reducer, partial, outer, t.pieces, inner);
}

template <class Reducer>
void reduce_floats(Stream stream, const Reducer& reducer, const Tensor& x, const Reduction& r) {
  with_row_packs(x.dtype(), r.inner == 1 ? r.length : r.inner,
                 [&]<class T, int N>() { reduce_packs<N>(stream, reducer, x.data<T>(), r.outer, r.length, r.inner); });
}

/// x as a dense [outer, length, inner] of `dtype`.
Tensor arranged_as(DType dtype, const Tensor& x, const Reduction& r) {
  const Tensor view = r.arranged(x);
  return dtype == x.dtype() ? view.dense() : view.copy(x.options(dtype));
}

void multiply_floats(Stream stream, const Buffer& y, Product* whole, const Tensor& x, const Reduction& r) {
  const Tensor factors = arranged_as(x.dtype(), x, r);
  with_float(x.dtype(), [&]<class T>() {
    reduce_packs<1>(stream, Multiplier{Results<float>(y), whole}, factors.data<T>(), r.outer, r.length, r.inner);
  });
}

/// Copies between each result and the element of [outer, length, inner] that its index names.
template <class T>
__global__ void copy_chosen(const T* from, T* to, const Index* index, Reduction r, bool to_results, Fault bad_index) {
  const Index result = thread_index();
  if (result >= r.outer * r.inner) return;
  const Index position = index[result];
  if (position < 0 || position >= r.length) return bad_index.report(position, r.length);
  const Index element = (result / r.inner * r.length + position) * r.inner + result % r.inner;
  to[to_results ? result : element] = from[to_results ? element : result];
}

void move_chosen(Stream stream, const Buffer& to, const Tensor& from, const Tensor& index, const Reduction& r,
                 bool to_results, bool greatest) {
  const char* message = greatest ? "max: index holds {0}, outside [0, {1})" : "min: index holds {0}, outside [0, {1})";
  backend(Device::cuda).fill(to, 0);
  with_type<float, BFloat16, Index>(to.dtype(), [&]<class T>() {
    launch(copy_chosen<T>, per_item(index.numel()), stream, from.data<T>(), to.data<T>(), index.data<Index>(), r,
           to_results, fault(message));
  });
}

}  // namespace

void sum_into(Stream stream, const Buffer& y, const Tensor& x, const Reduction& r, Index divisor) {
  if (y.numel() == 0) return;
  const Tensor terms = arranged_as(is_float(x.dtype()) ? x.dtype() : y.dtype(), x, r);
  if (is_float(terms.dtype())) {
    reduce_floats(stream, Adder<float>{Results<float>(y), static_cast<float>(divisor)}, terms, r);
  } else {
    reduce_packs<1>(stream, Adder<Index>{Results<Index>(y), divisor}, terms.data<Index>(), r.outer, r.length, r.inner);
  }
}

void moments_into(Stream stream, const Buffer& mean, const Buffer& variance, const Tensor& x, const Reduction& r,
                  double divisor, Index batches) {
  if (variance.numel() == 0) return;
  const Welford last{mean.data<float>(), Results<float>(variance), static_cast<float>(divisor)};
  if (batches == 1) return reduce_floats(stream, last, x, r);
  const Tensor workspace = empty({batches, variance.numel(), sizeof(Welford::State)}, x.options(DType::uint8));
  Welford first = last;
  first.states = static_cast<Welford::State*>(workspace.address());
  Reduction each = r;
  each.outer *= batches;
  reduce_floats(stream, first, x, each);
  reduce_packs<1>(stream, last, first.states, 1, batches, variance.numel());
}

PartialSums::PartialSums(const Buffer& gradient, const Shape& shape, const Shape& axes)
    : gradient_(gradient), parts_(gradient.defined() ? empty(shape, gradient.options()) : Tensor()), axes_(axes) {}

void PartialSums::add_up(Stream stream) const {
  if (parts_.defined()) sum_into(stream, gradient_, parts_, Reduction(parts_.shape(), axes_));
}

}  // namespace pb::cuda

namespace pb::ops {

using namespace cuda;

void Sum::cuda(Stream stream) { sum_into(stream, y, x, Reduction(x.shape(), axes)); }

void SumTo::cuda(Stream stream) { sum_into(stream, y, x, Reduction::onto(x.shape(), shape)); }

void Mean::cuda(Stream stream) {
  const Reduction r(x.shape(), axes);
  sum_into(stream, y, x, r, r.length);
}

void Var::cuda(Stream stream) {
  const Reduction r(x.shape(), axes);
  moments_into(stream, {}, y, arranged_as(x.dtype(), x, r), r, divisor());
}

void Logsumexp::cuda(Stream stream) {
  if (y.numel() == 0) return;
  const Reduction r(x.shape(), axes);
  const Tensor terms = arranged_as(x.dtype(), x, r);
  with_float(x.dtype(), [&]<class T>() {
    reduce_packs<1>(stream, LogAdder{Results<float>(y)}, terms.data<T>(), r.outer, r.length, r.inner);
  });
}

void Prod::cuda(Stream stream) {
  if (y.numel() == 0) return;
  const Reduction r(x.shape(), axes);
  if (is_float(x.dtype())) return multiply_floats(stream, y, nullptr, x, r);
  const Tensor factors = arranged_as(DType::int64, x, r);
  reduce_packs<1>(stream, IntegerMultiplier{Results<Index>(y)}, factors.data<Index>(), r.outer, r.length, r.inner);
}

void Prod::cuda_vjp(Stream stream) {
  if (x.numel() == 0) return;
  const Reduction r(x.shape(), axes);
  const Tensor cotangent = y.grad.reshaped(r.result(true));
  const Buffer products = empty({cotangent.numel(), sizeof(Product) / sizeof(float)}, x.options(DType::fp32));
  multiply_floats(stream, products, static_cast<Product*>(products.address()), x, r);
  const auto member = [&](Index i) { return products.narrowed(1, i, 1).reshaped(cotangent.shape()); };
  with_float(x.dtype(), [&]<class T>() {
    map<T>(stream, x.grad, ProductGradient{}, Source<T>{cotangent}, Source<T>{x}, Source<float>{member(0)},
           Source<float>{member(1)}, Source<float>{member(2)});
  });
}

template <bool Greatest>
void Extremum<Greatest>::cuda(Stream stream) {
  if (y.numel() == 0) return;
  const Reduction r(x.shape(), axes);
  const Tensor values = arranged_as(is_float(x.dtype()) ? x.dtype() : DType::int64, x, r);
  const Buffer extremes = values.dtype() == y.dtype() ? Tensor(y) : empty(y.shape(), values.options());
  if (index.given()) {
    move_chosen(stream, extremes, values, index, r, true, Greatest);
  } else if (is_float(values.dtype())) {
    reduce_floats(stream, Chooser<float>{Results<float>(extremes), index.data<Index>(), Greatest}, values, r);
  } else {
    reduce_packs<1>(stream, Chooser<Index>{Results<Index>(extremes), index.data<Index>(), Greatest},
                    values.data<Index>(), r.outer, r.length, r.inner);
  }
  if (!extremes.is(y)) backend(Device::cuda).copy(y, extremes);
}

template <bool Greatest>
void Extremum<Greatest>::cuda_vjp(Stream stream) {
  const Reduction r(x.shape(), axes);
  const Tensor arranged = r.arranged(x.grad);
  const Buffer dx = arranged.is_dense() ? arranged : empty(arranged.shape(), arranged.options());
  move_chosen(stream, dx, y.grad, index, r, false, Greatest);
  if (!dx.is(arranged)) assign(arranged, dx);
}

template void Extremum<true>::cuda(Stream);
template void Extremum<false>::cuda(Stream);
template void Extremum<true>::cuda_vjp(Stream);
template void Extremum<false>::cuda_vjp(Stream);

}  // namespace pb::ops
