#include "checker/check/plain_numbers.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "checker/check/draws.h"
#include "checker/check/strays.h"

namespace rankwise::check {
namespace {

using nlohmann::json;

json logged(const RunLog& run, int step, int rank, const char* field) {
  const Entry* fact = run.find(Role::Fact, step, rank, "scalars");
  return fact == nullptr ? json::object() : fact->fields.value(field, json::object());
}

/// Calls `visit(line, rank, theirs)` wherever a rank has other numbers than the reference.
void for_other_numbers(const RunComparison& runs, int step, const char* field, const auto& visit) {
  for (const int at : steps_with_draws_of(step)) {
    const json own = logged(runs.reference(), at, 0, field);
    for (int rank = 0; rank < runs.candidate().world(); ++rank) {
      const json theirs = logged(runs.candidate(), at, rank, field);
      for (const auto& [line, values] : own.items()) {
        if (theirs.value(line, values) != values) visit(line, rank, theirs[line]);
      }
    }
  }
}

/// The plan knows only their values, which a turn or a shift leaves as they are.
bool has_other_inputs(const RunComparison& runs, int step) {
  const auto is_not_found = [&](const Entry* it) {
    return it->step == step && it->is("is_of_input");
  };
  return !runs.guide.data.has_same_inputs ||
         std::ranges::any_of(runs.reference().facts("doubt"), is_not_found);
}

/// Whether for `step` all ranks have drawn the same at `site`, and as many as the reference.
bool is_shared(const RunComparison& runs, int step, const std::string& site) {
  const RunLog& run = runs.candidate();
  return std::ranges::all_of(steps_with_draws_of(step), [&](int at) {
    const auto picks = [&](const RunLog& of, int rank) {
      return logged(of, at, rank, "picks").value(site, json::object());
    };
    return picks(run, 0).value("count", 0) == picks(runs.reference(), 0).value("count", 0) &&
           std::ranges::all_of(std::views::iota(0, run.world()),
                               [&](int rank) { return picks(run, rank) == picks(run, 0); });
  });
}

/// Whether the number at `site` changes from step to step, alike on all ranks, and whatever the
/// data is, and is not the reference's in `step`.
bool has_another_schedule(const RunComparison& runs, int step, const std::string& site) {
  const auto in = [&](const RunLog& run, int at, int rank = 0) {
    return logged(run, at, rank, "coefficients").value(site, json());
  };
  const RunLog& run = runs.candidate();
  const json theirs = in(run, step);
  const json own = in(runs.reference(), step);
  return !own.is_null() && own != theirs && own == in(runs.guide.probe, step) &&
         std::ranges::all_of(std::views::iota(0, run.world()),
                             [&](int rank) { return in(run, step, rank) == theirs; }) &&
         std::ranges::any_of(std::views::iota(run.first_step(), run.last_step() + 1),
                             [&](int at) { return in(run, at) != theirs; });
}

/// A line of the loss that all ranks have taken up or left by `step`, and the reference not, or the
/// other way round, whatever the data is.
std::optional<std::string> line_on_another_schedule(const RunComparison& runs, int step) {
  const RunLog& run = runs.candidate();
  const RunLog& probe = runs.guide.probe;
  json lines = logged(run, step, 0, "branches");
  lines.update(logged(probe, step, 0, "branches"));
  for (const auto& [site, line] : lines.items()) {
    const auto runs_it = [&](const RunLog& of, int at, int rank = 0) {
      const Entry* fact = of.find(Role::Fact, at, rank, "scalars");
      return fact != nullptr && fact->fields.contains("branches") &&
             fact->fields["branches"].contains(site);
    };
    const bool own = runs_it(probe, step);
    if (runs_it(run, step) != own && runs_it(runs.reference(), step) == own &&
        runs_it(run, run.first_step()) == runs_it(probe, run.first_step()) &&
        std::ranges::none_of(std::views::iota(0, run.world()),
                             [&](int rank) { return runs_it(run, step, rank) == own; }))
      return line;
  }
  return std::nullopt;
}

/// A line at which the run draws with other numbers than the reference and than it did at first.
std::optional<std::string> draw_on_another_schedule(const RunComparison& runs, int step) {
  const RunLog& run = runs.candidate();
  for (const Entry* own : runs.reference().all(Role::Draw, step)) {
    for (const DrawnPart part : own->fields.at("parts")) {
      const auto numbers = [&](int at) {
        const Entry* draw = run.find(Role::Draw, at, part.rank, part.name);
        json arguments = draw ? draw->fields.at("distribution").at("arguments") : json::object();
        for (json& argument : arguments) argument = argument.is_number() ? argument : json();
        return arguments;
      };
      if (numbers(step) != numbers(run.first_step())) return own->fields.at("where");
    }
  }
  return std::nullopt;
}

/// Where following the rows left the reference its own numbers. One step shows that for all.
std::set<std::string> lines_with_unfollowed_numbers(const RunComparison& runs) {
  std::set<std::string> lines;
  if (runs.guide.data.replacements.empty()) return lines;
  for (int step = runs.reference().first_step(); step <= runs.reference().last_step(); ++step) {
    const json unfollowed = logged(runs.guide.probe, step, 0, "of_data");
    const json own = logged(runs.reference(), step, 0, "of_data");
    for_other_numbers(runs, step, "of_data", [&](const std::string& line, int, const json&) {
      if (own.contains(line) && own[line] == unfollowed.value(line, json())) lines.insert(line);
    });
  }
  return lines;
}

}  // namespace

std::vector<Doubt> doubts_about_numbers(const RunComparison& runs, int step) {
  std::vector<Doubt> doubts;
  const auto drawn_otherwise = [](const std::string& line, int rank) {
    return fmt::format(
        "the random number drawn at {} is not the reference's on rank {}. Draw one for each row, "
        "as a tensor, or from one seed",
        line, rank);
  };
  for_other_numbers(runs, step, "by_line", [&](const std::string& line, int rank, const json&) {
    doubts.push_back({drawn_otherwise(line, rank)});
  });
  for_other_numbers(runs, step, "picks", [&](const std::string& site, int rank, const json& picks) {
    const std::string line = picks.at("where");
    // One for each pass, of this step and the next, may be a task. More pick rows, or change them.
    if (is_shared(runs, step, site)) {
      doubts.push_back(doubt_shared_draw(line));
    } else if (picks.at("count") <= 2 * runs.candidate().of_rank(Role::Input, step, rank).size()) {
      doubts.push_back({drawn_otherwise(line, rank), Proof::Gradient});
    } else if (runs.guide.data.replacements.empty() && has_other_inputs(runs, step)) {
      doubts.push_back(
          {fmt::format("the numbers drawn at {} are not the reference's on rank {}, and are used "
                       "as no tensor, as the bounds of a crop are. Use them as a tensor, or in a "
                       "DataLoader",
                       line, rank),
           Proof::Gradient});
    }
  });
  for (const std::string& line : lines_with_unfollowed_numbers(runs)) {
    doubts.push_back({fmt::format(
        "the numbers used at {} come from Python or NumPy, and are not those of the run's rows. "
        "Compute them from the batch's tensors, or give both runs the same global batch",
        line)});
  }
  if (!runs.guide.has_other_global_batch()) return doubts;
  const auto doubt_schedule = [&](const char* what, const std::string& line) {
    doubts.push_back({fmt::format(
        "the {} at {} follows another schedule than the reference's, which may depend on the world "
        "size. Give the reference the global batch size with --reference",
        what, line)});
  };
  const json coefficients = logged(runs.candidate(), step, 0, "coefficients");
  for (const auto& [site, use] : coefficients.items()) {
    if (has_another_schedule(runs, step, site)) doubt_schedule("number used", use.at("where"));
  }
  if (const auto line = line_on_another_schedule(runs, step)) doubt_schedule("loss", *line);
  if (const auto line = draw_on_another_schedule(runs, step)) doubt_schedule("draw", *line);
  return doubts;
}

}  // namespace rankwise::check
