// Matrix products on tensor cores. A warpgroup computes 64 rows, of which each warp holds 16:
//
//   start_product(s, view(q).rows<64>(first), view(k).transposed());   // s = Q K^T
//   start_adding(o, p, view(v));                                       // o += P V, with P in registers
//   finish<1>(s);                                                      // s is ready, and o may not be
//
// Until a product has finished, its registers must be left alone, and its tiles must not be released.
// On sm80 a product is over when its start returns, and no warp waits for another.
#pragma once

#ifdef PB_SM90
#include <pullback/backends/cuda/kit/wgmma_sm90.cuh>
#else
#include <pullback/backends/cuda/kit/mma_sm80.cuh>
#endif
