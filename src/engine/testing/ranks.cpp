#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <xxhash.h>

#include <algorithm>
#include <cstdio>
#include <iterator>

#include "common/base/fail.h"
#include "engine/testing/values_of.h"
#include "rankwise/testing.h"

namespace rankwise::test {
namespace {

/// Every rank's vector, whatever their lengths.
std::vector<at::Tensor> exchange(const at::Tensor& mine, const Group& group) {
  const auto lengths =
      group.all_gather(at::full({1}, mine.numel(), mine.options().dtype(at::kLong))).cpu();
  const auto* first = lengths.data_ptr<int64_t>();
  const std::vector<int64_t> rows(first, first + group.size());
  return group.all_gather(mine, rows).split_with_sizes(rows);
}

std::vector<std::string> exchange_text(std::string mine, const Group& group, at::Device device) {
  const auto bytes = at::from_blob(mine.data(), {std::ssize(mine)}, at::kByte);
  std::vector<std::string> all;
  for (const auto& part : exchange(bytes.to(device), group)) {
    const auto text = part.cpu();
    all.emplace_back(static_cast<const char*>(text.const_data_ptr()), text.numel());
  }
  return all;
}

at::Tensor part_of(at::Tensor whole, const Shard& shard) {
  for (int64_t dim = 0; dim < whole.dim(); ++dim) {
    std::vector<at::Tensor> parts;
    for (const Range& range : shard.ranges[dim]) {
      parts.push_back(whole.narrow(dim, range.begin, range.size()));
    }
    if (parts.empty()) parts.push_back(whole.narrow(dim, 0, 0));
    whole = parts.size() == 1 ? parts.front() : at::cat(parts, dim);
  }
  return whole;
}

/// The ranks whose terms add up with `rank`'s.
std::vector<int> summands(const Placement& placement, int rank) {
  std::vector<int> ranks = {rank};
  for (const Axis& axis : placement.partial) {
    std::vector<int> wider;
    for (const int member : ranks) {
      std::ranges::copy(axis.members(member), std::back_inserter(wider));
    }
    ranks = std::move(wider);
  }
  return ranks;
}

void require_fit(const Placement& placement, const Group& group) {
  std::vector<Axis> axes = placement.partial;
  for (const Split& split : placement.splits) axes.push_back(split.axis);
  for (const Axis& axis : axes) {
    if (axis.size > 0 && axis.stride > 0 && group.size() % (axis.size * axis.stride) == 0) continue;
    fail(
        "an axis of {} ranks, {} apart, does not fit a group of {}: give the group of all the "
        "placement's ranks",
        axis.size, axis.stride, group.size());
  }
}

Result shared(const Result& mine, const Group& group, at::Device device) {
  const auto messages = exchange_text(mine ? "" : mine.message(), group, device);
  Result all;
  for (int i = 0; i < group.size(); ++i) {
    if (messages[i].empty()) continue;
    all.failures.push_back(fmt::format("rank {}: {}", group.members()[i], messages[i]));
  }
  return all;
}

}  // namespace

Result is_shard_of(const at::Tensor& local, const at::Tensor& whole, const Placement& placement,
                   int rank, const Options& options) {
  if (summands(placement, rank).size() > 1) {
    fail("one term of a sum cannot be checked by itself: give is_shard_of the group, not a rank");
  }
  return are_close(local, part_of(whole, placement.shard(whole.sizes().vec(), rank)), options);
}

Result is_shard_of(const at::Tensor& local, const at::Tensor& whole, const Placement& placement,
                   const Group& group, const Options& options) {
  require_fit(placement, group);
  const auto expected = part_of(whole, placement.shard(whole.sizes().vec(), group.rank()));
  const auto ranks = summands(placement, group.rank());
  at::Tensor actual = local.detach();
  if (ranks.size() > 1) {
    // Terms can be exchanged and added only if every rank's has the right shape and dtype.
    const Result form = are_close(at::zeros_like(actual), at::zeros_like(expected), options);
    if (auto all = shared(form, group, local.device()); !all) return all;
    const auto wide = expected.is_complex()          ? at::kComplexDouble
                      : expected.is_floating_point() ? at::kDouble
                                                     : at::kLong;
    const auto terms = exchange(actual.to(wide).flatten(), group);
    at::Tensor sum = at::zeros_like(terms[group.rank()]);
    for (const int rank : ranks) sum += terms[rank];
    actual = sum.view(local.sizes()).to(local.scalar_type());
  }
  return shared(are_close(actual, expected, options), group, local.device());
}

Result equal_across(const at::Tensor& tensor, const Group& group) {
  const auto device = tensor.defined() ? tensor.device() : at::kCPU;
  const auto mine = tensor.defined() ? fingerprint(values_of(tensor)) : "an undefined tensor";
  return {odd_ones_out(exchange_text(mine, group, device), group.members())};
}

void seed(uint64_t seed) { at::manual_seed(seed); }

at::Generator generator(uint64_t seed, int stream) {
  return at::detail::createCPUGenerator(XXH3_64bits_withSeed(&stream, sizeof stream, seed));
}

void print(const Group& group, const std::string& text, const std::vector<int>& ranks) {
  for (int turn = 0; turn < group.size(); ++turn) {
    const int rank = group.members()[turn];
    if (!ranks.empty() && std::ranges::find(ranks, rank) == ranks.end()) continue;
    if (turn == group.rank()) {
      fmt::print("[rank {}] {}\n", rank, text);
      std::fflush(stdout);
    }
    group.barrier();
  }
}

}  // namespace rankwise::test
