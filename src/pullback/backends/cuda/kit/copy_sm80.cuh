// The portable half of copy.cuh, on cp.async.
#pragma once

#include <pullback/backends/cuda/kit/tensor_map_sm90.h>

#include <pullback/backends/cuda/kit/place.cuh>

namespace pb::cuda::sm80 {

/// A [B, T, H, D] tensor that `has_aligned_heads`, of any D. An fp32 channel counts as two columns.
template <int Rows, int Cols>
struct TileMap {
  // NOLINTNEXTLINE(google-explicit-constructor): so that a launch can list its tensors
  TileMap(const Tensor& tensor) : tokens(static_cast<int>(tensor.size(1))) {
    require(has_aligned_heads(tensor), "cannot cut ", tensor, " with strides ", tensor.strides(), " into tiles");
    const Index width = size_of(tensor.dtype()) / 2;
    heads = {static_cast<const BFloat16*>(tensor.address()), tensor.stride(0) * width, tensor.stride(1) * width,
             tensor.stride(2) * width, 1};
    columns = static_cast<int>(tensor.cols() * width);
  }

  __device__ GlobalRows<const BFloat16> rows(Place at) const {
    return {heads.at(at.batch, at.token, at.head) + at.column, heads.token_stride, tokens - at.token,
            columns - at.column};
  }

  Heads<const BFloat16> heads;
  int tokens, columns;
};

template <int Rows, int Cols>
using HeadMap = TileMap<Rows, Cols>;

/// Calls `f(offset)` for this thread's share of `Bytes`, in pieces of `Step`.
template <int Threads, int Bytes, int Step, class F>
__device__ __forceinline__ void for_own_pieces(F f) {
  const int own = static_cast<int>(ptx::thread_in_block() % Threads) * Step;
#pragma unroll
  for (int round = 0; round < Bytes; round += Threads * Step) {
    if (round + Threads * Step <= Bytes || round + own < Bytes) f(round + own);
  }
}

template <int Threads>
struct Copies {};

template <int Rows, int Cols, int Threads>
__device__ void load(Tile<Rows, Cols>& to, const TileMap<Rows, Cols>& from, Place at, Copies<Threads> /*copies*/) {
  to.template load_async<Threads>(from.rows(at));
}

template <class To, class From, int Threads>
__device__ void load_image(To& to, const From& from, Copies<Threads> /*copies*/) {
  static_assert(sizeof(From) % 16 == 0 && sizeof(From) <= sizeof(To));
  for_own_pieces<Threads, sizeof(From), 16>([&](int offset) {
    ptx::copy_async(reinterpret_cast<char*>(&to) + offset, reinterpret_cast<const char*>(&from) + offset, true);
  });
}

template <int Threads>
class LoadBarrier : Barrier {
 public:
  using Barrier::wait;

  __device__ void init() { Barrier::init(Threads); }

  template <class F>
  __device__ __forceinline__ void fetch(F start_copies) {
    Copies<Threads> copies;
    start_copies(copies);
    arrive_after_copies();
  }
};

template <int Threads, int Rows, int Cols>
__device__ void prefetch(const TileMap<Rows, Cols>& from, Place at) {
  const GlobalRows<const BFloat16> rows = from.rows(at);
  for_own_pieces<Threads, Rows * Cols, 64>([&](int element) {
    const int row = element / Cols, col = element % Cols;
    if (row < rows.count && col < rows.cols) ptx::prefetch(rows.data + row * rows.stride + col);
  });
}

template <int Threads, class T>
__device__ void prefetch(const T& from) {
  for_own_pieces<Threads, sizeof(T), 128>(
      [&](int offset) { ptx::prefetch(reinterpret_cast<const char*>(&from) + offset); });
}

template <int Threads, class T>
__device__ void send(void* to, const T& from) {
  static_assert(sizeof(T) % 16 == 0);
  for_own_pieces<Threads, sizeof(T), 16>([&](int offset) {
    __stwb(reinterpret_cast<uint4*>(static_cast<char*>(to) + offset),
           *reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(&from) + offset));
  });
}

__device__ inline void wait_until_sent() {}

}  // namespace pb::cuda::sm80
