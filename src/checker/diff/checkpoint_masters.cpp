#include "checker/diff/checkpoint_masters.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "checker/diff/checkpoint_values.h"
#include "common/frameworks/unnamed_masters.h"

namespace rankwise {
namespace {

auto copies_of(const Contents& contents, const std::string& name) {
  const auto [first, last] = contents.working_copies.equal_range(name);
  return std::views::values(std::ranges::subrange(first, last));
}

std::optional<Finding> check_side(const Contents& contents, const std::string& name,
                                  const Contents& other, const std::string& other_name,
                                  std::string_view side) {
  for (const LazyTensor& lazy : copies_of(contents, name)) {
    const ShardedTensor copy = lazy();
    const ShardedTensor master = std::get<LazyTensor>(contents.entries.at(name))();
    std::optional<Finding> finding = diff_tensor(name, copy, master, std::nullopt).finding;
    const auto is_same = [&](const LazyTensor& theirs) {
      return !diff_tensor(name, copy, theirs(), Tolerance{0, 0, true}).finding;
    };
    if (!finding || std::ranges::any_of(copies_of(other, other_name), is_same)) continue;
    finding->cause = Cause::ReplicasDiffer;
    finding->factor = {};
    finding->detail = fmt::format(
        "has a working copy in the {}, in {}, that is not its master rounded: the copy {}", side,
        name_of(copy.dtype), finding->detail);
    return finding;
  }
  return std::nullopt;
}

}  // namespace

void name_masters(Contents& reference, Contents& candidate) {
  if (reference.unnamed_masters.empty() && candidate.unnamed_masters.empty()) return;
  const bool have_same_positions =
      reference.layout == candidate.layout &&
      std::ranges::equal(reference.unnamed_masters, candidate.unnamed_masters, {},
                         &UnnamedMaster::entry, &UnnamedMaster::entry);
  if (have_same_positions) {
    // A checkpoint that was converted to one file no longer tells where its padding is.
    for (const UnnamedMaster& buffer : reference.unnamed_masters) blank_padding(candidate, buffer);
    for (const UnnamedMaster& buffer : candidate.unnamed_masters) blank_padding(reference, buffer);
  }
  Contents theirs = with_named_masters(reference);
  Contents ours = with_named_masters(candidate);
  if (have_same_positions && !(theirs.unnamed_masters.empty() && ours.unnamed_masters.empty()))
    return;
  reference = std::move(theirs);
  candidate = std::move(ours);
}

std::optional<Finding> check_working_copies(const Contents& reference, const Contents& candidate,
                                            const NamePair& pair) {
  auto finding = check_side(candidate, pair.candidate, reference, pair.reference, "candidate");
  if (!finding)
    finding = check_side(reference, pair.reference, candidate, pair.candidate, "reference");
  return finding;
}

}  // namespace rankwise
