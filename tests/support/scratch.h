#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace rankwise {

/// A new folder that is removed with this object.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path write(const std::string& name, std::string_view bytes) const;

 private:
  std::filesystem::path path_;
};

/// The message of what `action` throws, or "no error".
std::string error_of(const std::function<void()>& action);

}  // namespace rankwise

#define EXPECT_CONTAINS(text, part) EXPECT_PRED_FORMAT2(::testing::IsSubstring, part, text)
