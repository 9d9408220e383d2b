#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "checker/check/tensor_store.h"
#include "common/sharding/region.h"
#include "rankwise/placement.h"

namespace rankwise::check {

// What one run of a program did. python/rankwise/_check writes a file of JSON lines for each rank,
// and docs/formats.md lists their fields.

inline constexpr int kRunLogVersion = 1;

enum class Role {
  Weight,
  Buffer,
  /// A weight's wider copy, which the optimizer steps.
  Master,
  /// What an adaptor has placed wrongly, or has ceased to place.
  Misplaced,
  /// A weight that the next step's first forward pass has changed.
  Gathered,
  /// The optimizer's, before a late window.
  State,
  /// Of the optimizer's state.
  Sketch,
  /// A gradient after some of its microbatches.
  Accumulated,
  Unclipped,
  Gradient,
  Source,
  Input,
  Draw,
  /// A draw for gradients or weights, after backward.
  UpdateDraw,
  Activation,
  Fact
};

Role role_named(const std::string& word);

struct Entry {
  int rank = 0;
  /// For weights, buffers and state: the step after which they have these values.
  int step = 0;
  std::string name;
  /// Only a source has several, and only a fact or the reference's draw none.
  std::vector<StoredTensor> tensors;
  nlohmann::json fields;

  const StoredTensor& tensor() const { return tensors.at(0); }
  bool is(const char* flag) const { return fields.value(flag, false); }
  /// Of a gradient: what the stored values are to be multiplied by.
  double scale() const { return fields.value("scale", 1.0); }
  /// Of a gradient that was only clipped since it was `Unclipped`: by what factor.
  double clipping() const { return fields.value("clipping", 1.0); }
  /// Of a gradient: whether no optimizer took it.
  bool is_by_hand() const { return optimizer().value("algorithm", "").empty(); }
  /// Of a gradient: how many optimizers took it, one after another.
  size_t turns() const;
  /// The last of those, or one so many `turns_back`.
  const nlohmann::json& optimizer(size_t turns_back = 0) const;
  /// Of the rank's tensor, also if only a flat range of that, or a sketch, is stored.
  Shape shape() const;
  /// The parts of that shape that are stored, in order.
  std::vector<Region> regions() const;
  /// Where a DTensor says that these values lie.
  std::optional<Shard> shard() const;
};

using Entries = std::vector<const Entry*>;

/// What is drawn before a step's first pass is logged with the step before.
inline std::array<int, 2> steps_with_draws_of(int step) { return {step, step - 1}; }

std::filesystem::path rank_file(const std::filesystem::path& run, int rank,
                                std::string_view extension);

class RunLog {
 public:
  /// Throws unless every rank of the run left a log. The store lies beside `folder`.
  explicit RunLog(const std::filesystem::path& folder);
  RunLog(RunLog&&) = default;
  RunLog& operator=(RunLog&&) = default;

  int world() const { return static_cast<int>(headers_.size()); }
  const nlohmann::json& header(int rank = 0) const { return headers_.at(rank); }
  int first_step() const { return header().at("first_step"); }
  /// The last step that a rank finished, and that all did.
  int last_step(int rank) const { return last_steps_.at(rank); }
  int last_step() const;

  /// In the order of their ranks, and then of writing.
  Entries all(Role role, int step) const;
  Entries of_rank(Role role, int step, int rank) const;
  /// The last of that name, or null.
  const Entry* find(Role role, int step, int rank, const std::string& name) const;
  /// The facts of one name, in any step.
  Entries facts(const std::string& name) const;

  TensorView values(const StoredTensor& tensor) const { return store_.get(tensor); }
  TensorView values(const Entry& entry) const { return values(entry.tensor()); }

 private:
  void read_rank(const std::filesystem::path& file, int rank);

  TensorStore store_;
  std::vector<nlohmann::json> headers_;
  std::vector<int> last_steps_;
  std::map<std::pair<Role, int>, std::vector<Entry>> entries_;
  std::map<std::tuple<Role, int, int, std::string>, size_t> by_name_;
};

}  // namespace rankwise::check
