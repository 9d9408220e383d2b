#include "checker/explain/order.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "checker/trace/frames.h"

namespace rankwise::collective_log {
namespace {

constexpr size_t kLongestSkip = 32;
constexpr int kMostCandidates = 256;

uint64_t identity(CallRef call) { return uint64_t{call->frames} << 32 | call->arguments; }

/// Whether `a` from position `i` on and `b` from `j` on are alike for as long as both last.
bool run_alike(const Lane& a, size_t i, const Lane& b, size_t j) {
  for (; i < a.size() && j < b.size(); ++i, ++j) {
    if (identity(a[i]) != identity(b[j])) return false;
  }
  return true;
}

/// How many calls before positions `then` and `now` are alike. All there are count as the most.
size_t common_past(const Lane& lane, size_t then, size_t now) {
  for (size_t n = 0; n < std::min(then, kLongestSkip); ++n) {
    if (identity(lane[then - n - 1]) != identity(lane[now - n - 1])) return n;
  }
  return kLongestSkip;
}

}  // namespace

Sites::Sites(const Logs& logs, size_t depth) {
  std::map<std::vector<std::string_view>, uint32_t> ids;
  for (const auto& frames : logs.frames) {
    std::vector<std::string_view> lines;
    for (const Frame& frame : parse_frames(frames)) {
      if (lines.size() == depth || frame.text.ends_with(kViaTorch)) break;
      lines.push_back(frame.text);
    }
    sites_.push_back(ids.emplace(std::move(lines), ids.size()).first->second);
  }
}

std::optional<size_t> swap_length(const Sites& sites, const Lane& a, const Lane& b,
                                  uint64_t sequence) {
  const size_t i = a.position_of(sequence);
  const size_t j = b.position_of(sequence);
  std::unordered_map<uint64_t, int> surplus;
  const auto count = [&](CallRef call, int change) {
    int& balance = surplus[sites.identity(call)];
    balance += change;
    if (balance == 0) surplus.erase(sites.identity(call));
  };
  for (size_t n = 0; n < std::min({kLongestSwap, a.size() - i, b.size() - j}); ++n) {
    if (a[i + n]->sequence != sequence + n || b[j + n]->sequence != sequence + n) break;
    count(a[i + n], 1);
    count(b[j + n], -1);
    if (surplus.empty()) return n + 1;
  }
  return std::nullopt;
}

Precedent precedent_for(const Lane& lane, uint64_t sequence, CallRef other) {
  const size_t now = lane.position_of(sequence);
  if (now < 2) return {};
  // The call before may occur several times a round, so the rounds with the most alike past decide.
  size_t best = 1;
  Precedent precedent;
  for (size_t then = now - 1; then > 0; --then) {
    // A round that went a third way, as when DDP rebuilds its buckets, speaks for neither.
    const uint64_t made = identity(lane[then]);
    if (made != identity(other) && made != identity(lane[now])) continue;
    const size_t past = common_past(lane, then, now);
    if (past < best) continue;
    if (past > best) precedent = {};
    best = past;
    if (made != identity(other)) continue;
    precedent.made_other = true;
    for (size_t later = then + 1; later < std::min(now, then + kLongestSkip); ++later) {
      if (identity(lane[later]) == identity(lane[now])) precedent.made_own_later = true;
    }
  }
  return precedent;
}

bool runs_ahead(const Lane& skipper, const Lane& other, uint64_t sequence) {
  const size_t i = skipper.position_of(sequence);
  const size_t j = other.position_of(sequence);
  const size_t left = skipper.size() - i;
  if (left >= other.size() - j) return false;
  // Most of the skipper's calls must find their like: the last few could by chance.
  for (size_t next = j + 1; next < std::min(other.size() - left / 2, j + kLongestSkip); ++next) {
    if (run_alike(skipper, i, other, next)) return true;
  }
  return false;
}

std::vector<bool> out_of_turn(const Lane& lane) {
  std::vector<bool> found(lane.size());
  uint32_t latest = 0;
  uint32_t earliest = UINT32_MAX;
  for (size_t i = 0, j = lane.size(); j-- > 0; ++i) {
    latest = std::max(latest, lane.order[i]);
    earliest = std::min(earliest, lane.order[j]);
    if (lane.order[i] < latest) found[i] = true;
    if (lane.order[j] > earliest) found[j] = true;
  }
  return found;
}

std::optional<CallRef> skipped_call(const Lane& skipper, const Lane& other) {
  int candidates = 0;
  for (size_t i = 0; i < skipper.size() && candidates < kMostCandidates; ++i) {
    const size_t j = other.position_of(skipper[i]->sequence);
    if (j == other.size() || other[j]->sequence != skipper[i]->sequence ||
        other[j]->frames == skipper[i]->frames) {
      continue;
    }
    ++candidates;
    for (size_t next = j + 1; next < std::min(other.size(), j + kLongestSkip); ++next) {
      if (run_alike(skipper, i, other, next)) return other[j];
    }
  }
  return std::nullopt;
}

}  // namespace rankwise::collective_log
