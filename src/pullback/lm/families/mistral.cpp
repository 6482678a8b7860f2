// Mistral: Llama with a sliding window in every layer, unless `sliding_window` is null.
#include <pullback/lm/families/family.h>

namespace pb::lm {

Architecture describe_mistral(const JsonFields& file) {
  JsonFields config = with_defaults(file, {{"num_key_value_heads", 8}, {"sliding_window", 4096}});
  config.set("use_sliding_window", true);
  return llama_like(config, /*slides=*/[](Index /*layer*/) { return true; });
}

}  // namespace pb::lm
