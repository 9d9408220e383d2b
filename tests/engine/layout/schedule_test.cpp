#include "engine/layout/schedule.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

#include "engine/layout/layer_actions.h"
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
        const bool has_source =
            a.pass != Pass::Weights && part - step >= 0 && part - step < stages * chunks;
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
                        .schedule = static_cast<Schedule>(random() % 3),
                        .recompute = upto(2) == 1};
    if (!works(layout)) continue;
    ++found;
    for (const Orders& passes : {training_orders(layout), evaluation_orders(layout)}) {
      EXPECT_TRUE(survives_blocking_sends(with_transfers(passes, layout), layout.chunks))
          << layout.text();
    }
  }
}

TEST(Schedule, TwoMessagesThatCrossBetweenTwoStagesWouldBeCaught) {
  const Layout layout{.pp = 2, .microbatches = 4, .chunks = 2};
  Orders orders = with_transfers(training_orders(layout), layout);
  const auto both_transfers = [](const Action& a, const Action& b) {
    return a.verb != Verb::Compute && b.verb != Verb::Compute;
  };
  const auto pair = std::ranges::adjacent_find(orders[1], both_transfers);
  std::iter_swap(pair, pair + 1);
  EXPECT_FALSE(survives_blocking_sends(orders, 2));
}

Timeline timeline_of(const Layout& layout) { return simulate(training_orders(layout), layout); }

TEST(Schedule, TheSimulatorFindsBubblePeakAndDeadlock) {
  const Layout layout{.pp = 4, .microbatches = 8};
  EXPECT_DOUBLE_EQ(timeline_of(layout).bubble, 3.0 / 11);
  EXPECT_EQ(timeline_of(layout).peak_activations, (std::vector{4, 3, 2, 1}));
  EXPECT_DOUBLE_EQ(timeline_of({.pp = 4, .microbatches = 8, .chunks = 2}).bubble, 3.0 / 19);
  EXPECT_EQ(timeline_of({.pp = 2, .microbatches = 8, .schedule = Schedule::GPipe}).peak_activations,
            (std::vector{8, 8}));
  Orders orders = training_orders(layout);
  std::swap(orders[3][0], orders[3][1]);
  EXPECT_CONTAINS(error_of([&] { simulate(orders, layout); }), "deadlocks");
}

TEST(Schedule, ZeroBubbleHalvesTheBubbleWithNoMoreMicrobatchesAlive) {
  for (const int pp : {2, 3, 4, 8}) {
    for (const auto [rounds, chunks] : {std::pair{1, 1}, {2, 1}, {4, 1}, {1, 2}, {2, 2}, {4, 3}}) {
      Layout layout{.pp = pp, .microbatches = rounds * pp, .chunks = chunks};
      const Timeline plain = timeline_of(layout);
      layout.schedule = Schedule::ZeroBubble;
      const Timeline split = timeline_of(layout);
      EXPECT_LE(split.bubble, plain.bubble / 2) << layout.text();
      EXPECT_LE(std::ranges::max(split.peak_activations), plain.peak_activations[0]);
    }
  }
}

TEST(Schedule, ALayerIsGatheredWhileTheOneBeforeItComputes) {
  const Layout layout{.dp = 2, .zero = 3, .recompute = true};
  std::string text;
  for (const Action& a : by_layer(training_orders(layout)[0], layout, {{2}, true})) {
    const std::map<Verb, char> letters = {{Verb::Compute, letter_of(a.pass)},
                                          {Verb::Gather, '+'},
                                          {Verb::Release, '-'},
                                          {Verb::Recompute, 'R'},
                                          {Verb::Reduce, '>'}};
    text += letters.at(a.verb) + std::to_string(a.layer) + " ";
  }
  EXPECT_EQ(text, "+0 +1 F0 -0 +1 F1 -1 +0 B1 -1 >1 R0 B0 -0 >0 ");
}

}  // namespace
}  // namespace rankwise
