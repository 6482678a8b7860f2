#include <pullback/autograd/tape.h>
#include <pullback/lm/evaluate.h>
#include <pullback/ops/gather.h>
#include <pullback/ops/softmax.h>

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

}  // namespace

Evaluation evaluate(const Decoder& model, const Dataset& data, Index batch, const ExampleCallback& on_example) {
  require<InputError>(batch > 0, "a batch must have at least one row, got ", batch);
  const Untaped untaped;
  double sum = 0;
  Index tokens = 0;
  for (Index next = 0; next < data.size();) {
    std::vector<Example> examples;
    while (std::ssize(examples) < batch && next < data.size()) examples.push_back(data.at(next++));
    const auto [ids, targets, trained, packing] = make_batch(examples, model.options().device);
    tokens += trained;
    if (!on_example) {
      sum += model.loss(ids, targets).item() * static_cast<double>(trained);
      continue;
    }
    const Tensor hidden = model(ids);
    for (Index row = 0; row < std::ssize(examples); ++row) {
      const Tensor states = hidden.narrowed(0, row, 1).reshaped(hidden.shape().slice(1, 3));
      const std::vector<double> losses = token_losses(model, states, examples[row]);
      sum = std::accumulate(losses.begin(), losses.end(), sum);
      on_example(examples[row], losses);
    }
  }
  return {tokens > 0 ? sum / static_cast<double>(tokens) : 0, tokens};
}

}  // namespace pb::lm
