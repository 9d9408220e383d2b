#include "checker/explain/departure.h"

#include <fmt/format.h>

#include "checker/explain/order.h"

namespace rankwise::collective_log {
namespace {

/// Innermost first. A deep one lacks its outer frames.
using Stack = std::span<const Frame>;

/// Whether `other` passes through `lines` of the function of `stack[0]`, under the same callers.
bool passes_through(Stack other, Stack stack, LineRange lines) {
  for (; !other.empty(); other = other.subspan(1)) {
    if (other[0].file != stack[0].file || !lines.contains(other[0].line)) continue;
    const auto [a, b] =
        std::ranges::mismatch(other.subspan(1), stack.subspan(1), {}, &Frame::text, &Frame::text);
    if (a == other.end() || b == stack.end()) return true;
  }
  return false;
}

/// Whether `other` goes out as far as some function of `stack`.
bool reaches(Stack other, Stack stack) {
  return std::ranges::find_first_of(other, stack, [](const Frame& a, const Frame& b) {
           return a.file == b.file && a.function == b.function;
         }) != other.end();
}

/// Whether a loop around `call` holds `inside`, and is seen not to hold `outside`.
bool shares_a_loop(Stack call, Stack inside, Stack outside = {}) {
  for (; !call.empty(); call = call.subspan(1)) {
    const bool is_out =
        outside.empty() || (reaches(outside, call) && !passes_through(outside, call, call[0].loop));
    if (is_out && passes_through(inside, call, call[0].loop)) return true;
  }
  return false;
}

/// Whether they lie in different branches of one `if`, so that the one stands for the other.
bool are_alternatives(Stack a, Stack b) {
  for (; !a.empty(); a = a.subspan(1)) {
    for (const LineRange lines : a[0].alternatives) {
      if (passes_through(b, a, lines)) return true;
    }
  }
  return false;
}

/// What the ranks of `odd` did, if it was they that left the way which the `others` kept to.
std::optional<Cause> departure_of(const Lanes& lanes, const Side& odd, const Side& others) {
  const Lane lane = lanes.lane_of(odd[0]);
  const size_t now = lane.position_of(odd[0]->sequence);
  const Precedent precedent = precedent_for(lane, odd[0]->sequence, others[0]);
  if (now == 0 || odd[0]->frames == others[0]->frames ||
      (!precedent.made_other && odd.size() >= others.size()))
    return std::nullopt;
  const auto stack_of = [&](CallRef call) {
    return parse_frames(lanes.logs().frames[call->frames]);
  };
  const auto made = stack_of(odd[0]);
  const auto expected = stack_of(others[0]);
  const auto before = stack_of(lane[now - 1]);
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
