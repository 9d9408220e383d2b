#include "common/weights/torch_save.h"

#include <algorithm>
#include <map>
#include <utility>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/limits.h"
#include "common/files/zip.h"
#include "common/weights/pickle.h"
#include "common/weights/torch_objects.h"

namespace rankwise {
namespace {

using pickle::Document;

constexpr std::string_view kLegacyMagic = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

void open_archive(TorchSave& saved) {
  const Bytes& file = saved.file;
  constexpr std::string_view kPickle = "data.pkl";
  ZipArchive archive(file);
  const std::string_view pickle_name = archive.find_by_suffix("/data.pkl");
  if (pickle_name.empty()) {
    fail("{} is a zip archive without data.pkl, so not one that torch.save wrote", file.name);
  }
  const std::string folder(pickle_name.substr(0, pickle_name.size() - kPickle.size()));
  if (archive.contains(folder + "byteorder") &&
      archive.read(folder + "byteorder", "the byte order").data != "little") {
    fail("{} is not little-endian: load it with torch.load and save it again", file.name);
  }
  saved.document = std::make_unique<Document>(archive.read(pickle_name, "the pickle"));
  saved.find_storage = [archive = std::move(archive), folder](std::string_view key,
                                                              const std::string& what) {
    return archive.read(fmt::format("{}data/{}", folder, key), what);
  };
}

/// Five pickles (magic, version, system, object, keys), then each key's length and elements.
void open_legacy(TorchSave& saved) {
  const Bytes& file = saved.file;
  const Document magic(file);
  if (magic.root().text != kLegacyMagic) {
    fail("{} is a plain pickle, not a file that torch.save wrote: save it with that", file.name);
  }
  const Document version(file, magic.end());
  const Document system(file, version.end());
  saved.document = std::make_unique<Document>(file, system.end());
  const Document& object = *saved.document;
  const Document keys(file, object.end());

  std::map<std::string_view, StorageId> ids;
  for (const pickle::Value& value : object.values()) {
    if (const auto id = storage_id(value)) ids.emplace(id->key, *id);
  }
  // Where the storages lie. One that is cut short is reported by the tensor that needs it.
  std::map<std::string_view, std::pair<uint64_t, uint64_t>> extents;
  uint64_t at = keys.end();
  for (const pickle::Value* key : keys.root().items) {
    const auto id = ids.find(key->text);
    if (id == ids.end() || !id->second.type || id->second.elements < 0 ||
        id->second.elements > kMaxElements) {
      fail(
          "{} lists a storage \"{}\" of unknown type or size: if torch.load reads it, save it "
          "again",
          file.name, printable(key->text));
    }
    if (at + sizeof(int64_t) <= file.data.size() &&
        file.number<int64_t>(at, "a storage") != id->second.elements) {
      fail("{} is damaged: storage \"{}\" is not of the size that its tensors expect", file.name,
           printable(key->text));
    }
    const uint64_t size = id->second.elements * id->second.type->width();
    extents[key->text] = {at + sizeof(int64_t), size};
    at = std::min<uint64_t>(at + sizeof(int64_t) + size, file.size());
  }
  saved.find_storage = [file, extents = std::move(extents)](std::string_view key,
                                                            const std::string& what) {
    const auto found = extents.find(key);
    if (found == extents.end()) fail("{} is damaged: it lacks the storage of {}", file.name, what);
    return file.slice(found->second.first, found->second.second, what);
  };
}

}  // namespace

bool looks_like_torch_save(std::string_view bytes) {
  return ZipArchive::recognizes(bytes) ||
         (bytes.size() >= 2 && bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5);
}

TorchSave::TorchSave(Bytes bytes) : file(std::move(bytes)) {
  if (ZipArchive::recognizes(file.data)) {
    open_archive(*this);
  } else if (looks_like_torch_save(file.data)) {
    open_legacy(*this);
  } else {
    refuse_failed_download(file);
    fail(
        "{} is damaged, or not a file that torch.save wrote: it is neither a zip archive nor a "
        "pickle",
        file.name);
  }
}

Contents parse_torch_save(const Bytes& file, const std::string& root) {
  const TorchSave saved(file);
  return saved.contents(saved.root(), root);
}

}  // namespace rankwise
