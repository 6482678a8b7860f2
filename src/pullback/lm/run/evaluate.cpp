#include <pullback/autograd/tape.h>
#include <pullback/lm/evaluate.h>
#include <pullback/ops/gather.h>
#include <pullback/ops/softmax.h>

#include <map>
#include <numeric>

namespace pb::lm {
namespace {

/// `hidden` is the example's row, [T, width].
std::vector<double> token_losses(const Decoder& model, const Tensor& hidden, const Example& example) {
  constexpr Index piece = 512;  // positions whose logits exist at once
  const Index length = std::ssize(example.ids) - 1;
  std::vector<double> losses;
  for (Index start = 0; start < length; start += piece) {
    const Index count = std::min(piece, length - start);
    const Tensor logits = model.logits(hidden.narrowed(0, start, count)).copy(hidden.options(widened(hidden.dtype())));
    const Tensor targets = tensor(std::span(example.ids).subspan(start + 1, count), {count, 1}, hidden.device());
    const std::vector<double> picked = gather(log_softmax(logits), -1, targets).to_vector();
    for (Index t = 0; t < count; ++t) {
      if (example.trained[start + t + 1]) losses.push_back(-picked[t]);
    }
  }
  return losses;
}

/// Indices of examples, in batches whose padding is at most a quarter of a row.
std::vector<std::vector<Index>> batches_by_length(const Dataset& data, Index first, Index end, Index batch) {
  std::multimap<Index, Index, std::greater<>> by_length;
  for (Index i = first; i < end; ++i) by_length.emplace(data.length(i), i);
  std::vector<std::vector<Index>> batches;
  Index longest = 0;
  for (const auto& [length, index] : by_length) {
    if (batches.empty() || std::ssize(batches.back()) == batch || 4 * length < 3 * longest) {
      batches.emplace_back();
      longest = length;
    }
    batches.back().push_back(index);
  }
  return batches;
}

}  // namespace

Evaluation evaluate(const Decoder& model, const Dataset& data, Index batch, const ExampleCallback& on_example) {
  require<InputError>(batch > 0, "a batch must have at least one row, got ", batch);
  const Untaped untaped;
  const Index window = 64 * std::min(batch, data.size());  // examples that are sorted together
  double sum = 0;
  Index tokens = 0;
  for (Index first = 0; first < data.size(); first += window) {
    std::map<Index, std::vector<double>> losses;
    for (const std::vector<Index>& chosen :
         batches_by_length(data, first, std::min(first + window, data.size()), batch)) {
      std::vector<Example> examples;
      examples.reserve(chosen.size());
      for (const Index index : chosen) examples.push_back(data.at(index));
      const auto [ids, targets, trained, packing] = make_batch(examples, model.options().device);
      tokens += trained;
      if (!on_example) {
        if (trained > 0) sum += model.loss(ids, targets).item() * static_cast<double>(trained);
        continue;
      }
      const Tensor hidden = model(ids);
      for (Index row = 0; row < std::ssize(examples); ++row) {
        const Tensor states = hidden.narrowed(0, row, 1).reshaped(hidden.shape().slice(1, 3));
        losses[chosen[row]] = token_losses(model, states, examples[row]);
      }
    }
    for (const auto& [index, own] : losses) {
      sum = std::accumulate(own.begin(), own.end(), sum);
      on_example(data.at(index), own);
    }
  }
  return {tokens > 0 ? sum / static_cast<double>(tokens) : 0, tokens};
}

}  // namespace pb::lm
