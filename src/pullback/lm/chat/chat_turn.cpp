#include <pullback/lm/chat/chat_turn.h>
#include <pullback/lm/text/strings.h>

#include <algorithm>

namespace pb::lm {
namespace {

using namespace jinja;
using Part = TaggedMessage::Part;
constexpr std::size_t npos = std::string_view::npos;
constexpr std::ptrdiff_t most_header_writes = 32;

std::size_t common_prefix(std::string_view a, std::string_view b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

std::size_t common_suffix(std::string_view a, std::string_view b) {
  return std::mismatch(a.rbegin(), a.rend(), b.rbegin(), b.rend()).first - a.rbegin();
}

/// The marker that `prompt` ends in, if it opens the reasoning, as <think> does.
std::string_view reasoning_opener(std::string_view prompt) {
  prompt = strip_right(prompt);
  const std::string_view last = prompt.substr(std::min(prompt.find_last_of("<["), prompt.size()));
  const std::string name = ascii_lower(last);
  const bool opens = marker_size(last) == last.size() && name.find("think") != npos && name.find('/') == npos &&
                     name.find("end") == npos;
  return opens ? last : "";
}

/// Where `whole` starts the header of a further turn, which some templates write whether or not it is asked for: in
/// the last writes that it shares with `prompt`, other than those that close every message. Otherwise its size.
std::size_t stray_header(const Rendering& prompt, const Rendering& whole) {
  std::size_t begin = whole.text.size();
  for (auto ours = whole.writes.rbegin(), theirs = prompt.writes.rbegin();
       ours - whole.writes.rbegin() < std::min(std::ssize(whole.writes), most_header_writes) &&
       theirs != prompt.writes.rend();
       ++ours, ++theirs) {
    if (whole.text.compare(ours->begin, npos, prompt.text, theirs->begin) != 0) break;
    if (ours->in_loop &&
        (ours->node != theirs->node || std::ranges::count(whole.writes, ours->node, &Rendering::Write::node) > 1))
      break;
    begin = ours->begin;
  }
  // It is a header only if the turn itself has it.
  const std::string_view header = strip_left(std::string_view(whole.text).substr(begin));
  const std::size_t word = marker_size(header) > 0 ? marker_size(header) : header.find_first_of(" \n");
  return !header.empty() && find_text(whole.text, header.substr(0, word)) < begin ? begin : whole.text.size();
}

/// The bytes at the end of `whole` that were written after its last loop.
std::size_t epilogue_size(const Rendering& whole) {
  const auto last =
      std::find_if(whole.writes.rbegin(), whole.writes.rend(), [](const auto& write) { return write.in_loop; });
  return last == whole.writes.rbegin() || last == whole.writes.rend() ? 0 : whole.text.size() - std::prev(last)->begin;
}

/// Respells "think>" with as many bytes, so that a template does not see the reasoning's tags, or undoes that.
std::string disguise(std::string string, bool on) {
  const std::string_view usual = "think>", other = "\x7Fhink>";
  for (std::size_t at = 0; (at = find_text(string, on ? usual : other, at)) != npos;)
    string[at] = (on ? other : usual)[0];
  return string;
}

Value disguise(const Value& message) {
  Members members = message.as_object();
  members.emplace_back("content", Value(disguise(message["content"].as_string(), true)));
  return Value(std::move(members));
}

DroppedPart dropped(const SpeltChat& chat, std::size_t index, Part part, bool trained) {
  const Value& message = chat.plain(index);
  const auto refuse = [&](const auto& what, const char* remedy) {
    return DroppedPart(index, text("message ", index + 1, ": the template does not write ", what,
                                   "\n  give a --chat-template that does, or ", remedy));
  };
  if (part == Part::call) return refuse("all of its \"tool_calls\"", "write the calls into its content");
  if (part == Part::inline_reasoning)
    return refuse("its reasoning, which ends in </think>", "take the reasoning out of the data");
  if (part == Part::reasoning) {
    return refuse("its reasoning (\"reasoning_content\" or \"thinking\")",
                  "move that into its content, between <think> and </think>");
  }
  const std::string start = excerpt(message["content"].str());
  if (!trained)
    return refuse(text("this ", message["role"].str(), " message, ", start),
                  "move its text into a message of another role");
  return refuse("all of its content, " + start, chat.tagged(index).has(Part::call)
                                                    ? "take the text beside its \"tool_calls\" out of the data"
                                                    : "take what it drops out of the data");
}

class TurnFinder {
 public:
  TurnFinder(const SpeltChat& chat, std::span<const std::size_t> order)
      : chat_(chat), order_(order), own_(chat.tagged(order.back())) {
    for (const std::size_t index : order) {
      plain_.push_back(chat.plain(index));
      tagged_.push_back(chat.tagged(index).value());
    }
    prompt_ = render(plain_, true);
  }

  Turn run(std::size_t fresh) {
    check_parts(fresh);
    const Rendering whole = render(plain_, false);
    const std::size_t end = stray_header(prompt_, whole);
    const bool is_marked = !whole.generated.empty();
    const std::string_view kept = std::string_view(whole.text).substr(0, end);

    Join join{prompt_.text, prompt_.text.size(), prompt_.text.size()};
    if (!kept.starts_with(prompt_.text)) join = reconcile(whole.text, end, is_marked);
    Turn turn{text(join.lead, kept.substr(join.from))};
    const auto place = [&](std::size_t at) {
      return std::min(at, end) + join.lead.size() - std::min(join.from, at + join.lead.size());
    };
    if (!is_marked) turn.trained.push_back({place(join.start), strip_right(turn.text).size()});
    for (const Span block : whole.generated) {
      if (block.end > join.start) turn.trained.push_back({place(block.begin), place(block.end)});
    }
    std::erase_if(turn.trained, [](Span span) { return span.begin >= span.end; });
    std::ranges::sort(turn.trained, {}, &Span::begin);
    require<InputError>(!turn.trained.empty() || !is_marked, "the template puts no {% generation %} block round it");

    for (const Span span : turn.trained) turn.lasting = std::max(turn.lasting, span.end);
    const std::size_t looped = whole.text.size() - epilogue_size(whole);
    if (!turn.trained.empty() && place(looped) > turn.trained[0].begin &&
        strip_right(kept.substr(0, looped)).ends_with('>'))
      turn.lasting = std::min(turn.lasting, place(looped));
    return turn;
  }

 private:
  /// The turn's text is `lead`, and then the whole rendering from `from` on. The model writes that from `start` on.
  struct Join {
    std::string_view lead;
    std::size_t from, start;
  };

  static List context_of(const List& messages) { return {messages.begin(), messages.end() - 1}; }

  /// As a prompt, it is without the last message.
  Rendering render(const List& messages, bool as_prompt) const {
    Rendering rendering = chat_.render(as_prompt ? context_of(messages) : messages, as_prompt);
    if (disguised_) rendering.text = disguise(std::move(rendering.text), false);
    return rendering;
  }

  void check_parts(std::size_t fresh) {
    Tags found = chat_.find_tags(tagged_, false);
    // The prompt asks for reasoning that the template cuts from every turn, as if all were history.
    if (own_.dropped(found, true) == Part::inline_reasoning && !reasoning_opener(prompt_.text).empty()) {
      disguised_ = true;
      plain_.back() = disguise(plain_.back());
      tagged_.back() = disguise(tagged_.back());
      found = chat_.find_tags(tagged_, false);
    }
    bool has_prompts_tags = false;
    for (const std::size_t index : order_.subspan(fresh, order_.size() - 1 - fresh)) {
      if (chat_.tagged(index).dropped(found, false) && !std::exchange(has_prompts_tags, true)) {
        found.merge(chat_.find_tags(context_of(tagged_), true));
      }
      if (const auto part = chat_.tagged(index).dropped(found, false)) throw dropped(chat_, index, *part, false);
    }
    if (const auto part = own_.dropped(found, true)) throw dropped(chat_, order_.back(), *part, true);
    if (disguised_) {
      const std::string whole = chat_.render(plain_, false).text;
      // The template wrote an empty block of its own in place of the reasoning.
      if (whole.find("</think>", common_prefix(whole, prompt_.text)) != npos)
        throw dropped(chat_, order_.back(), Part::inline_reasoning, true);
    }
  }

  /// Where `rendered` has written the last message before the turn, found by changing that message.
  std::size_t context_end(std::string_view rendered, bool as_prompt) const {
    if (order_.size() < 2) return 0;
    List changed = plain_;
    changed[order_.size() - 2] = tagged_[order_.size() - 2];
    return rendered.size() - common_suffix(rendered, render(changed, as_prompt).text);
  }

  /// For a rendering that does not start with the prompt. The earlier messages are taken as the prompt has them: a
  /// system message may be there alone. So is the header, if it agrees with the turn on whether there is reasoning.
  Join reconcile(std::string_view whole, std::size_t end, bool is_marked) const {
    const std::string_view prompt = prompt_.text;
    const std::size_t prompt_cut = context_end(prompt, true), cut = std::min(context_end(whole, false), end);
    const std::string_view header = prompt.substr(prompt_cut), rest = whole.substr(cut, end - cut);
    std::size_t same = common_prefix(header, rest);
    if (same == header.size()) return {prompt.substr(0, prompt_cut), cut, cut + same};
    while (same > 0 && (header[same] & 0xC0) == 0x80) --same;
    if (const std::size_t open = header.find_last_of("<[", same);
        open != npos && open + marker_size(header.substr(open)) > same)
      same = open;

    std::string_view answer = rest.substr(same);
    const std::string_view opener = reasoning_opener(header);
    const bool reasons = own_.has(Part::reasoning) || own_.has(Part::inline_reasoning);
    const bool agrees = opener.empty() ? !reasons && answer.find("</think>") == npos : reasons;
    if (is_marked || !agrees) return {prompt.substr(0, prompt_cut), cut, cut + same};

    if (!opener.empty()) {
      answer = strip_left(answer);
      if (answer.starts_with(opener)) answer = strip_left(answer.substr(opener.size()));
    } else if (const std::string content = plain_.back()["content"].str();
               !own_.has(Part::call) &&
               !strip_left(answer).starts_with(strip_left(strip_right(content)).substr(0, 8))) {
      fail<InputError>("its text does not start with the template's generation prompt, so its trained part is unknown",
                       "\n  the prompt goes on with ", excerpt(header.substr(same)), ", and the text with ",
                       excerpt(answer));
    }
    return {prompt, end - answer.size(), end - answer.size()};
  }

  const SpeltChat& chat_;
  std::span<const std::size_t> order_;
  const TaggedMessage& own_;
  List plain_, tagged_;
  bool disguised_ = false;
  Rendering prompt_;
};

}  // namespace

Turn find_turn(const SpeltChat& chat, std::span<const std::size_t> order, std::size_t fresh) {
  try {
    return TurnFinder(chat, order).run(fresh);
  } catch (const DroppedPart&) {
    throw;
  } catch (InputError& error) {
    if (order.size() > 1) {
      error.wrap(text("message ", order.back() + 1, ": "));
    } else {
      error.wrap("message 1 is the assistant's, with nothing before it: ",
                 "\n  put a system message before it, or make it context with \"weight\": 0");
    }
    throw;
  }
}

}  // namespace pb::lm
