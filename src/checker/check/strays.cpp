#include "checker/check/strays.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <set>

#include "checker/check/source_history.h"

namespace rankwise::check {
namespace {

std::string where_of(const Entry* fact) { return fact->fields.at("where"); }

/// As a batch that is drawn ahead, before the last one's update.
bool is_for_a_later_step(const RunLog& run, const Entry& draw) {
  if (!draw.is("may_be_data")) return false;
  return draw.step == run.last_step()
             ? std::ranges::any_of(run.facts("stray_draw"),
                                   [&](const Entry* it) {
                                     return it->step < draw.step &&
                                            where_of(it) == where_of(&draw) &&
                                            is_for_a_later_step(run, *it);
                                   })
             : std::ranges::any_of(run.all(Role::Source, draw.step + 1), [&](const Entry* it) {
                 return std::ranges::count(it->fields.at("draws"), draw.fields.at("draws")[0]) > 0;
               });
}

bool is_shared(const RunLog& run, const Entry& draw) {
  std::set<int> ranks;
  for (const Entry* other : run.facts("stray_draw")) {
    if (other->fields.at("draws") == draw.fields.at("draws")) ranks.insert(other->rank);
  }
  return std::ssize(ranks) == run.world();
}

/// One of the run's that went into no source, and that the reference does not make by itself.
const Entry* other_stray_draw(const Guide& guide, int step) {
  const Entries own = guide.probe.facts("stray_draw");
  for (const Entry* draw : guide.candidate.facts("stray_draw")) {
    const auto is_same = [&](const Entry* it) {
      return it->fields.at("draws") == draw->fields.at("draws");
    };
    if (draw->step == step && std::ranges::none_of(own, is_same) &&
        !is_for_a_later_step(guide.candidate, *draw))
      return draw;
  }
  return nullptr;
}

/// One that only the reference makes, at a line where the ranks repeat each other's for their rows.
const Entry* further_stray_draw(const Guide& guide, int step) {
  const Entries theirs = guide.candidate.facts("stray_draw");
  for (const Entry* draw : guide.probe.facts("stray_draw")) {
    const auto is_there = [&](const Entry* it) {
      return it->step == step && where_of(it) == where_of(draw);
    };
    const auto is_same = [&](const Entry* it) {
      return it->step == step && it->fields.at("draws") == draw->fields.at("draws");
    };
    if (draw->step == step && !draw->is("may_be_data") && std::ranges::any_of(theirs, is_there) &&
        std::ranges::none_of(theirs, is_same))
      return draw;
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

/// A fixed tensor in the loss, such as probes, of which a rank draws its own smaller number.
const Entry* own_share_of_a_constant(const Guide& guide, int step) {
  for (const Entry* source : guide.candidate.all(Role::Source, step)) {
    const auto is_drawn_larger = [&](const Entry* own) {
      return own->fields.at("use") == source->fields.at("use") &&
             own->fields.at("draws") != source->fields.at("draws") &&
             own->tensor().shape != source->tensor().shape;
    };
    if (source->is("is_drawn") && !source->is("has_rows") &&
        never_changes(guide.candidate, *source) &&
        std::ranges::any_of(guide.probe.all(Role::Source, step), is_drawn_larger))
      return source;
  }
  return nullptr;
}

}  // namespace

Doubt doubt_shared_draw(const std::string& line) {
  return {fmt::format(
      "the numbers that all ranks draw alike at {} are not the reference's, whose generator has "
      "moved on by other draws. Draw them from a generator of their own",
      line)};
}

std::vector<Doubt> doubt_kept_tensor(const std::string& text) {
  return {{text, Proof::Gradient}, {text, Proof::Cause}};
}

std::vector<Doubt> doubts_about_strays(const Guide& guide, int step) {
  std::vector<Doubt> doubts;
  if (const Entry* draw = other_stray_draw(guide, step);
      draw && is_shared(guide.candidate, *draw)) {
    doubts.push_back(doubt_shared_draw(where_of(draw)));
  } else if (draw = draw ? draw : further_stray_draw(guide, step); draw != nullptr) {
    doubts.push_back(
        {fmt::format("the numbers drawn at {} are not the reference's, and are not followed. Draw "
                     "them with the examples first and use them in a pass or its loss, or draw "
                     "from one seed",
                     where_of(draw)),
         Proof::Gradient});
  }
  if (const Entry* source = own_share_of_a_constant(guide, step)) {
    doubts.push_back(
        {fmt::format("the ranks each draw their own part of the fixed tensor at {}. Draw it whole "
                     "from one seed, and slice it",
                     where_of(source))});
  }
  if (const Entry* draw = other_kept_draw(guide)) {
    const std::string text = fmt::format(
        "the tensor made at {} has other random numbers than the reference's, and is no weight, "
        "buffer or batch. Make it a buffer, or draw it from its own seed",
        where_of(draw));
    std::ranges::move(doubt_kept_tensor(text), std::back_inserter(doubts));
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
