// What those who walk the lists of settings in description.h share. Internal.
#pragma once

#include <pullback/lm/model/description.h>

namespace pb::lm {

/// Whether T is a `Template<...>`, such as a `std::optional`.
template <class T, template <class...> class Template>
inline constexpr bool is_a = false;
template <template <class...> class Template, class... Arguments>
inline constexpr bool is_a<Template<Arguments...>, Template> = true;

/// One of each kind in a variant such as `MixerConfig`, with its defaults.
template <class... Kinds>
std::vector<std::variant<Kinds...>> each_kind(const std::variant<Kinds...>& /*tag*/) {
  return {Kinds()...};
}

template <class... Kinds>
std::string kind_of(const std::variant<Kinds...>& part) {
  return std::array{Kinds::kind...}[part.index()];
}

/// Calls `f(key, member, range, help)` for each setting of a struct, or of the one in a variant. `help` may be null.
template <class Group, class F>
void walk_settings(Group& group, const F& f) {
  if constexpr (is_a<Group, std::variant>) {
    std::visit([&](auto& held) { walk_settings(held, f); }, group);
  } else {
    group.settings([&](const char* key, auto& member, Range range = {}, const char* help = nullptr) {
      f(key, member, range, help);
    });
  }
}

}  // namespace pb::lm
