// The kit on both paths, on small integers: every result is exact, so a wrong layout cannot hide in a tolerance.
#include <pullback/core/generator.h>
#include <pullback/core/settings.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/matmul.h>

#include <pullback/backends/cuda/kit/product.cuh>
#include <pullback/backends/cuda/launch.cuh>

#ifdef PB_SM90
#include <pullback/backends/cuda/kit/ring_sm90.cuh>
#endif

#include "testing.h"

#define KIT_TEST_CASE(name)                                                        \
  TEST_CASE("kit: " DOCTEST_TOSTR(PB_PATH) ": " name* doctest::test_suite("gpu") * \
            doctest::skip(!has_cuda() || !use_path(path)))

namespace pb::cuda::PB_PATH {
namespace {

const TensorOptions bf16{DType::bf16, Device::cuda};

/// -1, 0 and 1 in no simple pattern, as [2, tokens, 3, cols].
Tensor integers(Index tokens, Index cols, unsigned seed) {
  std::vector<float> values(6 * tokens * cols);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(philox(seed, 0, i).word[0] % 3) - 1;
  return tensor(values, {2, tokens, 3, cols}).copy(bf16);
}

/// What a tile of `rows` holds of the last batch and head, on the CPU.
Tensor tile_of(const Tensor& heads, Index rows) {
  const Tensor tile = zeros({rows, heads.size(3)});
  const Index count = std::min(rows, heads.size(1));
  assign(tile.narrowed(0, 0, count),
         heads.narrowed(0, 1, 1).narrowed(2, 2, 1).narrowed(1, 0, count).copy({}).reshaped({count, heads.size(3)}));
  return tile;
}

constexpr Place last_head{1, 0, 2};

constexpr int b_size = on_hopper ? 192 : 128;  // as shared memory allows

struct Operands {
  TileMap<128, 128> a;
  TileMap<b_size, b_size> b;
  GlobalRows<BFloat16> c;
};

struct OperandTiles {
  Tile<128, 128> a;
  Tile<b_size, b_size> b;
  Tile<64, 64> scratch;
  LoadBarrier<group_threads> loaded;
};

template <bool Flip, class Matrix>
__device__ auto flipped(Matrix matrix) {
  if constexpr (Flip) {
    return matrix.transposed();
  } else {
    return matrix;
  }
}

__device__ OperandTiles& load_operands(const Operands& p) {
  auto& shared = ptx::shared_memory<OperandTiles>();
  if (threadIdx.x == 0) shared.loaded.init();
  __syncthreads();
  shared.loaded.fetch([&](auto& copies) {
    load(shared.a, p.a, last_head, copies);
    load(shared.b, p.b, last_head, copies);
  });
  shared.loaded.wait(0);
  return shared;
}

/// c = (rows 64.. of a or its transpose) (the top left of b or its transpose), then again from registers if `Twice`.
template <int N, bool FlipA, bool FlipB, bool Twice>
__global__ void __launch_bounds__(group_threads, 1) multiply(const __grid_constant__ Operands p) {
  auto& shared = load_operands(p);
  const auto a = flipped<FlipA>(view(shared.a)).template rows<64>(64);
  const auto b = flipped<FlipB>(view(shared.b));
  WarpTile<16, N> c;
  start_product(c, a, b.template rows<128>(0).template cols<N>(0));
  finish<0>(c);
  const int row = 16 * warp_index();
  if constexpr (Twice) {
    WarpTile<16, 64> d;
    start_product(d, rounded(c), b.template rows<N>(0).template cols<64>(64));
    start_adding(d, a, b.template rows<128>(b_size - 128).template cols<64>(0));
    finish<0>(d);
    store(p.c.from(row), rounded(d), shared.scratch, row);
  } else {
    store(p.c.from(row), rounded(c), shared.scratch, row);
  }
}

template <int N, bool FlipA, bool FlipB, bool Twice>
void check_product() {
  INFO("N = ", N, ", flips ", FlipA, FlipB, ", twice ", Twice);
  const Tensor a = integers(125, 128, 1), b = integers(200, b_size, 2);
  const Buffer c = full({64, Twice ? 64 : N}, 999, bf16);
  launch(multiply<N, FlipA, FlipB, Twice>, {1, group_threads, sizeof(OperandTiles)}, current_stream(),
         {{a}, {b}, {c.data<BFloat16>(), c.size(1), 59}});

  const Tensor left = (FlipA ? tile_of(a, 128).transposed() : tile_of(a, 128)).narrowed(0, 64, 64);
  const Tensor right = FlipB ? tile_of(b, b_size).transposed() : tile_of(b, b_size);
  Tensor expected = matmul(left, right.narrowed(0, 0, 128).narrowed(1, 0, N));
  if (Twice) {
    expected = matmul(expected, right.narrowed(0, 0, N).narrowed(1, 64, 64)) +
               matmul(left, right.narrowed(0, b_size - 128, 128).narrowed(1, 0, 64));
  }
  fill(expected.narrowed(0, 59, 5), 999);
  CHECK(testing::identical(c, expected.copy(bf16)));
}

/// c = (columns 32 to 63 of a) (32 rows and 16 columns from within a panel of b or its transpose).
template <bool FlipB>
__global__ void __launch_bounds__(group_threads) multiply_narrow_cuts(const __grid_constant__ Operands p) {
  auto& shared = load_operands(p);
  WarpTile<16, 16> c;
  start_product(c, view(shared.a).template rows<64>(0).template cols<32>(32),
                flipped<FlipB>(view(shared.b)).template rows<32>(96).template cols<16>(48));
  finish<0>(c);
  const int row = 16 * warp_index();
  c.for_each([&](float x, int r, int col) { p.c.data[(row + c.row(r)) * 16 + c.col(col)] = BFloat16(x); });
}

KIT_TEST_CASE("narrow operands may start within a panel") {
  const Tensor a = integers(128, 128, 6), b = integers(b_size, b_size, 7);
  const Buffer c = empty({64, 16}, bf16);
  for (const bool flip : {false, true}) {
    launch(flip ? multiply_narrow_cuts<true> : multiply_narrow_cuts<false>, {1, group_threads, sizeof(OperandTiles)},
           current_stream(), {{a}, {b}, {c.data<BFloat16>(), 16, 64}});
    const Tensor right = flip ? tile_of(b, b_size).transposed() : tile_of(b, b_size);
    const Tensor expected = matmul(tile_of(a, 64).narrowed(1, 32, 32), right.narrowed(0, 96, 32).narrowed(1, 48, 16));
    CHECK(testing::identical(c, expected.copy(bf16)));
  }
}

template <int... Widths>
void check_widths() {
  (check_product<Widths, false, true, true>(), ...);
}

KIT_TEST_CASE("products of tiles and registers, at each width and in each orientation") {
  check_product<64, false, false, false>();
  check_product<128, true, false, false>();
  check_product<b_size, false, false, false>();
  check_product<b_size, true, true, false>();
  check_product<128, true, false, true>();
  check_widths<16, 32, 48, 64, 80, 96, 128, b_size>();
}

#ifdef PB_SM90
constexpr int stages = 3, tiles = 20;

struct Stream64 {
  TileMap<64, 64> from;
  RegisterImage<64>* sums;
};

struct StreamTiles {
  Tile<64, 64> tile[stages];
  RegisterImage<64> sums[2 * group_warps];
  Ring<stages> ring;
};

/// Both warpgroups add t^T t over the tiles t of a head, and then add that to global memory.
__global__ void __launch_bounds__(3 * group_threads, 1) stream_tiles(const __grid_constant__ Stream64 p) {
  auto& shared = ptx::shared_memory<StreamTiles>();
  if (threadIdx.x == 0) shared.ring.init(2 * group_warps);
  __syncthreads();
  const int warp = warp_index();
  if (warp >= 2 * group_warps) {
    give_up_registers<24>();
    if (warp > 2 * group_warps || !elect_lane()) return;
    for (int n = 0; n < tiles; ++n) {
      load(shared.tile[shared.ring.stage(n)], p.from, {1, 64 * n, 2}, shared.ring.reserve(n, sizeof(shared.tile[0])));
    }
  } else {
    take_registers<160>();
    WarpTile<16, 64> sum;
    for (int n = 0; n < tiles; ++n) {
      const auto tile = view(shared.tile[shared.ring.wait(n)]);
      start_adding(sum, tile.transposed(), tile);
      finish<0>(sum);
      shared.ring.release(n);
    }
    shared.sums[warp].store(sum);
    publish_stores();
    __syncwarp();
    if (elect_lane()) add_to_global(p.sums + warp % group_warps, shared.sums[warp]);
    wait_until_sent();
  }
}

__global__ void unpack(float* to, const RegisterImage<64>* from) {
  WarpTile<16, 64> tile;
  from[warp_index()].add_to(tile);
  tile.for_each([&](float& x, int r, int c) { to[(16 * warp_index() + tile.row(r)) * 64 + tile.col(c)] = x; });
}

KIT_TEST_CASE("a ring feeds two warpgroups, whose sums meet in global memory") {
  const Tensor heads = integers(64 * tiles - 30, 64, 3);
  const TensorOptions fp32{DType::fp32, Device::cuda};
  const Buffer sums = zeros({64, 64}, fp32), result = empty({64, 64}, fp32);
  auto* images = reinterpret_cast<RegisterImage<64>*>(sums.data<float>());
  const Stream stream = current_stream();
  launch(stream_tiles, {1, 3 * group_threads, sizeof(StreamTiles)}, stream, {{heads}, images});
  launch(unpack, {1, group_threads}, stream, result.data<float>(), images);
  const Tensor all = tile_of(heads, 64 * tiles);
  CHECK(testing::identical(result, 2 * matmul(all.transposed(), all)));
}
#endif

struct Relay {
  HeadMap<64, 64> from;
  SharedTile<64, 64>* image;
  GlobalRows<BFloat16> to;
};

struct RelayTiles {
  Tile<64, 64> first, second;
  LoadBarrier<group_threads> loaded;
};

/// Writes the image of t^T, where t is the last 40 channels of a head, cut to 50 rows.
__global__ void __launch_bounds__(group_threads) transpose_to_image(const __grid_constant__ Relay p) {
  auto& shared = ptx::shared_memory<RelayTiles>();
  if (threadIdx.x == 0) shared.loaded.init();
  __syncthreads();
  prefetch<group_threads>(p.from, last_head);
  shared.loaded.fetch([&](auto& copies) { load(shared.first, p.from, {1, 0, 2, 64}, copies); });
  shared.loaded.wait(0);
  clear_rows<group_threads>(50, shared.first);
  const int row = 16 * warp_index();
  store(shared.second, row, rounded(widened(load_transposed<64>(shared.first, 0, row))));
  publish_stores();
  sync_group();
  send<group_threads>(p.image, shared.second);
  wait_until_sent();
}

/// With u that image, writes (2 u u + u u^T)^T. The doubling runs under the second product.
__global__ void __launch_bounds__(group_threads) multiply_image(const __grid_constant__ Relay p) {
  auto& shared = ptx::shared_memory<RelayTiles>();
  if (threadIdx.x == 0) shared.loaded.init();
  __syncthreads();
  prefetch<group_threads>(*p.image);
  shared.loaded.fetch([&](auto& copies) { load_image(shared.first, *p.image, copies); });
  shared.loaded.wait(0);
  WarpTile<16, 64> first, second;
  start_product(first, view(shared.first), view(shared.first));
  start_product(second, view(shared.first), view(shared.first).transposed());
  finish<1>(first);
  first.for_each([](float& x, int /*r*/, int /*c*/) { x *= 2; });
  finish_after<0>(first, second);
  first.for_each([&](float& x, int r, int c) { x += second.at[r][c]; });
  store_transposed(shared.second, 0, 16 * warp_index(), rounded(first));
  __syncthreads();
  store<group_threads>(p.to, shared.second);
}

KIT_TEST_CASE("a tile is transposed, and passes from one kernel to another as an image") {
  const Tensor heads = integers(70, 104, 5);
  const Buffer image = empty({64, 64}, bf16), result = full({64, 64}, 999, bf16);
  const Relay relay{
      {heads}, reinterpret_cast<SharedTile<64, 64>*>(image.data<BFloat16>()), {result.data<BFloat16>(), 64, 61}};
  launch(transpose_to_image, {1, group_threads, sizeof(RelayTiles)}, current_stream(), relay);
  launch(multiply_image, {1, group_threads, sizeof(RelayTiles)}, current_stream(), relay);
  const Tensor t = zeros({64, 64}), u = t.transposed();
  assign(t.narrowed(1, 0, 40), tile_of(heads, 64).narrowed(1, 64, 40));
  fill(t.narrowed(0, 50, 14), 0);
  const Tensor expected = (2 * matmul(u, u) + matmul(u, t)).transposed().copy();
  fill(expected.narrowed(0, 61, 3), 999);
  CHECK(testing::identical(result, expected.copy(bf16)));
}

KIT_TEST_CASE("a map refuses what it cannot walk") {
  const Tensor heads = integers(8, 128, 4);
  CHECK(is_mappable(heads.narrowed(3, 64, 64)));
  CHECK_FALSE(is_mappable(heads.narrowed(3, 4, 64)));
  CHECK_FALSE(is_mappable(heads.narrowed(1, 0, 1).expanded(heads.shape())));
  CHECK_ERROR((TileMap<64, 64>(heads.narrowed(3, 4, 64))), "cannot cut");
  if (on_hopper) CHECK_ERROR((TileMap<64, 192>(heads)), "tiles of 192 columns");
}

}  // namespace
}  // namespace pb::cuda::PB_PATH
