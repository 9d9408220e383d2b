#include "checker/check/batch.h"

#include <algorithm>
#include <numeric>

#include "checker/judge/tiling.h"
#include "common/numeric/convert.h"

namespace rankwise::check {
namespace {

constexpr double kIgnoredLabel = -100;

int64_t row_count(const Entry* source) { return source->tensor().shape.at(0); }

bool is_named(const Batch& batch, size_t index, std::string_view word) {
  const std::string path = batch[0].source->fields.at("paths").at(index);
  return path.find(word) != std::string::npos;
}

bool needs_padding(const Batch& batch, size_t index) {
  const auto row_shape = [&](const Rows& rows) {
    return std::span(rows.source->tensors[index].shape).subspan(1);
  };
  return std::ranges::any_of(batch, [&](const Rows& rows) {
    return !std::ranges::equal(row_shape(rows), row_shape(batch[0]));
  });
}

double padding_value(const RunLog& run, const Batch& batch, size_t index) {
  if (is_floating(batch[0].source->tensors[index].dtype) || is_named(batch, index, "mask"))
    return 0;
  // The program's own padding shows as a value that is repeated at the end of rows.
  std::map<double, int> repeats;
  for (const Rows& rows : batch) {
    const StoredTensor& tensor = rows.source->tensors[index];
    const std::vector<double> values = to_doubles(run.values(tensor));
    if (std::ranges::count(values, kIgnoredLabel) > 0) return kIgnoredLabel;
    const auto length = static_cast<size_t>(tensor.shape.back());
    for (size_t end = length; length > 1 && end <= values.size(); end += length) {
      if (values[end - 1] == values[end - 2]) ++repeats[values[end - 1]];
    }
  }
  if (is_named(batch, index, "label")) return kIgnoredLabel;
  if (repeats.empty()) return 0;
  return std::ranges::max_element(repeats, {}, [](const auto& value) { return value.second; })
      ->first;
}

}  // namespace

std::vector<Batch> deal(const Entries& sources, int64_t count) {
  std::vector<Batch> batches(count);
  if (std::ssize(sources) % count == 0) {
    for (size_t i = 0; i < sources.size(); ++i)
      batches[i / (sources.size() / count)].push_back({sources[i], {0, row_count(sources[i])}});
    return batches;
  }
  const int64_t total =
      std::transform_reduce(sources.begin(), sources.end(), int64_t{0}, std::plus(), row_count);
  if (total % count != 0) return {};
  const int64_t each = total / count;
  int64_t dealt = 0;
  for (const Entry* source : sources) {
    for (int64_t begin = 0; begin < row_count(source);) {
      const int64_t rows = std::min(row_count(source) - begin, each - dealt % each);
      batches[dealt / each].push_back({source, {begin, begin + rows}});
      begin += rows;
      dealt += rows;
    }
  }
  return batches;
}

std::optional<TensorView> join(const RunLog& run, const Batch& batch, size_t index,
                               int64_t extra_padding) {
  ShardedTensor joined{Shape(batch.at(0).source->tensors.at(index).shape.size())};
  for (const auto& [source, range] : batch) {
    const TensorView values = run.values(source->tensors[index]);
    if (values.shape[0] != row_count(source)) return std::nullopt;
    Shape origin(values.shape.size());
    Shape extent = values.shape;
    origin[0] = range.begin;
    extent[0] = range.size();
    const TensorView part = values.box(origin, extent);
    origin[0] = joined.shape[0];
    joined.pieces.push_back({.origin = origin, .values = part});
    joined.shape[0] += range.size();
    for (size_t dim = 1; dim < extent.size(); ++dim)
      joined.shape[dim] = std::max(joined.shape[dim], extent[dim]);
  }
  for (size_t dim = 1; dim < joined.shape.size(); ++dim) {
    const auto is_short = [&](const Piece& it) { return it.values.shape[dim] < joined.shape[dim]; };
    if (std::ranges::any_of(joined.pieces, is_short)) joined.shape[dim] += extra_padding;
  }
  return read_padded(std::move(joined),
                     needs_padding(batch, index) ? padding_value(run, batch, index) : 0);
}

Columns join_columns(const Batch& batch) {
  Columns joined;
  int64_t rows = 0;
  for (const auto& [source, range] : batch) {
    rows += range.size();
    for (const auto& [path, values] : source->fields.value("columns", Columns())) {
      for (int64_t row = range.begin; row < range.end; ++row)
        joined[path].push_back(values.at(row));
    }
  }
  std::erase_if(joined, [&](const auto& column) { return std::ssize(column.second) != rows; });
  return joined;
}

Padding padding_of(const RunLog& run, const Batch& batch) {
  Padding padding = Padding::None;
  for (size_t index = 0; index < batch[0].source->tensors.size(); ++index) {
    if (!needs_padding(batch, index)) continue;
    if (is_named(batch, index, "attention_mask") ||
        padding_value(run, batch, index) == kIgnoredLabel)
      return Padding::Masked;
    padding = Padding::Unmasked;
  }
  return padding;
}

}  // namespace rankwise::check
