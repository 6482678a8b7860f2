// Watching a run: names for its parts, and a hook round every forward and VJP.
#pragma once

#include <pullback/core/op_def.h>

namespace pb {

/// A dotted name such as "layers.3.mlp", shared by the tape nodes made under it. Null at the top level.
using ScopeName = std::shared_ptr<const std::string>;

/// Extends this thread's name by one part until the scope ends.
class NameScope {
 public:
  explicit NameScope(std::string_view part);
  /// Replaces the whole name.
  explicit NameScope(ScopeName name);
  static ScopeName current();

 private:
  ScopeName name_;
  Scoped<const ScopeName*> scoped_;
};

struct OpEvent {
  OpRef op;
  Pass pass;
  std::string_view scope;  ///< In a VJP, that of the forward call.
  Location where;
  int depth;  ///< 0 for the user's calls, and more for ops that other ops call.
};

/// Ops that an observer itself calls are neither observed nor recorded.
class Observer {
 public:
  virtual ~Observer() = default;
  /// Before a forward, the inputs are as the caller gave them, and `held` fields may still be set.
  /// Before a VJP, the cotangents are in place.
  virtual void before(const OpEvent& /*event*/) {}
  /// The outputs, or the gradients, are in place. Not called if the op threw.
  virtual void after(const OpEvent& /*event*/) {}
  /// Backward has passed the last op that contributes to `leaf`.
  virtual void gradient_ready(const Tensor& /*leaf*/, const Tensor& /*gradient*/) {}
};

/// Shows this thread's ops to `observer`, and to those of enclosing scopes, until the scope ends.
class ObserverScope {
 public:
  explicit ObserverScope(Observer& observer);

  static bool any();
  static void notify(const std::function<void(Observer&)>& f);

 private:
  Observer& observer_;
  Scoped<const ObserverScope*> scoped_;
};

}  // namespace pb
