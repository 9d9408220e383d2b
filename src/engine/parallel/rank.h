#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "engine/kernels/product.h"
#include "engine/layout/mesh.h"
#include "rankwise/launch.h"

namespace rankwise {

/// Work that adds to the gradients of weights, which nothing else in backward waits for.
using WeightWork = std::vector<std::function<void()>>;

/// One rank's view of a layout: where it stands, and its groups.
class Rank {
 public:
  Rank(World& world, Mesh mesh);

  const Mesh& mesh() const { return mesh_; }
  World& world() const { return *world_; }
  int index() const { return world_->rank(); }
  c10::Device device() const { return world_->device(); }

  /// The group along `axis`. It is formed on first use, which is as collective as the use itself.
  const Group& group(Axis axis) { return group(std::vector{axis}); }
  const Group& group(const std::vector<Axis>& axes);
  const Group& everyone() { return group(mesh_.world); }

  /// Sums a contiguous tensor along `axis`, in place. With same bits, the ranks' terms are added in
  /// halves, which no backend's own all-reduce promises.
  void sum(Axis axis, const at::Tensor& tensor, Site site = Site::current());
  [[nodiscard]] Pending start_sum(Axis axis, const at::Tensor& tensor, Site site = Site::current());

  /// For a layer's backward: does `work` now, or adds it to the list that `put_off_to` has named.
  void for_weights(std::function<void()> work);
  void put_off_to(WeightWork* list) { put_off_ = list; }

  /// The weights that the running batch has packed, by layer and by whether for backward.
  std::map<std::pair<const void*, bool>, PackedFactors> packed_weights;

 private:
  WeightWork* put_off_ = nullptr;
  World* world_;
  Mesh mesh_;
  std::map<std::vector<Axis>, Group> groups_;
};

/// Every rank's `text`, in rank order.
std::vector<std::string> all_gather_text(const Group& group, const std::string& text,
                                         c10::Device device);
/// The same on rank 0, and empty texts elsewhere.
std::vector<std::string> gather_text(const Group& group, const std::string& text,
                                     c10::Device device);
/// The `text` of rank 0.
std::string broadcast_text(const Group& group, const std::string& text, c10::Device device);
/// The sum of every rank's `value`.
double sum_over(const Group& group, double value, c10::Device device);

}  // namespace rankwise
