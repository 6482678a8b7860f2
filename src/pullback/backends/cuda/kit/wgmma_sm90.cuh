// Hopper's half of product.cuh, on wgmma.
#pragma once

#include <pullback/backends/cuda/kit/view.cuh>

namespace pb::cuda::sm90 {

namespace detail {

/// What the tensor cores are told of columns 16 k to 16 k + 15: the address, the distances between panels and between
/// groups of 8 rows, and the swizzle.
template <int Rows, int Cols, int TileRows, bool Transposed>
__device__ std::uint64_t descriptor(View<Rows, Cols, TileRows, Transposed> matrix, int k) {
  const int offset = Transposed ? k * 16 * 128 : k / 4 * matrix.panel_bytes + k % 4 * 32;
  const std::uint32_t low = matrix.chunk + offset / 16 + (matrix.panel_bytes / 16 << 16);
  return low | std::uint64_t{1024 / 16} << 32 | std::uint64_t{1} << 62;
}

/// c [64, N] = a [64, 16] b [N, 16]^T, plus c if `Add`. Inline assembly cannot count, so each width is spelt out.
template <int N>
struct Instruction;

#define PB_SUM_8(i) "+f"(c.at[0][i]), "+f"(c.at[0][i + 1]), "+f"(c.at[1][i]), "+f"(c.at[1][i + 1])
#define PB_SUM_16(i) PB_SUM_8(i), PB_SUM_8(i + 2)
#define PB_SUM_32(i) PB_SUM_16(i), PB_SUM_16(i + 4)
#define PB_SUM_48(i) PB_SUM_32(i), PB_SUM_16(i + 8)
#define PB_SUM_64(i) PB_SUM_32(i), PB_SUM_32(i + 8)
#define PB_SUM_80(i) PB_SUM_64(i), PB_SUM_16(i + 16)
#define PB_SUM_96(i) PB_SUM_64(i), PB_SUM_32(i + 16)
#define PB_SUM_128(i) PB_SUM_64(i), PB_SUM_64(i + 16)
#define PB_SUM_192(i) PB_SUM_128(i), PB_SUM_64(i + 32)
#define PB_SUM_256(i) PB_SUM_128(i), PB_SUM_128(i + 32)
#define PB_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define PB_NAMES_32 PB_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define PB_NAMES_48 PB_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define PB_NAMES_64 PB_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define PB_NAMES_80 PB_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define PB_NAMES_96 PB_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define PB_NAMES_128 PB_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PB_NAMES_192                                                                 \
  PB_NAMES_128                                                                       \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define PB_NAMES_256                                                                             \
  PB_NAMES_192                                                                                   \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define PB_WGMMA(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" PB_NAMES_##N "}, "
#define PB_INSTRUCTION(N, b_, add_, flip_b_, a0, a1, a2, a3)                                                         \
  template <>                                                                                                        \
  struct Instruction<N> {                                                                                            \
    template <int Add, int FlipA, int FlipB>                                                                         \
    __device__ __forceinline__ static void issue(WarpTile<16, N>& c, std::uint64_t a, std::uint64_t b) {             \
      asm volatile(PB_WGMMA(N) a0 ", " b_ ", " add_ ", 1, 1, " a1 ", " flip_b_ ";"                                   \
                   : PB_SUM_##N(0)                                                                                   \
                   : "l"(b), "n"(Add), "n"(FlipB), "l"(a), "n"(FlipA));                                              \
    }                                                                                                                \
    template <int Add, int FlipB>                                                                                    \
    __device__ __forceinline__ static void issue(WarpTile<16, N>& c, const std::uint32_t (&a)[4], std::uint64_t b) { \
      asm volatile(PB_WGMMA(N) "{" a0 ", " a1 ", " a2 ", " a3 "}, " b_ ", " add_ ", 1, 1, " flip_b_ ";"              \
                   : PB_SUM_##N(0)                                                                                   \
                   : "l"(b), "n"(Add), "n"(FlipB), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                      \
    }                                                                                                                \
  }
PB_INSTRUCTION(16, "%8", "%9", "%10", "%11", "%12", "%13", "%14");
PB_INSTRUCTION(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22");
PB_INSTRUCTION(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30");
PB_INSTRUCTION(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38");
PB_INSTRUCTION(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46");
PB_INSTRUCTION(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54");
PB_INSTRUCTION(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70");
PB_INSTRUCTION(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102");
PB_INSTRUCTION(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134");

/// The compiler does not know that products run on after their instruction. These keep it from moving other uses of
/// their registers across the start or the finish.
template <int Cols>
__device__ __forceinline__ void pin(WarpTile<16, Cols>& tile) {
  tile.for_each([](float& x, int /*r*/, int /*c*/) { asm volatile("" : "+f"(x)::"memory"); });
}
template <int Cols>
__device__ __forceinline__ void pin(Fragments<Cols>& tile) {
#pragma unroll
  for (int i = 0; i < Cols / 4; ++i) asm volatile("" : "+r"(tile.at[i / 4][i % 4])::"memory");
}

template <bool Add, int N, int K, int ARows, bool FlipA, int BRows, bool FlipB>
__device__ __forceinline__ void issue(WarpTile<16, N>& c, View<64, K, ARows, FlipA> a, View<N, K, BRows, FlipB> b,
                                      int k) {
  Instruction<N>::template issue<Add, FlipA, FlipB>(c, descriptor(a, k), descriptor(b, k));
}
template <bool Add, int N, int K, int BRows, bool FlipB>
__device__ __forceinline__ void issue(WarpTile<16, N>& c, const Fragments<K>& a, View<N, K, BRows, FlipB> b, int k) {
  Instruction<N>::template issue<Add, FlipB>(c, a.at[k], descriptor(b, k));
}

template <bool Add, int N, class Left, int K, int TileRows, bool Transposed>
__device__ __forceinline__ void start(WarpTile<16, N>& c, Left& a, View<K, N, TileRows, Transposed> b) {
  if constexpr (std::is_same_v<Left, Fragments<K>>) pin(a);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  issue<Add>(c, a, b.transposed(), 0);
#pragma unroll
  for (int k = 1; k < K / 16; ++k) issue<true>(c, a, b.transposed(), k);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

}  // namespace detail

/// Starts c = a b, where a is a `View` of 64 rows or the `Fragments` of each warp, and b is a `View`.
template <int N, class Left, class Right>
__device__ __forceinline__ void start_product(WarpTile<16, N>& c, Left&& a, Right b) {
  c.for_each([](float& x, int /*r*/, int /*c*/) { asm volatile("" : "=f"(x)); });  // what it held need not be kept
  detail::start<false>(c, a, b);
}

/// Starts c += a b.
template <int N, class Left, class Right>
__device__ __forceinline__ void start_adding(WarpTile<16, N>& c, Left&& a, Right b) {
  detail::pin(c);
  detail::start<true>(c, a, b);
}

/// Waits for all but the last `Running` products that were started. `results` are those that it completes.
template <int Running, class... Tiles>
__device__ __forceinline__ void finish(Tiles&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Running) : "memory");
  (detail::pin(results), ...);
}

/// `finish`, after the arithmetic on `meanwhile` that is meant to run under the products. Between two branches, ptxas
/// moves a wait as early as it can; so this puts in a branch, which is never taken.
template <int Running, class Meanwhile, class... Tiles>
__device__ __forceinline__ void finish_after(Meanwhile& meanwhile, Tiles&... results) {
  detail::pin(meanwhile);
  asm volatile(
      "{ .reg .pred p; .reg .u32 size; mov.u32 size, %%dynamic_smem_size; setp.eq.u32 p, size, %0;"
      "  again: @p pmevent 0; @p bra.uni again; }" ::"n"(1 << 30)
      : "memory");
  finish<Running>(results...);
}

}  // namespace pb::cuda::sm90
