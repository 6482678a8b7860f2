// Kernels over lists of tensors. The addresses travel as a launch's parameters, so there is no table to upload, and a
// captured graph keeps them. Each block owns one chunk of one tensor, and finds which by binary search.
#include <pullback/ops/optimizer_step.h>

#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/pack.cuh>
#include <pullback/backends/cuda/reduce.cuh>

namespace pb::cuda {
namespace {

constexpr int threads = 256, width = pack_size<float>;

/// The tensors of one launch, in `Columns` parallel lists, cut into chunks of `Chunk` elements.
template <int Columns, int Chunk>
struct Table {
  static constexpr int chunk = Chunk;
  static constexpr int capacity = 3900 / (8 * Columns + 16);  // parameters must fit in 4 KiB

  void* data[capacity][Columns];
  Index count[capacity];
  int first_block[capacity], item[capacity];  // `item` is the tensor's place in the lists
  int size, blocks;

  struct Piece {
    int tensor;
    Index offset;
    int count;
  };

  __device__ Piece piece() const {
    const int block = static_cast<int>(blockIdx.x);
    int low = 0;
    for (int high = size; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (first_block[middle] <= block) {
        low = middle;
      } else {
        high = middle;
      }
    }
    const Index offset = Index{block - first_block[low]} * chunk, left = count[low] - offset;
    return {low, offset, left < chunk ? static_cast<int>(left) : chunk};
  }

  /// Null if the list is absent.
  template <class T>
  __device__ T* at(const Piece& piece, int column) const {
    T* start = static_cast<T*>(data[piece.tensor][column]);
    return start ? start + piece.offset : nullptr;
  }

  /// Calls `run(table)` for as many tables as the lists fill. The first list sets the sizes; others may be empty.
  template <class Run>
  static void for_each(const std::array<const std::vector<Field>*, Columns>& lists, const Run& run) {
    Table table{};
    for (std::size_t i = 0; i < lists[0]->size(); ++i) {
      const Index count = (*lists[0])[i].numel();
      if (count == 0) continue;
      for (int c = 0; c < Columns; ++c)
        table.data[table.size][c] = lists[c]->empty() ? nullptr : (*lists[c])[i].address();
      table.count[table.size] = count;
      table.item[table.size] = static_cast<int>(i);
      table.first_block[table.size] = table.blocks;
      table.blocks += static_cast<int>(ceil_div(count, chunk));
      if (++table.size == capacity) run(std::exchange(table, {}));
    }
    if (table.size > 0) run(table);
  }
};

using NormTable = Table<1, 8 * threads * width>;

/// One sum for each block. A thread has eight loads in flight, which hides the latency of the reduction after them.
__global__ void __launch_bounds__(threads) sum_squares(const __grid_constant__ NormTable table, float* sums) {
  const auto piece = table.piece();
  const float* x = table.at<float>(piece, 0);
  float sum = 0;
  if (piece.count == NormTable::chunk) {
    constexpr int loads = NormTable::chunk / (threads * width);
    Pack<float> packs[loads];
#pragma unroll
    for (int p = 0; p < loads; ++p) packs[p] = Pack<float>::load(x + (p * threads + threadIdx.x) * width);
#pragma unroll
    for (int i = 0; i < loads * width; ++i) sum += packs[i / width][i % width] * packs[i / width][i % width];
  } else {
    for (int i = static_cast<int>(threadIdx.x); i < piece.count; i += threads) sum += x[i] * x[i];
  }
  sum = block_reduce<Sum>(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

/// One block.
__global__ void root_of_sum(const float* sums, Index count, float* norm) {
  float sum = 0;
  for (Index i = threadIdx.x; i < count; i += blockDim.x) sum += sums[i];
  sum = block_reduce<Sum>(sum);
  if (threadIdx.x == 0) *norm = sqrtf(sum);
}

/// What a step derives from its scalar tensors. One thread works it out, in fp64, for each step count.
struct Scalars {
  float lr, clip, over_bias1, over_root_bias2;
  bool finite;
};

using CountTable = Table<1, 1>;

/// A thread for each count, or one if there are none.
__global__ void begin_step(Scalars* out, const float* lr, const float* norm, double clip_norm,
                           const __grid_constant__ CountTable counts, double beta1, double beta2) {
  auto* steps = static_cast<Index*>(counts.data[threadIdx.x][0]);
  const bool clipped = clip_norm > 0 && *norm > clip_norm;
  Scalars s{*lr, clipped ? static_cast<float>(clip_norm / *norm) : 1.0F, 1, 1, static_cast<bool>(isfinite(*norm))};
  if (steps && s.finite) {
    const auto t = static_cast<double>(++*steps);
    s.over_bias1 = static_cast<float>(1 / (1 - pow(beta1, t)));
    s.over_root_bias2 = static_cast<float>(rsqrt(1 - pow(beta2, t)));
  }
  out[counts.item[threadIdx.x]] = s;
}

struct AdamWRule {
  float beta1, rest1, beta2, rest2, eps, weight_decay;  // rest = 1 - beta, subtracted in fp64

  __device__ float operator()(const Scalars& s, float w, float g, float& m, float& v) const {
    m = beta1 * m + rest1 * g;
    v = beta2 * v + rest2 * g * g;
    return w - s.lr * (weight_decay * w + s.over_bias1 * m / (sqrtf(v) * s.over_root_bias2 + eps));
  }
};

struct SgdRule {
  float momentum, weight_decay;

  __device__ float operator()(const Scalars& s, float w, float g, float& u, float& /*unused*/) const {
    u = momentum * u + g + weight_decay * w;
    return w - s.lr * u;
  }
};

using StepTable = Table<5, threads * width>;

/// A block's chunk of each list. `master` and the rule's two states may be null.
template <class T>
struct Chunk {
  T* weight;
  const float* gradient;
  float *master, *first, *second;

  /// Updates N elements from `at`. Every load is issued before the first store.
  template <int N, class Rule>
  __device__ void update(int at, const Rule& rule, const Scalars& s) const {
    using Floats = Pack<float, N>;
    const Floats g = Floats::load(gradient + at);
    Floats a{}, b{}, w;
    if (first) a = Floats::load(first + at);
    if (second) b = Floats::load(second + at);
    if (master) {
      w = Floats::load(master + at);
    } else {
      const auto stored = Pack<T, N>::load(weight + at);
      w = make_pack<float, N>([&](int i) { return stored[i]; });
    }
#pragma unroll
    for (int i = 0; i < N; ++i) w[i] = rule(s, w[i], g[i] * s.clip, a[i], b[i]);
    if (first) a.store(first + at);
    if (second) b.store(second + at);
    if (master) w.store(master + at);
    make_pack<T, N>([&](int i) { return w[i]; }).store(weight + at);
  }
};

/// Four elements a thread: each fp32 access is 16 bytes, and a warp's accesses have no gaps between them.
template <class T, class Rule>
__global__ void __launch_bounds__(threads)
    update_weights(const __grid_constant__ StepTable table, Rule rule, const Scalars* scalars, bool shared) {
  const auto piece = table.piece();
  const Scalars s = scalars[shared ? 0 : table.item[piece.tensor]];
  const Chunk<T> chunk{table.at<T>(piece, 0), table.at<float>(piece, 1), table.at<float>(piece, 2),
                       table.at<float>(piece, 3), table.at<float>(piece, 4)};
  if (!s.finite) return;
  const int at = static_cast<int>(threadIdx.x) * width;
  if (at + width <= piece.count) {
    chunk.template update<width>(at, rule, s);
  } else {
#pragma unroll 1
    for (int i = at; i < piece.count; ++i) chunk.template update<1>(i, rule, s);
  }
}

template <class Op>
Tensor scalars_of(Stream stream, const Op& op, const std::vector<Field>& counts = {}, double beta1 = 0,
                  double beta2 = 0) {
  Tensor scalars = empty({std::max<Index>(std::ssize(counts), 1), sizeof(Scalars)}, op.norm.options(DType::uint8));
  const auto begin = [&](const CountTable& table) {
    launch(begin_step, {1, std::max(table.size, 1)}, stream, static_cast<Scalars*>(scalars.address()),
           op.lr.template data<float>(), op.norm.template data<float>(), op.clip_norm, table, beta1, beta2);
  };
  counts.empty() ? begin({}) : CountTable::for_each({&counts}, begin);
  return scalars;
}

template <class Op, class Rule>
void update(Stream stream, const Op& op, const Rule& rule, const Tensor& scalars, const std::vector<Field>& first,
            const std::vector<Field>& second) {
  StepTable::for_each({&op.weights, &op.gradients, &op.masters, &first, &second}, [&](const StepTable& table) {
    with_float(op.weights[0].dtype(), [&]<class T>() {
      launch(update_weights<T, Rule>, {table.blocks, threads}, stream, table, rule,
             static_cast<const Scalars*>(scalars.address()), scalars.size(0) == 1);
    });
  });
}

}  // namespace
}  // namespace pb::cuda

namespace pb::ops {

void GlobalNorm::cuda(Stream stream) {
  using cuda::NormTable;
  Index blocks = 0, done = 0;
  for (const Tensor& part : parts) blocks += ceil_div(part.numel(), NormTable::chunk);
  const Buffer sums = empty({blocks}, norm.options());
  NormTable::for_each({&parts}, [&](const NormTable& table) {
    cuda::launch(cuda::sum_squares, {table.blocks, cuda::threads}, stream, table, sums.data<float>() + done);
    done += table.blocks;
  });
  cuda::launch(cuda::root_of_sum, {1, 1024}, stream, sums.data<float>(), blocks, norm.data<float>());
}

void AdamWStep::cuda(Stream stream) {
  const cuda::AdamWRule rule{float(beta1),     float(1 - beta1), float(beta2),
                             float(1 - beta2), float(eps),       float(weight_decay)};
  const std::vector<Field> shared{steps};
  cuda::update(stream, *this, rule, cuda::scalars_of(stream, *this, steps.defined() ? shared : counts, beta1, beta2), m,
               v);
}

void SgdStep::cuda(Stream stream) {
  const cuda::SgdRule rule{float(momentum), float(weight_decay)};
  cuda::update(stream, *this, rule, cuda::scalars_of(stream, *this), velocities, {});
}

}  // namespace pb::ops
