#include <pullback/lm/chat/chat_passages.h>
#include <pullback/lm/chat/chat_turn.h>

#include <algorithm>
#include <exception>

namespace pb::lm {
namespace {

using Indices = std::vector<std::size_t>;
using Room = std::function<std::size_t(std::string_view)>;

/// A turn costs a few renderings of all before it, so a chat of more turns than this is taken in excerpts.
constexpr std::size_t excerpt_turns = 6;

void append_range(Indices& indices, std::size_t begin, std::size_t end) {
  for (; begin < end; ++begin) indices.push_back(begin);
}

/// Takes `piece` off the start of `rest`, if it is there. With `any_numbers`, a number in one stands for any in the
/// other.
bool consume(std::string_view& rest, std::string_view piece, bool any_numbers) {
  const auto digits = [](std::string_view text) { return std::min(text.find_first_not_of("0123456789"), text.size()); };
  while (!piece.empty()) {
    const bool is_number = any_numbers && digits(piece) > 0 && digits(rest) > 0;
    if (!is_number && !rest.starts_with(piece[0])) return false;
    rest.remove_prefix(is_number ? digits(rest) : 1);
    piece.remove_prefix(is_number ? digits(piece) : 1);
  }
  return true;
}

/// Whether `longer` keeps what `passage` trains, or at least its first `lasting` bytes. Then no more than that stays
/// trained.
bool continue_with(Passage& passage, std::string_view longer, std::size_t lasting) {
  const auto keeps = [&](std::size_t size) {
    return longer.starts_with(std::string_view(passage.text).substr(0, size));
  };
  if (keeps(std::ranges::max(passage.trained, {}, &Passage::Trained::end).end)) return true;
  if (!keeps(lasting)) return false;
  std::erase_if(passage.trained, [&](const auto& part) { return part.begin >= lasting; });
  for (auto& part : passage.trained) part.end = std::min(part.end, lasting);
  return true;
}

class PassageFinder {
 public:
  PassageFinder(const Chat& chat, const ChatTemplate& chat_template, Spelling spelling)
      : chat_(chat, chat_template, spelling) {
    for (std::size_t i = 0; i < chat.size(); ++i) {
      if (chat.is_trained(i)) turns_.push_back(i);
    }
    while (opening_ < chat.size() && chat.role(opening_) != "assistant") ++opening_;
  }

  Passages run(const Room& room) {
    if (turns_.empty()) return {};
    Indices all;
    append_range(all, 0, turns_.back() + 1);
    if (turns_.size() <= excerpt_turns) return follow(all, turns_);
    jinja::List messages;
    for (const std::size_t index : all) messages.push_back(chat_.plain(index));
    const std::string whole = chat_.render(std::move(messages), false).text;
    if (std::optional<Passage> passage = from_excerpts(all, whole)) return {{std::move(*passage)}};
    const std::size_t fitting = room(whole);
    return follow(all, turns_, std::string_view(whole).substr(0, fitting < whole.size() ? fitting : 0));
  }

  /// The message last worked on.
  std::size_t reached() const { return reached_; }

 private:
  /// The passages of `turns`, in a chat of the messages in `order`. It stops at a turn that comes after `too_long`.
  Passages follow(const Indices& order, std::span<const std::size_t> turns, std::string_view too_long = {}) {
    Passages found;
    std::size_t fresh = 0, lasting = 0;
    for (const std::size_t index : turns) {
      reached_ = index;
      const std::size_t count = std::ranges::lower_bound(order, index) - order.begin() + 1;
      Turn turn = find_turn(chat_, std::span(order).first(count), std::exchange(fresh, count));
      if (turn.trained.empty()) continue;
      if (!too_long.empty() && turn.text.starts_with(too_long) && turn.trained[0].begin >= too_long.size()) {
        found.is_complete = false;
        break;
      }
      if (found.items.empty() || !continue_with(found.items.back(), turn.text, lasting)) found.items.emplace_back();
      Passage& passage = found.items.back();
      for (const jinja::Span span : turn.trained) passage.trained.push_back({span.begin, span.end, index});
      passage.text = std::move(turn.text);
      lasting = turn.lasting;
    }
    return found;
  }

  /// Finds the turns in excerpts of the chat, each of which has its opening and a few turns, and overlaps the next.
  /// Together they must spell `whole`, but for any numbering of the turns. Nothing if they do not, as when the
  /// template rewrites earlier turns.
  std::optional<Passage> from_excerpts(const Indices& all, std::string_view whole) {
    Passage joined;
    std::string_view rest = whole;
    for (std::size_t first = 0; first < turns_.size(); first += excerpt_turns) {
      // Two turns before those to be placed, of which one is context, and one after.
      const std::size_t end = std::min(first + excerpt_turns, turns_.size()), from = first == 0 ? 0 : first - 1,
                        to = std::min(end + 1, turns_.size());
      Indices order;
      append_range(order, 0, opening_);
      append_range(order, first == 0 ? opening_ : turns_[first - 2], turns_[to - 1] + 1);
      Passages found;
      try {
        found = follow(order, std::span(turns_).subspan(from, to - from));
      } catch (const InputError&) {
        find_turn(chat_, std::span(all).first(reached_ + 1),
                  fresh_before(reached_));  // throws, unless the excerpt was at fault
      }
      if (found.items.size() != 1) return std::nullopt;

      const std::string_view excerpt = found.items[0].text;
      std::size_t at = 0;
      for (const auto& [begin, stop, message] : found.items[0].trained) {
        if (message > turns_[end - 1]) break;
        if (message >= turns_[first]) {
          if (begin < at || !consume(rest, excerpt.substr(at, begin - at), true)) return std::nullopt;
          joined.trained.push_back({whole.size() - rest.size(), whole.size() - rest.size() + stop - begin, message});
          if (!consume(rest, excerpt.substr(begin, stop - begin), false)) return std::nullopt;
        }
        at = stop;
      }
      if (end == turns_.size() && !consume(rest, excerpt.substr(at), true)) return std::nullopt;
    }
    joined.text = whole.substr(0, whole.size() - rest.size());
    return joined;
  }

  /// The first message after the trained turn before `turn`.
  std::size_t fresh_before(std::size_t turn) const {
    const auto place = std::ranges::lower_bound(turns_, turn);
    return place == turns_.begin() ? 0 : *std::prev(place) + 1;
  }

  SpeltChat chat_;
  Indices turns_;            // the messages to train
  std::size_t opening_ = 0;  // how many come before the assistant's first
  std::size_t reached_ = 0;
};

}  // namespace

Passages find_passages(const Chat& chat, const ChatTemplate& chat_template, const Room& room) {
  // If no spelling serves, the error is that of the one that came furthest.
  std::exception_ptr failure;
  std::pair<std::size_t, std::size_t> furthest;
  for (const Spelling spelling : SpeltChat::spellings(chat)) {
    PassageFinder finder(chat, chat_template, spelling);
    try {
      return finder.run(room);
    } catch (const InputError& error) {
      const auto* dropped = dynamic_cast<const DroppedPart*>(&error);
      const std::pair reach(finder.reached(), dropped != nullptr ? dropped->message + 1 : 0);
      if (failure && reach <= furthest) continue;
      failure = std::current_exception();
      furthest = reach;
    }
  }
  std::rethrow_exception(failure);
}

}  // namespace pb::lm
