#include <pullback/lm/text/strings.h>
#include <pullback/lm/tokenizer/added_tokens.h>

namespace pb::lm {
namespace {

/// Unicode's White_Space, which is less than Python strips.
constexpr std::string_view white_space =
    "\t\n\v\f\r \u0085\u00A0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200A\u2028\u2029\u202F"
    "\u205F\u3000";

}  // namespace

void AddedTokens::add(std::string_view spelling, Entry entry) {
  first_bytes_.set(static_cast<unsigned char>(spelling.at(0)));
  std::size_t node = 0;
  for (const unsigned char byte : spelling) {
    node = children_.try_emplace(256 * node + byte, nodes_.size()).first->second;
    if (node == nodes_.size()) nodes_.emplace_back();
  }
  if (!nodes_[node]) nodes_[node] = entry;
}

std::pair<const AddedTokens::Entry*, std::size_t> AddedTokens::match(std::string_view text) const {
  std::pair<const Entry*, std::size_t> longest;
  if (!first_bytes_[static_cast<unsigned char>(text[0])]) return longest;
  for (std::size_t size = 0, node = 0; size < text.size();) {
    const auto child = children_.find(256 * node + static_cast<unsigned char>(text[size++]));
    if (child == children_.end()) break;
    node = child->second;
    if (const std::optional<Entry>& entry = nodes_[node]) longest = {&*entry, size};
  }
  return longest;
}

// As in Hugging Face's library, the search also goes through white space that was swallowed.
void AddedTokens::cut(std::string_view text, std::vector<Token>& tokens,
                      const std::function<void(std::string_view)>& on_gap) const {
  std::size_t done = 0, space_end = 0;
  for (std::size_t at = 0; at < text.size();) {
    const auto [entry, size] = match(text.substr(at));
    if (entry == nullptr) {
      ++at;
      continue;
    }
    std::string_view gap = text.substr(done, at - std::min(at, done));
    if (entry->lstrip) gap = jinja::strip_right(gap, white_space);
    if (!gap.empty()) on_gap(gap);
    tokens.push_back(entry->token);
    at += size;
    if (entry->rstrip && at > space_end)
      space_end = text.size() - jinja::strip_left(text.substr(at), white_space).size();
    done = entry->rstrip ? space_end : at;
  }
  if (done < text.size()) on_gap(text.substr(done));
}

}  // namespace pb::lm
