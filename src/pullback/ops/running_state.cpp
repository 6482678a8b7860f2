#include <pullback/autograd/tape.h>
#include <pullback/core/graph.h>
#include <pullback/core/scoped.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/running_state.h>

#include <cmath>
#include <ranges>

namespace pb {
namespace {

constinit thread_local detail::StateRollback* active_rollback = nullptr;

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.address() == b.address() && a.options() == b.options() && a.shape() == b.shape() &&
         a.strides() == b.strides();
}

}  // namespace

void update_state(const Tensor& state, const Tensor& value, Location where) {
  if (!updates_state()) return;
  if (active_rollback != nullptr && state.defined()) active_rollback->before_update(state);
  assign(state, value.defined() ? value.detached() : value, where);
}

namespace detail {

void StateRollback::attempt(const std::function<void()>& work) {
  const Scoped active(active_rollback, this);
  const auto forget = [&] {
    backups_.clear();
    std::erase_if(known_, [](const Known& known) { return !known.in_graph && known.state.is_only_handle(); });
  };
  try {
    work();
  } catch (const OutOfMemory&) {
    for (const auto& [state, old] : std::views::reverse(backups_)) assign(state, old);
    forget();
    throw;
  } catch (...) {
    forget();
    throw;
  }
  forget();
}

void StateRollback::save_known() {
  for (const Known& known : known_) save(known.state);
}

void StateRollback::capture_step(const std::function<void()>& work) {
  const Scoped whole(captures_step_, true);
  const Scoped in_graph(backups_, std::vector<Backup>());
  work();
}

void StateRollback::undo_unless_finite(const Tensor& norm) const {
  if (backups_.empty()) return;
  const Untaped untaped;
  const Tensor is_finite = norm < HUGE_VAL;
  for (const auto& [state, old] : std::views::reverse(backups_)) {
    const Tensor keeps = state.device() == norm.device() ? is_finite : is_finite.copy(state.options(is_finite.dtype()));
    assign(state, where(keeps, state, old));
  }
}

void StateRollback::before_update(const Tensor& state) {
  const auto found = std::ranges::find_if(known_, [&](const Known& known) { return is_same_view(known.state, state); });
  (found != known_.end() ? *found : known_.emplace_back(Known{state})).in_graph |= is_capturing();
  if (!is_capturing() || captures_step_) save(state);
}

void StateRollback::save(const Tensor& state) {
  if (std::ranges::none_of(backups_, [&](const Backup& backup) { return is_same_view(backup.state, state); }))
    backups_.push_back({state, state.copy()});
}

}  // namespace detail
}  // namespace pb
