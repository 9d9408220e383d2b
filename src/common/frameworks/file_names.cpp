#include "common/frameworks/file_names.h"

#include <algorithm>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/text_file.h"

namespace rankwise {

std::optional<std::vector<int>> numbers_in(std::string_view name, std::string_view pattern) {
  constexpr size_t kMostDigits = 6;
  std::vector<int> numbers;
  for (const char wanted : pattern) {
    size_t length = name.starts_with(wanted) ? 1 : 0;
    if (wanted == '#') length = std::min(name.find_first_not_of("0123456789"), name.size());
    if (length == 0 || length > kMostDigits) return std::nullopt;
    if (wanted == '#') numbers.push_back(std::stoi(std::string(name.substr(0, length))));
    name.remove_prefix(length);
  }
  return name.empty() ? std::optional(numbers) : std::nullopt;
}

std::filesystem::path rank_file(const std::filesystem::path& folder, const std::string& name,
                                const std::string& reason) {
  std::error_code ignored;
  if (!std::filesystem::exists(folder / name, ignored)) {
    fail("{} is missing, and {}: copy it from the host that saved it",
         printable((folder / name).string()), reason);
  }
  return folder / name;
}

std::string tag_in(const std::filesystem::path& file) {
  constexpr std::string_view kSpace = " \t\r\n";
  constexpr int64_t kLongest = 4096;
  std::string text = read_text(file, kLongest);
  text.erase(text.find_last_not_of(kSpace) + 1);
  return text.erase(0, text.find_first_not_of(kSpace));
}

}  // namespace rankwise
