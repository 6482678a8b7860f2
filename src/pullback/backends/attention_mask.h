// Which keys a query sees, for every tiled attention kernel on both devices.
//
// Causality, windows, packing and the ends of the tensors all leave each query one run of keys, and neither end of that
// run moves back from one query to the next. So the first and last row of a tile say all there is to know about it.
#pragma once

#include <pullback/core/dtype.h>

#include <algorithm>

namespace pb {

/// Tokens `begin` to `end` - 1; empty if end <= begin.
struct TokenRange {
  int begin = 0, end = 0;

  PB_HOST_DEVICE int size() const { return std::max(end - begin, 0); }
  PB_HOST_DEVICE bool contains(int token) const { return begin <= token && token < end; }
  PB_HOST_DEVICE bool contains(TokenRange other) const { return begin <= other.begin && other.end <= end; }
  /// Widened to start on a multiple of `step`, unless it is empty.
  PB_HOST_DEVICE TokenRange aligned(int step) const {
    return size() > 0 ? TokenRange{begin / step * step, end} : TokenRange{};
  }
  PB_HOST_DEVICE friend TokenRange operator&(TokenRange a, TokenRange b) {
    return {std::max(a.begin, b.begin), std::min(a.end, b.end)};
  }
};

/// The packed sequence that holds `token`; for padding, an empty range at the end of the last sequence.
/// Whatever the `count` >= 1 offsets hold, only they are read, and the result lies within [0, tokens].
PB_HOST_DEVICE inline TokenRange sequence_of(int token, const int* offsets, Index count, int tokens) {
  Index low = 0, high = count;  // offsets[low] <= token < offsets[high]
  while (high - low > 1) {
    const Index middle = (low + high) / 2;
    if (offsets[middle] <= token) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const auto offset = [&](Index i) { return std::min(std::max(offsets[i], 0), tokens); };
  return {offset(low), offset(std::min(high, count - 1))};
}

/// Rows are queries and columns are keys, or the reverse once `transposed`.
struct AttentionMask {
  int rows = 0, cols = 0;
  TokenRange band;                        ///< Row r sees columns r + band.begin to r + band.end - 1,
  const TokenRange* sequences = nullptr;  ///< and, in packed input, only those in sequences[r].
  /// Where a key stands for a block of tokens, rows count `stretch` times, or the end is divided by `shrink`.
  int stretch = 1, shrink = 1;
  const TokenRange* transposed_sequences = sequences;  ///< The rows that see each column.
  /// In packed input, the first token of the padding.
  const int* padding = sequences && rows > 0 ? &sequences[rows - 1].end : nullptr;

  static AttentionMask of(Index queries, Index keys, bool causal, Index window, const TokenRange* sequences) {
    const Index diagonal = keys - queries, reach = window > 0 ? std::min(window, queries + keys) : queries + keys;
    const Index begin = std::max(diagonal - reach + 1, -queries), end = std::min(diagonal + (causal ? 1 : reach), keys);
    return {
        static_cast<int>(queries), static_cast<int>(keys), {static_cast<int>(begin), static_cast<int>(end)}, sequences};
  }

  /// Key j is block j of the tokens, and is seen from its last token on.
  PB_HOST_DEVICE static AttentionMask of_blocks(Index tokens, Index block_size) {
    const int rows = static_cast<int>(tokens), size = static_cast<int>(block_size);
    return {rows, rows / size, {-rows, 1}, nullptr, 1, size};
  }

  /// Packed input in which tables alone say what each row and each column sees.
  static AttentionMask of_tables(int rows, int cols, const TokenRange* by_row, const TokenRange* by_col,
                                 const int* padding) {
    return {rows, cols, {-rows, cols}, by_row, 1, 1, by_col, padding};
  }

  AttentionMask transposed() const {
    return {cols, rows, {shrink - band.end, 1 - band.begin}, transposed_sequences, shrink, 1, sequences, padding};
  }

  /// The rows and the columns before any padding. Kernels read no others: padding may hold NaN, which a weight of 0
  /// would not keep out of a product.
  PB_HOST_DEVICE int real_rows() const { return padding ? std::min(*padding, rows) : rows; }
  PB_HOST_DEVICE int real_cols() const { return padding ? std::min(*padding, cols) : cols; }

  /// The columns that `row` sees.
  PB_HOST_DEVICE TokenRange seen_by(int row) const {
    if (row >= rows) return {};
    const int end = row * stretch + band.end;
    return TokenRange{row * stretch + band.begin, shrink == 1 ? end : end / shrink} &
           (sequences ? sequences[row] : TokenRange{0, cols});
  }

  /// Of `count` rows from `first`, less those past the end: a range that holds every column that any of them sees.
  /// Tiles outside it can be skipped.
  PB_HOST_DEVICE TokenRange seen_by_any(int first, int count) const {
    if (first >= rows) return {};
    return {seen_by(first).begin, seen_by(std::min(first + count, rows) - 1).end};
  }

  /// Likewise, the columns that all of them see. Tiles inside it need no masking.
  PB_HOST_DEVICE TokenRange seen_by_all(int first, int count) const {
    return seen_by(first) & seen_by(std::min(first + count, rows) - 1);
  }
};

}  // namespace pb
