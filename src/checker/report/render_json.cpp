#include <algorithm>
#include <array>
#include <cmath>

#include "checker/report/render.h"
#include "common/base/fail.h"

namespace rankwise {
namespace {

using Json = nlohmann::ordered_json;

// In the order of the enumerators.
constexpr std::array<std::string_view, 3> kVerdicts{"equal", "diverged", "inconclusive"};
constexpr std::array<std::string_view, 10> kKinds{"weight",   "input",     "activation", "loss",
                                                  "gradient", "grad_norm", "update",     "state",
                                                  "tensor",   "buffer"};
constexpr std::array<std::string_view, 11> kCauses{
    "scaled",    "unreduced", "replicas_differ", "permuted", "transposed", "not_updated",
    "precision", "nonfinite", "missing",         "shape",    "unknown"};

template <typename Enum, size_t kCount>
Enum parse_word(const Json& word, const std::array<std::string_view, kCount>& words) {
  const auto found = std::ranges::find(words, word.get<std::string>());
  if (found == words.end()) fail("a report has {} where one of {} belongs", word.dump(), words);
  return static_cast<Enum>(found - words.begin());
}

Json number(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf";
}

double parse_number(const Json& json) {
  return json.is_string() ? std::stod(json.get<std::string>()) : json.get<double>();
}

/// JSON holds only valid UTF-8, which a name from a file need not be.
Json text(const std::string& value) {
  return Json::parse(Json(value).dump(-1, ' ', false, Json::error_handler_t::replace));
}

template <typename Item, typename Write>
Json array_of(const std::vector<Item>& items, Write write) {
  Json array = Json::array();
  for (const Item& item : items) array.push_back(write(item));
  return array;
}

Json finding_json(const Finding& finding) {
  Json json{{"step", finding.step},           {"kind", name_of(finding.kind)},
            {"name", text(finding.name)},     {"ranks", finding.ranks},
            {"error", number(finding.error)}, {"allowed", number(finding.allowed)},
            {"cause", name_of(finding.cause)}};
  if (finding.factor) json["factor"] = number(*finding.factor);
  json["detail"] = text(finding.detail);
  if (!finding.mistake.empty()) json["mistake"] = finding.mistake;
  if (!finding.where.empty()) json["where"] = text(finding.where);
  return json;
}

Finding parse_finding(const Json& json) {
  Finding finding{.step = json.at("step").get<int>(),
                  .kind = parse_word<Kind>(json.at("kind"), kKinds),
                  .name = json.at("name").get<std::string>(),
                  .ranks = json.at("ranks").get<std::vector<int>>(),
                  .error = parse_number(json.at("error")),
                  .allowed = parse_number(json.at("allowed")),
                  .cause = parse_word<Cause>(json.at("cause"), kCauses),
                  .detail = json.at("detail").get<std::string>(),
                  .mistake = json.value("mistake", ""),
                  .where = json.value("where", "")};
  if (json.contains("factor")) finding.factor = parse_number(json["factor"]);
  return finding;
}

ErrorMap parse_error_map(const Json& json) {
  ErrorMap map{.shape = json.at("shape").get<std::vector<int64_t>>(),
               .rows = json.at("rows").get<int>(),
               .columns = json.at("columns").get<int>()};
  for (const Json& cell : json.at("cells")) map.cells.push_back(parse_number(cell));
  return map;
}

}  // namespace

std::string_view name_of(Verdict verdict) { return kVerdicts.at(static_cast<size_t>(verdict)); }
std::string_view name_of(Kind kind) { return kKinds.at(static_cast<size_t>(kind)); }
std::string_view name_of(Cause cause) { return kCauses.at(static_cast<size_t>(cause)); }

Json to_json(const Report& report) {
  const auto step_json = [](const StepSensitivity& step) {
    return Json{{"step", step.step},
                {"sensitivity", number(step.sensitivity)},
                {"below_noise", step.below_noise}};
  };
  const auto unchecked_json = [](const Unchecked& item) {
    return Json{{"name", text(item.name)}, {"why", text(item.why)}};
  };
  return {{"verdict", name_of(report.verdict)},
          {"checked", report.checked},
          {"sensitivity", number(report.sensitivity)},
          {"findings", array_of(report.findings, finding_json)},
          {"steps", array_of(report.steps, step_json)},
          {"notes", array_of(report.notes, text)},
          {"unchecked", array_of(report.unchecked, unchecked_json)}};
}

Json to_full_json(const Report& report) {
  Json json = to_json(report);
  json["measurements"] = array_of(report.measurements, [](const Measurement& measurement) {
    return Json{{"step", measurement.step},
                {"kind", name_of(measurement.kind)},
                {"name", text(measurement.name)},
                {"error", number(measurement.error)},
                {"allowed", number(measurement.allowed)},
                {"passed", measurement.passed}};
  });
  if (const auto& map = report.error_map) {
    json["error_map"] = {{"shape", map->shape},
                         {"rows", map->rows},
                         {"columns", map->columns},
                         {"cells", array_of(map->cells, number)}};
  }
  return json;
}

Report report_from_json(const Json& json) try {
  Report report{.verdict = parse_word<Verdict>(json.at("verdict"), kVerdicts),
                .checked = json.at("checked").get<int64_t>(),
                .sensitivity = parse_number(json.at("sensitivity")),
                .notes = json.at("notes").get<std::vector<std::string>>()};
  for (const Json& finding : json.at("findings")) report.findings.push_back(parse_finding(finding));
  for (const Json& step : json.at("steps")) {
    report.steps.push_back({step.at("step").get<int>(), parse_number(step.at("sensitivity")),
                            step.at("below_noise").get<int64_t>()});
  }
  for (const Json& entry : json.value("measurements", Json::array())) {
    report.measurements.push_back(
        {entry.at("step").get<int>(), parse_word<Kind>(entry.at("kind"), kKinds),
         entry.at("name").get<std::string>(), parse_number(entry.at("error")),
         parse_number(entry.at("allowed")), entry.at("passed").get<bool>()});
  }
  for (const Json& item : json.value("unchecked", Json::array())) {
    report.unchecked.push_back(
        {item.at("name").get<std::string>(), item.at("why").get<std::string>()});
  }
  if (json.contains("error_map")) report.error_map = parse_error_map(json["error_map"]);
  return report;
} catch (const Json::exception& error) {
  fail("this JSON is not a report: {}", error.what());
}

}  // namespace rankwise
