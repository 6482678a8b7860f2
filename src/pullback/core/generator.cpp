#include <pullback/core/generator.h>

namespace pb {

Generator& generator() {
  static constinit thread_local Generator state;
  return state;
}

Tensor next_key(Device device) {
  Generator& state = generator();
  return tensor({static_cast<Index>(state.seed), static_cast<Index>(state.draws++)}, device);
}

}  // namespace pb
