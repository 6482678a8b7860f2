#include <pullback/autograd/tape.h>
#include <pullback/core/generator.h>
#include <pullback/lm/generate.h>

#include <cmath>
#include <numeric>

namespace pb::lm {
namespace {

/// `train` pads a vocabulary, perhaps widely, with rows that spell nothing. A published model is sampled over all its
/// rows, as transformers does.
Index rows_to_sample(const Model& model) {
  const Description& config = model.decoder.config();
  const bool is_ours = config.context > 0 || dynamic_cast<const ByteTokenizer*>(model.tokenizer.get()) != nullptr;
  return is_ours ? model.tokenizer->size() : config.vocabulary;
}

}  // namespace

void check(const SamplingOptions& o) {
  require<InputError>(o.max_tokens >= 0, "--max-tokens must be at least 0, got ", o.max_tokens);
  require<InputError>(std::isfinite(o.temperature) && o.temperature >= 0,
                      "--temperature must be finite and at least 0, got ", o.temperature);
  require<InputError>(o.top_p > 0 && o.top_p <= 1, "--top-p must be above 0 and at most 1, got ", o.top_p);
}

Token sample(std::span<const double> logits, const SamplingOptions& options, double uniform) {
  check(options);
  const auto best = std::ranges::max_element(logits);
  require(best != logits.end() && std::isfinite(*best) &&
              std::ranges::none_of(logits, [](double logit) { return std::isnan(logit); }),
          "sample: the model's logits are not finite");
  if (options.temperature == 0) return static_cast<Token>(best - logits.begin());

  std::vector<double> weights(logits.size());
  std::ranges::transform(logits, weights.begin(),
                         [&](double logit) { return std::exp((logit - *best) / options.temperature); });
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  // Tokens below this weigh less, all together, than what top-p leaves out. Few remain to be sorted.
  const double negligible = (1 - options.top_p) * total / static_cast<double>(weights.size());
  std::vector<Token> order;
  for (Token token = 0; token < std::ssize(weights); ++token) {
    if (weights[token] >= negligible) order.push_back(token);
  }
  std::ranges::sort(order, {}, [&](Token token) { return std::pair(-logits[token], token); });
  std::vector<double> cumulative(order.size());
  double sum = 0;
  for (std::size_t i = 0; i < order.size(); ++i) cumulative[i] = sum += weights[order[i]];
  const auto last = std::ranges::lower_bound(cumulative, std::min(options.top_p * total, sum));
  return order[std::upper_bound(cumulative.begin(), last, uniform * *last) - cumulative.begin()];
}

std::vector<Token> generate(const Model& model, std::span<const Token> prompt, const SamplingOptions& options,
                            const std::function<void(Token)>& on_token) {
  check(options);
  const Untaped untaped;
  const Token end = model.tokenizer->end_of_text();
  const Token start = model.tokenizer->start_of_text().value_or(end);
  const Index rows = rows_to_sample(model);
  std::vector<Token> drawn;
  Cache cache;
  std::span<const Token> unseen = prompt.empty() ? std::span(&start, 1) : prompt;
  while (std::ssize(drawn) < options.max_tokens) {
    const Index count = std::ssize(unseen);
    const Tensor hidden = model.decoder(tensor(unseen, {1, count}, model.decoder.options().device), {.cache = &cache});
    const Tensor logits = model.decoder.logits(hidden.narrowed(1, count - 1, 1));
    const double uniform = unit_interval(philox(options.seed, 0, drawn.size()).word[0]);
    const Token token = sample(logits.narrowed(-1, 0, rows).to_vector(), options, uniform);
    if (token == end || std::ranges::count(model.stop_tokens, token) > 0) break;
    unseen = std::span(&drawn.emplace_back(token), 1);
    if (on_token) on_token(token);
  }
  return drawn;
}

}  // namespace pb::lm
