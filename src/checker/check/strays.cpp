#include "checker/check/strays.h"

#include <fmt/format.h>

#include <algorithm>

namespace rankwise::check {
namespace {

std::string where_of(const Entry* fact) { return fact->fields.at("where"); }

/// One of the run's that went into no source, and that the reference does not make by itself.
const Entry* other_stray_draw(const Guide& guide, int step) {
  const Entries own = guide.probe.facts("stray_draw");
  for (const Entry* draw : guide.candidate.facts("stray_draw")) {
    const auto is_same = [&](const Entry* it) {
      return it->fields.at("draws") == draw->fields.at("draws");
    };
    if (draw->step == step && std::ranges::none_of(own, is_same)) return draw;
  }
  return nullptr;
}

/// One that all ranks hold alike, as they should, and the reference with other values.
const Entry* other_kept_draw(const Guide& guide) {
  const Entries own = guide.probe.facts("kept_draw");
  const Entries theirs = guide.candidate.facts("kept_draw");
  for (const Entry* draw : theirs) {
    const auto is_its_like = [&](const Entry* it) {
      return where_of(it) == where_of(draw) && it->fields.at("shapes") == draw->fields.at("shapes");
    };
    const auto is_same = [&](const Entry* it) {
      return is_its_like(it) && it->fields.at("draws") == draw->fields.at("draws");
    };
    if (std::ranges::count_if(theirs, is_same) == guide.candidate.world() &&
        std::ranges::any_of(own, is_its_like) && std::ranges::none_of(own, is_same))
      return draw;
  }
  return nullptr;
}

}  // namespace

std::vector<Doubt> doubts_about_strays(const Guide& guide, int step) {
  std::vector<Doubt> doubts;
  if (const Entry* draw = other_stray_draw(guide, step)) {
    doubts.push_back(
        {fmt::format("the numbers drawn at {} are not the reference's, and have no row for each "
                     "example. Draw them with the examples first, or from one seed",
                     where_of(draw)),
         Proof::Gradient});
  }
  if (const Entry* draw = other_kept_draw(guide)) {
    const std::string text = fmt::format(
        "the tensor made at {} has other random numbers than the reference's, and is no weight, "
        "buffer or batch. Make it a buffer, or draw it from its own seed",
        where_of(draw));
    // It may be read in forward, or mask only some gradients.
    doubts.insert(doubts.end(), {{text, Proof::Gradient}, {text, Proof::Cause}});
  }
  const Entries statistics = guide.candidate.facts("early_statistic");
  if (!statistics.empty() && !guide.data.replacements.empty()) {
    doubts.push_back(
        {fmt::format("a statistic is taken at {} from a batch before training, which is not "
                     "followed. Give the reference the run's global batches",
                     where_of(statistics[0]))});
  }
  return doubts;
}

}  // namespace rankwise::check
