#include <pullback/core/error.h>
#include <pullback/lm/hub/adapter_names.h>

#include <algorithm>

namespace pb::lm {
namespace {

constexpr std::string_view outermost = "model.";

std::string without_level(std::string_view name, std::string_view level) {
  std::string dotted = text('.', name);
  if (const std::size_t at = dotted.find(text('.', level, '.')); at != std::string::npos) {
    dotted.erase(at, level.size() + 1);
  }
  return dotted.substr(1);
}

bool lies_under(std::string_view name, const std::vector<std::string>& starts) {
  const std::string plain = without_wrappers(name);
  return std::ranges::any_of(starts, [&](const auto& start) { return plain.starts_with(without_wrappers(start)); });
}

}  // namespace

std::string as_text_model(std::string_view name) { return without_level(name, "language_model"); }

std::string under_prefix(std::string_view ours, std::string_view prefix) {
  return ours.starts_with(outermost) ? text(prefix, ours.substr(outermost.size())) : text(ours);
}

std::string without_wrappers(std::string_view name) {
  return under_prefix(without_level(as_text_model(name), "vision_model"), "");
}

bool names_foreign(std::string_view name, const TensorNames& names) { return lies_under(name, names.foreign); }

bool names_unused(std::string_view name, const TensorNames& names) { return lies_under(name, names.unused); }

}  // namespace pb::lm
