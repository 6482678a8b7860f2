#include <pullback/lm/chat/jinja/output.h>
#include <pullback/lm/text/strings.h>

namespace pb::lm::jinja {

void Output::write(const Node& node, std::string_view piece, bool in_loop) {
  if (piece.empty()) return;
  require<InputError>(size() + piece.size() <= max_bytes, "the output is longer than ", max_bytes >> 20, " MiB");
  budget_.spend_bytes(piece.size());
  if (captures_ == 0) all_.writes.push_back({&node, size(), in_loop});
  std::size_t from = 0;
  std::erase_if(held_, [&](const Rendering& held) {
    budget_.spend(1 + piece.size() / 64);
    const std::size_t at = find_text(piece, held.text, from);
    if (at == std::string::npos) return false;
    for (const Span block : held.generated)
      all_.generated.push_back({size() + at + block.begin, size() + at + block.end});
    from = at + held.text.size();
    return true;
  });
  all_.text += piece;
}

Value Output::take(std::size_t begin, std::size_t blocks) {
  const std::string taken = all_.text.substr(begin);
  all_.text.resize(begin);
  if (all_.generated.size() > blocks) {
    budget_.spend(all_.generated.size() - blocks);
    Rendering& held = held_.emplace_back(Rendering{taken, {}, {}});
    for (const Span block : std::span(all_.generated).subspan(blocks)) {
      held.generated.push_back({block.begin - begin, block.end - begin});
    }
    all_.generated.resize(blocks);
  }
  return Value(taken);
}

}  // namespace pb::lm::jinja
