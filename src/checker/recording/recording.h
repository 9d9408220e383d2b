#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/weights/safetensors.h"
#include "rankwise/placement.h"
#include "rankwise/report.h"

// A recording is a folder with one folder for each rank, which holds numbered safetensors files and
// manifest.jsonl. A line is added to the manifest only once the file that it names is whole, so a
// job that dies leaves a recording that can be read up to there.
namespace rankwise {

/// Whether `path` is the folder of a recording, whole or not.
bool is_recording(const std::filesystem::path& path);

}  // namespace rankwise

namespace rankwise::recording {

inline constexpr int kRecordingVersion = 2;

/// What a recorded tensor was to the run.
enum class Role {
  /// At the end of its step, or in step 0 at the start.
  Weight,
  Input,
  Activation,
  /// Added by the user.
  Named,
  Loss,
  /// A gradient that is about to be clipped.
  Unclipped,
  GradNorm,
  /// As the optimizer found it.
  Gradient,
  /// The optimizer's, at the end of its step, or in step 0 at the start.
  State,
  /// A buffer, or a weight of a model that is not trained: when first seen, and when it changes.
  Buffer,
};

std::string_view name_of(Role role);

/// How an optimizer stepped one weight.
struct OptimizerSettings {
  /// "SGD", "Adam" or "AdamW" for those and their subclasses; otherwise the class.
  std::string algorithm;
  /// How many optimizers' steps this one's was called from.
  int depth = 0;
  /// "lr", "beta1", "nesterov", and "step" for the steps that it had taken before.
  std::map<std::string, double> numbers;
};

/// An operation in the run whose gradient jumps.
struct Kink {
  /// A choice of the `kept` greatest among `width` values; both are 0 for a jump at zero.
  int64_t width = 0;
  int64_t kept = 0;
};

/// The `width` of a quantiser, whose output jumps too.
inline constexpr int64_t kQuantiser = -1;
/// That of a max pool, whose `kept` is the longest side of its windows.
inline constexpr int64_t kPool = -2;
/// That of any jump that one in `kept` of its values lies very near.
inline constexpr int64_t kNearJump = -3;
/// That of a jump in the gradient alone, of an operation with `kept` results, however near they
/// lie.
inline constexpr int64_t kUnseenJump = -4;
/// That of a decision, such as a label or a mask, of which one in `kept` is a near thing.
inline constexpr int64_t kNearDecision = -5;

/// One line of a manifest that describes a tensor.
struct Entry {
  Role role = Role::Named;
  int rank = 0;
  int step = 0;
  std::string name;
  DType dtype = DType::Float32;
  Shape shape;
  /// Where it lies in a whole tensor, if the run knew.
  std::optional<Shard> shard;
  /// Of a weight: the other names that it is tied to.
  std::vector<std::string> aliases;
  /// Of a loss: the weights that it does not depend on, beside one in their module that it does.
  std::vector<std::string> bypassed;
  /// Of state: "exp_avg". Of a gradient in a `Run`: which optimizer took it, if a later one does
  /// too.
  std::string slot;
  /// Of an activation: how often its module had already been called in this pass.
  int call = 0;
  /// Its module drew random numbers itself or, for a loss, one whose output was not recorded did.
  bool random = false;
  /// Of an activation: its module was in evaluation mode.
  bool in_eval = false;
  /// Of a loss: a digest of what was drawn outside the modules since the last backward. Of an
  /// updated weight: of what was drawn since then in the shape of some weight.
  std::string drawn;
  /// Of a gradient, if an optimizer holds its weight.
  std::optional<OptimizerSettings> optimizer;
  /// Of a norm: what the gradients were clipped to, and the power in which its terms add up.
  double limit = 0;
  double power = 1;
  /// Of a loss.
  std::vector<Kink> kinks;
  /// Of a gradient: the norm of this rank's own terms of it, before any reduction.
  double terms = 0;
  /// Of a buffer: whether it is a weight, and the model that it is part of, if that is not trained.
  bool is_weight = false;
  std::string model;

  int64_t file = 0;
  std::string key;
  /// Version 1 has none.
  std::string checksum;

  bool is_of_untrained_model() const { return is_weight || !model.empty(); }
};

/// Why a rank stopped recording.
enum class Ending { Died, Failed, Finished, Limit };

/// Streams one rank's part of a recording, and replaces what that rank recorded there before.
class RecordingWriter {
 public:
  /// `filtered` says that the caller leaves tensors out on purpose.
  RecordingWriter(const std::filesystem::path& folder, int rank, int world, bool filtered);
  ~RecordingWriter();

  /// `line` has the fields that docs/recordings.md lists. Copies or writes `values` at once.
  void add(nlohmann::json line, const TensorView& values);
  /// Adds a line that describes no tensor.
  void remark(const nlohmann::json& line);
  /// Makes all that was added readable.
  void flush();
  void finish_step(int step);
  /// `reason` tells the reader why a recording that `Failed` did.
  void end(Ending ending, const std::string& reason = "");

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// A recording's manifests. Tensors are mapped when asked for, and for no longer than needed.
class Recording {
 public:
  explicit Recording(std::filesystem::path folder);

  const std::filesystem::path& folder() const { return folder_; }
  int world() const { return world_; }
  bool filtered() const { return filtered_; }
  /// The steps that every rank finished.
  int steps() const { return steps_; }
  /// The worst among the ranks, and what it was in words.
  Ending ending() const { return ending_; }
  const std::string& reason() const { return reason_; }
  /// Whether the program asked for deterministic kernels.
  bool is_deterministic() const { return is_deterministic_; }
  /// The dtype in which its modules computed, if the recorder saw it.
  std::optional<DType> pass_precision() const { return pass_precision_; }
  /// Whether `rank` called a model that is not trained, in `step`.
  bool calls(int rank, const std::string& model, int step) const {
    return calls_.contains({rank, model, step});
  }
  /// By step: a rank that replaced its weights after it, and ended.
  const std::map<int, int>& replacers() const { return replacers_; }
  /// The same for one that only changed some, as it had after no earlier step.
  const std::map<int, int>& retouchers() const { return retouchers_; }
  /// By step: the ranks that came from its first pass to its update with no collective.
  const std::map<int, std::set<int>>& solitary() const { return solitary_; }
  /// Whether it took more steps than were recorded.
  bool went_on() const { return went_on_.value_or(false); }
  /// Whether the program is known to have taken no step after those recorded.
  bool is_whole() const { return went_on_ ? !*went_on_ : ending() == Ending::Finished; }
  /// What it had and could not record.
  const std::vector<Unchecked>& unchecked() const { return unchecked_; }
  /// Rank by rank, each in execution order.
  const std::vector<Entry>& entries() const { return entries_; }

  /// Throws if they are not those that were written.
  TensorView values(const Entry& entry) const;

 private:
  void read_rank(int rank);

  struct OpenFile {
    std::filesystem::path path;
    Safetensors contents;
  };
  std::filesystem::path folder_;
  int world_ = 0;
  bool filtered_ = false;
  int steps_ = 0;
  Ending ending_ = Ending::Limit;
  std::string reason_;
  std::vector<Entry> entries_;
  bool is_deterministic_ = false;
  std::optional<DType> pass_precision_;
  std::set<std::tuple<int, std::string, int>> calls_;
  std::map<int, int> replacers_;
  std::map<int, int> retouchers_;
  std::map<int, std::set<int>> solitary_;
  std::optional<bool> went_on_;
  std::vector<Unchecked> unchecked_;
  mutable std::deque<OpenFile> recent_;
  mutable std::set<std::tuple<int, int64_t, std::string>> verified_;
};

}  // namespace rankwise::recording
