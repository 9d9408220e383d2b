#include <random>

#include "checker/explain/script.h"

namespace rankwise::collective_log {
namespace {

using enum Status;

TEST(Explain, BlamesTheMinorityOrBothSidesOfATie) {
  Script three(3), two(2);
  for (int rank = 0; rank < 3; ++rank) three.call(rank, 7, Script::sum({rank == 1 ? 5 : 4}));
  for (int rank = 0; rank < 2; ++rank) two.call(rank, 7, Script::sum({rank == 1 ? 5 : 4}));
  EXPECT_CONTAINS(three.text(), "mismatch of shape (rank 1)");
  EXPECT_CONTAINS(two.text(), "mismatch of shape (ranks 0, 1)");
}

TEST(Explain, ReportsTheEarliestDisagreementOfAnyGroup) {
  Script job(2);
  job.all(1);
  job.send(1, 0, Done, {2});
  job.recv(0, 1, Done, {3});
  job.call(0, 2, Script::sum({1}));
  job.call(1, 2, Script::sum({2}));
  EXPECT_CONTAINS(job.text(), "Message 1 from rank 1 to rank 0");
}

TEST(Explain, AcceptsShapesThatDifferOnlyInName) {
  EXPECT_TRUE(same_shape({}, {1}) && same_shape({1, 4}, {4}) && same_shape({0}, {0, 8}));
  EXPECT_FALSE(same_shape({2, 3}, {6}) || same_shape({1, 4}, {4, 1}) || same_shape({0}, {1}));
}

TEST(Explain, TellsTakingTurnsToBroadcastFromASwap) {
  Script turns(2), swapped(2);
  for (int root = 0; root < 2; ++root) {
    for (int rank = 0; rank < 2; ++rank) {
      turns.call(rank, rank == root ? 10 : 20, {"broadcast", "float32", {{4}}, "", root});
      swapped.call(rank, rank == root ? 10 : 20, {"broadcast", "float32", {{4}}, "", 0});
    }
  }
  EXPECT_CONTAINS(turns.text(), "ok:");
  EXPECT_CONTAINS(swapped.text(), "swapped (ranks 0, 1)");
}

TEST(Explain, TracesAHangBackToTheCallThatWasSkipped) {
  Script job(2);
  for (const int line : {1, 2, 3, 4}) job.call(0, line, Script::sum(), line == 4 ? Waiting : Done);
  for (const int line : {1, 3, 4}) job.call(1, line);
  EXPECT_CONTAINS(job.text(), "absent (rank 1)");
  EXPECT_CONTAINS(job.text(), "rank 1 skipped all_reduce at train.py:2");
}

TEST(Explain, TellsASkipInALoopFromASwapInAJobThatWasStopped) {
  Script skipped(2), swapped(2);
  for (Script* job : {&skipped, &swapped}) {
    for (const int line : {1, 2, 1, 2, 1, 2}) job->call(0, line);
  }
  for (const int line : {2, 1, 2, 1, 2}) skipped.call(1, line);
  for (const int line : {2, 1, 1, 2, 1}) swapped.call(1, line);
  EXPECT_CONTAINS(skipped.text(), "absent (rank 1)");
  EXPECT_CONTAINS(swapped.text(), "swapped (ranks 0, 1)");
}

TEST(Explain, FindsWhoSkippedOneOfTwoAlikeCallsWithoutAMajority) {
  for (const int skipper : {0, 1}) {
    Script job(2);
    for (const int line : {1, 1, 2, 1}) job.all(line, Script::sum({line}));
    job.call(skipper, 2, Script::sum({2}));
    job.call(1 - skipper, 1, Script::sum({1}));
    EXPECT_CONTAINS(job.text(), fmt::format("absent (rank {})", skipper));
  }
}

TEST(Explain, BlamesTheRankAtTheEndOfAChainAndNotThoseStoppedAfterwards) {
  Script job(4);
  job.recv(0, 1, Failed);
  job.call(1, 5, Script::sum(), Failed,
           std::make_unique<GroupInfo>(GroupInfo{"g", {1, 2, 3}}).get());
  job.end(2, Ending::None);
  job.end(3, Ending::Terminated);
  EXPECT_CONTAINS(job.text(), "absent (rank 2)");
}

TEST(Explain, BlamesARankThatDiedWhileItWaitedForASlowOne) {
  Script job(3);
  job.call(2, 5, Script::sum(), Waiting);
  job.call(0, 5, Script::sum(), Failed);
  job.end(1, Ending::Terminated);
  EXPECT_CONTAINS(job.text(), "left in the middle by rank 2 (killed or crashed)");
}

TEST(Explain, BlamesARankThatCameAfterTheTimeout) {
  Script job(2);
  job.call(0, 5, Script::sum(), Failed);
  job.call(0, 6, {"barrier"}, Failed);
  job.call(1, 5, Script::sum(), Failed);
  EXPECT_CONTAINS(job.text(), "rank 1 came only after rank 0 had given up");
}

TEST(Explain, LeavesOutOfACycleWhoOnlyWaitsForIt) {
  Script job(3);
  job.recv(0, 1, Waiting);
  job.recv(1, 2, Waiting);
  job.call(2, 5, Script::sum(), Waiting, std::make_unique<GroupInfo>(GroupInfo{"g", {1, 2}}).get());
  EXPECT_CONTAINS(job.text(), "cycle (ranks 1, 2)");
}

TEST(Explain, KnowsThatAnyRankCanServeAReceiveFromAny) {
  Script job(3);
  job.recv(0, kAnyRank, Waiting);
  job.recv(1, 0, Waiting);
  EXPECT_CONTAINS(job.text(), "absent (rank 2)");
  job.recv(2, 0, Waiting);
  EXPECT_CONTAINS(job.text(), "cycle (ranks 0-2)");
}

TEST(Explain, FindsACallThatNobodyWaitedFor) {
  Script job(2);
  job.recv(0, 1, Started);
  EXPECT_CONTAINS(job.text(), "ok:");
  job.call(0, 5, Script::sum(), Started);
  EXPECT_CONTAINS(job.text(), "absent (rank 1)");
}

TEST(Explain, IgnoresACallThatWasRefused) {
  Script job(2);
  job.call(0, 1, Script::sum({9}), Refused);
  job.all(2);
  EXPECT_CONTAINS(job.text(), "ok:");
}

TEST(Explain, FindsOneWrongArgumentInARandomProgramAndNothingWithout) {
  for (int seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed / 2);
    const auto below = [&](int n) { return static_cast<int>(random() % n); };
    const int ranks = 3 + below(4), culprit = below(ranks), moment = below(40);
    const GroupInfo ends{"ends", {ranks - 1, 0}};
    Script job(ranks);
    for (int step = 0; step < 40; ++step) {
      const int from = below(ranks), to = (from + 1 + below(ranks - 1)) % ranks, tag = below(3);
      job.send(from, to, Done, {step}, tag);
      job.recv(to, from, Done, {step}, tag);
      for (const int rank : ends.members) {
        job.call(rank, 30 + rank, Script::sum({step}), Done, &ends);
      }
      const int line = below(5);
      for (int rank = 0; rank < ranks; ++rank) {
        const bool wrong = seed % 2 == 1 && step == moment && rank == culprit;
        job.call(rank, line, Script::sum({wrong ? 7 : line}));
      }
    }
    EXPECT_CONTAINS(job.text(),
                    seed % 2 == 0 ? "ok:" : fmt::format("mismatch of shape (rank {})", culprit));
  }
}

}  // namespace
}  // namespace rankwise::collective_log
