#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "checker/check/comparison.h"
#include "checker/check/draws.h"
#include "common/numeric/convert.h"

// The reference takes the values of the candidate's draws, so no gradient shows what they were
// drawn from. Both runs log that, and the reference says which parts it took.
namespace rankwise::check {
namespace {

using nlohmann::json;

/// An argument may be a single number, whose noise one sample measures poorly.
constexpr double kArgumentMultiple = 32;

const json& distribution_of(const Entry& draw) { return draw.fields.at("distribution"); }

/// With an element for each that was drawn.
std::optional<TensorView> argument_of(const RunLog& run, const Entry& draw,
                                      const std::string& key) {
  const json argument = distribution_of(draw).at("arguments").value(key, json());
  if (argument.is_null()) return std::nullopt;
  if (!argument.is_number()) return run.values(argument.get<StoredTensor>());
  TensorView values = view_of_doubles({argument.get<double>()}, {});
  values.shape = draw.shape();
  values.strides = Shape(values.shape.size());
  return values;
}

class DrawJudge {
 public:
  DrawJudge(RunComparison& runs, const Entry& own)
      : runs_(runs),
        own_(own),
        parts_(own.fields.at("parts")),
        name_(distribution_of(own).at("name")),
        where_(own.fields.at("where")) {}

  void run() {
    const json& arguments = distribution_of(own_).at("arguments");
    for (const DrawnPart& part : parts_) {
      const json& theirs = distribution_of(entry_of(part));
      if (theirs.at("name") == name_ && theirs.at("arguments").size() == arguments.size()) continue;
      return runs_.checker.inconclusive(fmt::format(
          "the reference draws from {} at {}, and rank {} from another distribution, {}. Draw "
          "alike in both",
          name_, where_, part.rank, theirs.at("name").get<std::string>()));
    }
    for (const auto& argument : arguments.items()) {
      if (!parts_.empty() && !runs_.checker.diverged()) judge_argument(argument.key());
    }
  }

 private:
  const Entry& entry_of(const DrawnPart& part) const {
    const Role role = own_.is("is_of_update") ? Role::UpdateDraw : Role::Draw;
    return *runs_.candidate().find(role, own_.step, part.rank, part.name);
  }

  /// The reference's own if the calibration run has none like it.
  TensorView calibrated(const std::string& key, const TensorView& own) const {
    const RunLog& run = runs_.references.calibration;
    const Entry* draw = run.find(Role::Draw, own_.step, own_.rank, own_.name);
    const auto values = draw == nullptr ? std::nullopt : argument_of(run, *draw, key);
    return values && values->shape == own.shape ? *values : own;
  }

  void judge_argument(const std::string& key) {
    const TensorView own = argument_of(runs_.reference(), own_, key).value();
    const TensorView wider = calibrated(key, own);
    const DType precision = std::ranges::max(runs_.precision, DType::Float32, {}, unit_roundoff);
    const double allowed = kArgumentMultiple * measure_noise(own, wider, precision).distance;
    std::map<int, Comparison> by_rank;
    for (const DrawnPart& part : parts_) {
      const TensorView theirs = argument_of(runs_.candidate(), entry_of(part), key).value();
      by_rank[part.rank].merge(compare(theirs.box(part.local_origin, part.shape),
                                       own.box(part.origin, part.shape), {.equal_nan = true}));
    }
    std::erase_if(by_rank, [&](const auto& it) { return it.second.distance() <= allowed; });
    if (by_rank.empty()) return;

    const Comparison& first = by_rank.begin()->second;
    const std::string detail =
        fmt::format("is made with a draw from {} with {} = {:.7g}, where the reference has {:.7g}",
                    name_, key, first.worst->candidate, first.worst->reference);
    if (name_ == "randperm") {
      return runs_.checker.inconclusive(
          fmt::format("the pass at {} {}. Unless it shuffles a rank's own rows, that is a fault",
                      where_, detail));
    }
    if (runs_.guide.data.padded_steps.contains(own_.step)) {
      return runs_.checker.inconclusive(fmt::format(
          "the pass at {} {}, but the batches were padded to be joined. Pad them to one length",
          where_, detail));
    }
    if (runs_.accepts("batch_statistics") && compare(wider, own).outside > 0) {
      return runs_.checker.unchecked("the arguments of the draw at " + where_,
                                     "they are computed with each rank's own statistics");
    }
    const auto ranks = std::views::keys(by_rank);
    const std::string module = own_.fields.at("module");
    const Kind kind = own_.is("is_of_update") ? Kind::Update : Kind::Activation;
    Judgement judgement = failure({own_.step, kind, module.empty() ? "the model" : module},
                                  Cause::Unknown, detail, {ranks.begin(), ranks.end()});
    Finding& finding = *judgement.finding;
    finding.error = judgement.measurement.error = first.relative_error();
    finding.allowed = judgement.measurement.allowed = allowed > 0 ? allowed / norm_of(own) : 0;
    finding.mistake = "distribution";
    finding.where = where_;
    runs_.checker.add(std::move(judgement));
  }

  RunComparison& runs_;
  const Entry& own_;
  std::vector<DrawnPart> parts_;
  std::string name_;
  std::string where_;
};

}  // namespace

void judge_draws(RunComparison& runs, int step) {
  for (const Entry* own : runs.reference().all(Role::Draw, step)) DrawJudge(runs, *own).run();
}

}  // namespace rankwise::check
