#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/layout/mesh.h"
#include "rankwise/launch.h"

namespace rankwise {

/// One rank's view of a layout: where it stands, and its groups.
class Rank {
 public:
  Rank(World& world, const Layout& layout);

  const Mesh& mesh() const { return mesh_; }
  World& world() const { return *world_; }
  int index() const { return world_->rank(); }
  c10::Device device() const { return world_->device(); }

  /// The group along `axis`. It is formed on first use, which is as collective as the use itself.
  const Group& group(Axis axis) { return group(std::vector{axis}); }
  const Group& group(const std::vector<Axis>& axes);
  const Group& everyone() { return group(mesh_.world); }

 private:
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
