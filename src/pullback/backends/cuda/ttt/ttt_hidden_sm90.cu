// A block keeps the weights of a slice of the hidden units in shared memory, and streams tokens past them. Its two
// warpgroups take tiles of 64 tokens in turn, so that one's formula and loads run under the other's products.
//
// The tensor cores leave a lane two neighbouring columns in every eight. The units are shuffled as their weights are
// loaded, so that those are eight neighbouring units, and results go from registers to memory in 16-byte stores.
#include <pullback/backends/cuda/kit/product.cuh>
#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/ttt/ttt_hidden_sm90.cuh>

namespace pb::cuda::sm90 {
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
  Tile<tile_tokens, D> k[groups], v[groups];
  Barrier k_ready[groups], v_ready[groups], turn;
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

/// Unit 8 q + 2 j + e of every 32 goes to place 8 j + 2 q + e.
template <class Formula, int D>
__device__ __forceinline__ void load_weights(Slice<Formula, D>& s, const Arguments<D>& a, int batch, int first_unit) {
  using S = Slice<Formula, D>;
  if constexpr (S::has_values) {
    for (int i = threadIdx.x; i < S::second_width * D / 8; i += threads) {
      const int row = i / (D / 8), chunk = i % (D / 8), place = (row & ~30) | (row >> 2 & 6) | (row << 2 & 24);
      const Index from = row / S::units * a.dh + first_unit + row % S::units;
      ptx::copy_async(s.second.chunk_at(place, chunk % 8, 0, chunk / 8 * 8),
                      a.second + batch * a.second_stride + from * D + 8 * chunk, true);
    }
  }
  constexpr int rows_at_once = threads / 8, rounds = D / rows_at_once, count = rounds * S::first_width / 64;
  const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  Pack<BFloat16> loaded[count];
#pragma unroll
  for (int i = 0; i < count; ++i) {
    const int col = i / rounds * 64 + 8 * chunk;
    const Index line = (row + i % rounds * rows_at_once) * Formula::firsts + col / S::units;
    loaded[i] = Pack<BFloat16>::load(a.first + batch * a.first_stride + line * a.dh + first_unit + col % S::units);
  }
#pragma unroll
  for (int i = 0; i < count; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      void* place = s.first.chunk_at(row, (chunk & 4) + j, i % rounds * rows_at_once, i / rounds * 8);
      static_cast<std::uint32_t*>(place)[chunk % 4] = loaded[i].pairs[j];
    }
  }
  ptx::wait_for_copies();
  publish_stores();
  __syncthreads();
}

template <class Formula, int D>
__global__ void __launch_bounds__(threads, 1) stream_tokens(const __grid_constant__ Arguments<D> a) {
  using S = Slice<Formula, D>;
  S& s = ptx::shared_memory<S>();
  const int slice = blockIdx.x % a.slices, split = blockIdx.x / a.slices % a.splits;
  const int batch = blockIdx.x / a.slices / a.splits, group = group_index();
  const int start = (split * groups + group) * tile_tokens, step = a.splits * groups * tile_tokens;
  const bool leads = warp_index() % group_warps == 0;
  const auto fetch = [&](auto& tiles, const auto& map, Barrier* ready, int token) {
    if (leads && token < a.tokens && elect_lane()) {
      ready[group].arrive_expecting(sizeof(tiles[0]));
      load(tiles[group], map, {batch, token, 0}, ready[group]);
      if (slice == 0 && token + step < a.tokens) prefetch(map, {batch, token + step, 0});
    }
    __syncwarp();
  };
  if (threadIdx.x < groups) s.k_ready[threadIdx.x].init(1), s.v_ready[threadIdx.x].init(1);
  if (threadIdx.x == 0) s.turn.init(group_threads);
  __syncthreads();
  fetch(s.k, a.k, s.k_ready, start);
  if constexpr (S::has_values) fetch(s.v, a.v, s.v_ready, start);
  load_weights(s, a, batch, slice * S::units);

  unsigned phase = 0;
  for (int first = start; first < a.tokens; first += step, ++phase) {
    const int token = first + warp_index() % group_warps * 16 + lane_index() / 4;  // and the eighth after it
    const Rate rates[2] = {a.rates.load(batch, min(token, a.tokens - 1)),
                           a.rates.load(batch, min(token + 8, a.tokens - 1))};
    WarpTile<16, S::first_width> x;
    WarpTile<16, S::second_width> y;
    s.k_ready[group].wait(phase);
    s.turn.wait(groups * phase + group - 1);  // left alone, the two would load together and multiply together
    __syncwarp();
    start_product(x, view(s.k[group]), view(s.first));
    if constexpr (S::has_values) {
      s.v_ready[group].wait(phase);
      __syncwarp();
      start_product(y, view(s.v[group]), view(s.second).transposed());
    }
    s.turn.arrive();
    finish<S::has_values ? 1 : 0>(x);
    sync_group();  // also ends this turn, before any warp waits for the next
    fetch(s.k, a.k, s.k_ready, first + step);
    if constexpr (S::has_values) {
      finish<0>(y);
      sync_group();
      fetch(s.v, a.v, s.v_ready, first + step);
    }

#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool inside = token + 8 * r < a.tokens;
      const Index row = Index{batch} * a.tokens + token + 8 * r;
      BFloat16* results = a.results + row * Formula::results * a.dh + slice * S::units + lane_index() % 4 * 8;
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
        if (inside && lane_index() % 4 == 0) a.partial_gradients[Index{slice} * a.batch * a.tokens + row] = gradient;
      }
    }
    __syncwarp();
  }
}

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

bool hidden_units_take(DType dtype, Index d, Index dh, Index tokens) {
  return dtype == DType::bf16 && (d == 128 || d == 256) && dh % 64 == 0 && tokens < Index{1} << 30;
}

template <class Formula>
Tensor hidden_units(Stream stream, const UnitInputs& in) {
  return in.k.size(2) == 128 ? run<Formula, 128>(stream, in) : run<Formula, 256>(stream, in);
}

template Tensor hidden_units<Gate>(Stream, const UnitInputs&);
template Tensor hidden_units<Ascent>(Stream, const UnitInputs&);
template Tensor hidden_units<AscentVjp>(Stream, const UnitInputs&);

}  // namespace pb::cuda::sm90
