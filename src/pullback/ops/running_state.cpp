#include <pullback/autograd/tape.h>
#include <pullback/core/graph.h>
#include <pullback/core/scoped.h>
#include <pullback/ops/running_state.h>

#include <ranges>

namespace pb {
namespace {

constinit thread_local detail::StateRollback* active_rollback = nullptr;

}  // namespace

void update_state(const Tensor& state, const Tensor& value, Location where) {
  if (!updates_state()) return;
  if (active_rollback != nullptr && state.defined()) active_rollback->before_update(state);
  assign(state, value, where);
}

namespace detail {

void StateRollback::attempt(const std::function<void()>& work) {
  const Scoped active(active_rollback, this);
  const auto forget = [&] {
    for (Entry& entry : entries_) entry.saved = {};
    std::erase_if(entries_, [](const Entry& entry) { return entry.state.is_only_handle(); });
  };
  try {
    work();
  } catch (const OutOfMemory&) {
    for (const auto& [state, saved] : std::views::reverse(entries_)) {  // of overlapping views, the oldest wins
      if (saved.defined()) assign(state, saved);
    }
    forget();
    throw;
  } catch (...) {
    forget();
    throw;
  }
  forget();
}

void StateRollback::save_known() {
  for (auto& [state, saved] : entries_) {
    if (!saved.defined()) saved = state.copy();
  }
}

void StateRollback::before_update(const Tensor& state) {
  const auto known = std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.state.is(state); });
  Entry& entry = known != entries_.end() ? *known : entries_.emplace_back(Entry{state, {}});
  if (!entry.saved.defined() && !is_capturing()) entry.saved = state.copy();
}

}  // namespace detail
}  // namespace pb
