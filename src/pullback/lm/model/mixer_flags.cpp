#include <pullback/lm/model/settings.h>

#include <algorithm>
#include <cmath>

namespace pb::lm {
namespace {

std::string flag_name(std::string key) {
  std::ranges::replace(key, '_', '-');
  return key;
}

}  // namespace

std::vector<MixerFlag> mixer_flags() {
  std::vector<MixerFlag> flags;
  for (MixerConfig& mixer : each_kind(MixerConfig())) {
    walk_settings(mixer, [&]<class T>(const char* key, T& /*member*/, Range range, const char* help) {
      if (help == nullptr) return;
      using Value = std::optional<std::conditional_t<std::is_same_v<T, Index>, Index, double>>;
      auto flag = std::ranges::find(flags, flag_name(key), &MixerFlag::name);
      if (flag == flags.end()) flag = flags.insert(flag, {flag_name(key), help, range, Value()});
      flag->mixers.push_back(kind_of(mixer));
    });
  }
  return flags;
}

std::optional<double> MixerFlag::given() const {
  return std::visit([](const auto& held) { return std::optional<double>(held); }, value);
}

void MixerFlag::apply(Description& description) const {
  const std::optional<double> number = given();
  if (!number) return;
  bool is_used = false;
  const auto set = [&, x = *number]<class T>(const char* key, T& member, Range /*range*/, const char* has_flag) {
    if (has_flag == nullptr || flag_name(key) != name) return;
    is_used = true;
    if constexpr (std::is_same_v<T, std::optional<Yarn>>) {
      member = Yarn{x, static_cast<Index>(std::ceil(static_cast<double>(description.context) / x))};
    } else if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::optional<double>>) {
      member = T(x);
    }
  };
  for (LayerDescription& layer : description.layers) walk_settings(layer.mixer, set);
  require<InputError>(is_used, "--", name, " applies only to ", comma_separated(mixers),
                      " layers, and --layers has none");
}

}  // namespace pb::lm
