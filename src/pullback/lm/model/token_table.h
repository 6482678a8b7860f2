// A decoder's embedding, or its output head.
#pragma once

#include <pullback/nn/module.h>

namespace pb::lm {

/// A row for each token, as the parameter `weight` [vocabulary, width].
class TokenTable : public Module {
 public:
  /// The parameter that `train_rows` adds, under PEFT's name for it. It holds the rows themselves, not differences.
  static constexpr const char* rows_name = "token_adapter.trainable_tokens_delta";

  explicit TokenTable(Tensor weight);

  /// Freezes the table, and lets a parameter [tokens, width] stand for the rows of these distinct tokens. It starts
  /// as a copy of them, in at least fp32. Copies of the handle that were made earlier do not get it.
  void train_rows(const std::vector<Index>& tokens);
  /// Undefined before `train_rows`.
  const Tensor& rows() const { return rows_; }
  /// The learning rate of those rows, over that of the rest of an adapter.
  double lr_scale() const { return lr_scale_; }

  TensorOptions options() const { return weight_.options(); }

  /// Integer ids [...] to their rows, [..., width].
  Tensor operator()(const Tensor& ids) const;
  /// [..., width] to [..., vocabulary]. With a `cap`, the logits z become cap tanh(z / cap).
  Tensor logits(const Tensor& hidden, std::optional<double> cap) const;
  /// See `linear_cross_entropy`.
  Tensor loss(const Tensor& hidden, const Tensor& targets, Index ignore_index, std::optional<double> cap) const;

 private:
  const Tensor& operand() const { return rows_.defined() ? marked_ : weight_; }
  Tensor changes() const;
  Tensor extended(const Tensor& hidden) const;

  Tensor weight_;
  Tensor marked_, rows_, original_rows_;  ///< Of `train_rows`, which makes `weight_` a view of the first.
  double lr_scale_ = 1;
};

}  // namespace pb::lm
