// Counter-based random numbers, the same on every device.
#pragma once

#include <pullback/core/tensor.h>

namespace pb {

/// All the state there is: copy it to save it, assign it to rewind.
struct Generator {
  std::uint64_t seed = 0;
  std::uint64_t draws = 0;
};

/// This thread's generator.
Generator& generator();
inline void seed(std::uint64_t value) { generator() = {.seed = value}; }

/// The key of the next draw, int64 [2]. A random op takes it as an input, so the op itself is a pure function.
Tensor next_key(Device device);

struct RandomBits {
  std::uint32_t word[4];
};

/// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"): block `block` of a draw's stream.
PB_HOST_DEVICE inline RandomBits philox(std::uint64_t seed, std::uint64_t draw, std::uint64_t block) {
  const auto low = [](std::uint64_t v) { return static_cast<std::uint32_t>(v); };
  const auto high = [](std::uint64_t v) { return static_cast<std::uint32_t>(v >> 32); };
  RandomBits bits{{low(block), high(block), low(draw), high(draw)}};
  std::uint32_t key0 = low(seed), key1 = high(seed);
  for (int round = 0; round < 10; ++round) {
    const std::uint64_t a = 0xD2511F53ULL * bits.word[0], b = 0xCD9E8D57ULL * bits.word[2];
    bits = {{high(b) ^ bits.word[1] ^ key0, low(b), high(a) ^ bits.word[3] ^ key1, low(a)}};
    key0 += 0x9E3779B9U;
    key1 += 0xBB67AE85U;
  }
  return bits;
}

/// In [0, 1), and exact in fp32.
PB_HOST_DEVICE inline float unit_interval(std::uint32_t word) { return static_cast<float>(word >> 8) * 0x1p-24F; }

}  // namespace pb
