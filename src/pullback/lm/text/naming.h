// Saying where in the input a fault lies.
#pragma once

#include <pullback/core/error.h>

namespace pb::lm {

/// Runs `work`, and opens any `InputError` from it with "PLACE: ".
template <class F>
auto naming(std::string_view place, const F& work) {
  try {
    return work();
  } catch (InputError& error) {
    error.wrap(text(place, ": "));
    throw;
  }
}

}  // namespace pb::lm
