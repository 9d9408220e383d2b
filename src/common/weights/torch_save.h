#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "common/files/mapped_file.h"
#include "common/weights/contents.h"
#include "common/weights/torch_objects.h"

namespace rankwise {

/// Whether `bytes` start as a zip archive or as a pickle does.
bool looks_like_torch_save(std::string_view bytes);

/// What `torch.save` wrote, as a zip archive or in the format before torch 1.6.
struct TorchSave {
  explicit TorchSave(Bytes bytes);

  const pickle::Value& root() const { return document->root(); }
  /// Names all that is within `value`, which is called `name`.
  Contents contents(const pickle::Value& value, const std::string& name = "") const {
    return flatten(value, name, file, find_storage);
  }

  Bytes file;
  std::unique_ptr<pickle::Document> document;
  FindStorage find_storage;
};

/// All that is in such a file. The saved object is called `root`.
Contents parse_torch_save(const Bytes& file, const std::string& root = "");

}  // namespace rankwise
