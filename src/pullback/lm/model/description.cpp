#include <pullback/lm/model/settings.h>
#include <pullback/ops/attention.h>
#include <pullback/ops/kda.h>

#include <algorithm>

namespace pb::lm {
namespace {

static_assert(range::attention_head_size.most == ops::Attention::max_head_size &&
              range::head_size.most == ops::Kda::max_head_size);

// What must hold between the settings of a struct, once each is in its range.

void check_relations(const auto& /*unrelated*/) {}

void check_groups(Index heads, Index kv_heads) {
  require<InputError>(heads % kv_heads == 0, "heads (", heads, ") must be a multiple of kv_heads (", kv_heads, ")");
}

void check_relations(const RopeScaling& s) {
  require<InputError>(s.high_turns > s.low_turns, "high_turns must be above low_turns");
}

void check_relations(const Yarn& y) {
  require<InputError>(y.beta_fast > y.beta_slow, "beta_fast must be above beta_slow");
}

void check_relations(const Rope& rope) {
  require<InputError>(!rope.yarn || rope.theta > 1, "yarn needs a theta above 1");
}

void check_relations(const AttentionConfig& m) {
  check_groups(m.heads, m.kv_heads);
  require<InputError>(m.head_size % 2 == 0, "head_size must be even, got ", m.head_size);
  const Index rotary = m.rotary_size();
  require<InputError>(rotary % 2 == 0 && rotary <= m.head_size, "rope.channels must be even and at most head_size (",
                      m.head_size, "), got ", rotary);
  if (m.rope && m.rope->long_rope) {
    const LongRope& factors = *m.rope->long_rope;
    require<InputError>(
        std::ssize(factors.short_factors) == rotary / 2 && std::ssize(factors.long_factors) == rotary / 2,
        "rope.long_rope needs ", rotary / 2, " factors in each list");
  }
  require<InputError>(!m.fused_qkv || !(m.keys_as_values || m.kv_source),
                      "fused_qkv excludes keys_as_values and kv_source");
}

void check_relations(const MlaConfig& m) {
  check_groups(m.heads, m.kv_heads);
  require<InputError>(m.rope_size % 2 == 0, "rope_size must be even, got ", m.rope_size);
  range::head_size.check("nope_size + rope_size", static_cast<double>(m.nope_size + m.rope_size));
  require<InputError>(!m.yarn || m.rotary, "yarn needs rotary positions");
  check_relations(m.rope());
}

void check_value_groups(Index heads, Index value_heads) {
  require<InputError>(value_heads % heads == 0, "value_heads (", value_heads, ") must be a multiple of heads (", heads,
                      ")");
}

void check_relations(const KdaConfig& m) { check_value_groups(m.heads, m.value_heads); }
void check_relations(const GdnConfig& m) { check_value_groups(m.heads, m.value_heads); }

void check_relations(const NsaConfig& m) {
  check_groups(m.heads, m.kv_heads);
  require<InputError>(m.init_blocks + m.local_blocks <= m.top_k, "top_k (", m.top_k,
                      ") must be at least init_blocks + local_blocks (", m.init_blocks, " + ", m.local_blocks, ")");
}

void check_relations(const Description& d) {
  for (Index i = 0; i < std::ssize(d.layers); ++i) {
    const auto* m = std::get_if<AttentionConfig>(&d.layers[i].mixer);
    if (m == nullptr || !m->kv_source) continue;
    const auto* source = *m->kv_source < i ? std::get_if<AttentionConfig>(&d.layers[*m->kv_source].mixer) : nullptr;
    require<InputError>(
        source && !source->kv_source && source->kv_heads == m->kv_heads && source->head_size == m->head_size, "layers.",
        i,
        ".attention.kv_source must be an earlier attention layer with keys of its own, "
        "and with the same kv_heads and head_size; got ",
        *m->kv_source);
  }
}

/// An error opens with the path of the setting, such as "layers.2.nsa.top_k".
template <class T>
void check_setting(const std::string& key, T& value, Range range = {}) {
  if constexpr (is_a<T, std::optional>) {
    if (value) check_setting(key, *value, range);
  } else if constexpr (std::is_same_v<T, std::vector<double>>) {
    for (const double number : value) range.check(key, number);
  } else if constexpr (is_a<T, std::vector>) {
    range.check("the number of " + key, static_cast<double>(value.size()));
    for (std::size_t i = 0; i < value.size(); ++i) check_setting(text(key, '.', i), value[i]);
  } else if constexpr (is_a<T, std::variant>) {
    std::visit([&](auto& held) { check_setting(kind_of(value), held); }, value);
  } else if constexpr (std::is_class_v<T>) {
    try {
      walk_settings(value, [](const char* name, auto& member, Range own, auto) { check_setting(name, member, own); });
      check_relations(value);
    } catch (InputError& error) {
      error.wrap(key + '.');
      throw;
    }
  } else if constexpr (!std::is_same_v<T, bool> && !std::is_enum_v<T>) {
    range.check(key, static_cast<double>(value));
  }
}

}  // namespace

void Range::check(std::string_view name, double value) const {
  const bool is_low = !(is_open ? value > least : value >= least), is_high = is_open ? value >= most : value > most;
  require<InputError>(!is_low, name, " must be ", is_open ? "above " : "at least ", least, ", got ", value);
  require<InputError>(!is_high, name, " must be ", is_open ? "below " : "at most ", most, ", got ", value);
}

void check(const Description& description) {
  Description walked = description;
  check_setting("decoder", walked);
}

}  // namespace pb::lm
