#include "checker/check/replicas.h"

#include <algorithm>
#include <set>

#include "checker/judge/allowance.h"
#include "checker/judge/judge.h"
#include "checker/judge/tiling.h"
#include "common/weights/names.h"

namespace rankwise::check {
namespace {

/// Tensors, by their rank and name.
using Locals = std::set<std::pair<int, std::string>>;

bool is_among(const Locals& locals, const Location& location) {
  return locals.contains({location.local->rank, location.local->name});
}

/// Whether the locations among `locals` alone hold all of `whole`.
bool suffice(const Locals& locals, WholeTensor whole) {
  std::erase_if(whole.locations, [&](const Location& it) { return !is_among(locals, it); });
  return whole.is_covered();
}

Locals used_in(const RunLog& run) {
  Locals used;
  for (const Entry* fact : run.facts("used")) {
    for (const std::string name : fact->fields.at("names")) used.emplace(fact->rank, name);
  }
  return used;
}

/// A pipeline's stage may keep the layers of the others, and neither use nor update them.
void drop_unused_copies(WholeTensor& whole, const Locals& used) {
  if (!suffice(used, whole)) return;
  for (const Location& location : whole.locations) {
    if (!is_among(used, location)) whole.idle_ranks.push_back(location.local->rank);
  }
  std::erase_if(whole.locations, [&](const Location& it) { return !is_among(used, it); });
}

/// The weights whose optimizer state some step changes. What is seen only once has changed unless
/// it is zero.
Locals with_moving_state(const RunLog& run) {
  std::map<std::pair<int, std::string>, Entries> histories;
  for (int step = run.first_step() - 1; step <= run.last_step(); ++step) {
    for (const Entry* slot : run.all(Role::Sketch, step))
      histories[{slot->rank, slot->name}].push_back(slot);
  }
  Locals moving;
  for (const auto& [key, history] : histories) {
    const Entry& first = *history[0];
    const auto differs = [&](const Entry* it) {
      return it->tensor().digest != first.tensor().digest;
    };
    if (history.size() == 1 ? norm_of(run.values(first)) != 0
                            : std::ranges::any_of(history, differs))
      moving.emplace(first.rank, first.fields.at("weight"));
  }
  return moving;
}

/// All ranks may allocate the state that only a weight's owner steps with.
void mark_idle_state(WholeTensor& whole, const Locals& moving) {
  if (!suffice(moving, whole)) return;
  for (Location& location : whole.locations) location.has_idle_state = !is_among(moving, location);
}

bool replicas_differ(const StateMap& map, const WholeTensor& whole, int step) {
  const ShardedTensor tensor = map.read(whole, whole.role, step);
  return !judge({}, tensor, Tiling(tensor).read_all(), {}).passed();
}

bool is_gathered_late(const StateMap& map, const WholeTensor& whole) {
  for (int step = map.candidate->first_step() - 1; step <= map.candidate->last_step(); ++step) {
    if (!map.entries(whole, Role::Gathered, step).empty() && replicas_differ(map, whole, step))
      return true;
  }
  return false;
}

bool is_per_rank(const StateMap& map, const WholeTensor& whole, const RunLog& reference) {
  if (whole.role != Role::Buffer || whole.locations.empty() || whole.start->is("is_random"))
    return false;
  for (int step = map.candidate->first_step(); step <= map.candidate->last_step(); ++step) {
    const Entry* own = reference.find(Role::Buffer, step, whole.rank(), whole.name());
    if (map.changes(whole, step) ||
        (own != nullptr && own->tensor().digest != whole.start->tensor().digest))
      return false;
  }
  return replicas_differ(map, whole, map.candidate->first_step() - 1);
}

}  // namespace

void sort_out_replicas(StateMap& map, const RunLog& reference) {
  const Locals used = used_in(*map.candidate);
  const Locals moving = with_moving_state(*map.candidate);
  for (WholeTensor& whole : map.tensors) {
    drop_unused_copies(whole, used);
    mark_idle_state(whole, moving);
    whole.is_gathered_late = is_gathered_late(map, whole);
    whole.is_per_rank = is_per_rank(map, whole, reference);
  }
}

std::vector<std::string> idle_replicas_at_fault(const StateMap& map, const Report& report) {
  const RunLog& run = *map.candidate;
  const auto is_idle = [&](const WholeTensor& whole) {
    for (int step = run.first_step(); step <= run.last_step(); ++step) {
      if (map.changes(whole, step) || !map.entries(whole, Role::Gradient, step).empty())
        return false;
    }
    return true;
  };
  std::vector<std::string> names;
  for (const Finding& finding : report.findings) {
    const auto whole = std::ranges::find(map.tensors, finding.name, [](const WholeTensor& it) {
      return without_wrappers(it.name());
    });
    if (finding.step >= run.first_step() || finding.cause != Cause::ReplicasDiffer ||
        whole == map.tensors.end() || !is_idle(*whole))
      return {};
    names.push_back(finding.name);
  }
  return names;
}

}  // namespace rankwise::check
