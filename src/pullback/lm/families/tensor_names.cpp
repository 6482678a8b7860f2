#include <pullback/lm/decoder.h>
#include <pullback/lm/families/tensor_names.h>

#include <algorithm>

namespace pb::lm {
namespace {

constexpr std::string_view our_prefix = "model.";

/// The head lies beside "model.": under "language_model.", if the decoder is under "language_model.model.".
std::string stored_head(std::string_view prefix) {
  return text(prefix.ends_with(".model.") ? prefix.substr(0, prefix.size() - our_prefix.size()) : "", head_weight);
}

bool starts_with_any(std::string_view name, const std::vector<std::string>& starts) {
  return std::ranges::any_of(starts, [&](const std::string& start) { return name.starts_with(start); });
}

}  // namespace

void TensorNames::choose_prefix(const std::function<bool(const std::string&)>& is_stored) {
  const auto found = std::ranges::find_if(
      prefixes, [&](const std::string& prefix) { return is_stored(TensorNames{{prefix}}.stored(embedding_weight)); });
  if (found != prefixes.end()) std::rotate(prefixes.begin(), found, found + 1);
}

std::string TensorNames::stored(std::string_view ours) const {
  if (ours == head_weight) return stored_head(prefixes[0]);
  return ours.starts_with(our_prefix) ? text(prefixes[0], ours.substr(our_prefix.size())) : text(ours);
}

std::string TensorNames::ours(std::string_view stored) const {
  if (stored == stored_head(prefixes[0])) return head_weight;
  return stored.starts_with(prefixes[0]) ? text(our_prefix, stored.substr(prefixes[0].size())) : "";
}

bool TensorNames::skips(std::string_view stored) const {
  return std::ranges::any_of(skipped, [&](const std::string& part) { return stored.find(part) != std::string::npos; });
}

bool TensorNames::is_foreign(std::string_view stored) const {
  return starts_with_any(stored, foreign) || starts_with_any(ours(stored), unused);
}

}  // namespace pb::lm
