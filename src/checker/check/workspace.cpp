#include "checker/check/workspace.h"

#include <cstring>

#include "common/base/fail.h"
#include "common/base/text.h"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;

fs::path make_temporary_folder() {
  std::string name = fs::temp_directory_path() / "rankwise-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    fail("cannot make a folder in {}: {}. Set TMPDIR to one that can be written",
         printable(fs::temp_directory_path().string()), std::strerror(errno));
  }
  return name;
}

}  // namespace

Workspace::Workspace(const fs::path& keep) {
  if (!keep.empty() && fs::exists(keep) && !(fs::is_directory(keep) && fs::is_empty(keep))) {
    fail("--keep {} is not empty: name a new folder", printable(keep.string()));
  }
  if (!keep.empty()) fs::create_directories(keep);
  temporary_ = make_temporary_folder();
  folder_ = keep.empty() ? temporary_ : fs::absolute(keep);
  fs::create_directories(folder_ / "tensors");
}

Workspace::~Workspace() {
  std::error_code ignored;
  fs::remove_all(temporary_, ignored);
}

}  // namespace rankwise::check
