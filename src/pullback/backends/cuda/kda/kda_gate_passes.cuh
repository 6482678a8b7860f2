// The passes that `gated_kda` puts round the kernel of kda_gradients_tiled.cu: from x to the tile of g, and from the
// tile of dg to the gate's gradients. Shared memory has no room for x, so each pass reads it into registers, mostly
// from L2.
#pragma once

#include <pullback/backends/cuda/kda/kda_chunkwise.cuh>
#include <pullback/backends/cuda/kit/place.cuh>
#include <pullback/backends/cuda/reduce.cuh>

namespace pb::cuda::PB_PATH {

using namespace chunkwise;

/// Channels of an item, from `channel`; `chunk.count` is 0 once there are no more.
struct Slice {
  unsigned item;
  int head, key_head, channel;
  Span chunk;
  bool starts_sequence;

  __device__ Place place(int column) const { return {chunk.batch, chunk.first, head, column}; }
  __device__ Place key_place() const { return {chunk.batch, chunk.first, key_head, channel}; }
};

/// Each may be null.
struct GateGradients {
  Heads<BFloat16> dx;
  float *dlogs, *dbiases;  ///< As in `Tensors`.
};

/// A thread's part of a slice of D channels: 4 channels of every eighth token. All 2 D threads of the block take part.
template <int D>
class GatePass {
 public:
  using Floats = Tile<chunk_size, 2 * D>;

  /// Only starts the loads, so other work can hide them. Tokens and channels past the end repeat the last.
  __device__ __forceinline__ void fetch(const Problem& a, const Gate& gate, const Slice& slice) {
    const Seat seat;
    const Span& chunk = slice.chunk;
    const int head = slice.head, channel = std::min(slice.channel + 4 * seat.pack, a.key_size - 4);
    const BFloat16* const first = gate.x.at(chunk.batch, chunk.first, head) + channel;
#pragma unroll
    for (int i = 0; i < rounds; ++i) {
      x_[i] = Pack<BFloat16, 4>::load(first + std::min(seat.row + rows * i, chunk.count - 1) * gate.x.token_stride);
    }
    bias_ = Pack<float>::load(gate.dt_bias + Index{head} * a.key_size + channel);
    a_log_ = gate.a_log[head];
  }

  /// The caller must clear the rows past the chunk's end.
  __device__ __forceinline__ void write_g(const Gate& gate, Floats& g) {
    const Seat seat;
    gate.with_curve(expf(a_log_), [&](auto curve) {
      for_each_round([&](int i, const Pack<BFloat16, 4>& x) {
        seat.in(g, i) = make_pack<float, 4>([&](int c) { return curve(x[c] + bias_[c]); });
      });
    });
  }

  /// Overwrites the first rows of `dg`.
  __device__ __forceinline__ void pull_back(const Problem& a, const Gate& gate, const GateGradients& to, Floats& dg,
                                            const Slice& slice) {
    const Seat seat;
    const Span& chunk = slice.chunk;
    const int channel = slice.channel + 4 * seat.pack, count = channel < a.key_size ? chunk.count : 0;
    const Index origin =
        chunk.batch * to.dx.batch_stride + chunk.first * to.dx.token_stride + slice.head * to.dx.head_stride + channel;
    Pack<float> dbias{};
    float dlog = 0;
    gate.with_curve(expf(a_log_), [&](auto curve) {
      for_each_round([&](int i, const Pack<BFloat16, 4>& x) {
        const int token = seat.row + rows * i;
        const Pack<float> cotangents = seat.in(dg, i);
        const auto dx = make_pack<BFloat16, 4>([&](int c) {
          const auto gradients = curve.pull_back(x[c] + bias_[c], token < count ? cotangents[c] : 0);
          dbias[c] += gradients.z, dlog += gradients.a_log;
          return gradients.z;
        });
        if (to.dx.data && token < count) {
          __stwb(reinterpret_cast<uint2*>(to.dx.data + origin + token * to.dx.token_stride),
                 {dx.pairs[0], dx.pairs[1]});
        }
      });
    });
    __syncwarp();
    seat.in(dg, 0) = dbias;
    dlog = warp_reduce<Sum, 32>(dlog);
    __syncthreads();
    const int thread = static_cast<int>(ptx::thread_in_block());
    if (to.dlogs && thread % 32 == 0) {
      to.dlogs[(Index{slice.item} * a.key_panels + slice.channel / panel_size) * gate_shares + thread / 32] = dlog;
    }
    if (to.dbiases && thread < D && slice.channel + thread < a.key_size) {
      float sum = 0;
#pragma unroll
      for (int row = 0; row < rows; ++row) sum += Seat{row, thread / 4}.in(dg, 0)[thread % 4];
      to.dbiases[Index{slice.item} * a.key_size + slice.channel + thread] = sum;
    }
    __syncwarp();
  }

 private:
  static constexpr int rows = 8, rounds = chunk_size / rows;

  struct Seat {
    int row = static_cast<int>(ptx::thread_in_block() / (D / 4));
    int pack = static_cast<int>(ptx::thread_in_block() % (D / 4));

    __device__ __forceinline__ Pack<float>& in(Floats& tile, int round) const {
      return *reinterpret_cast<Pack<float>*>(tile.chunk_at(row, pack % 8, rows * round, pack / 8 * 8));
    }
  };

  /// Calls `f(round, its x)`, and uses x up. Unrolled, the passes would push the kernel out of the instruction cache.
  template <class F>
  __device__ __forceinline__ void for_each_round(F f) {
    constexpr int at_once = 2;
#pragma unroll 1
    for (int first = 0; first < rounds; first += at_once) {
#pragma unroll
      for (int i = 0; i < at_once; ++i) f(first + i, x_[i]);
#pragma unroll
      for (int i = at_once; i < rounds; ++i) x_[i - at_once] = x_[i];
    }
  }

  Pack<BFloat16, 4> x_[rounds];
  Pack<float> bias_;
  float a_log_;
};

}  // namespace pb::cuda::PB_PATH
