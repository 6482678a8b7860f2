// The gradients of q, k, g and beta, from what the two walks left in each chunk. See kda_chunkwise.cuh.
//
// With P = dO N^T and Z = -Y N^T, a token's gradient has a part as a row, which reads, and as a column, which is read:
//
//   qrow_i = (dO S^T)_i D_0i + sum_{j<i} P_ij k_j D_ij        kcol_j = sum_{i>j} (P_ij Q_i + beta_i Z_ij k_i) D_ij
//   krow_i = -(Y S^T)_i D_0i + sum_{j<i} Z_ij k_j D_ij        kend_j = (N dS'^T)_j D_j,64
//
//   dq = scale (qrow + P_ii k)      dk = beta krow + kcol + kend + P_ii Q      dbeta_i = Y_i . v_i + k_i . krow_i
//   dg_t = sum_{i>=t} [Q qrow + k (beta krow - kcol)]_i + sum_{j<t} [k kend]_j + gamma rowsum(S dS')
//
// This form of dg holds no term that has not decayed, so it stays accurate where dg is tiny. dbeta_i is also
// Y_i . N_i / beta_i, which is taken unless beta_i is all but 0: its terms do not cancel where keys repeat.
//
// The kernel works on transposes: a warp takes 16 channels of all 64 tokens. The sums over tokens are then products
// whose left operand is made in registers, and the warps share only P and Z. A block takes the channels of K in slices
// of D, one after another. For each, the dense products run first, a panel of V at a time; the next slice's operands
// for them arrive while the sums over tokens run, which kda_channel_terms.cuh and kda_head_terms.cuh have for the two
// kinds of decay.
#include <pullback/backends/cuda/kda/kda_channel_terms.cuh>
#include <pullback/backends/cuda/kda/kda_head_terms.cuh>

namespace pb::cuda::PB_PATH::gradients {
namespace {

__device__ __forceinline__ bool is_copier(int kind) { return !on_hopper || warp_index() == kind; }

template <int D>
struct Parameters {
  Problem a;
  HeadMap<chunk_size, D> q, k;
  HeadMap<chunk_size, panel_size> d_o;
  union Decays {
    HeadMap<chunk_size, 2 * D> g;
    HeadMap<chunk_size, D> x;  ///< With a gate.
    bool none;                 ///< With a decay by head.
  } decays;
  Heads<const BFloat16> v;
  Heads<BFloat16> dq, dk;
  Heads<float> dg;
  BFloat16* dbeta;
  bool starts_empty;
  Gate gate;
  GateGradients gate_gradients;
};

/// The first slice of the first item that holds tokens, of those that this block takes from `item` on.
__device__ Slice find_slice(const Problem& a, unsigned item) {
  for (; item < a.items(); item += gridDim.x) {
    const int slot = static_cast<int>(item / a.heads);
    const Span sequence = a.chunks.owner(slot), chunk = Chunks::chunk_of(sequence, slot - sequence.slot);
    if (chunk.count > 0) {
      const int head = static_cast<int>(item % a.heads);
      return {item, head, head / a.group, 0, chunk, slot == sequence.slot};
    }
  }
  return {};
}

/// Y . v for one token, from global memory, since few tokens need it.
__device__ __forceinline__ float y_dot_v(const Problem& a, const Heads<const BFloat16>& v, const Slice& slice,
                                         int token) {
  const BFloat16* const values = v.at(slice.chunk.batch, slice.chunk.first + token, slice.head);
  float sum = 0;
#pragma unroll 2
  for (int first = 0; first < a.value_size; first += 8) {
    Panel& y = a.backward[a.passages_before(slice.item, first / panel_size)];
    const auto eight = Pack<BFloat16>::load(values + first);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto* const row = reinterpret_cast<const BFloat16*>(y.chunk_at(i, token / 8, first % panel_size, 0));
      sum = fmaf(convert<float>(row[token % 8]), eight[i], sum);
    }
  }
  return sum;
}

template <int D, class Terms>
__global__ void __launch_bounds__(2 * D, 128 / D) differentiate(const __grid_constant__ Parameters<D> p) {
  constexpr int threads = 2 * D, stages = Terms::Shared::stages;
  constexpr bool by_head = Terms::by_head;
  auto& shared = ptx::shared_memory<typename Terms::Shared>();
  const Problem& a = p.a;
  const auto scales_of = [&](const Slice& slice, int first) -> auto& {
    return *reinterpret_cast<const float(*)[chunk_size]>(a.scales + a.scales_before(slice.item) + first);
  };
  // Calls `f(to, from)` for what a panel of V takes from the two passages.
  const auto for_passages = [&](const Slice& slice, int panel, auto f) {
    Dense<D>& dense = shared.dense[panel % stages];
    const Index tokens = a.passages_before(slice.item, panel), state = tokens + 1 + slice.channel / panel_size;
    f(dense.s, *reinterpret_cast<const SharedTile<panel_size, D>*>(a.forward + state));
    f(dense.ds, *reinterpret_cast<const SharedTile<panel_size, D>*>(a.backward + state));
    f(dense.n, a.forward[tokens]);
    f(dense.y, a.backward[tokens]);
  };
  const auto fetch_dense = [&](const Slice& slice, int panel) {
    if (!is_copier(panel % stages)) return;
    shared.dense_loaded[panel % stages].fetch([&](auto& copies) {
      for_passages(slice, panel, [&](auto& to, const auto& from) { load_image(to, from, copies); });
      load(shared.dense[panel % stages].d_o, p.d_o, slice.place(panel_size * panel), copies);
    });
  };
  // What has no room yet goes as far as the L2 cache.
  const auto look_ahead = [&](const Slice& slice) {
    if (slice.chunk.count == 0) return;
#pragma unroll
    for (int panel = 0; panel < stages; ++panel) {
      if (panel < a.value_panels) fetch_dense(slice, panel);
    }
#pragma unroll 1
    for (int panel = stages; is_copier(2) && panel < a.value_panels; ++panel) {
      for_passages(slice, panel, [](auto& /*to*/, const auto& from) { prefetch<copiers<D>>(from); });
      prefetch<copiers<D>>(p.d_o, slice.place(panel_size * panel));
    }
    if (!is_copier(3)) return;
    prefetch<copiers<D>>(scales_of(slice, 0));
    prefetch<copiers<D>>(p.q, slice.key_place());
    prefetch<copiers<D>>(p.k, slice.key_place());
    if (by_head) return prefetch<copiers<D>>(scales_of(slice, a.logs_in_scales()));
    p.gate ? prefetch<copiers<D>>(p.decays.x, slice.place(slice.channel))
           : prefetch<copiers<D>>(p.decays.g, slice.place(2 * slice.channel));
  };

  if (threadIdx.x < stages) shared.dense_loaded[threadIdx.x].init();
  if (threadIdx.x == 0) shared.rest_loaded.init();
  if (threadIdx.x == 0) shared.slices[0] = find_slice(a, blockIdx.x);
  __syncthreads();
  look_ahead(shared.slices[0]);
  for (unsigned n = 0; shared.slices[n % 2].chunk.count > 0; ++n) {
    const Slice& slice = shared.slices[n % 2];
    const int& count = slice.chunk.count;
    __syncthreads();
    if (is_copier(0)) {
      shared.rest_loaded.fetch([&](auto& copies) {
        load(shared.q, p.q, slice.key_place(), copies);
        load(shared.k, p.k, slice.key_place(), copies);
        if constexpr (by_head) {
          load_image(shared.own.logs, scales_of(slice, a.logs_in_scales()), copies);
        } else if (!p.gate) {
          load(shared.own.g, p.decays.g, slice.place(2 * slice.channel), copies);
        }
      });
    }
    if (ptx::thread_in_block() == 32) {
      Slice next = slice;
      next.channel += D;
      shared.slices[(n + 1) % 2] = next.channel < a.key_size ? next : find_slice(a, slice.item + gridDim.x);
    }
    __syncwarp();
    GatePass<D> before{};                 // left unset, its registers would stay live round the loop
    constexpr bool has_room = on_hopper;  // mma.sync keeps both operands in registers
    if (!by_head && has_room && p.gate) before.fetch(a, p.gate, slice);
    Terms terms(shared, a.scale);
    const auto arrive = [&](int panel) -> Dense<D>& {
      const int stage = panel % stages, uses = (a.value_panels - stage + stages - 1) / stages;
      shared.dense_loaded[stage].wait(n * uses + panel / stages);
      if (count < chunk_size) clear_rows<threads>(count, shared.dense[stage].d_o);
      return shared.dense[stage];
    };
    const auto leave = [&](int panel) {
      if (by_head && panel + 1 == a.value_panels) shared.rest_loaded.wait(n);  // P and Z need the logs
      if (panel + stages >= a.value_panels) return;
      __syncthreads();
      fetch_dense(slice, panel + stages);
    };
    terms.multiply(a.value_panels, slice.channel == 0, arrive, leave, [&](int i) { return scales_of(slice, 0)[i]; });
    if constexpr (by_head) {
      publish_stores();
    } else if (p.gate) {
      if (!has_room) before.fetch(a, p.gate, slice);
      before.write_g(p.gate, shared.own.g);
    }
    __syncthreads();
    look_ahead(shared.slices[(n + 1) % 2]);

    if constexpr (by_head) {
      if (count < chunk_size) clear_rows<threads>(count, shared.q, shared.k);
    } else {
      shared.rest_loaded.wait(n);
      if (count < chunk_size) clear_rows<threads>(count, shared.q, shared.k, shared.own.g);
    }
    terms.differentiate();
    const int thread = static_cast<int>(ptx::thread_in_block());
    // At the first token there is then nothing to decay: not even a rounding.
    const bool starts_empty = slice.starts_sequence && p.starts_empty;
    if constexpr (!by_head) {
      if (const int channel = thread / 32 * 16 + thread % 32; starts_empty && thread % 32 < 16) {
        reinterpret_cast<float*>(shared.own.g.chunk_at(0, 0, 0, channel / 4))[channel % 4] = 0;
      }
    }
    publish_stores();
    __syncthreads();

    GatePass<D> after{};
    if (!by_head && p.gate) after.fetch(a, p.gate, slice);
    const auto write = [&]<class T>(const Heads<T>& to, auto& tile) {
      if (!to.data) return;
      constexpr int columns = sizeof(T) / 2;
      auto* first =
          reinterpret_cast<BFloat16*>(to.at(slice.chunk.batch, slice.chunk.first, slice.head) + slice.channel);
      store<threads>({first, to.token_stride * columns, count, (a.key_size - slice.channel) * columns}, tile);
    };
    write(p.dq, shared.q);
    write(p.dk, shared.k);
    if constexpr (by_head) {
      if (p.dg.data && warp_index() == 2) shared.own.write_dg(p.dg, slice, starts_empty);
    } else {
      write(p.dg, shared.own.g);
    }
    if (const int token = thread; p.dbeta && token < count) {
      float sum = shared.yn[token];
      if (!Beta{shared.beta[token]}.is_tiny()) {
        sum = __fdividef(sum, shared.beta[token]);
      } else {
        if (slice.channel == 0) sum = y_dot_v(a, p.v, slice, token);
        for (const auto& share : shared.dbeta) sum += share[token];
        shared.yn[token] = sum;
      }
      const Index place =
          (Index{slice.chunk.batch} * a.chunks.tokens + slice.chunk.first + token) * a.heads + slice.head;
      if (slice.channel + D >= a.key_size) p.dbeta[place] = convert<BFloat16>(sum);
    }
    __syncwarp();
    if constexpr (!by_head) {
      if (p.gate) after.pull_back(a, p.gate, p.gate_gradients, shared.own.g, slice);
    }
  }
}

template <int D, template <int> class Terms>
void launch_slices(Stream stream, const Problem& a, const Tensors& t) {
  constexpr int bytes = sizeof(typename Terms<D>::Shared);
  static_assert(bytes * (128 / D) <= 226 << 10, "more shared memory than a processor has");
  using Decays = typename Parameters<D>::Decays;
  launch(differentiate<D, Terms<D>>, {std::min<Index>(a.items(), sm_count() * (128 / D)), 2 * D, bytes}, stream,
         {a,
          {t.q},
          {t.k},
          {t.d_o},
          Terms<D>::by_head ? Decays{.none = true}
          : t.gate          ? Decays{.x = t.g}
                            : Decays{.g = t.g},
          heads_of<const BFloat16>(t.v),
          heads_of<BFloat16>(t.dq),
          heads_of<BFloat16>(t.dk),
          t.gate ? Heads<float>() : heads_of<float>(t.dg),
          t.dbeta.data<BFloat16>(),
          t.starts_empty,
          t.gate,
          {t.gate ? heads_of<BFloat16>(t.dg) : Heads<BFloat16>(), t.dlogs.data<float>(), t.dbiases.data<float>()}});
}

template <template <int> class Terms>
void launch_widest(Stream stream, const Problem& a, const Tensors& t) {
  constexpr int widest = on_hopper ? 128 : 64;
  (a.key_panels % 2 == 0 ? launch_slices<widest, Terms> : launch_slices<64, Terms>)(stream, a, t);
}

}  // namespace
}  // namespace pb::cuda::PB_PATH::gradients

namespace pb::cuda::chunkwise {

template <>
void Kernels<PB_PATH::path>::make_gradients(Stream stream, const Problem& a, const Tensors& tensors) {
  using namespace PB_PATH::gradients;
  (a.decays_by_head ? launch_widest<HeadTerms> : launch_widest<ChannelTerms>)(stream, a, tensors);
}

}  // namespace pb::cuda::chunkwise
