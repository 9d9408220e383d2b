#include "common/weights/names.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <array>

#include "common/base/text.h"

namespace rankwise {
namespace {

constexpr std::array<std::string_view, 5> kWrappers = {"module.", "_orig_mod.",
                                                       "_checkpoint_wrapped_module.",
                                                       "_fsdp_wrapped_module.", "_forward_module."};

/// Calls `visit(part, is_wrapper)` for each part of `name`, with the dot that ends it.
template <typename Visit>
void for_each_part(std::string_view name, const Visit& visit) {
  while (!name.empty()) {
    const std::string_view part = name.substr(0, std::min(name.find('.'), name.size() - 1) + 1);
    visit(part, std::ranges::count(kWrappers, part) > 0);
    name.remove_prefix(part.size());
  }
}

}  // namespace

std::string without_wrappers(std::string_view name) {
  std::string bare;
  for_each_part(name, [&](std::string_view part, bool is_wrapper) {
    if (!is_wrapper) bare += part;
  });
  return bare;
}

std::vector<std::string> wrappers_in(std::string_view name) {
  std::vector<std::string> wrappers;
  for_each_part(name, [&](std::string_view part, bool is_wrapper) {
    if (is_wrapper) wrappers.emplace_back(part);
  });
  return wrappers;
}

std::string base_model_name(std::string_view name) {
  std::string bare = without_wrappers(name);
  while (bare.starts_with("transformer.") || bare.starts_with("model.")) {
    bare.erase(0, bare.find('.') + 1);
  }
  return bare;
}

bool is_gpt2_mask(std::string_view name) {
  const std::string bare = base_model_name(name);
  const size_t after_layer = bare.find_first_not_of("0123456789", 2);
  if (!bare.starts_with("h.") || after_layer == 2 || after_layer == std::string::npos) return false;
  const std::string rest = bare.substr(after_layer);
  return rest == ".attn.bias" || rest == ".attn.masked_bias";
}

std::string some_of(std::span<const std::string> names) {
  constexpr size_t kShown = 3;
  if (names.size() <= kShown + 1) return fmt::format("{}", fmt::join(names, ", "));
  return fmt::format("{} and {} more", fmt::join(names.first(kShown), ", "),
                     with_commas(std::ssize(names) - kShown));
}

}  // namespace rankwise
