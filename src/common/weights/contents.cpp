#include "common/weights/contents.h"

#include <memory>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/numeric/compare.h"

namespace rankwise {
namespace {

bool is_same(const Stored& a, const Stored& b) {
  if (a.index() != b.index()) return false;
  if (const auto* plain = std::get_if<Plain>(&a)) return plain->text == std::get<Plain>(b).text;
  if (const auto* opaque = std::get_if<Opaque>(&a)) return opaque->what == std::get<Opaque>(b).what;
  const auto first = view_of(a);
  const auto second = view_of(b);
  return first && second && identical(*first, *second);
}

}  // namespace

LazyTensor tensor_entry(TensorView whole) {
  return [whole = std::move(whole)] { return ShardedTensor::of(whole); };
}

LazyTensor tensor_entry(ShardedTensor tensor) {
  return [shared = std::make_shared<ShardedTensor>(std::move(tensor))] { return *shared; };
}

Plain integer_entry(int64_t number) {
  const auto owner = std::make_shared<int64_t>(number);
  return {std::to_string(number), TensorView::contiguous(owner.get(), DType::Int64, {}, owner)};
}

std::optional<TensorView> view_of(const Stored& entry) {
  const auto* lazy = std::get_if<LazyTensor>(&entry);
  if (lazy == nullptr) return std::nullopt;
  ShardedTensor tensor = (*lazy)();
  if (tensor.pieces.size() != 1 || tensor.pieces[0].values.shape != tensor.shape) return {};
  return std::move(tensor.pieces[0].values);
}

Role Contents::role_of(const std::string& name) const {
  const auto found = roles.find(name);
  return found == roles.end() ? Role::Weight : found->second;
}

void Contents::add(const std::string& name, Stored entry, Role role) {
  // Nothing may hide what is there already.
  std::string unique = name;
  for (int i = 2; entries.contains(unique); ++i) unique = fmt::format("{}#{}", name, i);
  entries.emplace(unique, std::move(entry));
  if (role != Role::Weight) roles[unique] = role;
}

void Contents::add_all(Contents part, const std::string& prefix, Role role) {
  for (auto& [name, entry] : part.entries) {
    const Role own = part.role_of(name);
    add(prefix + name, std::move(entry), own == Role::Weight ? role : own);
  }
  for (auto& [name, copy] : part.working_copies) {
    working_copies.emplace(prefix + name, std::move(copy));
  }
  notes.insert(notes.end(), part.notes.begin(), part.notes.end());
  unread.insert(unread.end(), part.unread.begin(), part.unread.end());
}

void Contents::add_master(const std::string& name, LazyTensor master) {
  if (const auto found = entries.find(name); found != entries.end()) {
    if (auto* copy = std::get_if<LazyTensor>(&found->second)) {
      working_copies.emplace(name, std::move(*copy));
    }
  }
  entries[name] = std::move(master);
}

void Contents::add_pieces(const std::string& name, LazyTensor tensor, Role role) {
  const auto found = entries.find(name);
  auto* earlier = found == entries.end() ? nullptr : std::get_if<LazyTensor>(&found->second);
  if (earlier == nullptr) return add(name, std::move(tensor), role);
  *earlier = [name, first = std::move(*earlier), second = std::move(tensor)] {
    ShardedTensor all = first();
    const ShardedTensor more = second();
    if (more.shape != all.shape) {
      fail("tensor \"{}\" has shape {} on one rank and {} on another: compare the files singly",
           printable(name), all.shape, more.shape);
    }
    all.pieces.insert(all.pieces.end(), more.pieces.begin(), more.pieces.end());
    return all;
  };
}

void Contents::add_from_rank(int rank, const std::string& name, Stored entry, Role role) {
  const auto first = entries.find(name);
  if (first == entries.end()) return add(name, std::move(entry), role);
  if (is_same(first->second, entry)) return;
  add(fmt::format("rank_{}.{}", rank, name), std::move(entry),
      role == Role::Setting ? role : Role::PerRank);
}

void Contents::remove(const std::string& name) {
  roles.erase(name);
  entries.erase(name);
}

std::vector<std::string> Contents::names_under(const std::string& prefix) const {
  std::vector<std::string> names;
  for (auto at = entries.lower_bound(prefix); at != entries.end() && at->first.starts_with(prefix);
       ++at) {
    names.push_back(at->first);
  }
  return names;
}

}  // namespace rankwise
