#include "common/launcher/job.h"

#include <gtest/gtest.h>

#include <map>

#include "support/scratch.h"

namespace rankwise {
namespace {

using Variables = std::map<std::string, std::string>;

std::optional<Job> job_with(const Variables& variables) {
  return job_in([&](const char* name) {
    const auto found = variables.find(name);
    return found == variables.end() ? nullptr : found->second.c_str();
  });
}

/// Task 5 of 7, with the names and formats of the srun manual's "Output environment variables".
Variables srun_task(Variables changes = {}) {
  changes.insert({{"SLURM_JOB_ID", "4711"},
                  {"SLURM_STEP_ID", "0"},
                  {"SLURM_NTASKS", "7"},
                  {"SLURM_STEP_NUM_TASKS", "7"},
                  {"SLURM_PROCID", "5"},
                  {"SLURM_LOCALID", "1"},
                  {"SLURM_NODEID", "2"},
                  {"SLURM_STEP_TASKS_PER_NODE", "2(x3),1"},
                  {"SLURM_STEP_NODELIST", "gpu[007-009],login1"}});
  return changes;
}

TEST(Job, IsReadFromSlurm) {
  const Job job = job_with(srun_task()).value();
  EXPECT_EQ(std::tuple(job.rank, job.size, job.local_rank, job.local_size), std::tuple(5, 7, 1, 2));
  EXPECT_EQ(job.host, "gpu007");
  EXPECT_EQ(job_with(srun_task({{"SLURM_NODEID", "3"}}))->local_size, 1);
  EXPECT_EQ(job_with(srun_task({{"SLURM_PROCID", "0"}}))->port, job.port);
  EXPECT_NE(job_with(srun_task({{"SLURM_STEP_ID", "1"}}))->port, job.port);
  for (const auto& [list, first] :
       Variables{{"a,b", "a"}, {"n[3,5-7]", "n3"}, {"r[1-2]n[08-16]-ib,x", "r1n08-ib"}}) {
    EXPECT_EQ(job_with(srun_task({{"SLURM_STEP_NODELIST", list}}))->host, first);
  }
}

TEST(Job, IsReadFromMpich) {
  const Variables rank = {
      {"PMI_RANK", "3"}, {"PMI_SIZE", "4"}, {"MPI_LOCALRANKID", "1"}, {"MPI_LOCALNRANKS", "2"}};
  for (const Variables& variables : {rank, srun_task(rank)}) {
    const Job job = job_with(variables).value();
    EXPECT_EQ(std::tuple(job.rank, job.size, job.local_rank, job.local_size),
              std::tuple(3, 4, 1, 2));
  }
  // srun sets these two as well, but only its own variables name the hosts.
  EXPECT_EQ(job_with(srun_task({{"PMI_RANK", "5"}, {"PMI_SIZE", "7"}}))->host, "gpu007");
}

TEST(Job, IsNotSeenInABatchScriptOrAStepOfOneTask) {
  auto script = srun_task({{"SLURM_PROCID", "0"}});
  script.erase("SLURM_STEP_NUM_TASKS");
  EXPECT_FALSE(job_with(script));
  EXPECT_FALSE(job_with(
      srun_task({{"SLURM_PROCID", "0"}, {"SLURM_LOCALID", "0"}, {"SLURM_STEP_NUM_TASKS", "1"}})));
  EXPECT_FALSE(job_with({}));
}

TEST(Job, IsNotSeenInAnInteractiveShell) {
  EXPECT_FALSE(job_with(srun_task({{"SLURM_PROCID", "0"}, {"SLURM_PTY_PORT", "40123"}})));
}

TEST(Job, PrefersTorchrunToTheSrunThatStartedIt) {
  const Job job = job_with(srun_task({{"RANK", "11"},
                                      {"WORLD_SIZE", "16"},
                                      {"MASTER_ADDR", "head"},
                                      {"MASTER_PORT", "1234"},
                                      {"TORCHELASTIC_USE_AGENT_STORE", "True"}}))
                      .value();
  EXPECT_EQ(std::tuple(job.rank, job.size, job.host, job.port), std::tuple(11, 16, "head", 1234));
  EXPECT_TRUE(job.launcher_owns_store);
}

TEST(Job, NamesAVariableThatIsWrong) {
  EXPECT_CONTAINS(error_of([] { job_with({{"RANK", "2"}, {"WORLD_SIZE", "2"}}); }),
                  "RANK='2': set it to a whole number from 0 to 1");
  EXPECT_CONTAINS(error_of([] { job_with(srun_task({{"MASTER_PORT", "80x"}})); }),
                  "MASTER_PORT='80x'");
}

}  // namespace
}  // namespace rankwise
