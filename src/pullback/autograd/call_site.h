// Letting library code that calls many ops, such as a layer, stand for one line of its caller.
#pragma once

#include <pullback/core/error.h>
#include <pullback/core/scoped.h>

namespace pb::detail {

extern constinit thread_local const Location* call_site;

/// Runs `work`. Its errors, and its ops in backward and to observers, name `where`. The outermost such place wins.
template <class F>
auto called_at(Location where, const F& work) {
  if (call_site != nullptr) return work();
  const Scoped<const Location*> scoped(call_site, &where);
  try {
    return work();
  } catch (Error& error) {
    const std::string line = text("\n  called at ", where);
    if (!std::string_view(error.what()).ends_with(line)) error.wrap("", line);
    throw;
  }
}

}  // namespace pb::detail
