#include <fmt/format.h>
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "engine/layout/mesh.h"
#include "engine/layout/rules.h"
#include "engine/layout/sweep.h"
#include "support/reference_tables.h"
#include "support/scratch.h"

namespace rankwise {
namespace {

constexpr Capacity kBuiltIn{.layers = 8, .heads = 24, .experts = 0};

std::string refusal(const std::string& text, const Capacity& capacity = kBuiltIn) {
  return error_of([&] { check_layout(Layout::parse(text), capacity); });
}

Layout random_layout(std::mt19937& random) {
  const auto upto = [&](int most) { return static_cast<int>(random() % most) + 1; };
  return {.dp = upto(6),
          .pp = upto(10),
          .tp = upto(28),
          .ep = upto(3),
          .mode = static_cast<TensorMode>(random() % 4),
          .depth = upto(2),
          .sp = upto(2) == 1,
          .microbatches = upto(7) - 1,
          .chunks = upto(3),
          .zero = upto(4) - 1,
          .zero_group = upto(4) - 1,
          .cp = upto(2)};
}

TEST(Layout, ReadsWhatItWritesAndWhatPeopleType) {
  const std::string text = "dp=4,pp=2,tp=8,mode=2.5d,depth=2,microbatches=4,schedule=gpipe,zero=1";
  EXPECT_EQ(Layout::parse(text).text(), text);
  EXPECT_EQ(Layout::parse(" DP = 2, tp=4 ,mode=2D,"), Layout::parse("dp=2,tp=4,mode=2d"));
  EXPECT_EQ(Layout::parse("pp=3").microbatch_count(), 3);
}

TEST(Layout, NamesWhatIsWrongWithAString) {
  EXPECT_CONTAINS(refusal("microbatch=2"), "Did you mean 'microbatches'?");
  EXPECT_CONTAINS(refusal("dp=0"), "dp=0 is not a count");
  EXPECT_CONTAINS(refusal("dp=2x"), "dp=2x is not a count");
  EXPECT_CONTAINS(refusal("dp=2,dp=2"), "given twice");
  EXPECT_CONTAINS(refusal("dp"), "not key=value");
  EXPECT_CONTAINS(refusal("mode=4d"), "1d, 2d, 2.5d, 3d");
  EXPECT_CONTAINS(refusal("dp=1048576,tp=1048576,pp=1048576"), "limit");
  EXPECT_CONTAINS(refusal("\x1b[2J=1"), "\\x1b");
}

TEST(Layout, ARefusalGivesNumbersRuleAndANeighbour) {
  EXPECT_CONTAINS(refusal("dp=2,tp=5"), "24 key-value heads 5 ways");
  EXPECT_CONTAINS(refusal("dp=2,tp=5"), "Try dp=5,tp=2");
  EXPECT_CONTAINS(refusal("tp=6,mode=2d"), "needs a square. Try tp=6");
  EXPECT_CONTAINS(refusal("pp=9"), "Try dp=3,pp=3");
  EXPECT_CONTAINS(refusal("zero=4"), "from 0 to 3");
  EXPECT_CONTAINS(refusal("tp=2", {.heads = 3}), "Try dp=2");
  EXPECT_CONTAINS(refusal("dp=2,ep=2"), "has none");
  EXPECT_CONTAINS(refusal("dp=6,ep=3", {.experts = 4}), "4 experts");
  EXPECT_CONTAINS(refusal("dp=4,zero_group=2"), "needs zero=1");
  EXPECT_CONTAINS(refusal("dp=4,zero=1,zero_group=3"), "must divide dp=4");
  EXPECT_CONTAINS(refusal("tp=4,mode=2d,sp=1"), "needs mode=1d");
  EXPECT_CONTAINS(refusal("pp=100000", {}), "limit");
}

TEST(Layout, TheSuggestedNeighbourAlwaysWorksOnAsManyRanks) {
  std::mt19937 random(2);
  int refused = 0;
  for (int round = 0; round < 500; ++round) {
    const Layout asked = random_layout(random);
    const std::string message = refusal(asked.text());
    if (message == "no error") continue;
    ++refused;
    const std::string nearby = message.substr(message.rfind("Try ") + 4);
    EXPECT_EQ(refusal(nearby), "no error") << message;
    EXPECT_EQ(Layout::parse(nearby).ranks(), asked.ranks()) << message;
  }
  EXPECT_GT(refused, 300);
}

TEST(Mesh, GroupsAreThoseOfColossalAI) {
  for (const auto& table : reference_table("rank_groups")) {
    const Mesh mesh(Layout::parse(fmt::format(
        "dp={},pp={},tp={},mode={},depth={}", table["data"].dump(), table["pipeline"].dump(),
        table["tensor"].dump(), table["mode"].get<std::string>(),
        table["depth"].is_null() ? "1" : table["depth"].dump())));
    nlohmann::json groups;
    for (const auto& [name, axes] : mesh.group_kinds()) groups[name] = mesh.groups(axes);
    EXPECT_EQ(groups, table["groups"]) << mesh.layout.text();
  }
}

TEST(Mesh, EveryKindOfGroupPartitionsTheWorld) {
  std::mt19937 random(3);
  for (int found = 0; found < 100;) {
    const Layout layout = random_layout(random);
    if (!works(layout)) continue;
    ++found;
    const Mesh mesh(layout);
    for (const auto& [name, axes] : mesh.group_kinds()) {
      std::vector<int> memberships(layout.ranks());
      for (const auto& group : mesh.groups(axes)) {
        for (const int rank : group) ++memberships.at(rank);
        EXPECT_EQ(members_along(axes, group.back()), group);
      }
      EXPECT_EQ(memberships, std::vector<int>(layout.ranks(), 1))
          << name << " of " << layout.text();
    }
  }
}

TEST(Sweep, HasEverySplitAndPairsOfOptions) {
  const auto layouts = sweep_layouts(8, {.layers = 8, .heads = 24, .experts = 4});
  std::set<std::string> splits;
  for (const Layout& l : layouts) {
    splits.insert(
        Layout{.dp = l.dp, .pp = l.pp, .tp = l.tp, .mode = l.mode, .depth = l.depth}.text());
  }
  for (int dp = 1; dp <= 8; ++dp) {
    for (int pp = 1; dp * pp <= 8; ++pp) {
      for (int tp = 1; dp * pp * tp <= 8; ++tp) {
        EXPECT_EQ(splits.contains(Layout{.dp = dp, .pp = pp, .tp = tp}.text()), 24 % tp == 0);
      }
    }
  }
  for (const char* split : {"pp=2,tp=4,mode=2d", "tp=8,mode=2.5d,depth=2", "tp=8,mode=3d"}) {
    EXPECT_TRUE(splits.contains(split)) << split;
  }
  for (const auto [stage, schedule] :
       {std::pair{1, Schedule::GPipe}, {2, Schedule::GPipe}, {3, Schedule::ZeroBubble}}) {
    std::set<std::array<int, 4>> pairs;
    for (const Layout& l : layouts) {
      const std::array on = {l.sp,
                             l.overlap,
                             l.scatter,
                             l.balance,
                             l.zero == stage,
                             l.chunks > 1,
                             l.ep > 1,
                             l.schedule == schedule,
                             l.cp > 1,
                             l.recompute};
      for (int a = 0; a < 10; ++a) {
        for (int b = 0; b < a; ++b) pairs.insert({a, b, on[a], on[b]});
      }
    }
    EXPECT_EQ(pairs.size(), 45 * 4) << "zero=" << stage;
  }
}

}  // namespace
}  // namespace rankwise
