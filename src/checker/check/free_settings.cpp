#include "checker/check/free_settings.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <set>

#include "checker/check/guide.h"

namespace rankwise::check {
namespace {

/// Of factors between settings that may have been held in fp32.
constexpr double kSameFactor = 1e-5;

/// One setting of one weight, by step.
using Schedule = std::map<int, double>;

/// The run's schedule, and the reference's.
using Group = std::pair<Schedule, Schedule>;

Schedule schedule_of(const RunLog& run, const Entry& weight, size_t turns_back,
                     const std::string& key) {
  Schedule values;
  for (int step = run.first_step(); step <= run.last_step(); ++step) {
    const Entry* gradient = run.find(Role::Gradient, step, weight.rank, weight.name);
    if (gradient == nullptr || turns_back >= gradient->turns()) continue;
    const auto& numbers = gradient->optimizer(turns_back).at("numbers");
    if (numbers.contains(key)) values[step] = numbers[key];
  }
  return values;
}

/// For each weight, and each optimizer that steps it.
std::vector<Group> schedules_of(const Guide& guide, const std::string& key) {
  std::vector<Group> schedules;
  for (const WholeTensor& whole : guide.map.tensors) {
    const Entries entries = guide.map.entries(whole, Role::Gradient, guide.candidate.first_step());
    for (size_t back = 0; !entries.empty() && back < entries[0]->turns(); ++back) {
      schedules.emplace_back(schedule_of(guide.candidate, *entries[0], back, key),
                             schedule_of(guide.probe, *whole.start, back, key));
    }
  }
  return schedules;
}

bool changes(const Schedule& values) {
  return std::ranges::adjacent_find(values, std::not_equal_to(), &Schedule::value_type::second) !=
         values.end();
}

/// The factor by which the run has changed `a`, over that of `b`, in each step that has one.
std::vector<double> ratios_between(const Group& a, const Group& b) {
  std::vector<double> ratios;
  for (const auto& [step, theirs] : a.first) {
    if (!a.second.contains(step) || !b.first.contains(step) || !b.second.contains(step)) continue;
    const double ratio = (theirs * b.second.at(step)) / (a.second.at(step) * b.first.at(step));
    if (!std::isnan(ratio)) ratios.push_back(ratio);
  }
  return ratios;
}

bool are_all(const std::vector<double>& ratios, double value) {
  return std::ranges::all_of(ratios,
                             [&](double it) { return std::abs(it / value - 1) < kSameFactor; });
}

/// A world size changes all groups by one factor in a step, unless a program scales only some, or
/// gives them schedules of different shapes.
Freedom freedom_between(const Guide& guide, const Group& a, const Group& b) {
  const std::vector<double> ratios = ratios_between(a, b);
  if (are_all(ratios, 1)) return Freedom::Free;
  // Before a late window, schedules may have parted by any factor.
  if (guide.candidate.first_step() > 1 || !are_all(ratios, ratios[0])) return Freedom::Doubtful;
  // A rate may be scaled, and its warm-up shortened too.
  const double most = 2 * std::abs(std::log(guide.data.replica_ratio)) + kBluntest;
  const bool may_be_meant = changes(a.first) || changes(b.first)
                                ? std::abs(std::log(ratios[0])) <= most
                                : guide.may_scale_by(ratios[0]);
  return may_be_meant ? Freedom::Doubtful : Freedom::Fixed;
}

}  // namespace

Freedom freedom_of(const Guide& guide, const std::string& key) {
  // The reference's schedule for each that the run has.
  std::map<Schedule, Schedule> counterparts;
  std::set<Group> groups;
  bool may_differ = false;
  bool ends_early = false;
  for (const auto& [theirs, own] : schedules_of(guide, key)) {
    may_differ = may_differ || key == "lr" || changes(theirs);
    if (theirs.empty() || own.empty()) continue;
    groups.emplace(theirs, own);
    if (own.size() != theirs.size()) continue;
    const double their_first = theirs.begin()->second;
    const double own_first = own.begin()->second;
    may_differ = may_differ || ((key == "weight_decay" || key == "eps") &&
                                guide.may_scale_by(their_first / own_first));
    // No world size merges two groups, stops a schedule, or takes a setting to zero.
    if (counterparts.try_emplace(theirs, own).first->second != own ||
        (!changes(theirs) &&
         (changes(own) || (their_first == 0 && own_first != 0 && own.size() > 1))))
      return Freedom::Fixed;
    // A schedule that is shorter by the world size may end so early, but training then stops.
    ends_early = ends_early || (theirs.rbegin()->second == 0 && own.rbegin()->second != 0);
  }
  Freedom freedom = !may_differ ? Freedom::Fixed : ends_early ? Freedom::Doubtful : Freedom::Free;
  for (auto a = groups.begin(); a != groups.end(); ++a) {
    for (auto b = groups.begin(); b != a; ++b)
      freedom = std::min(freedom, freedom_between(guide, *a, *b));
  }
  return freedom;
}

}  // namespace rankwise::check
