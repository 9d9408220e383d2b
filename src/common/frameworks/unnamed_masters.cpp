#include "common/frameworks/unnamed_masters.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "common/frameworks/flat_buffer.h"
#include "common/frameworks/training_state.h"
#include "common/numeric/compare.h"
#include "common/numeric/convert.h"

namespace rankwise {
namespace {

using Segments = std::vector<Segment>;

/// How many elements at each end identify a piece.
constexpr int64_t kSample = 128;
constexpr int64_t kLongestPadding = 64;

/// In order. None unless `entry` is a tensor whose pieces are contiguous and follow one another.
Segments segments_of(const Stored& entry, int rank) {
  const auto* lazy = std::get_if<LazyTensor>(&entry);
  if (lazy == nullptr) return {};
  ShardedTensor tensor = (*lazy)();
  std::ranges::sort(tensor.pieces, {}, &Piece::origin);
  Segments segments;
  int64_t end = 0;
  for (const Piece& piece : tensor.pieces) {
    const auto values = flattened(piece.values);
    if (!values ||
        (tensor.shape.size() == 1 ? piece.origin[0] != end : piece.values.shape != tensor.shape))
      return {};
    segments.push_back({rank + piece.rank, end, *values});
    end = segments.back().end();
  }
  return end == element_count(tensor.shape) ? segments : Segments();
}

std::vector<double> read(const Segments& buffer, int64_t begin, int64_t count) {
  std::vector<double> values(std::min(count, buffer.back().end() - begin));
  auto segment = std::ranges::upper_bound(buffer, begin, {}, &Segment::end);
  for (std::span rest(values); !rest.empty(); ++segment) {
    const int64_t size = std::min(std::ssize(rest), segment->end() - begin);
    to_doubles(segment->values, rest.first(size), begin - segment->begin);
    rest = rest.subspan(size);
    begin += size;
  }
  return values;
}

ShardedTensor with_zeros_in(ShardedTensor buffer, const std::vector<Range>& padding) {
  static constexpr std::array<std::byte, kLongestPadding * sizeof(double)> kZeros{};
  if (buffer.shape.size() != 1) return buffer;
  for (const Piece& piece : std::exchange(buffer.pieces, {})) {
    const int64_t end = piece.origin[0] + piece.values.shape[0];
    int64_t at = piece.origin[0];
    const auto keep_until = [&](int64_t stop) {
      if (at >= stop) return;
      buffer.pieces.push_back(
          {piece.rank, {at}, piece.values.box({at - piece.origin[0]}, {stop - at})});
      at = stop;
    };
    for (auto range = std::ranges::upper_bound(padding, at, {}, &Range::end);
         range != padding.end() && range->begin < end; ++range) {
      keep_until(range->begin);
      const int64_t size = std::min({range->end - at, end - at, kLongestPadding});
      if (size <= 0) continue;
      buffer.pieces.push_back(
          {piece.rank, {at}, TensorView::contiguous(kZeros.data(), piece.values.dtype, {size})});
      at += size;
    }
    keep_until(end);
  }
  return buffer;
}

/// A piece of a weight, as some rank holds it.
struct Part {
  std::string name;
  Region region;
  TensorView values;
};

/// Finds the pieces of weights by their first values.
class WeightIndex {
 public:
  explicit WeightIndex(const Contents& contents) {
    std::map<std::pair<const std::byte*, Shape>, std::string> names;
    for (const auto& [name, entry] : contents.entries) {
      const auto* lazy = std::get_if<LazyTensor>(&entry);
      if (lazy == nullptr || contents.role_of(name) != Role::Weight) continue;
      const ShardedTensor tensor = (*lazy)();
      if (tensor.pieces.empty()) continue;
      const auto [first_name, is_first] =
          names.try_emplace({tensor.pieces[0].values.data, tensor.shape}, name);
      if (!is_first) {
        ties_[name] = first_name->second;
        continue;
      }
      if (is_floating(tensor.dtype)) ++weight_count_;
      std::set<Shape> origins;
      for (const Piece& piece : tensor.pieces) {
        if (!is_floating(piece.values.dtype) || !origins.insert(piece.origin).second) continue;
        std::vector<double> first(std::min<int64_t>(piece.values.numel(), by_element_.size()));
        to_doubles(piece.values, first);
        for (size_t i = 0; i < first.size(); ++i) {
          if (std::isfinite(first[i])) by_element_[i].emplace(first[i], parts_.size());
        }
        parts_.push_back({name, {piece.origin, piece.values.shape}, piece.values});
      }
    }
  }

  /// The parts that the values from `offset` on round to best. A few values may differ, so that a
  /// damaged master is reported under its name.
  std::vector<const Part*> best_at(const Segments& buffer, int64_t offset) const {
    std::vector<const Part*> best;
    int64_t fewest = 2 * kSample;
    for (const size_t index : starting_like(read(buffer, offset, std::ssize(by_element_)))) {
      const TensorView& values = parts_[index].values;
      if (values.numel() > buffer.back().end() - offset) continue;
      const int64_t count = std::min(values.numel(), kSample);
      const auto differing_from = [&](int64_t first) {
        std::vector<double> weight(count);
        to_doubles(values, weight, first);
        return compare(view_of_doubles(std::move(weight), {count}),
                       view_of_doubles(read(buffer, offset + first, count), {count}),
                       Tolerance::rounding(values.dtype, buffer[0].values.dtype))
            .outside;
      };
      const int64_t differing = differing_from(0) + differing_from(values.numel() - count);
      if (differing > count / 4 || differing > fewest) continue;
      if (differing < std::exchange(fewest, differing)) best.clear();
      best.push_back(&parts_[index]);
    }
    return best;
  }

  size_t weight_count() const { return weight_count_; }

  /// For each further name of one stored tensor, the name that its parts have.
  const std::map<std::string, std::string>& ties() const { return ties_; }

 private:
  std::set<size_t> starting_like(const std::vector<double>& master) const {
    std::set<size_t> found;
    for (size_t i = 0; i < std::min(master.size(), by_element_.size()); ++i) {
      if (!std::isfinite(master[i])) continue;
      const double reach =
          std::abs(master[i]) * unit_roundoff(DType::BFloat16) + least_positive(DType::Float16);
      const auto end = by_element_[i].upper_bound(master[i] + reach);
      for (auto at = by_element_[i].lower_bound(master[i] - reach); at != end; ++at)
        found.insert(at->second);
    }
    return found;
  }

  std::vector<Part> parts_;
  size_t weight_count_ = 0;
  std::map<std::string, std::string> ties_;
  std::array<std::multimap<double, size_t>, 2> by_element_;
};

struct Match {
  const Part* part = nullptr;
  int64_t offset = 0;
};

struct Walk {
  std::vector<Match> matches;
  /// Nothing but padding lies between the matches.
  bool is_complete = true;
  /// Some of what was taken for padding is not zero.
  bool has_dirty_padding = false;
};

/// Padding may hold anything, even stale copies of weights. So between two multiples of the
/// alignment, only the next block of the same weight counts.
std::vector<const Part*> continuing(std::vector<const Part*> parts,
                                    const std::vector<const Part*>& previous) {
  std::erase_if(parts, [&](const Part* part) {
    return std::ranges::none_of(previous, [&](const Part* before) {
      return before->name == part->name && before->region.origin < part->region.origin;
    });
  });
  return parts;
}

Walk walk(const Segments& buffer, int64_t alignment, const WeightIndex& index) {
  if (buffer.empty()) return {.is_complete = false};
  Walk result;
  std::vector<const Part*> previous;
  for (int64_t at = 0; at < buffer.back().end();) {
    std::vector<const Part*> parts = index.best_at(buffer, at);
    if (const int64_t padding = alignment - at % alignment;
        padding < alignment && !previous.empty()) {
      const bool is_blank =
          std::ranges::all_of(read(buffer, at, padding), [](double value) { return value == 0; });
      parts = continuing(std::move(parts), previous);
      if (is_blank || parts.empty()) {
        result.has_dirty_padding |= !is_blank;
        at += padding;
        continue;
      }
    }
    if (parts.size() == 1) {
      result.matches.push_back({parts[0], at});
    } else {
      result.is_complete = false;
    }
    // Weights that look alike can be stepped over if they are of one size.
    const auto size = [](const Part* part) { return part->values.numel(); };
    if (!parts.empty() && std::ranges::count(parts, size(parts[0]), size) != std::ssize(parts))
      parts.clear();
    at = parts.empty() ? std::ranges::upper_bound(buffer, at, {}, &Segment::end)->end()
                       : at + size(parts[0]);
    previous = std::move(parts);
  }
  return result;
}

/// The shapes of the weights of which the walks found every element.
std::map<std::string, Shape> whole_weights(const Contents& contents,
                                           const std::vector<Walk>& walks) {
  std::set<const Part*> parts;
  std::map<std::string, int64_t> found;
  for (const Walk& one : walks) {
    for (const Match& match : one.matches) {
      if (parts.insert(match.part).second) found[match.part->name] += match.part->values.numel();
    }
  }
  std::map<std::string, Shape> shapes;
  for (const auto& [name, count] : found) {
    Shape shape = std::get<LazyTensor>(contents.entries.at(name))().shape;
    if (count == element_count(shape)) shapes[name] = std::move(shape);
  }
  return shapes;
}

}  // namespace

void find_unnamed_masters(Contents& contents, const std::string& masters,
                          const std::string& optimizer, int rank) {
  for (const std::string& entry : contents.names_under(masters)) {
    const std::string position = entry.substr(masters.size());
    const std::string group = position.substr(0, position.find('.'));
    const bool is_flat = group == position;
    const std::string members = fmt::format("{}param_groups.{}.params.", optimizer, group);
    const auto number =
        contents.entries.find(members + (is_flat ? "0" : position.substr(group.size() + 1)));
    UnnamedMaster master{.entry = entry, .rank = rank};
    // Weights that need no master would shift the numbers.
    const size_t count = is_flat ? 1 : contents.names_under(masters + group + ".").size();
    if (number != contents.entries.end() && std::holds_alternative<Plain>(number->second) &&
        !contents.entries.contains(members + std::to_string(count))) {
      const std::string state =
          fmt::format("{}state.{}.", optimizer, std::get<Plain>(number->second).text);
      for (const std::string& name : contents.names_under(state))
        master.state[name.substr(state.size())] = name;
    }
    contents.unnamed_masters.push_back(std::move(master));
  }
}

void blank_padding(Contents& contents, const UnnamedMaster& buffer) {
  const auto blank = [&](const std::string& name) {
    const auto found = contents.entries.find(name);
    auto* lazy =
        found == contents.entries.end() ? nullptr : std::get_if<LazyTensor>(&found->second);
    if (lazy == nullptr || buffer.padding.empty()) return;
    *lazy = [stored = std::move(*lazy), padding = buffer.padding] {
      return with_zeros_in(stored(), padding);
    };
  };
  blank(buffer.entry);
  for (const auto& [key, name] : buffer.state) blank(name);
}

Contents with_named_masters(Contents contents) {
  if (contents.unnamed_masters.empty()) return contents;
  const WeightIndex index(contents);
  const std::vector<UnnamedMaster> buffers = std::exchange(contents.unnamed_masters, {});
  const auto segments = [&](const UnnamedMaster& buffer, const std::string& entry) {
    return segments_of(contents.entries.at(entry), buffer.rank);
  };
  std::vector<Walk> walks;
  walks.reserve(buffers.size());
  for (const UnnamedMaster& buffer : buffers)
    walks.push_back(walk(segments(buffer, buffer.entry), buffer.alignment, index));
  const std::map<std::string, Shape> whole = whole_weights(contents, walks);

  std::map<std::string, ShardedTensor> masters;
  std::map<std::string, ShardedTensor> states;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const UnnamedMaster& buffer = buffers[i];
    auto& [matches, is_complete, has_dirty_padding] = walks[i];
    // While a weight is not found, that may have been it.
    is_complete &= !has_dirty_padding || whole.size() == index.weight_count();
    is_complete &= std::erase_if(matches, [&](const Match& match) {
                     return !whole.contains(match.part->name);
                   }) == 0;
    const auto cut = [&](ShardedTensor& tensor, const Match& match, const Segments& values) {
      tensor.shape = whole.at(match.part->name);
      add_from_buffer(tensor, match.part->region, values, match.offset);
    };
    const Segments master = segments(buffer, buffer.entry);
    for (const Match& match : matches) cut(masters[match.part->name], match, master);
    for (const auto& [key, entry] : buffer.state) {
      const auto scalar = view_of(contents.entries.at(entry));
      const bool is_scalar = scalar && scalar->shape.empty();
      const Segments values = segments(buffer, entry);
      if (!is_scalar &&
          (values.empty() || master.empty() || values.back().end() != master.back().end()))
        continue;
      for (const Match& match : matches) {
        const std::string name = optimizer_state_name(key, match.part->name);
        if (is_scalar) {
          states[name].dtype = scalar->dtype;
          states[name].pieces.push_back({buffer.rank, {}, *scalar});
        } else {
          cut(states[name], match, values);
        }
      }
      if (is_complete) contents.remove(entry);
    }
    if (is_complete) {
      contents.remove(buffer.entry);
    } else {
      contents.unnamed_masters.push_back(buffer);
    }
  }
  for (const auto& [tied, name] : index.ties()) {
    if (masters.contains(name)) masters[tied] = masters.at(name);
  }
  for (auto& [name, tensor] : masters) contents.add_master(name, tensor_entry(std::move(tensor)));
  for (auto& [name, tensor] : states) {
    const Role role = tensor.shape.empty() ? Role::Optional : Role::State;
    contents.add(name, tensor_entry(std::move(tensor)), role);
  }
  return contents;
}

}  // namespace rankwise
