#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "common/sharding/sharded_tensor.h"

namespace rankwise {

/// A tensor that is located and checked only when it is asked for.
using LazyTensor = std::function<ShardedTensor()>;

/// A value that is not a tensor, such as a learning rate or a name.
struct Plain {
  /// As Python would print it.
  std::string text;
  /// For a number or a bool: the value, as a tensor of no dimensions.
  std::optional<TensorView> number;
};

/// Something that cannot be read without running code, or has no `DType`.
struct Opaque {
  /// "an object made by torch.Generator"
  std::string what;
  bool may_be_tensor = true;
};

/// Bytes that are not one number each, so they can only be the same or not.
struct Packed {
  /// "float4_e2m1fn_x2"
  std::string dtype;
  LazyTensor bytes;
};

using Stored = std::variant<LazyTensor, Plain, Opaque, Packed>;

LazyTensor tensor_entry(TensorView whole);
LazyTensor tensor_entry(ShardedTensor tensor);
Plain integer_entry(int64_t number);

/// The values of a tensor that is one piece.
std::optional<TensorView> view_of(const Stored& entry);

/// What an entry is to its checkpoint, which decides whether another checkpoint must have it.
enum class Role {
  /// Part of the model.
  Weight,
  /// What training needs beside the model.
  State,
  /// State that means the same only under the same `Contents::layout`.
  PerRank,
  /// What one way of saving keeps, and another leaves out.
  Optional,
  /// How the job was set up, in which runs that must agree still differ.
  Setting,
};

/// What the rank that saved a file holds of a DTensor.
struct RankShard {
  Shard shard;
  TensorView values;
  /// The job had at least this many ranks.
  int world = 1;
};

/// A master weight, or a flat buffer of several, that a file stores under no weight's name.
struct UnnamedMaster {
  std::string entry;
  /// The entries of the optimizer's state for it, by keys such as "exp_avg".
  std::map<std::string, std::string> state;
  /// Each weight starts at a multiple of this.
  int64_t alignment = 1;
  /// In order, where the file tells. It is never initialised.
  std::vector<Range> padding;
  /// Added to the ranks of its pieces.
  int rank = 0;
};

/// What a checkpoint of any format holds. Nested keys are joined with dots.
struct Contents {
  std::map<std::string, Stored> entries;
  /// Of the entries that are not weights.
  std::map<std::string, Role> roles;
  /// For a weight whose entry is its master: what the model computed with.
  std::multimap<std::string, LazyTensor> working_copies;
  std::map<std::string, RankShard> shards;
  std::vector<UnnamedMaster> unnamed_masters;
  /// What was passed over or assumed in reading it.
  std::vector<std::string> notes;
  /// Files beside those that were read, which may hold state too.
  std::vector<std::string> unread;
  /// Who chose the names of the training state; empty if the user did.
  std::string framework;
  /// The same for checkpoints whose ranks divide the work in the same way.
  std::string layout;
  /// Why the training state beside the weights could not be read.
  std::string state_error;
  /// The format cannot store one tensor under two names, so its writers leave one out.
  bool drops_ties = false;

  Role role_of(const std::string& name) const;
  void add(const std::string& name, Stored entry, Role role = Role::Weight);
  /// Adds the entries of `part`, with `prefix` before their names. Its weights take `role`.
  void add_all(Contents part, const std::string& prefix = "", Role role = Role::Weight);
  /// Makes `master` the weight `name`, and what was there its working copy.
  void add_master(const std::string& name, LazyTensor master);
  /// Adds the pieces of `tensor` to those that `name` has.
  void add_pieces(const std::string& name, LazyTensor tensor, Role role);
  /// For what every rank saves: a value that is not the first rank's becomes `rank_N.NAME`.
  void add_from_rank(int rank, const std::string& name, Stored entry, Role role);
  void remove(const std::string& name);
  /// The names that start with `prefix`.
  std::vector<std::string> names_under(const std::string& prefix) const;
};

}  // namespace rankwise
