#include <pullback/autograd/observer.h>
#include <pullback/autograd/tape.h>
#include <pullback/check/differences.h>
#include <pullback/check/judge.h>

#include <cfloat>
#include <cmath>

namespace pb::detail {

/// Records the `held` fields of the first run, and gives them to the same calls of later runs. A call is known by its
/// place in the tree of calls, since an op that is given a value may skip the calls that computed it.
class FiniteDifferences::Holder : public Observer {
 public:
  void restart() {
    recording_ = runs_++ == 0;
    stack_.assign(1, {});
  }

  void before(const OpEvent& event) override {
    if (event.pass != Pass::forward) return;
    const char* name = event.op.def().name;
    std::string place = text(stack_.back().place, '/', name, '#', stack_.back().calls[name]++);
    if (const auto found = held_.find(place); found != held_.end()) {
      for (const auto& [field, value] : found->second) event.op.set(field, value.copy());
    }
    stack_.push_back({std::move(place)});
  }

  void after(const OpEvent& event) override {
    if (event.pass != Pass::forward) return;
    for (const FieldRef& field : event.op.fields()) {
      if (recording_ && field.def->has(Flag::held) && field->defined()) {
        held_[stack_.back().place][field.name()] = field->copy();
      }
    }
    stack_.pop_back();
  }

 private:
  struct Call {
    std::string place;
    std::map<std::string_view, int> calls;
  };
  std::vector<Call> stack_;
  std::map<std::string, NamedTensors> held_;
  int runs_ = 0;
  bool recording_ = true;
};

/// Differences along directions in one input.
class FiniteDifferences::Nudger {
 public:
  /// The elements from `begin` to `end` - 1 move, each by its own weight.
  struct Range {
    Index begin, end;
  };
  /// Per unit of step.
  struct Slope {
    double numeric = 0, analytic = 0, error = HUGE_VAL;
    double gap() const { return std::isnan(numeric) ? HUGE_VAL : std::abs(numeric - analytic); }
  };

  Nudger(FiniteDifferences& owner, const Tensor& input, const Tensor& gradient, double term_size)
      : owner_(owner),
        input_(input),
        base_(input.to_vector()),
        gradient_(gradient.to_vector()),
        weights_(base_.size()) {
    unit_ = std::min(root_mean_square(base_), 1.0);
    if (unit_ == 0) unit_ = 1;
    typical_ = std::max(root_mean_square(gradient_), term_size);
  }

  /// Random signs and sizes, in proportion to each element.
  void new_direction() {
    for (std::size_t i = 0; i < base_.size(); ++i) {
      const std::uint64_t bits = owner_.random_();
      const double size = (0.5 + static_cast<double>(bits >> 11) * 0x1p-53) * std::max(std::abs(base_[i]), unit_);
      weights_[i] = !std::isfinite(size) ? 0 : (bits & 1U) != 0 ? size : -size;
    }
  }

  /// The first step is right for most functions. The shorter one passes between kinks, and the longer one rises above
  /// the noise of a badly conditioned function. A wrong gradient is wrong at all three.
  Slope slope(Range range) {
    Slope best = slope(range, usual_step);
    for (const double step : {usual_step / 100, usual_step * 100}) {
      if (best.error <= tolerance) break;
      if (const Slope other = slope(range, step); other.error < best.error) best = other;
    }
    return best;
  }

  /// Follows the half that disagrees more until few elements remain, and tries each of those.
  std::string worst_element(Range range) {
    constexpr Index few = 64;
    while (range.end - range.begin > few) {
      const Index middle = (range.begin + range.end) / 2;
      const Range low{range.begin, middle}, high{middle, range.end};
      range = slope(low, usual_step).gap() >= slope(high, usual_step).gap() ? low : high;
    }
    std::string found;
    double most = -1;
    for (Index i = range.begin; i < range.end; ++i) {
      const auto at = static_cast<std::size_t>(i);
      if (weights_[at] == 0) continue;
      const Slope one = slope({i, i + 1}, usual_step);
      if (const double gap = one.gap() / std::abs(weights_[at]); gap > most) {
        most = gap;
        found = text("worst element ", unravel(i, input_.shape()), " is ", rounded(gradient_[at], 8),
                     ", but finite differences give ", rounded(one.numeric / weights_[at], 8));
      }
    }
    return found;
  }

  std::string non_finite_element() const {
    const auto bad = std::ranges::find_if(gradient_, [](double g) { return !std::isfinite(g); });
    if (bad == gradient_.end()) return {};
    return text("element ", unravel(bad - gradient_.begin(), input_.shape()), " is ", rounded(*bad));
  }

 private:
  static constexpr double usual_step = 1e-6;

  std::vector<double> run_at(const std::vector<double>& point) {
    assign(input_, tensor(point, input_.shape()));
    try {
      std::vector<double> outputs = owner_.run();
      assign(input_, tensor(base_, input_.shape()));
      return outputs;
    } catch (...) {
      assign(input_, tensor(base_, input_.shape()));
      throw;
    }
  }

  Slope slope(Range range, double step) {
    std::vector<double> ahead = base_, behind = base_;
    double analytic = 0, terms = 0;
    for (auto i = static_cast<std::size_t>(range.begin); i < static_cast<std::size_t>(range.end); ++i) {
      if (weights_[i] == 0) continue;
      ahead[i] += step * weights_[i];
      behind[i] -= step * weights_[i];
      const double moved = ahead[i] - behind[i];
      analytic += gradient_[i] * moved;
      terms += std::max(gradient_[i] * gradient_[i], typical_ * typical_) * moved * moved;
    }
    // Outputs are subtracted before they are summed, so those that did not move add no noise, even if infinite.
    const std::vector<double> high = run_at(ahead), low = run_at(behind);
    double numeric = 0, changed = 0, all = 0;
    for (std::size_t i = 0; i < high.size(); ++i) {
      const double cotangent = owner_.cotangents_[i], term = cotangent * high[i];
      if (std::isfinite(term)) all += term * term;
      if (high[i] == low[i]) continue;
      numeric += cotangent * (high[i] - low[i]);
      changed += term * term;
    }
    // Rounding in the outputs that moved, and in a gradient that should be 0. A shorter step earns no wider margin.
    const double noise =
        16 * DBL_EPSILON * std::sqrt(changed) * std::min(step / usual_step, 1.0) + 1e-13 * step * std::sqrt(all);
    const double gap = std::abs(numeric - analytic);
    const double error = gap == 0 ? 0 : gap / (std::max(std::sqrt(terms), std::abs(numeric)) + noise / tolerance);
    return {numeric / (2 * step), analytic / (2 * step), std::isnan(error) ? HUGE_VAL : error};
  }

  FiniteDifferences& owner_;
  Tensor input_;
  std::vector<double> base_, gradient_, weights_;
  double unit_ = 1, typical_ = 0;
};

FiniteDifferences::FiniteDifferences(std::function<NamedTensors()> evaluate, const NamedTensors& cotangents,
                                     std::uint64_t seed)
    : evaluate_(std::move(evaluate)), holder_(std::make_unique<Holder>()), start_(generator()), random_(seed) {
  for (const auto& [name, cotangent] : cotangents) {
    const std::vector<double> values = cotangent.to_vector();
    outputs_.push_back(name);
    cotangents_.insert(cotangents_.end(), values.begin(), values.end());
  }
  run();
}

FiniteDifferences::~FiniteDifferences() = default;

std::vector<double> FiniteDifferences::run() {
  const Untaped untaped;
  const Scoped<Generator> rewound(generator(), start_);
  holder_->restart();
  const ObserverScope observed(*holder_);
  const NamedTensors outputs = evaluate_();
  std::vector<double> all;
  all.reserve(cotangents_.size());
  for (const std::string& name : outputs_) {
    require(outputs.contains(name), "gradcheck: a nudge made the output ", name, " disappear");
    const Tensor& output = outputs.at(name);
    if (output.dtype() != DType::fp64) too_coarse_ = text("out.", name, " is ", output.dtype());
    const Tensor host = output.copy({DType::fp64, Device::cpu});
    all.insert(all.end(), host.data<double>(), host.data<double>() + host.numel());
  }
  require(all.size() == cotangents_.size(), "gradcheck: a nudge changed the shape of an output");
  return all;
}

Finding FiniteDifferences::check(const Tensor& input, const Tensor& gradient, double term_size) {
  Finding plain = measure(input, gradient, 0);
  if (plain.status != Status::fail || term_size == 0) return plain;
  Finding found = measure(input, gradient, term_size);
  if (found.status == Status::pass) note_cancellation(found, plain);
  return found;
}

Finding FiniteDifferences::measure(const Tensor& input, const Tensor& gradient, double term_size) {
  Finding found{.check = Check::gradcheck, .tolerance = tolerance};
  const std::string coarse = input.dtype() == DType::fp64 ? too_coarse_ : text("the input is ", input.dtype());
  if (!coarse.empty()) {
    found.status = Status::skip;
    found.detail = coarse + ", which is too coarse for finite differences";
    return found;
  }
  const Index count = input.numel();
  if (count == 0) return found;

  Nudger nudger(*this, input, gradient, term_size);
  found.detail = nudger.non_finite_element();
  if (!found.detail.empty()) found.error = HUGE_VAL;
  // A direction through all elements notices one wrong among a million. Single elements are not drowned by large ones.
  const auto any = static_cast<Index>(random_() % static_cast<std::uint64_t>(count));
  const Nudger::Range all{0, count};
  for (const Nudger::Range range : {all, all, {0, 1}, {count - 1, count}, {any, any + 1}}) {
    if (!found.detail.empty()) break;
    nudger.new_direction();
    found.error = std::max(found.error, nudger.slope(range).error);
    if (found.error <= tolerance) continue;
    found.detail = text("relative error ", rounded(found.error), " exceeds ", rounded(tolerance), "; ",
                        nudger.worst_element(range));
  }
  found.status = found.detail.empty() ? Status::pass : Status::fail;
  return found;
}

}  // namespace pb::detail
