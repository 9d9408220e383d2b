#include "collective_log/order.h"

#include <algorithm>
#include <map>
#include <unordered_map>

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

}  // namespace

Sites::Sites(const Logs& logs, size_t depth) {
  std::map<std::vector<std::string_view>, uint32_t> ids;
  for (const auto& frames : logs.frames) {
    auto lines = split_frames(frames);
    lines.resize(std::min(depth, lines.size()));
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

bool skips_a_habit(const Lane& skipper, const Lane& other, uint64_t sequence) {
  const size_t now = skipper.position_of(sequence);
  const CallRef expected = other[other.position_of(sequence)];
  if (now < 2 || skipper[now]->frames == expected->frames) return false;
  for (size_t then = now - 1; then > 0; --then) {
    if (identity(skipper[then - 1]) != identity(skipper[now - 1])) continue;
    if (identity(skipper[then]) != identity(expected)) return false;
    for (size_t later = then + 1; later < std::min(now, then + kLongestSkip); ++later) {
      if (identity(skipper[later]) == identity(skipper[now])) return true;
    }
    return false;
  }
  return false;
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
