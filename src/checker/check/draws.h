#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checker/check/data_ranks.h"
#include "checker/check/state_map.h"

namespace rankwise::check {

/// Two draws of so many elements are not the same by chance.
constexpr int64_t kTooManyForChance = 64;

/// One of the random draws of the reference's pass, such as a dropout mask.
struct DrawRequest {
  /// The weight that the pass used last, so that stages and renamed modules can be told.
  std::string after_weight;
  /// Among the draws after that weight, and among all of the pass.
  int index = 0;
  int index_in_pass = 0;
  Shape shape;
  /// Its `name` and `arguments`, as the logs have them.
  nlohmann::json distribution;
  /// Whether it is for gradients or weights. `index` then counts those of the step.
  bool is_of_update = false;

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(DrawRequest, after_weight, index, index_in_pass, shape,
                                 distribution, is_of_update)
};

/// A box of the reference's draw, and where it lies in one of the candidate's.
struct DrawnPart {
  int rank = 0;
  std::string name;
  Shape origin;
  Shape local_origin;
  Shape shape;

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(DrawnPart, rank, name, origin, local_origin, shape)
};

struct Draw {
  TensorView values;
  /// Whether only shapes and the order of ranks said how the pieces join.
  bool is_guess = false;
  /// Whether not even its rows could be told, as of an expert's tokens.
  bool is_by_order = false;
  /// Those whose distribution is not the request's, to the bit.
  std::vector<DrawnPart> parts;
  /// Whether two ranks drew the same numbers for different parts of it.
  bool is_repeated = false;
  /// Whether peers each drew other numbers for all of it, of which the first rank's were taken.
  bool has_rivals = false;
};

/// Whether a model is fed one row twice in `step`, so that its draws could be either's.
bool has_repeated_rows(const RunLog& run, int step);

/// Joins the candidate's random draws for the rows that one rank of the reference is running.
class DrawJoiner {
 public:
  DrawJoiner(const StateMap& map, int reference_rank) : map_(map), rank_(reference_rank) {}

  /// Finds the rows of a pass's first input among the candidate's. Returns whether all are there.
  /// A later stage of a pipeline has no such input. `keys` stand for each row's other inputs, if
  /// any.
  bool begin_pass(int step, const std::optional<TensorView>& input,
                  const std::vector<double>& keys = {});
  /// The rows of the pass whose activations some rank recorded, each with that rank.
  std::vector<std::pair<int64_t, int>> sampled_rows() const;
  /// Whether rows of one of the candidate's inputs lie on both sides of another's in the pass.
  bool is_interleaved() const;
  /// Whether a row of the pass could as well be another of the candidate's.
  bool has_ties() const { return has_ties_; }
  std::optional<Draw> draw(const DrawRequest& request);

 private:
  /// A row of one of the candidate's inputs or, where time comes first, a column.
  struct Row {
    const Entry* input = nullptr;
    const DataRank* share = nullptr;
    int64_t index = 0;
    TensorView values;
    double key = 0;
  };

  /// The pieces of a draw, as they are found.
  struct Pieces {
    std::vector<std::pair<const Entry*, Box>> boxes;
    bool is_guess = false;
    bool has_rivals = false;
  };

  void begin_step(int step);
  /// Those along `dim` of all the step's inputs.
  std::vector<Row> slices_along(size_t dim) const;
  /// Moves it from the unused rows to those of the pass.
  bool take_row(const TensorView& values, double key);
  bool find_columns(const TensorView& input);
  /// What the ranks of `share` drew for `request` in one of their passes.
  Entries drawn(const DrawRequest& request, const DataRank& share, int pass) const;
  std::optional<Pieces> by_rows(const DrawRequest& request) const;
  std::optional<Pieces> by_columns(const DrawRequest& request) const;
  /// The one dimension in which the run's draw has its rows and the reference's has its own.
  std::optional<size_t> evident_batch_dim(const DrawRequest& request) const;
  std::optional<Pieces> end_to_end(const DrawRequest& request);
  std::optional<Pieces> shared(const DrawRequest& request) const;
  /// What the rank that drew `piece` was fed in the pass of `row`, or null.
  const Entry* input_behind(const Entry& piece, const Row& row) const;
  /// Without those that repeat another for the same input.
  Entries by_slice(Entries pieces, const Row& row) const;
  bool place_row(const Shape& whole, size_t batch_dim, int64_t at, const Entries& pieces,
                 Pieces& found) const;
  const TensorView& values_of(const Entry* entry) const;

  const StateMap& map_;
  int rank_;
  int step_ = 0;
  std::vector<DataRank> shares_;
  std::vector<Row> unused_rows_;
  std::vector<Row> rows_;
  std::vector<Row> unused_columns_;
  std::vector<Row> columns_;
  Shape input_shape_;
  bool has_ties_ = false;
  std::set<const Entry*> used_;
  mutable std::map<const Entry*, TensorView> opened_;
};

}  // namespace rankwise::check
