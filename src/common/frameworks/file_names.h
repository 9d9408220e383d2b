#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// The names that frameworks give the files of their ranks.
namespace rankwise {

/// The numbers in `name`, if it is `pattern` with a number in place of each '#'.
std::optional<std::vector<int>> numbers_in(std::string_view name, std::string_view pattern);

/// The file `name` of a checkpoint in `folder`. Throws if it is missing, and gives the `reason`
/// why it should be there.
std::filesystem::path rank_file(const std::filesystem::path& folder, const std::string& name,
                                const std::string& reason);

/// What a file such as `latest` says, without the white space around it.
std::string tag_in(const std::filesystem::path& file);

}  // namespace rankwise
