#include "engine/comm/rank.h"

#include <ATen/Parallel.h>
#include <fmt/format.h>

#include <algorithm>

#include "common/base/fail.h"
#include "engine/comm/cuda.h"
#include "engine/comm/peer_error.h"
#include "rankwise/trace.h"

namespace rankwise {
namespace {

thread_local bool inside_rank = false;

Failure failure_of(const RankInfo& info, const std::string& what, bool in_transport = false) {
  return {info.size == 1 ? what : fmt::format("rank {}: {}", info.rank, what), in_transport};
}

}  // namespace

bool is_inside_rank() { return inside_rank; }

int core_count() {
  static const int cores = at::get_num_threads();
  return cores;
}

Outcome LaunchedWorld::run(const Body& body) {
  inside_rank = true;
  try {
    // Or torch would later give this thread the count that any other thread set last.
    at::internal::lazy_init_num_threads();
    at::set_num_threads(std::max(1, core_count() / info_.local_size));
    device_ = claim_device(options_.device, info_.shares_device ? 0 : info_.local_rank);
    std::optional<Trace> trace;
    if (!options_.trace.empty()) trace.emplace(options_.trace, info_.rank, info_.size);
    return {.result = body(*this)};
  } catch (const PeerError& error) {
    return {.failure = failure_of(info_, error.what(), true)};
  } catch (const c10::Error& error) {
    return {.failure = failure_of(info_, error.what_without_backtrace())};
  } catch (const std::exception& error) {
    return {.failure = failure_of(info_, error.what())};
  } catch (...) {
    return {.failure = failure_of(info_, "threw something that is not a std::exception")};
  }
}

int LaunchedWorld::local_rank_in(const std::vector<int>& members) const {
  return static_cast<int>(std::ranges::find(members, rank()) - members.begin());
}

}  // namespace rankwise
