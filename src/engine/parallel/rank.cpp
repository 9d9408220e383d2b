#include "engine/parallel/rank.h"

#include <ATen/ATen.h>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/sharding/shares.h"

namespace rankwise {
namespace {

at::Tensor bytes_of(const std::string& text, c10::Device device) {
  const auto bytes = at::empty({std::ssize(text)}, at::kChar);
  std::ranges::copy(text, static_cast<char*>(bytes.data_ptr()));
  return bytes.to(device);
}

std::string text_of(const at::Tensor& bytes) {
  if (bytes.numel() == 0) return {};
  return {static_cast<const char*>(bytes.cpu().const_data_ptr()), bytes.nbytes()};
}

Shape lengths_of(const Group& group, const std::string& text, c10::Device device) {
  const auto sizes = group.all_gather(at::full({1}, std::ssize(text), at::kLong).to(device)).cpu();
  return {sizes.data_ptr<int64_t>(), sizes.data_ptr<int64_t>() + group.size()};
}

std::vector<std::string> texts_of(const at::Tensor& bytes, const Shape& lengths) {
  const std::string joined = text_of(bytes);
  std::vector<std::string> texts;
  size_t start = 0;
  for (const int64_t length : lengths) {
    texts.push_back(joined.substr(start, length));
    start += length;
  }
  return texts;
}

}  // namespace

Rank::Rank(World& world, Mesh mesh) : world_(&world), mesh_(std::move(mesh)) {
  const Layout& layout = mesh_.layout;
  if (world.size() != layout.ranks()) {
    fail(
        "the layout {} needs dp * cp * pp * tp = {}, and the job has {}. Change one to fit the "
        "other.",
        layout.text(), counted(layout.ranks(), "rank"), world.size());
  }
}

const Group& Rank::group(const std::vector<Axis>& axes) {
  auto found = groups_.find(axes);
  if (found == groups_.end()) {
    found = groups_.emplace(axes, world_->group(mesh_.name_of(axes), members_along(axes, index())))
                .first;
  }
  return found->second;
}

namespace {

/// Two terms give the same sum in either order.
bool needs_order(const Mesh& mesh, Axis axis) { return mesh.same_bits && axis.size > 2; }

}  // namespace

void Rank::sum(Axis axis, const at::Tensor& tensor, Site site) {
  if (!needs_order(mesh_, axis)) return group(axis).all_reduce(tensor, Reduction::Sum, site);
  start_sum(axis, tensor, site).wait();
}

Pending Rank::start_sum(Axis axis, const at::Tensor& tensor, Site site) {
  const Group& peers = group(axis);
  if (!needs_order(mesh_, axis)) return peers.start_all_reduce(tensor, Reduction::Sum, site);
  const auto flat = tensor.view(-1);
  const Shape shares = share_sizes(flat.numel(), axis.size);
  return peers.start_all_gather(flat, peers.reduce_scatter(flat, shares, site), shares, site);
}

void Rank::for_weights(std::function<void()> work) {
  if (put_off_ == nullptr) return work();
  put_off_->push_back(std::move(work));
}

std::vector<std::string> all_gather_text(const Group& group, const std::string& text,
                                         c10::Device device) {
  const Shape lengths = lengths_of(group, text, device);
  return texts_of(group.all_gather(bytes_of(text, device), lengths), lengths);
}

std::vector<std::string> gather_text(const Group& group, const std::string& text,
                                     c10::Device device) {
  Shape received = lengths_of(group, text, device);
  if (group.rank() > 0) received.assign(group.size(), 0);
  Shape sent(group.size());
  sent[0] = std::ssize(text);
  return texts_of(group.all_to_all(bytes_of(text, device), sent, received), received);
}

std::string broadcast_text(const Group& group, const std::string& text, c10::Device device) {
  const auto length = at::full({1}, std::ssize(text), at::kLong).to(device);
  group.broadcast(length, 0);
  const auto bytes = group.rank() == 0
                         ? bytes_of(text, device)
                         : at::empty({length.item<int64_t>()}, length.options().dtype(at::kChar));
  group.broadcast(bytes, 0);
  return text_of(bytes);
}

double sum_over(const Group& group, double value, c10::Device device) {
  const auto sum = at::full({1}, value, at::dtype(at::kDouble).device(device));
  group.all_reduce(sum);
  return sum.item<double>();
}

}  // namespace rankwise
