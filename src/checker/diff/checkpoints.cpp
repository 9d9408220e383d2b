#include "checker/diff/checkpoints.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <utility>

#include "checker/diff/checkpoint_names.h"
#include "checker/diff/checkpoint_source.h"
#include "checker/diff/checkpoint_ties.h"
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

bool is_optimizer_state(const std::string& name) { return name.starts_with("optimizer."); }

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
    PairedNames pairing = pair_names(names_of(reference_), names_of(candidate_), options_.names);
    pair_tied_names(reference_, candidate_, pairing);
    for (const std::string& text : pairing.notes) note(text);

    for (const NamePair& pair : pairing.pairs) compare_entries(pair);
    report_unpaired(pairing.only_reference, reference_, candidate_,
                    "is missing from the candidate");
    report_unpaired(pairing.only_candidate, candidate_, reference_, "is only in the candidate");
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

  void compare_entries(const NamePair& pair) {
    const std::string& name = pair.borrowed ? pair.candidate : pair.reference;
    const Stored& theirs = reference_.contents.entries.at(pair.reference);
    const Stored& ours = candidate_.contents.entries.at(pair.candidate);
    for (const Stored* entry : {&theirs, &ours}) {
      if (const auto* opaque = std::get_if<Opaque>(entry)) {
        not_compared_[opaque->what].push_back(name);
        return;
      }
    }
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

  void report_unpaired(Names& names, const CheckpointSource& holder, const CheckpointSource& other,
                       const std::string& detail) {
    const auto skip = [&](bool (*matches)(const std::string&), std::string_view reason) {
      for (const std::string& name : names) {
        if (matches(name)) report_.unchecked.push_back({name, "only one side has it"});
      }
      const size_t count = std::erase_if(names, matches);
      if (count > 0) note(fmt::format("skipped {}: {}", counted(count, "tensor"), reason));
    };
    skip([](const std::string& name) { return is_gpt2_mask(core_name(name)); },
         "GPT-2's constant masks attn.bias and attn.masked_bias, which only one side stores");
    if (holder.from_training && !other.from_training &&
        std::ranges::none_of(names_of(other), is_optimizer_state)) {
      skip(is_optimizer_state, "the optimizer's state, as the other side is only a model");
    }
    for (const std::string& name : names) differs(name, Cause::Missing, detail);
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
  CheckpointSource theirs = open_source(reference);
  return Differ(std::move(theirs), open_source(candidate), options, tolerance).run();
}

}  // namespace rankwise
