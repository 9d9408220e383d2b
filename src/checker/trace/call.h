#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/shape.h"

namespace rankwise::collective_log {

// Ranks are global everywhere in this namespace.

constexpr int kAnyRank = -1;
/// The making of groups is numbered apart from the collectives of their parent, under this tag.
constexpr int kNewGroupTag = 1;

struct GroupInfo {
  std::string name;
  std::vector<int> members;
  auto operator<=>(const GroupInfo&) const = default;
};

/// What the ranks of a call must agree on.
struct Arguments {
  std::string op;
  /// Empty if the call moves no data.
  std::string dtype;
  std::vector<Shape> shapes;
  std::string reduce_op;
  std::optional<int> root;
  /// Of an all-to-all: the elements for and from each member, or one count for all.
  std::vector<int64_t> sent;
  std::vector<int64_t> received;
  /// Of a new group.
  std::vector<int> members;

  bool operator==(const Arguments&) const = default;
  bool operator<(const Arguments& other) const;
};

enum class Direction : uint8_t { Collective, Send, Receive };

enum class Status : uint8_t {
  /// Handed to the transport; the rank went on.
  Started,
  /// The rank took its future or made a device wait for it, and may be blocked on that unseen.
  Promised,
  Waiting,
  Done,
  /// The transport gave up on it.
  Failed,
  /// Turned down for its arguments before any peer could see it.
  Refused,
};

/// A collective or message that is about to start.
struct Call {
  int rank = 0;
  const GroupInfo* group = nullptr;
  Arguments arguments;
  Direction direction = Direction::Collective;
  int peer = 0;
  int tag = 0;
  bool async = false;
  /// As frames.h describes them.
  std::string frames;
};

/// Whether tensors of these shapes hold the same elements in the same places: [] and [1] do,
/// [2, 3] and [6] do not.
bool same_shape(const Shape& a, const Shape& b);

/// Shortens a list of equal entries to one.
template <typename T>
std::vector<T> condensed(std::vector<T> list) {
  for (const T& entry : list) {
    if (entry != list.front()) return list;
  }
  if (list.size() > 1) list.resize(1);
  return list;
}

/// "rank 3", "ranks 0-2, 5"
std::string describe_ranks(std::vector<int> ranks);
/// "world (ranks 0-3)"
std::string describe(const GroupInfo& group);
/// "[2, 3] [4]"
std::string describe(const std::vector<Shape>& shapes);
/// "all_reduce(float32 [2, 3], sum)", "send(int64 [4], to rank 1, tag 7)"
std::string describe(const Arguments& arguments, Direction direction, int peer, int tag);

}  // namespace rankwise::collective_log
