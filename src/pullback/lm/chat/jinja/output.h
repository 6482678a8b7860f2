// What a template writes, and where its parts came from.
#pragma once

#include <pullback/lm/chat/jinja/parser.h>

namespace pb::lm::jinja {

/// Bytes of a text.
struct Span {
  std::size_t begin = 0, end = 0;
};

struct Rendering {
  /// What one `{{ }}`, or one run of the template's plain text, added.
  struct Write {
    const Node* node;
    std::size_t begin;
    bool in_loop;
  };

  std::string text;
  std::vector<Write> writes;
  std::vector<Span> generated;  ///< What the `{% generation %}` blocks wrote.
};

/// Builds a `Rendering`. A macro or a block may capture what it writes, to give it as a value.
class Output {
 public:
  explicit Output(Budget& budget) : budget_(budget) {}

  std::size_t size() const { return all_.text.size(); }
  void write(const Node& node, std::string_view piece, bool in_loop);
  /// Marks all that was written since the size was `begin`.
  void mark_generated(std::size_t begin) { all_.generated.push_back({begin, size()}); }

  /// What `work` writes.
  template <class F>
  Value capture(const F& work) {
    const std::size_t begin = size(), blocks = all_.generated.size();
    ++captures_;
    work();
    --captures_;
    return take(begin, blocks);
  }

  Rendering finish() { return std::move(all_); }

 private:
  Value take(std::size_t begin, std::size_t blocks);

  Budget& budget_;
  Rendering all_;
  std::vector<Rendering> held_;  // captures with generation blocks, which are marked when their text is written
  int captures_ = 0;
};

}  // namespace pb::lm::jinja
