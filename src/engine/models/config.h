#pragma once

#include <ATen/core/Tensor.h>

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

namespace rankwise {

using Activation = at::Tensor (*)(const at::Tensor&);

/// A Hugging Face config.json, or an object within one.
///
/// As in transformers, a key that is absent has its default, and one that is null does not.
class Config {
 public:
  /// `source` names it in messages.
  Config(nlohmann::json json, std::string source);

  const nlohmann::json& json() const { return json_; }
  /// Whether it is there, and not null.
  bool has(const std::string& key) const;

  /// A whole number from 1 to `most`.
  int64_t size(const std::string& key, std::optional<int64_t> fallback,
               int64_t most = 1 << 24) const;
  /// For a size that follows from others where it is null.
  int64_t size_or_derived(const std::string& key, int64_t fallback, int64_t derived,
                          int64_t most = 1 << 24) const;
  /// A number from 0 to `most`.
  double number(const std::string& key, std::optional<double> fallback, double most = 1e30) const;
  double probability(const std::string& key, double fallback) const {
    return number(key, fallback, 1);
  }
  /// Null is false.
  bool flag(const std::string& key, bool fallback) const;
  std::string text(const std::string& key, const std::string& fallback) const;
  Activation activation(const std::string& key, const std::string& fallback) const;
  /// Empty if absent.
  Config object(const std::string& key) const;

  /// Refuses an option that is not implemented, unless it is absent or has this value.
  void require(const std::string& key, const nlohmann::json& neutral) const;
  /// Throws that `key`'s value breaks `rule`.
  [[noreturn]] void refuse(const std::string& key, const std::string& rule) const;

 private:
  nlohmann::json json_;
  std::string source_;
};

}  // namespace rankwise
