#include <pullback/lm/chat/form_tally.h>

#include <algorithm>

namespace pb::lm {
namespace {

constexpr std::size_t most_keys = 20, longest_key = 40;

void remember(std::vector<std::string>& keys, std::string_view key) {
  if (keys.size() > most_keys) return;
  const std::string shown = text('"', key.substr(0, longest_key), '"');
  if (std::ranges::count(keys, shown) == 0) keys.push_back(keys.size() < most_keys ? shown : "and more");
}

}  // namespace

FormTally::FormTally(const Columns& columns) {
  for (const auto& [part, key] : columns.chosen()) unseen_.insert(key);
  unseen_.erase("");
}

void FormTally::add(const RecordParser& parser) {
  auto form = std::ranges::find(forms_, parser.form(), &Form::words);
  if (form == forms_.end()) form = forms_.insert(form, {parser.form()});
  ++form->count;
  const bool is_kept = !parser.form().starts_with("left out");
  for (const RecordParser::Field& field : parser.fields()) {
    unseen_.erase(field.name);
    if (field.is_read) {
      remember(form->keys, field.key);
    } else if (is_kept && (field.value.truthy() || field.value.is_number())) {
      remember(left_out_, field.key);
    }
  }
}

std::vector<std::string> FormTally::lines(const std::string& source) const {
  std::vector<std::string> all;
  all.reserve(forms_.size());
  for (const auto& [words, count, keys] : forms_) {
    all.push_back(text(source, ": ", count, count == 1 ? " record " : " records ", words,
                       keys.empty() ? "" : " (" + comma_separated(keys) + ')'));
  }
  if (!left_out_.empty()) all.push_back(text(source, ": keys left out: ", comma_separated(left_out_)));
  return all;
}

void FormTally::require_columns(const std::string& source) const {
  if (unseen_.empty()) return;
  fail<InputError>(source, ": no record has the key \"", *unseen_.begin(), "\", which --columns names");
}

}  // namespace pb::lm
