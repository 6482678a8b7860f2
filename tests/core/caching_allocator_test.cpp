#include <pullback/core/caching_allocator.h>

#include <random>

#include "testing.h"

using namespace pb;

namespace {

constexpr Index mib = 1 << 20;

/// Hands out addresses that are never touched, with no gap between segments.
struct Addresses final : Allocator {
  Index capacity = Index{1} << 40, held = 0, calls = 0;
  std::uintptr_t next = mib;

  void* allocate(Index bytes) override {
    if (held + bytes > capacity) return nullptr;
    held += bytes;
    ++calls;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<void*>(std::exchange(next, next + static_cast<std::uintptr_t>(bytes)));
  }
  void release(void* /*data*/, Index bytes) noexcept override { held -= bytes; }
};

}  // namespace

TEST_CASE("cached blocks never overlap, and all join up again") {
  const auto upstream = std::make_shared<Addresses>();
  CachingAllocator cache(upstream);
  std::mt19937 random(1);
  std::map<std::byte*, Index> live;
  int overlaps = 0;
  for (int step = 0; step < 20000; ++step) {
    if (live.size() < 50 || random() % 2 == 0) {
      const Index bytes = 1 + static_cast<Index>(random() % (1U << (4 + random() % 23)));
      const auto [block, is_new] = live.emplace(static_cast<std::byte*>(cache.allocate(bytes)), bytes);
      overlaps += !is_new ||
                  (block != live.begin() && std::prev(block)->first + std::prev(block)->second > block->first) ||
                  (std::next(block) != live.end() && block->first + bytes > std::next(block)->first);
    } else {
      const auto block = std::next(live.begin(), static_cast<Index>(random() % live.size()));
      cache.release(block->first, block->second);
      live.erase(block);
    }
  }
  CHECK(overlaps == 0);
  for (const auto& [data, bytes] : live) cache.release(data, bytes);
  CHECK(cache.cached_bytes() == upstream->held);
  cache.trim();
  CHECK(upstream->held == 0);
}

TEST_CASE("a warm cache serves shorter steps without new memory") {
  const auto upstream = std::make_shared<Addresses>();
  CachingAllocator cache(upstream);
  const auto step = [&](Index length) {
    void* blocks[] = {cache.allocate(length * mib), cache.allocate(length * 100), cache.allocate(3 * length * mib)};
    for (void* block : blocks) cache.release(block, 0);
  };
  step(100);
  const Index calls = upstream->calls;
  for (Index length = 1; length <= 100; ++length) step(length);
  CHECK(upstream->calls == calls);
}

TEST_CASE("the cache is emptied before an allocation is given up") {
  const auto upstream = std::make_shared<Addresses>();
  upstream->capacity = 100 * mib;
  CachingAllocator cache(upstream);
  cache.release(cache.allocate(60 * mib), 0);
  CHECK(cache.allocate(70 * mib) != nullptr);
  CHECK(cache.allocate(40 * mib) == nullptr);
  CHECK(cache.allocate(29 * mib) != nullptr);
}
