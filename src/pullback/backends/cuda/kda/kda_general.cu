// `kda` in fp32 arithmetic, without tensor cores. With a = exp g and Q = scale q, two walks go token by token:
//
//   forwards     S = a S       r = v - S^T k     S += beta k r^T       o = S^T Q
//   backwards    dS += Q do^T      y = dS^T k     dS -= beta k y^T      dS = a dS       dv = beta y
//
// The columns of a state never meet in a walk, so blocks share them out. The other gradients are sums over columns, but
// given r, y and the states at a chunk's ends, they are independent from chunk to chunk and from row to row. A third
// kernel finds them so, and no two blocks add to one result.
#include <pullback/backends/cuda/kda/kda_general.h>
#include <pullback/backends/cuda/kit/sum.h>
#include <pullback/backends/heads.h>

#include <pullback/backends/cuda/kit/chunks.cuh>
#include <pullback/backends/cuda/kit/ptx.cuh>
#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/pack.cuh>
#include <pullback/backends/cuda/reduce.cuh>

namespace pb::cuda {
namespace {

constexpr int threads = 256;
using Quad = Pack<float, 4>;

template <class T>
struct Inputs {
  Heads<const T> q, k;
  const float* g;
  const T* beta;
  Chunks chunks;
  int heads, group;            ///< Of values, and how many of them share a head of q and k.
  int k_size, v_size, g_size;  ///< `g_size` is `k_size` or 1.
  float scale;

  /// The row of a dense [B, T, HV, ...] tensor for token `t` of a span.
  __device__ Index row(Span span, int t, int head) const {
    return (Index{span.batch} * chunks.tokens + span.first + t) * heads + head;
  }
  /// Where a head's state starts, among those of all sequences or of all slots.
  __device__ Index state(int index, int head) const { return (Index{index} * heads + head) * k_size * v_size; }
};

/// Tokens past the end of the span, and channels past `size`, are 0.
template <class T>
__device__ float read(const Heads<const T>& from, Span span, int t, int head, int channel, int size) {
  if (t >= span.count || channel >= size) return 0;
  return convert<float>(from.at(span.batch, span.first + t, head)[channel * from.channel_stride]);
}

/// What some tokens do to some rows of a state. Those past the end do nothing.
template <int Tokens, int Rows>
struct alignas(16) Keys {
  float q[Tokens][Rows], k[Tokens][Rows], a[Tokens][Rows], beta[Tokens];

  template <class T>
  __device__ void load(const Inputs<T>& in, Span span, int head, int first_row) {
    const int thread = static_cast<int>(threadIdx.x), c = thread % Rows, row = first_row + c;
#pragma unroll 8
    for (int t = thread / Rows; t < Tokens; t += threads / Rows) {
      q[t][c] = in.scale * read(in.q, span, t, head / in.group, row, in.k_size);
      k[t][c] = read(in.k, span, t, head / in.group, row, in.k_size);
      const Index decay = in.row(span, t, head) * in.g_size + std::min(row, in.g_size - 1);
      a[t][c] = t < span.count && row < in.k_size ? expf(in.g[decay]) : 1;
    }
    if (thread < Tokens) beta[thread] = thread < span.count ? convert<float>(in.beta[in.row(span, thread, head)]) : 0;
  }
};

/// What a walk leaves for the third kernel, unless these are null.
struct Trail {
  float* states;  ///< [slots, HV, V, K]: transposed, as the walk enters each chunk.
  float* tokens;  ///< [B, T, HV, V]: r or y.
};

/// Each pointer may be null.
template <class T>
struct Walk {
  Heads<const T> from;       ///< v or do
  const float* first_state;  ///< The initial state, or the cotangent of the final one.
  T* to;                     ///< o or dv
  float* last_state;
  Trail trail;
};

constexpr int column_lanes = 8, walk_columns = threads / column_lanes;

/// One thread's share of a column of the state. Its lanes take turns at four rows each, so that a load of theirs covers
/// each bank of shared memory once.
template <int Rows>
struct Column {
  static constexpr int count = Rows / column_lanes;
  float values[count];

  __device__ static int row(int i) { return (i / 4 * column_lanes + threadIdx.x % column_lanes) * 4 + i % 4; }

  __device__ static Column of(const float (&shared)[Rows]) {
    Column loaded;
#pragma unroll
    for (int i = 0; i < count; i += 4) {
      const Quad quad = Quad::load(shared + row(i));
#pragma unroll
      for (int j = 0; j < 4; ++j) loaded.values[i + j] = quad[j];
    }
    return loaded;
  }

  __device__ void load(const float* from, int stride, int rows) {
#pragma unroll
    for (int i = 0; i < count; ++i) values[i] = row(i) < rows ? from[row(i) * stride] : 0;
  }
  __device__ void store(float* to, int stride, int rows) const {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (row(i) < rows) to[row(i) * stride] = values[i];
    }
  }
  __device__ void multiply(const Column& x) {
#pragma unroll
    for (int i = 0; i < count; ++i) values[i] *= x.values[i];
  }
  __device__ void add(float factor, const Column& x) {
#pragma unroll
    for (int i = 0; i < count; ++i) values[i] += factor * x.values[i];
  }
  __device__ float dot(const Column& x) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < count; ++i) sum += values[i] * x.values[i];
    return warp_reduce<Sum, column_lanes>(sum);
  }
};

/// A block holds 32 columns of one state in registers, and brings tokens into shared memory a stage at a time.
template <class T, int Rows, bool Backward>
__global__ void __launch_bounds__(threads, 1) walk_tokens(const Inputs<T> in, const Walk<T> walk) {
  constexpr int stage = std::min(2048 / Rows, 32);
  __shared__ Keys<stage, Rows> keys;
  __shared__ float from[stage][walk_columns];

  const int thread = static_cast<int>(threadIdx.x), tiles = (in.v_size + walk_columns - 1) / walk_columns;
  const int head = blockIdx.x / tiles % in.heads, n = blockIdx.x / tiles / in.heads;
  const int first_column = blockIdx.x % tiles * walk_columns, own = thread / column_lanes, column = first_column + own;
  const int rows = column < in.v_size ? in.k_size : 0;
  const bool writes = rows > 0 && thread % column_lanes == 0;
  const Span sequence = in.chunks.sequence(n);

  Column<Rows> state{};
  if (walk.first_state) state.load(walk.first_state + in.state(n, head) + column, in.v_size, rows);
  for (int s = 0, stages = (sequence.count + stage - 1) / stage; s < stages; ++s) {
    const int before = (Backward ? stages - 1 - s : s) * stage;
    const Span span{sequence.batch, sequence.first + before, std::min(sequence.count - before, +stage),
                    sequence.slot + before / Chunks::size};
    const bool enters_chunk = s == 0 || (Backward ? before + stage : before) % Chunks::size == 0;
    if (walk.trail.states && enters_chunk) {
      state.store(walk.trail.states + in.state(span.slot, head) + column * in.k_size, 1, rows);
    }
    __syncthreads();
    keys.load(in, span, head, 0);
    for (int t = thread / walk_columns, c = thread % walk_columns; t < stage; t += threads / walk_columns) {
      from[t][c] = read(walk.from, span, t, head, first_column + c, in.v_size);
    }
    __syncthreads();

    for (int i = 0; i < span.count; ++i) {
      const int t = Backward ? span.count - 1 - i : i;
      const auto q = state.of(keys.q[t]), k = state.of(keys.k[t]), a = state.of(keys.a[t]);
      float kept, result;
      if constexpr (Backward) {
        state.add(from[t][own], q);
        kept = state.dot(k);
        result = keys.beta[t] * kept;
        state.add(-result, k);
        state.multiply(a);
      } else {
        state.multiply(a);
        kept = from[t][own] - state.dot(k);
        state.add(keys.beta[t] * kept, k);
        result = state.dot(q);
      }
      const Index at = in.row(span, t, head) * in.v_size + column;
      if (writes && walk.to) walk.to[at] = convert<T>(result);
      if (writes && walk.trail.tokens) walk.trail.tokens[at] = kept;
    }
  }
  if (walk.last_state) state.store(walk.last_state + in.state(n, head) + column, in.v_size, rows);
}

/// The gradients are dense, and each may be null.
template <class T>
struct GradientArguments {
  Trail forward, backward;
  const T* d_o;
  T *q, *k;
  float* g;
  T* beta;
};

constexpr int side = Chunks::size, own_tokens = side * side / threads, slab = 16;

struct ChunkMemory {
  Keys<side, side> keys;
  union {
    struct {
      float d_o[slab][side + 4], y[slab][side + 4], r[slab][side + 4], state[slab][side], d_state[slab][side];
    } columns;
    struct {
      float p[side][side], z[side][side];
    } pairs;
    struct {
      float onwards[side][side], before[side][side];
    } dg_terms;
  };
};

/// One thread's part in a chunk: row `c` of a tile of the state, for 16 tokens from `first`. Let S enter the chunk, dS
/// be the cotangent of the state that leaves, N = beta r, and D_ij the product of a over tokens j + 1 to i.
///
///   P_ij = do_i . N_j     qrow_i = D_0i S do_i + sum_j<i P_ij k_j D_ij
///   Z_ij = -y_i . N_j     krow_i = -D_0i S y_i + sum_j<i Z_ij k_j D_ij
///   kcol_j = sum_i>j (P_ij Q_i + beta_i Z_ij k_i) D_ij     kend_j = D_j,64 dS N_j
///
/// Horner's rule gives these sums with no quotient of decays, which would overflow.
struct ChunkSums {
  int c, first;
  float qrow[own_tokens]{}, krow[own_tokens]{}, kcol[own_tokens]{}, kend[own_tokens]{};
  float through = 0;  ///< D_0,64 S . dS
  float d_beta = 0;   ///< Of token c.

  /// Takes every sum over the columns, and leaves P and Z in shared memory.
  template <class T>
  __device__ void sum_columns(ChunkMemory& shared, const Inputs<T>& in, const GradientArguments<T>& d, Span span,
                              int head, int row) {
    auto& [d_o, y, r, state, d_state] = shared.columns;
    float p[own_tokens]{}, z[own_tokens]{};
    for (int start = 0; start < in.v_size; start += slab) {
#pragma unroll
      for (int pass = 0; pass < slab * side / threads; ++pass) {
        const int i = pass * threads + static_cast<int>(threadIdx.x), t = i / slab, v = i % slab, state_v = i / side;
        const bool in_tokens = t < span.count && start + v < in.v_size;
        const Index at = in.row(span, t, head) * in.v_size + start + v;
        d_o[v][t] = in_tokens ? convert<float>(d.d_o[at]) : 0;
        y[v][t] = in_tokens ? d.backward.tokens[at] : 0;
        r[v][t] = in_tokens ? d.forward.tokens[at] : 0;
        const bool in_state = row < in.k_size && start + state_v < in.v_size;
        const Index state_at = in.state(span.slot, head) + (start + state_v) * in.k_size + row;
        state[state_v][c] = in_state ? d.forward.states[state_at] : 0;
        d_state[state_v][c] = in_state ? d.backward.states[state_at] : 0;
      }
      __syncthreads();
#pragma unroll 2
      for (int v = 0; v < slab; ++v) {
        const float s = state[v][c], ds = d_state[v][c], r_c = r[v][c];
        through += s * ds;
        d_beta += y[v][c] * r_c;
#pragma unroll
        for (int m = 0; m < own_tokens; ++m) {
          const auto own = [&](const float* tokens) { return Quad::load(tokens + first + m / 4 * 4)[m % 4]; };
          qrow[m] += own(d_o[v]) * s;
          krow[m] -= own(y[v]) * s;
          kend[m] += own(r[v]) * ds;
          p[m] += own(d_o[v]) * r_c;
          z[m] -= own(y[v]) * r_c;
        }
      }
      __syncthreads();
    }
#pragma unroll
    for (int m = 0; m < own_tokens; ++m) {
      shared.pairs.p[first + m][c] = shared.keys.beta[c] * p[m];
      shared.pairs.z[first + m][c] = shared.keys.beta[c] * z[m];
      kend[m] *= shared.keys.beta[first + m];
    }
    __syncthreads();
  }

  __device__ void sum_tokens(const ChunkMemory& shared) {
    const auto& [q, k, a, beta] = shared.keys;
    const auto& [p, z] = shared.pairs;
    for (int j = 0; j < first + own_tokens; ++j) {
      const float a_j = a[j][c], k_j = k[j][c];
#pragma unroll
      for (int m = 0; m < own_tokens; ++m) {
        if (j > first + m) continue;
        qrow[m] = a_j * qrow[m] + (j < first + m ? p[first + m][j] * k_j : 0);
        krow[m] = a_j * krow[m] + (j < first + m ? z[first + m][j] * k_j : 0);
      }
    }
    for (int i = side - 1; i > first; --i) {
      const float a_i = a[i][c], q_i = q[i][c], k_i = beta[i] * k[i][c];
#pragma unroll
      for (int m = 0; m < own_tokens; ++m) {
        if (i <= first + m) continue;
        kcol[m] = a_i * (kcol[m] + p[i][first + m] * q_i + z[i][first + m] * k_i);
        kend[m] *= a_i;
      }
    }
    for (int t = 0; t < side; ++t) through *= a[t][c];
  }

  /// dg_t = through + sum_i>=t (Q qrow + k (beta krow - kcol))_i + sum_j<t (k kend)_j. Every term has passed a decay,
  /// so a tiny dg is not the difference of large sums.
  __device__ void find_dg(ChunkMemory& shared, float (&dg)[own_tokens]) const {
    const auto& [q, k, a, beta] = shared.keys;
    auto& [onwards, before] = shared.dg_terms;
    __syncthreads();
#pragma unroll
    for (int m = 0, t = first; m < own_tokens; ++m, ++t) {
      onwards[t][c] = q[t][c] * qrow[m] + k[t][c] * (beta[t] * krow[m] - kcol[m]);
      before[t][c] = k[t][c] * kend[m];
    }
    __syncthreads();
    float later = 0, earlier = through;
    for (int t = first + own_tokens; t < side; ++t) later += onwards[t][c];
    for (int t = 0; t < first; ++t) earlier += before[t][c];
#pragma unroll
    for (int m = own_tokens - 1; m >= 0; --m) dg[m] = later += onwards[first + m][c];
#pragma unroll
    for (int m = 0; m < own_tokens; ++m) dg[m] += earlier, earlier += before[first + m][c];
  }
};

/// A block takes 64 rows of the state in one chunk, for all the value heads that share a head of q and k.
template <class T>
__global__ void __launch_bounds__(threads, 1) find_gradients(const Inputs<T> in, const GradientArguments<T> d) {
  auto& shared = ptx::shared_memory<ChunkMemory>();
  const int tiles = (in.k_size + side - 1) / side, key_heads = in.heads / in.group;
  const int first_row = blockIdx.x % tiles * side, key_head = blockIdx.x / tiles % key_heads;
  const int c = threadIdx.x % side, first = threadIdx.x / side * own_tokens, row = first_row + c;
  const Span span = in.chunks.chunk(blockIdx.x / tiles / key_heads);
  if (span.count == 0) return;

  const int end = row < in.k_size ? span.count : 0;
  float dq[own_tokens]{}, dk[own_tokens]{}, dg[own_tokens];
  for (int head = key_head * in.group; head < (key_head + 1) * in.group; ++head) {
    __syncthreads();
    shared.keys.load(in, span, head, first_row);
    ChunkSums sums{c, first};
    sums.sum_columns(shared, in, d, span, head, row);
    sums.sum_tokens(shared);
#pragma unroll
    for (int m = 0, t = first; m < own_tokens; ++m, ++t) {
      const float diagonal = shared.pairs.p[t][t];
      dq[m] += sums.qrow[m] + diagonal * shared.keys.k[t][c];
      dk[m] += shared.keys.beta[t] * sums.krow[m] + sums.kcol[m] + sums.kend[m] + diagonal * shared.keys.q[t][c];
    }
    sums.find_dg(shared, dg);
#pragma unroll
    for (int m = 0; m < own_tokens; ++m) {
      if (d.g && first + m < end) d.g[in.row(span, first + m, head) * in.k_size + row] = dg[m];
    }
    if (d.beta && first_row == 0 && first == 0 && c < span.count)
      d.beta[in.row(span, c, head)] = convert<T>(sums.d_beta);
  }
  const Index first_token = Index{span.batch} * in.chunks.tokens + span.first + first;
#pragma unroll
  for (int m = 0; m < own_tokens; ++m) {
    const Index at = ((first_token + m) * key_heads + key_head) * in.k_size + row;
    if (d.q && first + m < end) d.q[at] = convert<T>(in.scale * dq[m]);
    if (d.k && first + m < end) d.k[at] = convert<T>(dk[m]);
  }
}

template <class T>
Inputs<T> inputs_of(const ops::Kda& op) {
  const auto size = [](const Tensor& tensor, int axis) { return static_cast<int>(tensor.size(axis)); };
  return {.q = heads_of<const T>(op.q),
          .k = heads_of<const T>(op.k),
          .g = op.g.data<float>(),
          .beta = op.beta.data<T>(),
          .chunks = {op.cu_seqlens.data<int>(), size(op.final_state, 0), size(op.q, 1)},
          .heads = size(op.v, 2),
          .group = size(op.v, 2) / size(op.q, 2),
          .k_size = size(op.q, 3),
          .v_size = size(op.v, 3),
          .g_size = size(op.g, 3),
          .scale = static_cast<float>(op.query_scale())};
}

template <bool Backward, class T>
void launch_walk(Stream stream, const Inputs<T>& in, const Walk<T>& walk) {
  const auto kernel = in.k_size <= 32    ? walk_tokens<T, 32, Backward>
                      : in.k_size <= 64  ? walk_tokens<T, 64, Backward>
                      : in.k_size <= 128 ? walk_tokens<T, 128, Backward>
                                         : walk_tokens<T, 256, Backward>;
  launch(kernel, {Index{in.chunks.sequences} * in.heads * ceil_div(in.v_size, walk_columns), threads}, stream, in,
         walk);
}

}  // namespace

void kda_general(Stream stream, ops::Kda& op) {
  with_float(op.q.dtype(), [&]<class T>() {
    const Inputs<T> in = inputs_of<T>(op);
    if (op.wants_any_grad()) {
      op.checkpoints = empty({in.chunks.slots(), in.heads, in.v_size, in.k_size}, op.g.options());
      op.residuals = empty(op.v.shape(), op.g.options());
    }
    launch_walk<false, T>(stream, in,
                          {heads_of<const T>(op.v),
                           op.initial_state.data<float>(),
                           op.o.data<T>(),
                           op.final_state.data<float>(),
                           {op.checkpoints.data<float>(), op.residuals.data<float>()}});
  });
}

void kda_general_vjp(Stream stream, ops::Kda& op) {
  with_float(op.q.dtype(), [&]<class T>() {
    const Inputs<T> in = inputs_of<T>(op);
    const bool needs_trail = op.q.wants_grad() || op.k.wants_grad() || op.g.wants_grad() || op.beta.wants_grad();
    const auto like = [&](const Tensor& kept) -> Buffer {
      return needs_trail ? empty(kept.shape(), kept.options()) : Tensor();
    };
    const Buffer states = like(op.checkpoints), tokens = like(op.residuals);
    const Trail trail{states.data<float>(), tokens.data<float>()};
    launch_walk<true, T>(stream, in,
                         {heads_of<const T>(op.o.grad), op.final_state.grad.data<float>(), op.v.grad.data<T>(),
                          op.initial_state.grad.data<float>(), trail});
    if (!needs_trail) return;

    const bool sums_channels = in.g_size < in.k_size && op.g.wants_grad();
    const Buffer dg = sums_channels ? Buffer(zeros({op.g.numel(), in.k_size}, op.g.options())) : op.g.grad;
    const Index blocks = in.chunks.slots() * op.q.size(2) * ceil_div(in.k_size, side);
    launch(find_gradients<T>, {blocks, threads, sizeof(ChunkMemory)}, stream, in,
           {.forward = {op.checkpoints.data<float>(), op.residuals.data<float>()},
            .backward = trail,
            .d_o = op.o.grad.data<T>(),
            .q = op.q.grad.data<T>(),
            .k = op.k.grad.data<T>(),
            .g = dg.data<float>(),
            .beta = op.beta.grad.data<T>()});
    if (sums_channels) sum_into(stream, op.g.grad, dg, {dg.shape(), {1}});
  });
}

}  // namespace pb::cuda
