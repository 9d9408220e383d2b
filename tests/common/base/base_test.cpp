#include <gtest/gtest.h>

#include <random>
#include <set>

#include "common/base/arena.h"
#include "common/base/random.h"
#include "common/base/text.h"

namespace rankwise {
namespace {

TEST(Arena, BlocksNeverOverlapAndGapsJoinAgain) {
  constexpr size_t kCapacity = 1 << 20;
  Arena arena(kCapacity);
  std::mt19937 random(8);
  std::map<char*, size_t> live;
  for (int round = 0; round < 5000; ++round) {
    const size_t size = random() % 40000 + 1;
    if (auto* block = static_cast<char*>(random() % 3 > 0 ? arena.allocate(size) : nullptr)) {
      const auto [at, is_new] = live.emplace(block, size);
      ASSERT_TRUE(is_new && arena.owns(block + size - 1) &&
                  reinterpret_cast<uintptr_t>(block) % 64 == 0);
      ASSERT_TRUE(at == live.begin() || std::prev(at)->first + std::prev(at)->second <= block);
      ASSERT_TRUE(std::next(at) == live.end() || block + size <= std::next(at)->first);
    } else if (!live.empty()) {
      arena.release(live.extract(std::next(live.begin(), random() % live.size())).key());
    }
  }
  for (const auto& entry : live) arena.release(entry.first);
  EXPECT_NE(arena.allocate(kCapacity), nullptr);
  EXPECT_EQ(arena.allocate(1), nullptr);
}

TEST(RandomKey, DrawsStandardNormalValuesThatDependOnTheName) {
  const RandomKey key = RandomKey(0).with("a");
  double sum = 0, squares = 0, products = 0;
  for (int i = 0; i < 100000; ++i) {
    sum += key.normal(i);
    squares += key.normal(i) * key.normal(i);
    products += key.normal(i) * RandomKey(0).with("b").normal(i);
  }
  EXPECT_NEAR(sum / 1e5, 0, 0.01);
  EXPECT_NEAR(squares / 1e5, 1, 0.02);
  EXPECT_NEAR(products / 1e5, 0, 0.01);
}

TEST(RandomKey, PermutesAnyCount) {
  for (const int64_t count : {1, 2, 3, 16, 17, 1000}) {
    std::set<int64_t> seen;
    for (int64_t i = 0; i < count; ++i) seen.insert(RandomKey(count).permuted(i, count));
    EXPECT_EQ(std::ssize(seen), count);
    EXPECT_EQ(*seen.rbegin(), count - 1);
  }
}

TEST(Text, ControlCharactersAndBrokenUtf8NeverReachATerminal) {
  EXPECT_EQ(printable("größe 層"), "größe 層");
  EXPECT_EQ(printable("a\x1b[2J\n\xc2\x9b\xff\xe2\x82"), R"(a\x1b[2J\x0a\xc2\x9b\xff\xe2\x82)");
  for (const char last : {'\xaa', '\xae'})  // an embedding and an override of the direction
    EXPECT_TRUE(printable(std::string("\xe2\x80") + last).starts_with(R"(\xe2\x80\xa)"));
}

}  // namespace
}  // namespace rankwise
