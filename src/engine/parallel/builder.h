#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/base/random.h"
#include "engine/parallel/parameter.h"
#include "rankwise/model.h"

namespace rankwise {

/// A layer of a stage, and the parameters that it uses.
struct StageLayer {
  Layer run;
  std::vector<ParameterPtr> parameters;
};
using Chunk = std::vector<StageLayer>;

/// The same work as one layer, which has one autograd graph.
Chunk fused(const Chunk& chunk);

/// Collects what one rank's layers declare. It allocates nothing and needs no group, so it can
/// also describe a rank that does not exist.
class Builder {
 public:
  Builder(const Mesh& mesh, int rank, uint64_t seed) : mesh_(&mesh), rank_(rank), seed_(seed) {}

  const Mesh& mesh() const { return *mesh_; }
  int rank() const { return rank_; }
  RandomKey random_key(const std::string& name) const {
    return RandomKey(seed_).with("init").with(name);
  }

  /// A parameter that meets activations on `side`. A name that is declared again is the same one.
  ParameterPtr declare(const std::string& name, const Shape& shape, std::vector<Split> splits,
                       const Side& side, Init init);
  /// One whose last dimension runs over the stream's features.
  ParameterPtr declare_on_stream(const std::string& name, const Shape& shape, Init init);
  /// What `declare_all` declares belongs to an expert, which only some data ranks hold.
  void as_expert(const std::function<void()>& declare_all);

  /// The layers of each of this rank's chunks.
  std::vector<Chunk> build(const Model& model);

  /// In the order of declaration, which is that of the forward pass.
  const std::vector<ParameterPtr>& parameters() const { return parameters_; }

 private:
  const Mesh* mesh_;
  int rank_;
  uint64_t seed_;
  bool in_expert_ = false;
  std::vector<ParameterPtr> parameters_;
  /// Those of the layer that is being made.
  std::vector<ParameterPtr> used_;
  std::map<std::string, ParameterPtr> by_name_;
};

/// Throws unless `layout` can work for `model`.
void check_layout(const Layout& layout, const Model& model);
struct Capacity;
Capacity capacity_of(const Model& model, bool same_bits = false);
/// Throws unless `layout` can give the bits of `model`'s serial run.
void check_same_bits(const Layout& layout, const Model& model);
Mesh mesh_of(const Layout& layout, const Model& model, bool same_bits);

/// Every parameter of the whole model, without values.
std::vector<ParameterPtr> whole_parameters(const Model& model);

}  // namespace rankwise
