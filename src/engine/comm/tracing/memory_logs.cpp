#include "engine/comm/tracing/memory_logs.h"

#include "checker/explain/explain.h"

namespace rankwise {
namespace {

using collective_log::Call;
using collective_log::Ending;
using collective_log::TracedCall;
using collective_log::Writer;

constexpr uint64_t kVolumeBytes = 1 << 17;

}  // namespace

MemoryLogs::MemoryLogs(int ranks) : logs_(ranks) {
  for (int rank = 0; rank < ranks; ++rank) {
    logs_[rank] = std::make_shared<Writer>(
        Writer::Options{.rank = rank, .world = ranks, .volume_bytes = kVolumeBytes});
  }
}

Outcome MemoryLogs::run(LaunchedWorld& world, const Body& body) const {
  const auto& log = logs_[world.rank()];
  const collective_log::Subscription logging(
      [&](const Call& call, TracedCall& traced_call) { traced_call.enter(log, call); });
  Outcome outcome = world.run(body);
  log->set_ending(outcome.failure ? Ending::Raised : Ending::Finished);
  return outcome;
}

void MemoryLogs::explain(std::optional<Failure>& failure) const {
  if (!failure || !failure->in_transport) return;
  std::vector<std::string_view> bytes(logs_.size());
  std::ranges::transform(logs_, bytes.begin(), &Writer::bytes);
  const auto explanation = collective_log::explain(collective_log::read_memory(bytes));
  if (!explanation.fault) return;
  explanation.logs->notes.clear();
  failure->message += "\n" + render_text(explanation);
  failure->message.pop_back();
}

}  // namespace rankwise
