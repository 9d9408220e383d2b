#include "checker/diff/checkpoints.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <utility>

#include "checker/align/declared.h"
#include "checker/diff/checkpoint_masters.h"
#include "checker/diff/checkpoint_names.h"
#include "checker/diff/checkpoint_source.h"
#include "checker/diff/checkpoint_ties.h"
#include "checker/diff/checkpoint_unpaired.h"
#include "checker/diff/checkpoint_values.h"
#include "checker/judge/diagnose.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/weights/names.h"

namespace rankwise {
namespace {

using Names = std::vector<std::string>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

std::optional<Tolerance> tolerance_of(const CheckpointDiffOptions& options) {
  if (!options.exact && !options.rtol && !options.atol) return std::nullopt;
  const Tolerance tolerance{options.rtol.value_or(0), options.atol.value_or(0), true};
  for (const auto& [flag, value] : {std::pair{"rtol", tolerance.rtol}, {"atol", tolerance.atol}}) {
    if (value >= 0 && std::isfinite(value)) continue;
    fail("--{} is {}, and must be a finite number from 0 up", flag, value);
  }
  return tolerance;
}

Names names_of(const CheckpointSource& source) {
  Names names;
  for (const auto& [name, entry] : source.contents.entries) names.push_back(name);
  return names;
}

/// A tensor, or a number as one.
std::optional<ShardedTensor> values_of(const Stored& entry) {
  if (const auto* tensor = std::get_if<LazyTensor>(&entry)) return (*tensor)();
  const auto& number = std::get<Plain>(entry).number;
  return number ? std::optional(ShardedTensor::of(*number)) : std::nullopt;
}

std::string text_of(const Stored& entry) {
  constexpr size_t kLongest = 80;
  const auto* plain = std::get_if<Plain>(&entry);
  if (plain == nullptr) return "a tensor";
  return plain->text.size() > kLongest ? plain->text.substr(0, kLongest) + "..." : plain->text;
}

/// Why two entries cannot be compared, if they cannot.
std::optional<std::string> obstacle_between(const Stored& a, const Stored& b) {
  for (const auto& [entry, partner] : {std::pair{&a, &b}, {&b, &a}}) {
    if (const auto* opaque = std::get_if<Opaque>(entry)) return opaque->what;
    const auto* packed = std::get_if<Packed>(entry);
    const auto* alike = std::get_if<Packed>(partner);
    if (packed != nullptr && (alike == nullptr || alike->dtype != packed->dtype)) {
      return fmt::format("packed as {} on one side only", packed->dtype);
    }
  }
  return std::nullopt;
}

class Differ {
 public:
  Differ(CheckpointSource reference, CheckpointSource candidate,
         const CheckpointDiffOptions& options, const std::optional<Tolerance>& tolerance)
      : reference_(std::move(reference)),
        candidate_(std::move(candidate)),
        options_(options),
        tolerance_(tolerance) {}

  Report run() {
    for (const CheckpointSource* source : {&reference_, &candidate_}) {
      for (const std::string& text : source->contents.notes) note(text);
      for (const std::string& file : source->contents.unread) {
        if (std::ranges::count(report_.unchecked, file, &Unchecked::name) == 0)
          report_.unchecked.push_back({file, "the file was not read; name it to compare it"});
      }
    }
    name_masters(reference_.contents, candidate_.contents);
    PairedNames pairing = pair_names(names_of(reference_), names_of(candidate_), options_.names);
    unpair_across_layouts(reference_.contents, candidate_.contents, pairing);
    pair_tied_names(reference_, candidate_, pairing);
    for (const std::string& text : pairing.notes) note(text);

    const Excuses of_reference(reference_, candidate_, pairing, true);
    const Excuses of_candidate(reference_, candidate_, pairing, false);
    report_state_error(reference_.contents, of_reference);
    report_state_error(candidate_.contents, of_candidate);

    for (const NamePair& pair : pairing.pairs) compare_pair(pair);
    report_unpaired(pairing.only_reference, reference_.contents, of_reference,
                    "is missing from the candidate");
    report_unpaired(pairing.only_candidate, candidate_.contents, of_candidate,
                    "is only in the candidate");
    if (!pairing.only_reference.empty() && !pairing.only_candidate.empty()) {
      note("if the two call the same tensors by other names, pair them with --rename REGEX=TEXT");
    }
    check_config(reference_, "reference");
    check_config(candidate_, "candidate");
    std::ranges::stable_sort(report_.findings, std::greater(), &Finding::error);
    if (options_.map_error) map_worst(pairing);
    summarize();
    return std::move(report_);
  }

 private:
  void note(std::string text) { report_.notes.push_back(std::move(text)); }

  void differs(const std::string& name, Cause cause, std::string detail) {
    report_.findings.push_back(
        {.name = name, .error = kInfinity, .cause = cause, .detail = std::move(detail)});
  }

  void report_state_error(const Contents& contents, const Excuses& excuses) {
    const std::string name = "training_state";
    if (contents.state_error.empty()) return;
    if (excuses.other_is_only_a_model() || options_.names.ignores(name)) {
      report_.unchecked.push_back({name, contents.state_error});
    } else if (!reference_.contents.state_error.empty() &&
               !candidate_.contents.state_error.empty()) {
      not_compared_[contents.state_error].push_back(name);
    } else {
      fail("{}. To compare only the weights, name their file", contents.state_error);
    }
  }

  void compare_pair(const NamePair& pair) {
    const std::string& name = pair.borrowed ? pair.candidate : pair.reference;
    const Stored& theirs = reference_.contents.entries.at(pair.reference);
    const Stored& ours = candidate_.contents.entries.at(pair.candidate);
    if (reference_.contents.role_of(pair.reference) == Role::Setting ||
        candidate_.contents.role_of(pair.candidate) == Role::Setting) {
      return compare_settings(name, ours, theirs);
    }
    const size_t findings = report_.findings.size();
    compare_entries(name, ours, theirs);
    if (report_.findings.size() > findings) return;
    if (auto finding = check_working_copies(reference_.contents, candidate_.contents, pair)) {
      finding->name = name;
      report_.findings.push_back(std::move(*finding));
    }
  }

  /// Runs in different layouts or folders have different settings, so those are only listed.
  void compare_settings(const std::string& name, const Stored& ours, const Stored& theirs) {
    if (const auto obstacle = obstacle_between(theirs, ours))
      return report_.unchecked.push_back({name, *obstacle});
    const auto* first = std::get_if<Plain>(&ours);
    const auto* second = std::get_if<Plain>(&theirs);
    if (first != nullptr && second != nullptr && first->text == second->text) return;
    report_.unchecked.push_back(
        {name, fmt::format("a setting of the job, which is {} where the reference has {}",
                           text_of(ours), text_of(theirs))});
  }

  void compare_entries(const std::string& name, const Stored& ours, const Stored& theirs) {
    if (const auto obstacle = obstacle_between(theirs, ours))
      return not_compared_[*obstacle].push_back(name);
    if (const auto* packed = std::get_if<Packed>(&ours))
      return compare_packed(name, *packed, std::get<Packed>(theirs));
    const bool both_plain =
        std::holds_alternative<Plain>(ours) && std::holds_alternative<Plain>(theirs);
    const auto reference = values_of(theirs);
    const auto candidate = values_of(ours);
    if (reference && candidate && reference->shape == candidate->shape &&
        element_count(reference->shape) == 0)
      return report_.unchecked.push_back({name, "empty on both sides"});
    ++(both_plain ? plain_values_ : report_.checked);
    if (reference && candidate && !both_plain) return compare_tensors(name, *candidate, *reference);

    // A tolerance meant for weights would swallow a wrong step or learning rate.
    const auto strict = options_.exact ? std::optional(Tolerance{0, 0, true}) : std::nullopt;
    const bool same =
        reference && candidate
            ? !diff_tensor(name, *candidate, *reference, strict).finding
            : both_plain && std::get<Plain>(ours).text == std::get<Plain>(theirs).text;
    if (same) return;
    differs(name, Cause::Unknown,
            fmt::format("is {} where the reference has {}", text_of(ours), text_of(theirs)));
  }

  /// A tolerance means nothing for bytes that hold several numbers.
  void compare_packed(const std::string& name, const Packed& ours, const Packed& theirs) {
    ++report_.checked;
    TensorDiff diff = diff_tensor(name, ours.bytes(), theirs.bytes(), std::nullopt);
    report_.measurements.push_back(std::move(diff.measurement));
    if (!diff.finding) return;
    if (ours.dtype != "bytes") diff.finding->detail += ", in bytes of " + ours.dtype;
    report_.findings.push_back(std::move(*diff.finding));
  }

  void compare_tensors(const std::string& name, const ShardedTensor& candidate,
                       const ShardedTensor& reference) {
    TensorDiff diff = diff_tensor(name, candidate, reference, tolerance_);
    if (candidate.dtype != reference.dtype) {
      const std::string dtypes =
          fmt::format("{} against {}", name_of(candidate.dtype), name_of(reference.dtype));
      if (diff.finding) {
        diff.finding->detail += ", in " + dtypes;
      } else if (options_.exact) {
        diff.measurement.passed = false;
        diff.finding = {.name = name,
                        .cause = Cause::Precision,
                        .detail = "has the same values, but its dtype is " + dtypes};
      } else {
        other_dtypes_[dtypes].push_back(name);
      }
    }
    if (diff.shared_nonfinite > 0) nonfinite_.push_back(name);
    if (std::isfinite(diff.measurement.allowed)) {
      report_.sensitivity = std::max(report_.sensitivity, diff.measurement.allowed);
    }
    report_.measurements.push_back(std::move(diff.measurement));
    if (diff.finding) report_.findings.push_back(std::move(*diff.finding));
  }

  /// Leaves in `names` those that are findings.
  void report_unpaired(Names& names, const Contents& holder, const Excuses& excuses,
                       const std::string& detail) {
    std::map<std::string, int64_t> skipped_tensors;
    std::erase_if(names, [&](const std::string& name) {
      const std::optional<Excuse> excuse = excuses.of(name);
      if (!excuse) {
        differs(name, Cause::Missing, detail);
      } else if (excuse->leaves_doubt) {
        not_compared_[excuse->why].push_back(name);
      } else {
        report_.unchecked.push_back({name, excuse->why});
        if (std::holds_alternative<LazyTensor>(holder.entries.at(name)))
          ++skipped_tensors[excuse->why];
      }
      return excuse.has_value();
    });
    for (const auto& [why, count] : skipped_tensors)
      note(fmt::format("skipped {}: {}", counted(count, "tensor"), why));
  }

  void check_config(const CheckpointSource& source, std::string_view side) {
    std::optional<Finding> finding = check_head_against_config(source, side);
    if (!finding || options_.names.ignores(finding->name)) return;
    const auto earlier = std::ranges::find(report_.findings, finding->name, &Finding::name);
    if (earlier == report_.findings.end()) {
      report_.findings.push_back(std::move(*finding));
    } else {
      earlier->detail += "; it " + finding->detail;
    }
  }

  void map_worst(const PairedNames& pairing) {
    if (report_.findings.empty()) return;
    const Finding& worst = report_.findings.front();
    const auto pair = std::ranges::find(pairing.pairs, worst.name, &NamePair::reference);
    if (pair == pairing.pairs.end() || worst.cause == Cause::Missing) return;
    const auto* theirs = std::get_if<LazyTensor>(&reference_.contents.entries.at(pair->reference));
    const auto* ours = std::get_if<LazyTensor>(&candidate_.contents.entries.at(pair->candidate));
    if (theirs == nullptr || ours == nullptr) return;
    const ShardedTensor reference = (*theirs)();
    const ShardedTensor candidate = (*ours)();
    if (candidate.shape == reference.shape) report_.error_map = map_error(candidate, reference);
  }

  void summarize() {
    for (const auto& [dtypes, names] : other_dtypes_) {
      note(fmt::format("the dtype is {} in {}: {}", dtypes, counted(std::ssize(names), "tensor"),
                       some_of(names)));
    }
    if (!nonfinite_.empty()) {
      note("both sides have NaN or infinite values, in the same places, in " + some_of(nonfinite_));
    }
    if (plain_values_ > 0) {
      note(fmt::format("also compared {}", counted(plain_values_, "plain value")));
    }
    for (const auto& [what, names] : not_compared_) {
      for (const std::string& name : names) report_.unchecked.push_back({name, what});
      note(fmt::format("not compared: {} ({}). To pass over it, use --ignore", some_of(names),
                       what));
    }
    // A rank's file may hold nothing but empty placeholders and a few settings.
    const bool compared_nothing =
        report_.checked == 0 && (plain_values_ == 0 || !report_.unchecked.empty());
    if (compared_nothing && report_.findings.empty()) note("nothing was compared");
    report_.verdict = !report_.findings.empty()                    ? Verdict::Diverged
                      : compared_nothing || !not_compared_.empty() ? Verdict::Inconclusive
                                                                   : Verdict::Equal;
  }

  CheckpointSource reference_;
  CheckpointSource candidate_;
  const CheckpointDiffOptions& options_;
  std::optional<Tolerance> tolerance_;

  Report report_;
  int64_t plain_values_ = 0;
  /// Names, by what is to be said of them.
  std::map<std::string, Names> not_compared_;
  std::map<std::string, Names> other_dtypes_;
  Names nonfinite_;
};

}  // namespace

Report diff_checkpoints(const std::filesystem::path& reference,
                        const std::filesystem::path& candidate,
                        const CheckpointDiffOptions& options) {
  const std::optional<Tolerance> tolerance = tolerance_of(options);
  const Declarations declarations(options.place);
  const DeclaredShard declared = [&](const std::string& name, int rank, const Shape& local,
                                     const Shape& whole) {
    return declarations.shard(name, rank, local, whole);
  };
  CheckpointSource theirs = open_source(reference, declared);
  CheckpointSource ours = open_source(candidate, declared);
  if (!options.place.empty() && !theirs.takes_placements && !ours.takes_placements) {
    fail(
        "--place applies to recordings and to Megatron's mp_rank folders, and {} is neither: leave "
        "it out",
        printable(candidate.string()));
  }
  return Differ(std::move(theirs), std::move(ours), options, tolerance).run();
}

}  // namespace rankwise
