// Hopper's primitives, on small integers: every result is exact, so a wrong layout cannot hide in a tolerance.
#include <pullback/core/generator.h>
#include <pullback/core/settings.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/matmul.h>

#include <pullback/backends/cuda/kit/wgmma_sm90.cuh>
#include <pullback/backends/cuda/launch.cuh>

#include "testing.h"

#define HOPPER_TEST_CASE(name) \
  TEST_CASE(name* doctest::test_suite("gpu") * doctest::skip(!pb::has_cuda() || !pb::use_path(pb::KernelPath::sm90)))

namespace pb::cuda::hopper {
namespace {

const TensorOptions bf16{DType::bf16, Device::cuda}, fp32{DType::fp32, Device::cuda};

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

struct Operands {
  TileMap<128, 128> a;
  TileMap<192, 192> b;
  GlobalRows<BFloat16> c;
};

struct OperandTiles {
  Tile<128, 128> a;
  Tile<192, 192> b;
  Tile<64, 64> scratch;
  Barrier loaded;
};

template <bool Flip, class Matrix>
__device__ auto flipped(Matrix matrix) {
  if constexpr (Flip) {
    return matrix.transposed();
  } else {
    return matrix;
  }
}

/// c = (rows 64.. of a or its transpose) (the top left of b or its transpose), then again from registers if `Twice`.
template <int N, bool FlipA, bool FlipB, bool Twice>
__global__ void __launch_bounds__(group_threads) multiply(const __grid_constant__ Operands p) {
  auto& shared = ptx::shared_memory<OperandTiles>();
  if (threadIdx.x == 0) {
    shared.loaded.init(1);
    shared.loaded.arrive_expecting(sizeof(shared.a) + sizeof(shared.b));
    load(shared.a, p.a, last_head, shared.loaded);
    load(shared.b, p.b, last_head, shared.loaded);
  }
  __syncthreads();
  shared.loaded.wait(0);
  const auto a = flipped<FlipA>(view(shared.a)).template rows<64>(64);
  const auto b = flipped<FlipB>(view(shared.b));
  WarpTile<16, N> c;
  start_product(c, a, b.template rows<128>(0).template cols<N>(0));
  finish<0>(c);
  const int row = 16 * warp_index();
  if constexpr (Twice) {
    WarpTile<16, 64> d;
    start_product(d, rounded(c), b.template rows<N>(0).template cols<64>(64));
    start_adding(d, a, b.template rows<128>(64).template cols<64>(0));
    finish<0>(d);
    store(p.c.from(row), rounded(d), shared.scratch, row);
  } else {
    store(p.c.from(row), rounded(c), shared.scratch, row);
  }
}

template <int N, bool FlipA, bool FlipB, bool Twice>
void check_product() {
  INFO("N = ", N, ", flips ", FlipA, FlipB, ", twice ", Twice);
  const Tensor a = integers(125, 128, 1), b = integers(200, 192, 2);
  const Buffer c = full({64, Twice ? 64 : N}, 999, bf16);
  launch(multiply<N, FlipA, FlipB, Twice>, {1, group_threads, sizeof(OperandTiles)}, current_stream(),
         {{a}, {b}, {c.data<BFloat16>(), c.size(1), 59}});

  const Tensor left = (FlipA ? tile_of(a, 128).transposed() : tile_of(a, 128)).narrowed(0, 64, 64);
  const Tensor right = FlipB ? tile_of(b, 192).transposed() : tile_of(b, 192);
  Tensor expected = matmul(left, right.narrowed(0, 0, 128).narrowed(1, 0, N));
  if (Twice) {
    expected = matmul(expected, right.narrowed(0, 0, N).narrowed(1, 64, 64)) +
               matmul(left, right.narrowed(0, 64, 128).narrowed(1, 0, 64));
  }
  fill(expected.narrowed(0, 59, 5), 999);
  CHECK(testing::identical(c, expected.copy(bf16)));
}

template <int... Widths>
void check_widths() {
  (check_product<Widths, false, true, true>(), ...);
}

HOPPER_TEST_CASE("Hopper: products of tiles and registers, at each width and in each orientation") {
  check_product<64, false, false, false>();
  check_product<128, true, false, false>();
  check_product<192, false, false, false>();
  check_product<192, true, true, false>();
  check_product<128, true, false, true>();
  check_widths<32, 48, 64, 80, 96, 128, 192>();
}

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

HOPPER_TEST_CASE("Hopper: a ring feeds two warpgroups, whose sums meet in global memory") {
  const Tensor heads = integers(64 * tiles - 30, 64, 3);
  const Buffer sums = zeros({64, 64}, fp32), result = empty({64, 64}, fp32);
  auto* images = reinterpret_cast<RegisterImage<64>*>(sums.data<float>());
  const Stream stream = current_stream();
  launch(stream_tiles, {1, 3 * group_threads, sizeof(StreamTiles)}, stream, {{heads}, images});
  launch(unpack, {1, group_threads}, stream, result.data<float>(), images);
  const Tensor all = tile_of(heads, 64 * tiles);
  CHECK(testing::identical(result, 2 * matmul(all.transposed(), all)));
}

struct Relay {
  TileMap<64, 64> from;
  SharedTile<64, 64>* image;
  GlobalRows<BFloat16> to;
};

struct RelayTiles {
  Tile<64, 64> first, second;
  Barrier loaded;
};

/// Writes the image of t^T, where t is the right half of a head, cut to 50 rows.
__global__ void __launch_bounds__(group_threads) transpose_to_image(const __grid_constant__ Relay p) {
  auto& shared = ptx::shared_memory<RelayTiles>();
  if (threadIdx.x == 0) {
    shared.loaded.init(1);
    shared.loaded.arrive_expecting(sizeof(shared.first));
    prefetch(p.from, {1, 0, 2, 64});
    load(shared.first, p.from, {1, 0, 2, 64}, shared.loaded);
  }
  __syncthreads();
  shared.loaded.wait(0);
  clear_rows<group_threads>(50, shared.first);
  const int row = 16 * warp_index();
  store(shared.second, row, rounded(widened(load_transposed<64>(shared.first, 0, row))));
  publish_stores();
  sync_group();
  if (row == 0 && elect_lane()) send(p.image, shared.second);
  wait_until_sent();
}

/// With u that image, writes (2 u u + u u^T)^T. The doubling runs under the second product.
__global__ void __launch_bounds__(group_threads) multiply_image(const __grid_constant__ Relay p) {
  auto& shared = ptx::shared_memory<RelayTiles>();
  if (threadIdx.x == 0) {
    shared.loaded.init(1);
    shared.loaded.arrive_expecting(sizeof(*p.image));
    load_image(shared.first, *p.image, shared.loaded);
  }
  __syncthreads();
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

HOPPER_TEST_CASE("Hopper: a tile is transposed, and passes from one kernel to another as an image") {
  const Tensor heads = integers(70, 128, 5);
  const Buffer image = empty({64, 64}, bf16), result = full({64, 64}, 999, bf16);
  const Relay relay{
      {heads}, reinterpret_cast<SharedTile<64, 64>*>(image.data<BFloat16>()), {result.data<BFloat16>(), 64, 61}};
  launch(transpose_to_image, {1, group_threads, sizeof(RelayTiles)}, current_stream(), relay);
  launch(multiply_image, {1, group_threads, sizeof(RelayTiles)}, current_stream(), relay);
  const Tensor t = tile_of(heads, 64).narrowed(1, 64, 64), u = t.transposed();
  fill(t.narrowed(0, 50, 14), 0);
  const Tensor expected = (2 * matmul(u, u) + matmul(u, t)).transposed().copy();
  fill(expected.narrowed(0, 61, 3), 999);
  CHECK(testing::identical(result, expected.copy(bf16)));
}

HOPPER_TEST_CASE("Hopper: the copy engine refuses what it cannot walk") {
  const Tensor heads = integers(8, 128, 4);
  CHECK(is_mappable(heads.narrowed(3, 64, 64)));
  CHECK_FALSE(is_mappable(heads.narrowed(3, 4, 64)));
  CHECK_FALSE(is_mappable(heads.narrowed(1, 0, 1).expanded(heads.shape())));
  CHECK_ERROR((TileMap<64, 192>(heads)), "tiles of 192 columns");
}

}  // namespace
}  // namespace pb::cuda::hopper
