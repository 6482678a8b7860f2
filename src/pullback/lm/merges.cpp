#include <pullback/lm/merges.h>

#include <queue>

namespace pb::lm {

// The tokens form a linked list, and a merge empties the right one's place. Candidates that a merge has spoilt stay
// in the heap, and are recognised when they come out.
Index Merges::apply(std::vector<Token>& tokens) const {
  const Index count = std::ssize(tokens);
  if (count < 2) return 0;
  constexpr Token gone = -1;
  struct Links {
    Index before, after;
  };
  struct Candidate {
    Merge merge;
    Index at;
    Token left, right;
    bool operator<(const Candidate& other) const {
      return std::pair(merge.rank, at) > std::pair(other.merge.rank, other.at);
    }
  };
  std::vector<Links> links(count);
  std::priority_queue<Candidate> heap;
  const auto offer = [&](Index at) {
    if (at < 0 || links[at].after == count) return;
    const Token left = tokens[at], right = tokens[links[at].after];
    if (const auto found = table_.find(key(left, right)); found != table_.end()) {
      heap.push({found->second, at, left, right});
    }
  };
  for (Index at = 0; at < count; ++at) {
    links[at] = {at - 1, at + 1};
    offer(at);
  }

  Index candidates = 0;
  for (; !heap.empty(); ++candidates) {
    const auto [merge, at, left, right] = heap.top();
    heap.pop();
    const Index next = links[at].after;
    if (tokens[at] != left || next == count || tokens[next] != right) continue;
    tokens[at] = merge.merged;
    tokens[next] = gone;
    links[at].after = links[next].after;
    if (links[at].after < count) links[links[at].after].before = at;
    offer(links[at].before);
    offer(at);
  }
  std::erase(tokens, gone);
  return candidates;
}

}  // namespace pb::lm
