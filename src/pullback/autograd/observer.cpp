#include <pullback/autograd/observer.h>
#include <pullback/autograd/tape.h>

namespace pb {
namespace {

constinit thread_local const ScopeName* innermost_name = nullptr;
constinit thread_local const ObserverScope* innermost_observer = nullptr;

ScopeName extended(const ScopeName& name, std::string_view part) {
  if (part.empty()) return name;
  return std::make_shared<const std::string>(name ? text(*name, '.', part) : text(part));
}

}  // namespace

NameScope::NameScope(std::string_view part) : NameScope(extended(current(), part)) {}
NameScope::NameScope(ScopeName name) : name_(std::move(name)), scoped_(innermost_name, &name_) {}
ScopeName NameScope::current() { return innermost_name != nullptr ? *innermost_name : nullptr; }

ObserverScope::ObserverScope(Observer& observer) : observer_(observer), scoped_(innermost_observer, this) {}
bool ObserverScope::any() { return innermost_observer != nullptr; }

void ObserverScope::notify(const std::function<void(Observer&)>& f) {
  const Untaped untaped;
  const Scoped<const ObserverScope*> hidden(innermost_observer, nullptr);
  for (const ObserverScope* scope = hidden.previous(); scope != nullptr; scope = scope->scoped_.previous()) {
    f(scope->observer_);
  }
}

}  // namespace pb
