// A block keeps the weights of a slice of the hidden units in shared memory, and streams tokens past them.
//
// The tensor cores leave a lane two neighbouring columns in every eight. The units are shuffled as their weights are
// loaded, so that those are eight neighbouring units, and results go from registers to memory in 16-byte stores.
//
// The paths differ in how tokens arrive. On Hopper, two warpgroups take tiles of 64 in turn, so that one's formula and
// loads run under the other's products. On sm80 the weights alone fill shared memory. There the channels are shuffled
// like the units, so that each warp reads its 16 tokens straight into the registers of a left operand.
#include <pullback/backends/cuda/kit/product.cuh>
#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/ttt/ttt_hidden_tiled.cuh>

namespace pb::cuda::PB_PATH {
namespace {

using namespace cuda::fast_weights;

constexpr int tile_tokens = 64, groups = 2, threads = groups * group_threads;

template <class Formula, int D>
struct Slice {
  static constexpr int units = Formula::firsts > 2 ? 32 : 64;
  static constexpr bool has_values = Formula::seconds > 0;
  static constexpr int first_width = Formula::firsts * units, second_width = has_values ? Formula::seconds * units : 16;

  Tile<D, first_width> first;
  Tile<second_width, D> second;
#ifdef PB_SM90
  Tile<tile_tokens, D> k[groups], v[groups];
  Barrier k_ready[groups], v_ready[groups], turn;
#endif
};

template <int D>
struct Arguments {
  TileMap<tile_tokens, D> k, v;
  const BFloat16 *first, *second;
  Index first_stride, second_stride;  // from one batch row to the next
  BFloat16* results;
  Rate* partial_gradients;  // [slices, B, tokens]
  Rates rates;
  int batch, tokens, dh, slices, splits;
};

/// A block takes the tokens from `start` on, in steps of `step`.
struct Block {
  int slice, batch, start, step;

  template <int D>
  __device__ explicit Block(const Arguments<D>& a)
      : slice(blockIdx.x % a.slices),
        batch(blockIdx.x / a.slices / a.splits),
        start(blockIdx.x / a.slices % a.splits * groups * tile_tokens),
        step(a.splits * groups * tile_tokens) {}
};

/// Item 8 q + 2 j + e of every 32 goes to place 8 j + 2 q + e.
__device__ inline int shuffled(int i) { return (i & ~30) | (i >> 2 & 6) | (i << 2 & 24); }

/// Fills a tile from the addresses `at(row, col)`, and shuffles its columns; on sm80, its rows too.
template <int Rows, int Cols, class At>
__device__ __forceinline__ void load_shuffled(Tile<Rows, Cols>& to, At at) {
  constexpr int rows_at_once = threads / 8, rounds = Rows / rows_at_once, count = rounds * Cols / 64;
  const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  Pack<BFloat16> loaded[count];
#pragma unroll
  for (int i = 0; i < count; ++i) {
    loaded[i] = Pack<BFloat16>::load(at(row + i % rounds * rows_at_once, i / rounds * 64 + 8 * chunk));
  }
#pragma unroll
  for (int i = 0; i < count; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      void* place =
          to.chunk_at(on_hopper ? row : shuffled(row), (chunk & 4) + j, i % rounds * rows_at_once, i / rounds * 8);
      static_cast<std::uint32_t*>(place)[chunk % 4] = loaded[i].pairs[j];
    }
  }
}

template <class Formula, int D>
__device__ __forceinline__ void load_weights(Slice<Formula, D>& s, const Arguments<D>& a, Block block) {
  using S = Slice<Formula, D>;
  const auto unit = [&](int i) { return Index{i / S::units} * a.dh + block.slice * S::units + i % S::units; };
  const auto second = [&](int row, int col) { return a.second + block.batch * a.second_stride + unit(row) * D + col; };
  if constexpr (S::has_values && on_hopper) {
    for (int i = threadIdx.x; i < S::second_width * D / 8; i += threads) {
      const int row = i / (D / 8), chunk = i % (D / 8);
      ptx::copy_async(s.second.chunk_at(shuffled(row), chunk % 8, 0, chunk / 8 * 8), second(row, 8 * chunk), true);
    }
  } else if constexpr (S::has_values) {
    load_shuffled(s.second, second);
  }
  load_shuffled(s.first, [&](int row, int col) {
    return a.first + block.batch * a.first_stride + Index{row} * Formula::firsts * a.dh + unit(col);
  });
  ptx::wait_for_copies();
  publish_stores();
  __syncthreads();
}

/// A warp's 16 tokens, of which a lane has `token` and the eighth after it: their rates, and their products.
template <class Formula, int D>
struct Units {
  using S = Slice<Formula, D>;

  int token;
  Rate rates[2];
  WarpTile<16, S::first_width> x;
  WarpTile<16, S::second_width> y;

  __device__ __forceinline__ Units(const Arguments<D>& a, Block block, int first)
      : token(first + lane_index() / 4),
        rates{a.rates.load(block.batch, min(token, a.tokens - 1)),
              a.rates.load(block.batch, min(token + 8, a.tokens - 1))} {}

  __device__ __forceinline__ void write_results(const Arguments<D>& a, Block block) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool inside = token + 8 * r < a.tokens;
      const Index row = Index{block.batch} * a.tokens + token + 8 * r;
      BFloat16* results = a.results + row * Formula::results * a.dh + block.slice * S::units + lane_index() % 4 * 8;
      Rate gradient{};
#pragma unroll
      for (int part = 0; part < S::units / 32; ++part) {
        float out[8][Formula::results];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float in[Formula::firsts + Formula::seconds];
#pragma unroll
          for (int m = 0; m < Formula::firsts; ++m) in[m] = x.at[r][m * S::units / 4 + 8 * part + i];
#pragma unroll
          for (int m = Formula::firsts; m < Formula::firsts + Formula::seconds; ++m) {
            in[m] = y.at[r][(m - Formula::firsts) * S::units / 4 + 8 * part + i];
          }
          Formula::apply(in, rates[r], out[i], gradient);
        }
#pragma unroll
        for (int m = 0; m < Formula::results; ++m) {
          const auto pack = make_pack<BFloat16, 8>([&](int i) { return out[i][m]; });
          if (inside) store_whole(results + m * a.dh + 32 * part, pack);
        }
      }
      if constexpr (Formula::rate_gradients) {
        const auto sum = [](float part) {
          part += __shfl_xor_sync(~0U, part, 1);
          return part + __shfl_xor_sync(~0U, part, 2);
        };
        gradient = {sum(gradient.l0), sum(gradient.l1), sum(gradient.l2)};
        if (inside && lane_index() % 4 == 0)
          a.partial_gradients[Index{block.slice} * a.batch * a.tokens + row] = gradient;
      }
    }
    __syncwarp();
  }
};

#ifdef PB_SM90

template <class Formula, int D>
__global__ void __launch_bounds__(threads, 1) stream_tokens(const __grid_constant__ Arguments<D> a) {
  using S = Slice<Formula, D>;
  S& s = ptx::shared_memory<S>();
  const Block block(a);
  const int group = group_index(), start = block.start + group * tile_tokens, step = block.step;
  const bool leads = warp_index() % group_warps == 0;
  const auto fetch = [&](auto& tiles, const auto& map, Barrier* ready, int token) {
    if (leads && token < a.tokens && elect_lane()) {
      ready[group].arrive_expecting(sizeof(tiles[0]));
      load(tiles[group], map, {block.batch, token, 0}, ready[group]);
      if (block.slice == 0 && token + step < a.tokens) prefetch(map, {block.batch, token + step, 0});
    }
    __syncwarp();
  };
  if (threadIdx.x < groups) s.k_ready[threadIdx.x].init(1), s.v_ready[threadIdx.x].init(1);
  if (threadIdx.x == 0) s.turn.init(group_threads);
  __syncthreads();
  fetch(s.k, a.k, s.k_ready, start);
  if constexpr (S::has_values) fetch(s.v, a.v, s.v_ready, start);
  load_weights(s, a, block);

  unsigned phase = 0;
  for (int first = start; first < a.tokens; first += step, ++phase) {
    Units<Formula, D> units(a, block, first + warp_index() % group_warps * 16);
    s.k_ready[group].wait(phase);
    s.turn.wait(groups * phase + group - 1);  // left alone, the two would load together and multiply together
    __syncwarp();
    start_product(units.x, view(s.k[group]), view(s.first));
    if constexpr (S::has_values) {
      s.v_ready[group].wait(phase);
      __syncwarp();
      start_product(units.y, view(s.v[group]), view(s.second).transposed());
    }
    s.turn.arrive();
    finish<S::has_values ? 1 : 0>(units.x);
    sync_group();  // also ends this turn, before any warp waits for the next
    fetch(s.k, a.k, s.k_ready, first + step);
    if constexpr (S::has_values) {
      finish<0>(units.y);
      sync_group();
      fetch(s.v, a.v, s.v_ready, first + step);
    }
    units.write_results(a, block);
  }
}

#else

/// A warp's 16 keys or values. As each panel of 64 channels is used, that of the next operand sets out to replace it.
template <int D>
class Operand {
 public:
  /// A lane's eight channels in the first 32 of each of its tokens. The last token stands in for those past the end.
  struct Source {
    const BFloat16* rows[2];

    __device__ Source(const TileMap<tile_tokens, D>& map, int batch, int first) {
      const int lane = lane_index();
#pragma unroll
      for (int r = 0; r < 2; ++r)
        rows[r] = map.heads.at(batch, min(first + 8 * r + lane / 4, map.tokens - 1), 0) + lane % 4 * 8;
    }
  };

  __device__ __forceinline__ explicit Operand(const Source& first) {
#pragma unroll
    for (int panel = 0; panel < D / 64; ++panel) load(first, panel);
  }

  template <int N, class Weights>
  __device__ __forceinline__ void multiply(WarpTile<16, N>& sum, Weights weights, const Source& next) {
#pragma unroll
    for (int panel = 0; panel < D / 64; ++panel) {
      Fragments<64> left;
#pragma unroll
      for (int i = 0; i < 16; ++i) left.at[i / 4][i % 4] = held_[panel][i / 8][i % 2].pairs[i / 2 % 4];
      start_adding(sum, left, weights.template rows<64>(64 * panel));
      load(next, panel);
    }
  }

 private:
  __device__ __forceinline__ void load(const Source& from, int panel) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      held_[panel][i % 2][i / 2] = Pack<BFloat16>::load(from.rows[i / 2] + 64 * panel + i % 2 * 32);
  }

  Pack<BFloat16> held_[D / 64][2][2];  // by panel, half of it, and token
};

template <class Formula, int D>
__global__ void __launch_bounds__(threads, 1) stream_tokens(const __grid_constant__ Arguments<D> a) {
  using S = Slice<Formula, D>;
  S& s = ptx::shared_memory<S>();
  const Block block(a);
  const int start = block.start + 16 * warp_index();
  Operand<D> operand({a.k, block.batch, start});
  load_weights(s, a, block);

  for (int first = start; first < a.tokens; first += block.step) {
    Units<Formula, D> units(a, block, first);
    if constexpr (S::has_values) {
      operand.multiply(units.x, view(s.first), {a.v, block.batch, first});
      operand.multiply(units.y, view(s.second).transposed(), {a.k, block.batch, first + block.step});
    } else {
      operand.multiply(units.x, view(s.first), {a.k, block.batch, first + block.step});
    }
    units.write_results(a, block);
  }
}

#endif

__global__ void add_slices(Rates gradients, const Rate* parts, Index rows, int slices) {
  const Index row = thread_index();
  if (row >= rows) return;
  Rate sum{};
#pragma unroll 8
  for (int slice = 0; slice < slices; ++slice) {
    const Rate part = parts[slice * rows + row];
    sum = {sum.l0 + part.l0, sum.l1 + part.l1, sum.l2 + part.l2};
  }
  gradients.store(row / gradients.count, row % gradients.count, sum);
}

template <class Formula, int D>
Tensor run(Stream stream, const UnitInputs& in) {
  using S = Slice<Formula, D>;
  const Index batch = in.k.size(0), tokens = in.k.size(1), dh = in.first.size(2) / Formula::firsts;
  const Index slices = dh / S::units;
  const Index splits = std::clamp<Index>(sm_count() / (batch * slices), 1, ceil_div(tokens, groups * tile_tokens));
  const Buffer results = empty({batch, tokens, Formula::results * dh}, in.k.options());
  const Buffer parts = empty({Formula::rate_gradients ? slices : 0, batch, tokens, 3}, in.k.options(DType::fp32));
  const auto as_heads = [&](const Tensor& x) { return x.view({batch, tokens, 1, D}, {x.stride(0), D, D, 1}); };
  const Tensor &v = S::has_values ? in.v : in.k, &second = S::has_values ? in.second : in.first;
  auto* partial_gradients = static_cast<Rate*>(parts.address());
  launch(stream_tokens<Formula, D>, {batch * splits * slices, threads, sizeof(S)}, stream,
         {as_heads(in.k), as_heads(v), in.first.data<BFloat16>(), second.data<BFloat16>(), in.first.stride(0),
          second.stride(0), results.data<BFloat16>(), partial_gradients, in.rates, static_cast<int>(batch),
          static_cast<int>(tokens), static_cast<int>(dh), static_cast<int>(slices), static_cast<int>(splits)});
  if (Formula::rate_gradients) {
    launch(add_slices, per_item(batch * tokens), stream, in.gradients, partial_gradients, batch * tokens,
           static_cast<int>(slices));
  }
  return results;
}

}  // namespace

}  // namespace pb::cuda::PB_PATH

namespace pb::cuda::fast_weights {

template <KernelPath, class Formula>
Tensor fused_hidden_units(Stream stream, const UnitInputs& in) {
  return in.k.size(2) == 128 ? PB_PATH::run<Formula, 128>(stream, in) : PB_PATH::run<Formula, 256>(stream, in);
}

template Tensor fused_hidden_units<PB_PATH::path, Gate>(Stream, const UnitInputs&);
template Tensor fused_hidden_units<PB_PATH::path, Ascent>(Stream, const UnitInputs&);
template Tensor fused_hidden_units<PB_PATH::path, AscentVjp>(Stream, const UnitInputs&);

}  // namespace pb::cuda::fast_weights
