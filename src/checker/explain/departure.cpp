#include "checker/explain/departure.h"

#include <fmt/format.h>

#include "checker/explain/order.h"

namespace rankwise::collective_log {
namespace {

/// Outermost first.
using Stack = std::vector<Frame>;

Stack stack_of(const Logs& logs, CallRef call) {
  Stack stack = parse_frames(logs.frames[call->frames]);
  std::ranges::reverse(stack);
  return stack;
}

/// How many of their outer frames are the same.
size_t shared_depth(const Stack& a, const Stack& b) {
  return std::ranges::mismatch(a, b, {}, &Frame::text, &Frame::text).in1 - a.begin();
}

/// Whether `other` lies in the loop that `stack` has at `depth`.
bool is_in_loop(const Stack& stack, size_t depth, const Stack& other) {
  return depth < other.size() && shared_depth(stack, other) >= depth &&
         other[depth].file == stack[depth].file && stack[depth].loop.contains(other[depth].line);
}

/// Whether a loop around `call` holds `inside`, and not `outside`.
bool shares_a_loop(const Stack& call, const Stack& inside, const Stack& outside = {}) {
  for (size_t depth = 0; depth < call.size(); ++depth) {
    if (is_in_loop(call, depth, inside) && !is_in_loop(call, depth, outside)) return true;
  }
  return false;
}

/// Whether they lie in different branches of one `if`, so that the one stands for the other.
bool are_alternatives(const Stack& a, const Stack& b) {
  const size_t depth = shared_depth(a, b);
  return depth < std::min(a.size(), b.size()) && a[depth].file == b[depth].file &&
         std::ranges::any_of(
             a[depth].alternatives, [&](LineRange lines) { return lines.contains(b[depth].line); });
}

/// What the ranks of `odd` did, if it was they that left the way which the `others` kept to.
std::optional<Cause> departure_of(const Lanes& lanes, const Side& odd, const Side& others) {
  const Lane lane = lanes.lane_of(odd[0]);
  const size_t now = lane.position_of(odd[0]->sequence);
  const Precedent precedent = precedent_for(lane, odd[0]->sequence, others[0]);
  if (now == 0 || odd[0]->frames == others[0]->frames ||
      (!precedent.made_other && odd.size() >= others.size()))
    return std::nullopt;
  const Stack made = stack_of(lanes.logs(), odd[0]);
  const Stack expected = stack_of(lanes.logs(), others[0]);
  const Stack before = stack_of(lanes.logs(), lane[now - 1]);
  if (shares_a_loop(made, before, expected)) return Cause::Extra;
  if (precedent.made_own_later || shares_a_loop(expected, before, made)) return Cause::Absent;
  const bool is_inserted =
      precedent.made_other && shares_a_loop(made, expected) && !are_alternatives(made, expected);
  return is_inserted ? std::optional(Cause::Extra) : std::nullopt;
}

Fault fault_of(const Logs& logs, Cause cause, const Side& without, const Side& with) {
  Fault fault{
      .cause = cause, .ranks = ranks_of(cause == Cause::Extra ? with : without), .calls = with};
  fault.calls.insert(fault.calls.end(), without.begin(), without.end());
  const std::string position = describe_position(logs, with[0]);
  fault.detail = cause == Cause::Extra
                     ? fmt::format("{}: {} made an extra {}, while {} went on to {}.", position,
                                   describe_ranks(fault.ranks), mention(logs, with[0]),
                                   describe_ranks(ranks_of(without)), mention(logs, without[0]))
                     : fmt::format("{}: {} skipped {} this time round, and went on to {}.",
                                   position, describe_ranks(fault.ranks), mention(logs, with[0]),
                                   mention(logs, without[0]));
  return fault;
}

}  // namespace

std::optional<Fault> find_departure(const Lanes& lanes, const std::vector<Side>& sides) {
  for (const auto& [odd, others] : {std::tie(sides[1], sides[0]), std::tie(sides[0], sides[1])}) {
    const auto cause = departure_of(lanes, odd, others);
    if (cause == Cause::Absent) return fault_of(lanes.logs(), Cause::Absent, odd, others);
    if (cause == Cause::Extra) return skip_or_extra(lanes, others, odd);
  }
  return std::nullopt;
}

Fault skip_or_extra(const Lanes& lanes, const Side& without, const Side& with) {
  // A call that most ranks make is meant, even if it is the first of its kind.
  const bool is_extra =
      with.size() <= without.size() && departure_of(lanes, with, without) == Cause::Extra;
  return fault_of(lanes.logs(), is_extra ? Cause::Extra : Cause::Absent, without, with);
}

}  // namespace rankwise::collective_log
