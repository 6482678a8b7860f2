#include <pullback/backends/cuda/device/primitives.h>

#include <pullback/backends/cuda/map.cuh>

namespace pb::cuda {
namespace {

struct Identity {
  template <class T>
  __device__ T operator()(T value) const {
    return value;
  }
};

/// Dense and aligned fp32 or bf16, told apart at run time: there are too many mixes to instantiate.
struct Term {
  void* data;
  bool is_bf16;
};

struct Terms {
  Term items[Backend::max_terms];
  int count;
};

template <class T, int N>
__device__ void accumulate(float (&total)[N], const void* data, Index first) {
  const auto pack = Pack<T, N>::load(static_cast<const T*>(data) + first);
#pragma unroll
  for (int i = 0; i < N; ++i) total[i] += pack[i];
}

template <int N>
__device__ void add_at(Term to, const Terms& terms, Index first) {
  float total[N] = {};
#pragma unroll
  for (int k = 0; k < Backend::max_terms; ++k) {
    if (k >= terms.count) break;
    const Term term = terms.items[k];
    term.is_bf16 ? accumulate<BFloat16>(total, term.data, first) : accumulate<float>(total, term.data, first);
  }
  const auto item = [&](int i) { return total[i]; };
  if (to.is_bf16) {
    make_pack<BFloat16, N>(item).store(static_cast<BFloat16*>(to.data) + first);
  } else {
    make_pack<float, N>(item).store(static_cast<float*>(to.data) + first);
  }
}

__global__ void add_terms(Term to, Terms terms, Index count) {
  const Index first = thread_index() * 8;
  if (first + 8 <= count) return add_at<8>(to, terms, first);
  for (Index i = first; i < count; ++i) add_at<1>(to, terms, i);
}

Term term_of(const Tensor& tensor) { return {tensor.address(), tensor.dtype() == DType::bf16}; }

}  // namespace

void copy(Stream stream, const Tensor& to, const Tensor& from) {
  if (try_transpose(stream, to, from)) return;
  with_element(to.dtype(), [&]<class To>() {
    with_element(from.dtype(), [&]<class From>() { map<To>(stream, to, Identity{}, Source<From>{from}); });
  });
}

void fill(Stream stream, const Tensor& to, double value) {
  with_element(to.dtype(),
               [&]<class T>() { map<T>(stream, to, Identity{}, Source<T>{{}, convert<Computed<T>>(value)}); });
}

void add(Stream stream, const Buffer& to, std::span<const Tensor> terms) {
  Terms all{.count = static_cast<int>(terms.size())};
  std::transform(terms.begin(), terms.end(), all.items, term_of);
  launch(add_terms, per_item(ceil_div(to.numel(), 8)), stream, term_of(to), all, to.numel());
}

}  // namespace pb::cuda
