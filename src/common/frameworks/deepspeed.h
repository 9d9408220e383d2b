#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/files/mapped_file.h"
#include "common/weights/contents.h"

namespace rankwise {

/// What `engine.save_checkpoint` wrote: the folder of a tag, or one whose `latest` names a tag.
/// Nothing for any other folder.
std::optional<Contents> read_deepspeed(const std::filesystem::path& folder);

/// The file of a name. Throws if it is missing, and gives the reason why it should be there.
using OpenRankFile = std::function<Bytes(const std::string& name, const std::string& reason)>;

/// Reads the files of a tag, which are called `names`. Errors call their folder `folder`.
Contents parse_deepspeed(const std::string& folder, const std::vector<std::string>& names,
                         const OpenRankFile& open);

/// If `file` is one rank's model file of ZeRO 3, says of its empty tensors where the values are.
void mark_zero3_placeholders(Contents& file);

}  // namespace rankwise
