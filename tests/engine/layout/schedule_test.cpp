#include "engine/layout/schedule.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

#include "engine/layout/rules.h"
#include "support/reference_tables.h"
#include "support/scratch.h"

namespace rankwise {
namespace {

/// Plays the orders with sends that block until the peer receives, and with no tags. False if that
/// deadlocks, delivers one message for another, or computes a pass whose input has not arrived.
bool survives_blocking_sends(const Orders& orders, int chunks) {
  const int stages = static_cast<int>(orders.size());
  std::vector<size_t> next(stages);
  std::set<std::tuple<Pass, int, int>> arrived;
  for (bool moved = true; moved;) {
    moved = false;
    for (int stage = 0; stage < stages; ++stage) {
      if (next[stage] == orders[stage].size()) continue;
      const Action& a = orders[stage][next[stage]];
      const int part = a.chunk * stages + stage;
      const int step = a.pass == Pass::Forward ? 1 : -1;
      if (a.verb == Verb::Receive) continue;
      if (a.verb == Verb::Compute) {
        const bool has_source = part - step >= 0 && part - step < stages * chunks;
        if (has_source && !arrived.contains({a.pass, part, a.microbatch})) return false;
      } else {
        const int peer = (part + step) % stages;
        if (next[peer] == orders[peer].size()) return false;
        const Action& b = orders[peer][next[peer]];
        const int awaited = (peer + stages + (b.pass == Pass::Forward ? -1 : 1)) % stages;
        if (b.verb != Verb::Receive || awaited != stage) continue;
        if (b != Action{Verb::Receive, a.pass, (part + step) / stages, a.microbatch}) return false;
        arrived.insert({a.pass, part + step, a.microbatch});
        ++next[peer];
      }
      ++next[stage];
      moved = true;
    }
  }
  for (int stage = 0; stage < stages; ++stage) {
    if (next[stage] < orders[stage].size()) return false;
  }
  return true;
}

TEST(Schedule, OrdersAreThoseOfInternEvo) {
  for (const auto& table : reference_table("pipeline_orders")) {
    const Layout layout{
        .pp = table["stages"], .microbatches = table["microbatches"], .chunks = table["chunks"]};
    if (table.contains("refused")) {
      EXPECT_CONTAINS(error_of([&] { check_layout(layout); }), "must be a multiple of the pp=");
      continue;
    }
    nlohmann::json orders;
    for (const auto& order : training_orders(layout)) {
      orders.push_back(nlohmann::json::array());
      for (const Action& a : order) {
        orders.back().push_back({a.pass == Pass::Forward ? "F" : "B", a.chunk, a.microbatch});
      }
    }
    EXPECT_EQ(orders, table["orders"]) << layout.text();
  }
}

TEST(Schedule, NoneDeadlocksWhenSendsBlockAndTagsAreIgnored) {
  std::mt19937 random(4);
  const auto upto = [&](int most) { return static_cast<int>(random() % most) + 1; };
  for (int found = 0; found < 200;) {
    const Layout layout{.pp = upto(6) + 1,
                        .microbatches = upto(14),
                        .chunks = upto(4),
                        .schedule = static_cast<Schedule>(random() % 2)};
    if (!works(layout)) continue;
    ++found;
    for (const Orders& passes : {training_orders(layout), evaluation_orders(layout)}) {
      EXPECT_TRUE(survives_blocking_sends(with_transfers(passes, layout.chunks), layout.chunks))
          << layout.text();
    }
  }
}

TEST(Schedule, TwoMessagesThatCrossBetweenTwoStagesWouldBeCaught) {
  Orders orders = with_transfers(training_orders({.pp = 2, .microbatches = 4, .chunks = 2}), 2);
  const auto both_transfers = [](const Action& a, const Action& b) {
    return a.verb != Verb::Compute && b.verb != Verb::Compute;
  };
  const auto pair = std::ranges::adjacent_find(orders[1], both_transfers);
  std::iter_swap(pair, pair + 1);
  EXPECT_FALSE(survives_blocking_sends(orders, 2));
}

TEST(Schedule, TheSimulatorFindsBubblePeakAndDeadlock) {
  Orders orders = training_orders({.pp = 4, .microbatches = 8});
  EXPECT_DOUBLE_EQ(simulate(orders, 1).bubble, 3.0 / 11);
  EXPECT_EQ(simulate(orders, 1).peak_activations, (std::vector{4, 3, 2, 1}));
  EXPECT_DOUBLE_EQ(simulate(training_orders({.pp = 4, .microbatches = 8, .chunks = 2}), 2).bubble,
                   3.0 / 19);
  EXPECT_EQ(simulate(training_orders({.pp = 2, .microbatches = 8, .schedule = Schedule::GPipe}), 1)
                .peak_activations,
            (std::vector{8, 8}));
  std::swap(orders[3][0], orders[3][1]);
  EXPECT_CONTAINS(error_of([&] { simulate(orders, 1); }), "deadlocks");
}

}  // namespace
}  // namespace rankwise
