#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <random>

#include "checker/explain/script.h"

namespace rankwise::collective_log {
namespace {

namespace fs = std::filesystem;

void overwrite(const fs::path& path, size_t offset, char byte) {
  std::fstream(path, std::ios::in | std::ios::out | std::ios::binary).seekp(offset).put(byte);
}

TEST(Log, IsBoundedAndKeepsItsFirstAndLastCalls) {
  for (const int wrong : {3, 4990, -1}) {
    Script job(2, 4096);
    for (int call = 0; call < 5000; ++call) {
      job.call(0, 1, Script::sum({call}));
      job.call(1, 1, Script::sum({call == wrong ? 0 : call}));
      if (call % 7 == 0) job.recv(0, 1, Status::Started);
    }
    EXPECT_LE(fs::file_size(job.file(0)), sizeof(Header) + kVolumes * 4096);
    EXPECT_CONTAINS(job.text(), wrong < 0 ? "ok:" : fmt::format("Collective {} of", wrong + 1));
    EXPECT_CONTAINS(job.text(), "only the first and last calls are left");
  }
}

TEST(Log, CutOffAnywhereIsSaidToBeAndRaisesNoAlarm) {
  Script job(2);
  for (int call = 0; call < 20; ++call) job.all(call);
  for (auto size = static_cast<int64_t>(fs::file_size(job.file(1))) - 1; size >= 0; size -= 13) {
    fs::resize_file(job.file(1), size);
    const std::string text = job.text();
    EXPECT_CONTAINS(text, text.find("unused space") == text.npos ? "inconclusive:" : "ok:");
    EXPECT_CONTAINS(text, "cut off");
  }
}

TEST(Log, ThatIsMissingLeavesADoubtUnlessTheRestProvesAFault) {
  Script job(3);
  job.all(1);
  fs::remove(job.file(2));
  EXPECT_CONTAINS(job.text(), "inconclusive: 2 calls");
  EXPECT_CONTAINS(job.text(), "The log of rank 2 is missing.");
  job.call(0, 2, Script::sum(), Status::Waiting);
  job.call(1, 2, Script::sum(), Status::Waiting);
  EXPECT_CONTAINS(job.text(), "inconclusive: 4 calls");
  EXPECT_CONTAINS(job.text(), "never answered by rank 2 (log missing or cut off)");
  job.call(0, 3, Script::sum({1}));
  job.call(1, 3, Script::sum({2}));
  EXPECT_CONTAINS(job.text(), "fault: mismatch");
}

TEST(Log, StopsOnAFullDiskWithoutHarm) {
  Script job(2);
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{8192, before.rlim_max};
  const auto handler = signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  for (int call = 0; call < 1000; ++call) job.all(1);
  setrlimit(RLIMIT_FSIZE, &before);
  signal(SIGXFSZ, handler);
  EXPECT_CONTAINS(job.text(), "ranks 0, 1 are stopped early for lack of space");
}

TEST(Log, OfAnEarlierRunIsLeftOut) {
  Script earlier(3), job(2);
  earlier.all(1);
  job.all(2);
  // Both were written by this process, so only its birth can describe_state which is the later.
  fs::copy(earlier.file(2), job.file(2));
  overwrite(job.file(2), offsetof(Header, born) + 7, 0);
  EXPECT_EQ(
      job.text(),
      "ok: no fault in 2 calls of 2 ranks\nnote: Left out as being from an earlier run: rank 2.\n");
}

TEST(Log, OfANewerVersionOrNoneIsRefused) {
  Script job(1);
  overwrite(job.file(0), offsetof(Header, version), kVersion + 1);
  EXPECT_CONTAINS(error_of([&] { job.text(); }), "rank-0.trace is a trace of version 3");
  fs::remove(job.file(0));
  EXPECT_CONTAINS(error_of([&] { job.text(); }), "holds no readable trace");
  EXPECT_CONTAINS(error_of([&] { explain_folder(job.file(0)); }), "No such file");
}

TEST(Log, WithAnyByteChangedIsStillExplained) {
  Script job(3);
  job.all(1, {"all_to_all", "float32", {}, "", {}, {2}, {2}});
  job.recv(0, 1, Status::Failed);
  job.send(2, 0, Status::Waiting);
  job.call(1, 2, Script::sum(), Status::Waiting);
  std::string original(700, '\0');
  std::ifstream(job.file(1), std::ios::binary).read(original.data(), std::ssize(original));
  std::mt19937 random(1);
  for (size_t offset = offsetof(Header, ending); offset < original.size(); ++offset) {
    overwrite(job.file(1), offset, static_cast<char>(random()));
    const auto explanation = explain_folder(job.folder.path());
    EXPECT_EQ(render_text(explanation).find('\x1b'), std::string::npos);
    EXPECT_CONTAINS(to_json(explanation).dump(), "verdict");
    overwrite(job.file(1), offset, original[offset]);
  }
}

TEST(Log, OfEachVersionStaysReadable) {
  for (uint32_t version = 1; version <= kVersion; ++version) {
    const auto text = render_text(
        explain_folder(fmt::format(RANKWISE_SOURCE_DIR "/tests/fixtures/trace-v{}", version)));
    EXPECT_CONTAINS(text, "cycle (ranks 0, 1)");
    EXPECT_CONTAINS(text, "recv(float32 [4], from rank 1) on world at train.py:");
  }
}

}  // namespace
}  // namespace rankwise::collective_log
