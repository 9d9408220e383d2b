// Logs as NCCL leaves them: no call is seen to end, and a host runs ahead of its device.
#include "checker/explain/script.h"

namespace rankwise::collective_log {
namespace {

using enum Status;

/// Four ranks in a square, of which the last stalls before its third step.
void stall_rank_three(Script& job, Ending ending) {
  for (int rank = 0; rank < 4; ++rank) {
    const GroupInfo row{"tp", {rank / 2 * 2, rank / 2 * 2 + 1}};
    const GroupInfo column{"dp", {rank % 2, rank % 2 + 2}};
    for (int step = 0; step < (rank == 3 ? 2 : 5); ++step) {
      job.call(rank, 1, Script::sum(), Started, &row);
      job.call(rank, 2, Script::sum(), Started, &column);
    }
    job.end(rank, rank == 3 ? ending : Ending::None);
  }
}

TEST(Queued, TheChainLeadsToTheRankThatHasIssuedLeast) {
  for (const Ending ending : {Ending::None, Ending::Terminated, Ending::Raised}) {
    Script job(4);
    stall_rank_three(job, ending);
    EXPECT_CONTAINS(job.text(), "absent (rank 3)");
  }
}

TEST(Queued, AVictimIsNotBlamedWhenTheCulpritsLogIsMissing) {
  Script job(4);
  stall_rank_three(job, Ending::None);
  std::filesystem::remove(job.file(3));
  EXPECT_CONTAINS(job.text(), "inconclusive:");
}

TEST(Queued, CallsThatAllHaveIssuedStillDeadlockInOppositeOrders) {
  for (const bool are_opposite : {false, true}) {
    Script job(2);
    const GroupInfo a{"a", {0, 1}}, b{"b", {0, 1}};
    for (const int rank : {0, 1}) {
      const bool is_odd = are_opposite && rank == 1;
      for (const GroupInfo* group : {is_odd ? &b : &a, is_odd ? &a : &b})
        job.call(rank, 1, Script::sum(), Promised, group);
    }
    EXPECT_CONTAINS(job.text(), are_opposite ? "cycle (ranks 0, 1)" : "ok:");
  }
}

TEST(Queued, SendsThatMayHaveBeenBufferedAreBlamedLast) {
  Script job(2);
  for (const int rank : {0, 1}) {
    job.send(rank, 1 - rank, Promised);
    job.recv(rank, 1 - rank, Promised);
  }
  EXPECT_CONTAINS(job.text(), "cycle (ranks 0, 1)");
  job.call(0, 5, Script::sum(), Promised);
  EXPECT_CONTAINS(job.text(), "absent (rank 1)");
}

TEST(Queued, RanksThatWereOnlyBehindOneThatRaisedAreNotBlamed) {
  Script job(2);
  job.call(0, 1, Script::sum(), Promised);
  job.end(0, Ending::Raised);
  job.end(1, Ending::Terminated);
  EXPECT_CONTAINS(job.text(), "ok:");
  EXPECT_CONTAINS(job.text(), "Ended with an error: rank 0");
}

TEST(Queued, CallsThatAFullLogHasLostAreNotMissed) {
  Script job(2, 4096);
  const GroupInfo rare{"rare", {0, 1}};
  for (int call = 0; call < 2000; ++call) {
    for (const int rank : {0, 1}) {
      job.call(rank, 1, Script::sum(), Promised, call == 1900 ? &rare : nullptr);
      if (call > 1900 && rank == 1) job.call(rank, 2, Script::sum({call}), Refused);
    }
  }
  EXPECT_CONTAINS(job.text(), "ok:");
}

TEST(Queued, ARankThatOnlyStartedACallMayBeTheOneThatIsStuck) {
  Script job(2);
  job.call(0, 1, Script::sum(), Started);
  job.end(0, Ending::None);
  job.recv(1, 0, Waiting);
  EXPECT_CONTAINS(job.text(), "absent (rank 0)");
}

}  // namespace
}  // namespace rankwise::collective_log
