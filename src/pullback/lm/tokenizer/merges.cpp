#include <pullback/lm/tokenizer/merges.h>

#include <queue>
#include <utility>

namespace pb::lm {

// The tokens form a linked list, and a merge empties the right one's place. Candidates that a merge has spoilt stay
// in the heap, and are recognised when they come out.
//
// The heap of a long piece would outgrow the cache. So there the ranks are swept in turn, from left to right, and a
// place waits in its rank's list until then. The order is the same, since all that one merge leads to starts at or
// before its place. The lists need no sorting: a token is always made by the same merges, so one sweep fills each list.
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
  const bool sweeps = count > added_;  // which pays for a list for each rank
  std::vector<std::vector<Index>> waiting(sweeps ? added_ : 0);
  std::int32_t reached = sweeps ? -1 : added_;
  Index candidates = 0;

  const auto find = [&](Index at) {
    return at < 0 || links[at].after == count ? table_.end() : table_.find(key(tokens[at], tokens[links[at].after]));
  };
  const auto offer = [&](Index at) {
    const auto found = find(at);
    if (found == table_.end()) return;
    ++candidates;
    if (found->second.rank > reached) return waiting[found->second.rank].push_back(at);
    heap.push({found->second, at, tokens[at], tokens[links[at].after]});
  };
  const auto drain = [&] {
    while (!heap.empty()) {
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
  };

  for (Index at = 0; at < count; ++at) {
    links[at] = {at - 1, at + 1};
    offer(at);
  }
  drain();
  for (std::vector<Index>& list : waiting) {
    ++reached;
    for (const Index at : std::exchange(list, {})) {
      const auto found = find(at);
      if (found == table_.end() || found->second.rank != reached) continue;
      heap.push({found->second, at, tokens[at], tokens[links[at].after]});
      drain();
    }
  }
  std::erase(tokens, gone);
  return candidates;
}

}  // namespace pb::lm
