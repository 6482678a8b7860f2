// CUB's radix sort, which is large, so the library compiles it for int64 pairs once.
#pragma once

#include <pullback/core/tensor.h>

namespace pb::cuda {

/// Room for `count` keys, each with a value.
class KeyedValues {
 public:
  explicit KeyedValues(Index count) : count_(count), lists_(empty({2, 2, count}, {DType::int64, Device::cuda})) {}

  /// Both move with each sort.
  Index* keys() const { return list(0, key_side_); }
  Index* values() const { return list(1, value_side_); }

  /// A stable sort by the lowest `bits` of the keys: as signed numbers if that is all 64.
  void sort(Stream stream, int bits);

 private:
  Index* list(int which, int side) const { return lists_.data<Index>() + (2 * which + side) * count_; }

  Index count_;
  Buffer lists_;
  int key_side_ = 0, value_side_ = 0;
};

}  // namespace pb::cuda
