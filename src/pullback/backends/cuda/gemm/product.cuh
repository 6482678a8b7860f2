// Our own GEMM, for work that cuBLASLt cannot fuse: one persistent mainloop, with pluggable operands and epilogues.
// It computes c[row, col] = the sum over k of a[row, k] b[col, k], from bf16 in fp32. A *problem* describes one use:
//
//   struct Plain {
//     static constexpr int tile_cols = widest_tile;      // or 64
//     Dense<> a, b;                                      // see product_operands.cuh
//     Output<BFloat16> c;
//     __host__ __device__ Extent extent() const;         // on the device it may read memory, and give less
//     __device__ void write(const Work&, int row, int col, Eight sums) const { c.store(row, col, sums); }
//   };
//   launch_product(stream, Plain{...});
//
// The epilogue has two parts, and a problem may have either or both. Both also see rows and columns past the extent.
//
//   void use(auto& sums, const Work&, int row)
//     gets a `WarpTile` of fp32 sums, from `row` and `work.col`, to store or to change.
//   void write(const Work&, int row, int col, Eight sums)
//     gets 8 columns, rounded to bf16. If the problem has a `pair_distance()`, a power of two from 8 to half a tile,
//     it gets a second `Eight` from so many columns further on. A problem that needs other operands there has
//     `Inputs read(row, col)`, which is called well ahead, and whose result is a further argument of `write`.
//
// The epilogue runs under the products of another tile. There a warp issues about one instruction in two cycles.
#pragma once

#ifdef PB_SM90
#include <pullback/backends/cuda/gemm/product_sm90.cuh>
#else
#include <pullback/backends/cuda/gemm/product_sm80.cuh>
#endif
