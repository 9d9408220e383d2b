#include "checker/check/draws.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "checker/align/locate.h"
#include "checker/judge/tiling.h"
#include "common/numeric/compare.h"
#include "common/numeric/digest.h"

namespace rankwise::check {
namespace {

/// A float64 run may compute its inputs a little otherwise.
constexpr double kSameKey = 1e-5;

TensorView slice(const TensorView& values, size_t dim, int64_t first, int64_t count) {
  Shape origin(values.shape.size());
  Shape extent = values.shape;
  origin[dim] = first;
  extent[dim] = count;
  return values.box(origin, extent);
}

/// As far as both reach, since one may be padded further, or be the first slice of a sequence.
bool is_same_row(const TensorView& a, const TensorView& b) {
  if (a.shape.size() != b.shape.size()) return false;
  const Shape origin(a.shape.size());
  const Shape extent = common_extent(a.shape, b.shape);
  const Comparison between =
      compare(a.box(origin, extent), b.box(origin, extent), {.equal_nan = true});
  // An input that was computed, as by another model, is the same only up to rounding.
  const double rounding = is_floating(b.dtype) ? std::sqrt(unit_roundoff(b.dtype)) : 0;
  return between.outside == 0 || between.relative_error() <= rounding;
}

int pass_of(const Entry& input) { return std::stoi(input.name); }

double key_of(const Entry& input, int64_t row) {
  return input.fields.contains("keys") ? input.fields["keys"].at(row).get<double>() : 0;
}

const Shape& shape_of(const Entry* entry) { return entry->tensor().shape; }

/// Nothing unless the shapes differ in exactly one.
std::optional<size_t> only_other_dim(Shape a, const Shape& b) {
  if (a.size() != b.size() || a == b) return std::nullopt;
  const size_t dim = std::ranges::mismatch(a, b).in1 - a.begin();
  a[dim] = b[dim];
  return a == b ? std::optional(dim) : std::nullopt;
}

Entries without_repeats(Entries entries) {
  std::set<std::string> seen;
  std::erase_if(entries, [&](const Entry* it) { return !seen.insert(it->tensor().digest).second; });
  return entries;
}

}  // namespace

bool has_repeated_rows(const RunLog& run, int step) {
  std::set<std::pair<std::string, double>> seen;
  for (const Entry* input : run.of_rank(Role::Input, step, 0)) {
    const TensorView values = run.values(*input);
    for (int64_t row = 0; row < values.shape[0]; ++row) {
      if (!seen.emplace(digest_of(slice(values, 0, row, 1)), key_of(*input, row)).second)
        return true;
    }
  }
  return false;
}

const TensorView& DrawJoiner::values_of(const Entry* entry) const {
  const auto [known, is_new] = opened_.try_emplace(entry);
  if (is_new) known->second = map_.candidate->values(*entry);
  return known->second;
}

void DrawJoiner::begin_step(int step) {
  step_ = step;
  shares_ = data_ranks(*map_.candidate, step);
  unused_rows_ = slices_along(0);
  unused_columns_.clear();
}

std::vector<DrawJoiner::Row> DrawJoiner::slices_along(size_t dim) const {
  std::vector<Row> slices;
  for (const DataRank& share : shares_) {
    std::set<std::string> seen;
    for (const Entry* input : map_.candidate->all(Role::Input, step_)) {
      if (std::ranges::count(share.ranks, input->rank) == 0 ||
          !seen.insert(input->name + input->tensor().digest).second)
        continue;
      for (int64_t at = 0; at < shape_of(input)[dim]; ++at) {
        slices.push_back({input, &share, at, slice(values_of(input), dim, at, 1),
                          dim == 0 ? key_of(*input, at) : 0});
      }
    }
  }
  // Equal rows are taken in the order in which the plan deals them.
  std::ranges::stable_sort(slices, {}, [](const Row& row) { return pass_of(*row.input); });
  return slices;
}

bool DrawJoiner::find_columns(const TensorView& input) {
  const Shape& whole = input.shape;
  const auto is_narrower = [&](const Entry* theirs) {
    const Shape& shape = shape_of(theirs);
    return shape.size() == whole.size() && shape[0] == whole[0] && shape[1] < whole[1];
  };
  if (whole.size() < 2 || shares_.size() < 2 ||
      !std::ranges::all_of(map_.candidate->all(Role::Input, step_), is_narrower))
    return false;
  if (unused_columns_.empty()) unused_columns_ = slices_along(1);
  for (int64_t at = 0; at < whole[1]; ++at) {
    const TensorView values = slice(input, 1, at, 1);
    const auto found = std::ranges::find_if(
        unused_columns_, [&](const Row& other) { return is_same_row(values, other.values); });
    if (found == unused_columns_.end()) {
      columns_.clear();
      return false;
    }
    columns_.push_back(std::move(*found));
    unused_columns_.erase(found);
  }
  return true;
}

bool DrawJoiner::take_row(const TensorView& values, double key) {
  // The other inputs may be cut or padded otherwise, and so have another key. As a rule, joining
  // batches keeps the order of each one's rows.
  for (const bool needs_key : {true, false}) {
    for (const bool needs_turn : {true, false}) {
      const auto fits = [&](const Row& row) {
        const bool is_next = &row == unused_rows_.data() || (&row - 1)->input != row.input;
        return (is_next || !needs_turn) && (std::abs(row.key - key) <= kSameKey || !needs_key) &&
               is_same_row(values, row.values);
      };
      const auto found = std::ranges::find_if(unused_rows_, fits);
      if (found == unused_rows_.end()) continue;
      has_ties_ = has_ties_ || std::any_of(found + 1, unused_rows_.end(), fits);
      rows_.push_back(std::move(*found));
      unused_rows_.erase(found);
      return true;
    }
  }
  return false;
}

bool DrawJoiner::begin_pass(int step, const std::optional<TensorView>& input,
                            const std::vector<double>& keys) {
  opened_.clear();
  if (step != step_) begin_step(step);
  rows_.clear();
  columns_.clear();
  has_ties_ = false;
  if (!input) return false;
  if (find_columns(*input)) return true;
  input_shape_ = input->shape;
  for (int64_t row = 0; row < input->shape.at(0); ++row) {
    if (take_row(slice(*input, 0, row, 1), keys.empty() ? 0 : keys.at(row))) continue;
    rows_.clear();
    return false;
  }
  return true;
}

std::vector<std::pair<int64_t, int>> DrawJoiner::sampled_rows() const {
  std::vector<std::pair<int64_t, int>> sampled;
  for (int64_t i = 0; i < std::ssize(rows_); ++i) {
    if (rows_[i].index == 0 && pass_of(*rows_[i].input) == 0)
      sampled.emplace_back(i, rows_[i].input->rank);
  }
  return sampled;
}

bool DrawJoiner::is_interleaved() const {
  std::set<const Entry*> seen;
  const Entry* latest = nullptr;
  return std::ranges::any_of(rows_, [&](const Row& row) {
    return std::exchange(latest, row.input) != row.input && !seen.insert(row.input).second;
  });
}

Entries DrawJoiner::drawn(const DrawRequest& request, const DataRank& share, int pass) const {
  const RunLog& run = *map_.candidate;
  const WholeTensor* weight = map_.find(rank_, request.after_weight);
  Entries found;
  for (const int rank : share.ranks) {
    std::vector<std::string> names;
    if (run.header(rank).at("is_compiled")) {
      // Compiled code calls no modules.
      names.push_back(fmt::format("{} {}", pass, request.index_in_pass));
    } else if (weight == nullptr) {
      names.push_back(fmt::format("{} {} {}", pass, request.after_weight, request.index));
    } else {
      for (const Location& location : weight->locations) {
        if (location.local->rank == rank)
          names.push_back(fmt::format("{} {} {}", pass, location.local->name, request.index));
      }
    }
    for (const std::string& name : names) {
      if (const Entry* entry = run.find(Role::Draw, step_, rank, name)) found.push_back(entry);
    }
  }
  return found;
}

const Entry* DrawJoiner::input_behind(const Entry& piece, const Row& row) const {
  const int fed = first_stage_of(*map_.candidate, step_, piece.rank);
  return map_.candidate->find(Role::Input, step_, fed, row.input->name);
}

Entries DrawJoiner::by_slice(Entries pieces, const Row& row) const {
  std::set<std::string> seen;
  std::erase_if(pieces, [&](const Entry* piece) {
    const Entry* input = input_behind(*piece, row);
    return !seen.insert(piece->tensor().digest + (input == nullptr ? "" : input->tensor().digest))
                .second;
  });
  return pieces;
}

bool DrawJoiner::place_row(const Shape& whole, size_t batch_dim, int64_t at, const Entries& pieces,
                           Pieces& found) const {
  const Row& row = rows_[at];
  const Shape& local = shape_of(pieces[0]);
  const Shape& input = shape_of(row.input);
  // Heads or tokens may be folded into the batch's dimension.
  const int64_t per_row = whole[batch_dim] / std::ssize(rows_);
  if (local.size() != whole.size() || local[batch_dim] != input[0] * per_row) return false;

  // Peers that split heads, tokens or features hold their shares in rank order.
  Entries parts = {pieces[0]};
  size_t split_dim = batch_dim;
  const Entries distinct = without_repeats(pieces);
  for (size_t dim = 0; dim < local.size(); ++dim) {
    if (dim == batch_dim || local[dim] == whole[dim]) continue;
    const bool is_sequence =
        input.size() > 1 && local[dim] == input[1] && whole[dim] == input_shape_[1];
    // Ranks with one seed draw the same for different shares. A sequence may just be padded less.
    const Entries peers = is_sequence           ? by_slice(pieces, row)
                          : distinct.size() > 1 ? distinct
                                                : pieces;
    if (split_dim == batch_dim && local[dim] * std::ssize(peers) == whole[dim]) {
      parts = peers;
      split_dim = dim;
    }
    found.is_guess = found.is_guess || split_dim == dim || !is_sequence;
  }
  // One number for a row cannot be shared out.
  found.has_rivals |= parts.size() == 1 && distinct.size() > 1 && element_count(local) > input[0];
  Box box{Shape(local.size()), Shape(local.size()), local};
  box.origin[batch_dim] = at * per_row;
  box.local_origin[batch_dim] = row.index * per_row;
  box.shape[batch_dim] = per_row;
  for (const Entry* entry : parts) {
    if (shape_of(entry) != local || !Region{box.origin, box.shape}.lies_within(whole)) return false;
    found.boxes.emplace_back(entry, box);
    box.origin[split_dim] += local[split_dim];
  }
  return true;
}

std::optional<size_t> DrawJoiner::evident_batch_dim(const DrawRequest& request) const {
  const Row& row = rows_[0];
  const Entries pieces = drawn(request, *row.share, pass_of(*row.input));
  const auto dim =
      pieces.empty() ? std::nullopt : only_other_dim(shape_of(pieces[0]), request.shape);
  const bool counts_rows = dim && request.shape[*dim] == std::ssize(rows_) &&
                           shape_of(pieces[0])[*dim] == shape_of(row.input)[0];
  return counts_rows ? dim : std::nullopt;
}

std::optional<DrawJoiner::Pieces> DrawJoiner::by_columns(const DrawRequest& request) const {
  Pieces found;
  for (int64_t at = 0; at < std::ssize(columns_); ++at) {
    const Row& column = columns_[at];
    const Entries pieces = drawn(request, *column.share, pass_of(*column.input));
    if (pieces.empty()) return std::nullopt;
    const Shape& local = shape_of(pieces[0]);
    const auto dim = only_other_dim(local, request.shape);
    if (!dim) return std::nullopt;
    const int64_t per_column = request.shape[*dim] / std::ssize(columns_);
    if (local[*dim] != per_column * shape_of(column.input)[1]) return std::nullopt;
    found.is_guess = per_column != 1;
    Box box{Shape(local.size()), Shape(local.size()), local};
    box.origin[*dim] = at * per_column;
    box.local_origin[*dim] = column.index * per_column;
    box.shape[*dim] = per_column;
    found.boxes.emplace_back(pieces[0], box);
  }
  return found;
}

std::optional<DrawJoiner::Pieces> DrawJoiner::by_rows(const DrawRequest& request) const {
  const Shape& shape = request.shape;
  if (rows_.empty() || shape.empty()) return std::nullopt;
  const bool has_tokens_first = shape.size() > 2 && shape[0] != std::ssize(rows_) &&
                                shape[1] == std::ssize(rows_) && input_shape_.size() > 1 &&
                                shape[0] == input_shape_[1];
  const std::optional<size_t> evident = evident_batch_dim(request);
  const size_t batch_dim = evident.value_or(has_tokens_first ? 1 : 0);
  if (shape[batch_dim] % std::ssize(rows_) != 0) return std::nullopt;
  Pieces found;
  found.is_guess =
      !evident && (shape[0] != std::ssize(rows_) || (shape.size() > 2 && shape[0] == shape[1]));
  for (int64_t at = 0; at < std::ssize(rows_); ++at) {
    const Row& row = rows_[at];
    Entries pieces = drawn(request, *row.share, pass_of(*row.input));
    // Peers with another input have other rows, unless they hold other slices of these.
    const bool is_whole = std::ranges::equal(shape_of(row.input) | std::views::drop(1),
                                             input_shape_ | std::views::drop(1));
    std::erase_if(pieces, [&](const Entry* piece) {
      const Entry* input = input_behind(*piece, row);
      return is_whole && input != nullptr && input->tensor().digest != row.input->tensor().digest;
    });
    if (pieces.empty() || !place_row(shape, batch_dim, at, pieces, found)) return std::nullopt;
  }
  return found;
}

/// For rows that cannot be told, as an expert's tokens: pass after pass, in rank order.
std::optional<DrawJoiner::Pieces> DrawJoiner::end_to_end(const DrawRequest& request) {
  Pieces found{.is_guess = true};
  Shape origin(request.shape.size());
  const auto inputs = std::ssize(map_.candidate->all(Role::Input, step_));
  for (int pass = 0; pass < std::max<int64_t>(inputs, 1); ++pass) {
    for (const DataRank& share : shares_) {
      Entries pieces = drawn(request, share, pass);
      // A step that is fed no data, as a GAN's second, does not show which ranks are peers.
      if (inputs > 0 && !pieces.empty()) pieces.resize(1);
      for (const Entry* piece : pieces) {
        if (!used_.insert(piece).second) continue;
        const Shape& shape = shape_of(piece);
        if (shape.size() != origin.size() || !Region{origin, shape}.lies_within(request.shape))
          return std::nullopt;
        found.boxes.emplace_back(piece, Box{origin, Shape(shape.size()), shape});
        if (shape.empty()) return found;
        origin[0] += shape[0];
        if (origin[0] == request.shape[0]) return found;
      }
    }
  }
  return std::nullopt;
}

/// What all the ranks that drew it have alike.
std::optional<DrawJoiner::Pieces> DrawJoiner::shared(const DrawRequest& request) const {
  Entries drawn;
  for (int rank = 0; rank < map_.candidate->world(); ++rank) {
    const std::string name = std::to_string(request.index);
    if (const Entry* entry = map_.candidate->find(Role::UpdateDraw, step_, rank, name))
      drawn.push_back(entry);
  }
  drawn = without_repeats(std::move(drawn));
  if (drawn.size() != 1 || shape_of(drawn[0]) != request.shape) return std::nullopt;
  const Shape origin(request.shape.size());
  return Pieces{{{drawn[0], {origin, origin, request.shape}}}};
}

std::optional<Draw> DrawJoiner::draw(const DrawRequest& request) {
  std::optional<Pieces> found = request.is_of_update ? shared(request)
                                : columns_.empty()   ? by_rows(request)
                                                     : by_columns(request);
  const bool is_by_order = !found && !request.is_of_update;
  if (is_by_order) found = end_to_end(request);
  if (!found) return std::nullopt;
  // The compiler may reorder its draws.
  Draw draw{.is_guess = found->is_guess || map_.candidate->header().at("is_compiled"),
            .is_by_order = is_by_order,
            .has_rivals = found->has_rivals};
  ShardedTensor whole{request.shape};
  std::map<std::string, int> first_to_draw;
  for (const auto& [entry, box] : found->boxes) {
    draw.is_repeated |=
        first_to_draw.emplace(entry->tensor().digest, entry->rank).first->second != entry->rank &&
        element_count(shape_of(entry)) >= kTooManyForChance && !is_constant(values_of(entry));
    whole.pieces.push_back(
        {.origin = box.origin, .values = values_of(entry).box(box.local_origin, box.shape)});
    if (entry->fields.value("distribution", nlohmann::json()) != request.distribution)
      draw.parts.push_back({entry->rank, entry->name, box.origin, box.local_origin, box.shape});
  }
  const TensorView& first = whole.pieces[0].values;
  draw.values = first.shape == request.shape ? first : read_padded(whole, 1);
  return draw;
}

}  // namespace rankwise::check
