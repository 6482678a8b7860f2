// Adding up the contributions to one gradient. Internal.
#pragma once

#include <pullback/core/layout.h>

namespace pb::detail {

/// Terms wait until there are enough for one kernel, so that most sums take a single pass. All sums are in at least
/// fp32, and a term is overwritten only if nothing else can see it.
class GradientSum {
 public:
  bool empty() const { return terms_.empty(); }

  void add(Tensor term, DType dtype) {
    if (terms_.size() == Backend::max_terms) terms_.push_back(take(widened(dtype)));
    terms_.push_back(std::move(term));
  }

  /// The total, rounded to `dtype`, in the terms' layout if they share a permuted one. Leaves the sum empty.
  Tensor take(DType dtype) {
    std::vector<Tensor> terms = std::exchange(terms_, {});
    if (terms.size() == 1 && terms[0].dtype() == dtype) return terms[0];
    const Shape shape = terms[0].shape(), strides = terms[0].strides();
    if (is_permuted(terms[0]) && std::ranges::all_of(terms, [&](const Tensor& t) { return t.strides() == strides; })) {
      for (Tensor& term : terms) terms_.push_back(std::exchange(term, {}).view({shape.numel()}, {1}));
      return take(dtype).view(shape, strides);
    }
    if (terms.size() == 1) return terms[0].copy(terms[0].options(dtype));
    for (Tensor& term : terms) term = term.dense();
    const auto spare = std::find_if(terms.begin(), terms.end(),
                                    [&](const Tensor& t) { return t.dtype() == dtype && t.is_sole_owner(); });
    Tensor total = spare != terms.end() ? *spare : pb::empty(shape, terms[0].options(dtype));
    if (total.numel() > 0) backend(total.device()).add(total, terms);
    return total;
  }

 private:
  std::vector<Tensor> terms_;
};

}  // namespace pb::detail
