#include "engine/models/config.h"

#include <ATen/ATen.h>

#include <map>
#include <ranges>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/kernels/activations.h"

namespace rankwise {

Config::Config(nlohmann::json json, std::string source)
    : json_(std::move(json)), source_(std::move(source)) {
  if (!json_.is_object()) {
    fail(
        "{} holds a JSON {}, and a model's config is an object. Use the config.json that "
        "transformers wrote.",
        printable(source_), json_.type_name());
  }
}

bool Config::has(const std::string& key) const {
  return json_.contains(key) && !json_[key].is_null();
}

void Config::refuse(const std::string& key, const std::string& rule) const {
  const std::string value = json_.contains(key) ? json_[key].dump().substr(0, 200) : "missing";
  fail("{}: {} is {}, and {}.", printable(source_), key, printable(value), rule);
}

int64_t Config::size(const std::string& key, std::optional<int64_t> fallback, int64_t most) const {
  if (!json_.contains(key) && fallback) return *fallback;
  if (!has(key) || !json_[key].is_number_integer() || json_[key] < 1 || json_[key] > most) {
    refuse(key, fmt::format("it must be a whole number from 1 to {}", with_commas(most)));
  }
  return json_[key];
}

int64_t Config::size_or_derived(const std::string& key, int64_t fallback, int64_t derived,
                                int64_t most) const {
  return json_.contains(key) && !has(key) ? derived : size(key, fallback, most);
}

double Config::number(const std::string& key, std::optional<double> fallback, double most) const {
  if (!json_.contains(key) && fallback) return *fallback;
  if (!has(key) || !json_[key].is_number() || json_[key] < 0 || json_[key] > most) {
    refuse(key, fmt::format("it must be a number from 0 to {}", most));
  }
  return json_[key];
}

bool Config::flag(const std::string& key, bool fallback) const {
  if (has(key) && !json_[key].is_boolean()) refuse(key, "it must be true or false");
  return has(key) ? json_[key].get<bool>() : fallback && !json_.contains(key);
}

std::string Config::text(const std::string& key, const std::string& fallback) const {
  if (json_.contains(key) && !json_[key].is_string()) refuse(key, "it must be a string");
  return has(key) ? json_[key].get<std::string>() : fallback;
}

Activation Config::activation(const std::string& key, const std::string& fallback) const {
  const std::map<std::string, Activation> known = {
      {"gelu", gelu},           {"gelu_new", gelu_tanh},
      {"gelu_fast", gelu_tanh}, {"gelu_pytorch_tanh", gelu_tanh},
      {"silu", silu},           {"swish", silu}};
  const auto found = known.find(text(key, fallback));
  if (found != known.end()) return found->second;
  refuse(key, fmt::format("Rankwise implements only {}", fmt::join(std::views::keys(known), ", ")));
}

Config Config::object(const std::string& key) const {
  if (has(key) && !json_[key].is_object()) refuse(key, "it must be an object or null");
  return {has(key) ? json_[key] : nlohmann::json::object(), source_ + ": " + key};
}

void Config::require(const std::string& key, const nlohmann::json& neutral) const {
  if (!has(key) || json_[key] == neutral) return;
  refuse(key,
         fmt::format("Rankwise does not implement that. Set it to {} if the model can do without",
                     neutral.dump()));
}

}  // namespace rankwise
