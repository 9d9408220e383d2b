// bench_explain FOLDER RANKS CALLS writes the logs of a pp=4, tp=4 job with a wrong dtype at its
// end.

#include <fmt/format.h>

#include <string>

#include "checker/trace/writer.h"

namespace rankwise::collective_log {
namespace {

constexpr int kTensor = 4;
constexpr int kStages = 4;
constexpr int kReplica = kTensor * kStages;

GroupInfo strided(std::string name, int first, int count, int stride) {
  GroupInfo group{std::move(name)};
  for (int i = 0; i < count; ++i) group.members.push_back(first + i * stride);
  return group;
}

void write_rank(const std::filesystem::path& folder, int rank, int ranks, int calls) {
  const int stage = rank / kTensor % kStages;
  const GroupInfo world = strided("world", 0, ranks, 1);
  const GroupInfo tp = strided("tp", rank - rank % kTensor, kTensor, 1);
  const GroupInfo dp = strided("dp", rank % kReplica, ranks / kReplica, kReplica);
  const GroupInfo pp = strided("pp", rank - stage * kTensor, kStages, kTensor);
  Writer log({rank, ranks, folder});
  const auto write = [&](Call call, int line) {
    call.frames = fmt::format("model.py:{} in forward\ntrain.py:{} in step\n", line, 40 + stage);
    log.mark(log.begin(call), Status::Done);
  };
  for (int step = 0; step < calls / 10; ++step) {
    const std::vector<Shape> activation = {{8, 64 + step % 64, 512}};
    const bool wrong = step == calls / 10 - 1 && rank == ranks - 1;
    write({rank,
           &pp,
           {"recv", "float32", activation},
           Direction::Receive,
           pp.members[(stage + kStages - 1) % kStages]},
          1);
    for (int layer = 0; layer < 5; ++layer) {
      write({rank, &tp, {"all_reduce", "float32", activation, "sum"}}, 10 + layer);
    }
    write({rank,
           &pp,
           {"send", "float32", activation},
           Direction::Send,
           pp.members[(stage + 1) % kStages]},
          2);
    write({rank, &dp, {"reduce_scatter", "float32", {{1 << 20}}, "sum"}}, 3);
    write({rank, &dp, {"all_gather", "float32", {{1 << 20}}}}, 4);
    write({rank, &world, {"all_reduce", wrong ? "int32" : "float32", {{1}}, "sum"}}, 5);
  }
  log.set_ending(Ending::Finished);
}

}  // namespace
}  // namespace rankwise::collective_log

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  const int ranks = std::stoi(argv[2]);
  for (int rank = 0; rank < ranks; ++rank) {
    rankwise::collective_log::write_rank(argv[1], rank, ranks, std::stoi(argv[3]));
  }
}
