#include <fmt/format.h>
#include <pullback/autograd/tape.h>
#include <pullback/lm/run/divergence.h>

#include <bit>
#include <cmath>
#include <numeric>

namespace pb::lm::detail {
namespace {

/// The middle examples of `count` equal stretches of the data.
std::vector<Example> spread(const Dataset& data, Index count) {
  std::vector<Example> examples;
  examples.reserve(count);
  for (Index i = 0; i < count; ++i) examples.push_back(data.at((2 * i + 1) * data.size() / (2 * count)));
  return examples;
}

std::vector<Example> choose_sample(const Dataset& data, Index examples_in_run) {
  constexpr Index enough_targets = 4096, fewest = 4;
  std::vector<Example> examples = spread(data, std::min(data.size(), std::clamp<Index>(examples_in_run / 32, 8, 32)));
  Index targets = 0;
  for (const Example& example : examples) targets += std::ranges::count(example.trained, true);
  if (targets <= enough_targets || std::ssize(examples) <= fewest) return examples;
  return spread(data, std::max(fewest, std::ssize(examples) * enough_targets / targets));
}

double mean_of(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

/// A difference of losses is a ratio of perplexities, here 1.65. A ratio of losses would make much of a rise from 0.001
/// to 0.01.
bool is_clearly_above(double loss, double earlier) { return loss > earlier + 0.5; }

/// Of the mean of `now` - `before`.
double standard_error(std::span<const double> now, std::span<const double> before) {
  const double rise = mean_of(now) - mean_of(before), count = static_cast<double>(now.size());
  double squares = 0;
  for (std::size_t i = 0; i < now.size(); ++i) squares += std::pow(now[i] - before[i] - rise, 2);
  return std::sqrt(squares / std::max(count - 1, 1.0) / count);
}

/// Of the steps after `first` and up to `last`, as far as the log has them. It is NaN if there are none.
double mean_loss(std::span<const StepRecord> log, Index first, Index last) {
  first = std::max<Index>(first, 0);
  last = std::min(last, std::ssize(log));
  double sum = 0;
  for (Index i = first; i < last; ++i) sum += log[i].loss;
  return first < last ? sum / static_cast<double>(last - first) : NAN;
}

/// Whether the latest steps are, on the whole, clearly worse than those just before or just after `step`.
bool has_risen_since(std::span<const StepRecord> log, Index step, Index window) {
  const double then = std::fmin(mean_loss(log, step - window, step), mean_loss(log, step, step + window));
  return is_clearly_above(mean_loss(log, std::ssize(log) - window, std::ssize(log)), then);
}

struct Level {
  double loss = INFINITY;
  Index step = 0;
};

/// The lowest loss that `window` steps in a row all stayed under, and the last of those steps.
Level lowest_ceiling(std::span<const StepRecord> log, std::size_t window) {
  Level best;
  for (std::size_t first = 0; first + window <= log.size(); ++first) {
    const std::span steps = log.subspan(first, window);
    const double ceiling = std::ranges::max_element(steps, {}, &StepRecord::loss)->loss;
    if (ceiling < best.loss) best = {ceiling, steps.back().step};
  }
  return best;
}

}  // namespace

DivergenceCheck::DivergenceCheck(const Dataset& data, Index examples_in_run)
    : sample_(choose_sample(data, examples_in_run)),
      unsampled_(1 - static_cast<double>(sample_.size()) / static_cast<double>(data.size())) {}

std::vector<double> DivergenceCheck::score(Decoder& decoder) const {
  const Untaped untaped;
  const Scoped unused_draws(generator(), generator());
  const bool was_training = decoder.is_training();
  decoder.set_training(false);
  std::vector<double> losses;
  try {
    for (const Example& example : sample_) {
      const Batch batch = make_batch({&example, 1}, decoder.options().device);
      losses.push_back(decoder.loss(batch.ids, batch.targets).item());
    }
  } catch (const Error&) {
    decoder.set_training(was_training);
    throw;
  }
  decoder.set_training(was_training);
  return losses;
}

std::optional<std::string> DivergenceCheck::judge(std::vector<double> losses, std::span<const StepRecord> log) {
  const double loss = mean_of(losses);
  std::string now = fmt::format("after step {} the training loss is {:.3g}", log.size(), loss);
  is_near_best_ = false;
  if (!std::isfinite(loss)) return now;
  const auto since = [&](Level level) {
    return fmt::format("{}, up from {:.3g} {}", now, level.loss,
                       level.step > 0 ? text("at step ", level.step) : "at the start");
  };

  const std::size_t window = 5 + static_cast<std::size_t>(std::bit_width(log.size()));
  if (best_.empty() || loss < mean_of(best_)) {
    best_ = std::move(losses);
    best_step_ = std::ssize(log);
  } else {
    // A rise on one or two of the examples says little about the rest of the data, unless the steps bear it out:
    // a model that has collapsed to the commonest answer is wrong only on the rare ones.
    const bool is_borne_out = has_risen_since(log, best_step_, static_cast<Index>(window));
    const double doubt = is_borne_out ? 0 : 2 * standard_error(losses, best_) * std::sqrt(unsampled_);
    if (is_clearly_above(loss - doubt, mean_of(best_))) return since({mean_of(best_), best_step_});
  }
  is_near_best_ = true;

  // The log also knows the steps that were never scored, and those before the run was resumed. But its batches differ,
  // so each of the latest losses must be above all those of an earlier window. For a mix of easy and hard batches to do
  // that has a chance of at most steps / 4^window.
  if (log.size() < 2 * window) return std::nullopt;
  const Level best = lowest_ceiling(log, window);
  const double floor = std::ranges::min(log.last(window), {}, &StepRecord::loss).loss;
  return is_clearly_above(std::min(floor, loss), best.loss) ? std::optional(since(best)) : std::nullopt;
}

}  // namespace pb::lm::detail
