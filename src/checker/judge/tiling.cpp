#include "checker/judge/tiling.h"

#include <algorithm>

#include "common/base/fail.h"
#include "common/numeric/convert.h"

namespace rankwise {
namespace {

constexpr int64_t kBlockElements = 1 << 16;

Shape plus(Shape a, const Shape& b) {
  std::ranges::transform(a, b, a.begin(), std::plus<>());
  return a;
}

/// Steps `index` through the box from `begin` to `end` in row-major order; false after the last.
bool advance(Shape& index, const Shape& begin, const Shape& end) {
  for (size_t dim = index.size(); dim-- > 0;) {
    if (++index[dim] < end[dim]) return true;
    index[dim] = begin[dim];
  }
  return false;
}

int64_t position_of(const Shape& index, const Shape& shape) {
  int64_t position = 0;
  for (size_t dim = 0; dim < shape.size(); ++dim) position = position * shape[dim] + index[dim];
  return position;
}

/// Adds `part` to the box at `origin` of `sums`, which has shape `shape`.
void add_into(std::vector<double>& sums, const Shape& shape, const Shape& origin,
              const TensorView& part) {
  const int64_t width = shape.empty() ? 1 : part.shape.back();
  Shape end = plus(origin, part.shape);
  if (!shape.empty()) end.back() = origin.back() + 1;
  const std::vector<double> values = to_doubles(part);
  const double* next = values.data();
  Shape row = origin;
  do {
    double* out = sums.data() + position_of(row, shape);
    for (int64_t i = 0; i < width; ++i) out[i] += *next++;
  } while (advance(row, origin, end));
}

/// For each dimension, the sorted indices at which a piece or the tensor begins or ends.
std::vector<Shape> edges_of(const Shape& shape, const std::vector<const Piece*>& pieces) {
  std::vector<Shape> edges;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    Shape along{0, shape[dim]};
    for (const Piece* piece : pieces) {
      along.push_back(piece->origin[dim]);
      along.push_back(piece->origin[dim] + piece->values.shape[dim]);
    }
    std::ranges::sort(along);
    along.erase(std::unique(along.begin(), along.end()), along.end());
    edges.push_back(std::move(along));
  }
  return edges;
}

}  // namespace

Tiling::Tiling(const ShardedTensor& tensor) : shape_(tensor.shape) {
  if (element_count(shape_) == 0) return;
  std::vector<const Piece*> pieces;
  for (const Piece& piece : tensor.pieces) {
    if (piece.values.numel() == 0) continue;
    const Region region{piece.origin, piece.values.shape};
    if (!region.lies_within(shape_)) {
      fail("rank {} has a piece of shape {} at {}, which is outside its tensor of shape {}",
           piece.rank, piece.values.shape, piece.origin, shape_);
    }
    pieces.push_back(&piece);
  }
  std::ranges::stable_sort(pieces, {}, &Piece::term);

  const std::vector<Shape> edges = edges_of(shape_, pieces);
  const Shape zero(shape_.size());
  Shape grid;
  for (const Shape& along : edges) grid.push_back(std::ssize(along) - 1);
  Shape index = zero;
  do {
    Cell& cell = cells_.emplace_back();
    for (size_t dim = 0; dim < grid.size(); ++dim) {
      cell.origin.push_back(edges[dim][index[dim]]);
      cell.shape.push_back(edges[dim][index[dim] + 1] - cell.origin[dim]);
    }
  } while (advance(index, zero, grid));

  const auto on_grid = [&](Shape corner) {
    for (size_t dim = 0; dim < grid.size(); ++dim) {
      corner[dim] = std::ranges::lower_bound(edges[dim], corner[dim]) - edges[dim].begin();
    }
    return corner;
  };
  std::vector<int> last_term(cells_.size());
  for (const Piece* piece : pieces) {
    const Shape begin = on_grid(piece->origin);
    const Shape end = on_grid(plus(piece->origin, piece->values.shape));
    index = begin;
    do {
      const int64_t position = position_of(index, grid);
      Cell& cell = cells_[position];
      if (cell.terms.empty() || last_term[position] != piece->term) cell.terms.emplace_back();
      last_term[position] = piece->term;
      cell.terms.back().push_back(
          {piece->rank, piece->values.box(cell.origin_from(piece->origin), cell.shape)});
    } while (advance(index, begin, end));
  }
}

const Cell* Tiling::gap() const {
  const auto found = std::ranges::find_if(cells_, [](const Cell& c) { return c.terms.empty(); });
  return found == cells_.end() ? nullptr : &*found;
}

TensorView Tiling::read(const Shape& origin, const Shape& extent) const {
  std::vector<double> sums;
  const Region wanted{origin, extent};
  for (const Cell& cell : cells_) {
    const std::optional<Region> shared = overlap(cell, wanted);
    if (!shared) continue;
    for (const auto& replicas : cell.terms) {
      TensorView part = replicas[0].values.box(shared->origin_from(cell.origin), shared->shape);
      if (shared->shape == extent && cell.terms.size() == 1) return part;
      sums.resize(element_count(extent));
      add_into(sums, extent, shared->origin_from(origin), part);
    }
  }
  sums.resize(element_count(extent));
  return view_of_doubles(std::move(sums), extent);
}

TensorView read_padded(ShardedTensor tensor, double padding) {
  TensorView everywhere = view_of_doubles({padding}, {});
  everywhere.shape = tensor.shape;
  everywhere.strides = Shape(tensor.shape.size());
  // Of overlapping pieces, the first is read.
  tensor.pieces.push_back({.origin = Shape(tensor.shape.size()), .values = everywhere});
  return Tiling(tensor).read_all();
}

bool for_each_block(const Shape& shape,
                    const std::function<bool(const Shape&, const Shape&)>& visit) {
  if (element_count(shape) == 0) return true;
  Shape block = shape;
  Shape grid = shape;
  int64_t room = kBlockElements;
  for (size_t dim = shape.size(); dim-- > 0;) {
    block[dim] = std::clamp<int64_t>(room, 1, shape[dim]);
    grid[dim] = (shape[dim] + block[dim] - 1) / block[dim];
    room /= shape[dim];
  }
  const Shape zero(shape.size());
  Shape index = zero;
  Shape origin = zero;
  Shape extent = zero;
  do {
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      origin[dim] = index[dim] * block[dim];
      extent[dim] = std::min(block[dim], shape[dim] - origin[dim]);
    }
    if (!visit(origin, extent)) return false;
  } while (advance(index, zero, grid));
  return true;
}

bool for_each_block(const Tiling& candidate, const Tiling& reference, const BlockVisitor& visit) {
  std::vector<double> ours;
  std::vector<double> theirs;
  return for_each_block(reference.shape(), [&](const Shape& origin, const Shape& extent) {
    ours.resize(element_count(extent));
    theirs.resize(ours.size());
    to_doubles(candidate.read(origin, extent), ours);
    to_doubles(reference.read(origin, extent), theirs);
    return visit(position_of(origin, reference.shape()), ours, theirs);
  });
}

Comparison compare(const Tiling& candidate, const Cell& cell, const Tiling& reference,
                   double scale) {
  const Tolerance exact{.equal_nan = true};
  const auto is_in_place = [](const Cell& c) { return c.terms.size() == 1; };
  if (is_in_place(cell) && reference.cells().size() == 1 && is_in_place(reference.cells()[0])) {
    return compare(cell.terms[0][0].values, reference.read(cell.origin, cell.shape), exact, scale);
  }
  Comparison total;
  for_each_block(cell.shape, [&](const Shape& within, const Shape& extent) {
    const Shape origin = plus(cell.origin, within);
    const TensorView ours = candidate.read(origin, extent);
    total.merge(compare(ours, reference.read(origin, extent), exact, scale), within);
    return true;
  });
  return total;
}

Comparison compare(const Tiling& candidate, const Tiling& reference, double scale) {
  Comparison total;
  for (const Cell& cell : candidate.cells()) {
    total.merge(compare(candidate, cell, reference, scale), cell.origin);
  }
  return total;
}

}  // namespace rankwise
