#include "engine/data/hub.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <future>
#include <optional>
#include <vector>

#include "engine/data/tokenizer.h"
#include "support/scratch.h"

// tests/engine/data/test_hub.py holds the steps themselves to transformers.
namespace rankwise {
namespace {

namespace fs = std::filesystem;

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, value.c_str(), 1);
  }
  ~ScopedVariable() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

std::vector<int32_t> ids_in(const fs::path& npy) {
  std::ifstream file(npy, std::ios::binary);
  file.seekg(128);
  std::vector<int32_t> ids;
  for (int32_t id = 0; file.read(reinterpret_cast<char*>(&id), sizeof id);) ids.push_back(id);
  return ids;
}

class Hub : public testing::Test {
 protected:
  Hub() {
    scratch.write("mödel $(x)/vocab.json", R"({"a": 0, "b": 1, "ab": 2, "Ċ": 3, "č": 4})");
    scratch.write("mödel $(x)/merges.txt", "#version: 0.2\na b\n");
  }

  Scratch scratch;
  fs::path model = scratch.path() / "mödel $(x)";
  ScopedVariable cache{"XDG_CACHE_HOME", scratch.path() / "cache"};
};

TEST_F(Hub, AFolderIsTakenAsItIsAndOtherPathsAreRefused) {
  EXPECT_EQ(resolve_model(model), model);
  EXPECT_CONTAINS(error_of([&] { resolve_model(model / "vocab.json"); }), "is a file");
  for (const char* name : {"/no/such", "./gpt2", "a/b/c", "gpt2/", "", "~/gpt2"}) {
    EXPECT_CONTAINS(error_of([&] { resolve_model(name); }), "does not exist");
  }
}

TEST_F(Hub, RanksTokenizeAtOnceAndLaterRunsNeedNoPython) {
  const auto text = scratch.write("text", "ab\nba");
  std::vector<std::future<fs::path>> ranks(4);
  for (auto& rank : ranks) rank = std::async(std::launch::async, tokenize, model, text);
  for (auto& rank : ranks) EXPECT_EQ(ids_in(rank.get()), (std::vector{2, 3, 1, 0}));

  const ScopedVariable python("RANKWISE_PYTHON", "/no/python");
  EXPECT_EQ(ids_in(tokenize(model, scratch.write("copy", "ab\nba"))).size(), 4);
  EXPECT_CONTAINS(error_of([&] { tokenize(model, scratch.write("text", "ba\nab")); }),
                  "pip install huggingface_hub tokenizers");
}

TEST_F(Hub, AnotherTokenizerIsNotServedFromTheCache) {
  const auto text = scratch.write("text", "ab");
  EXPECT_EQ(ids_in(tokenize(model, text)), (std::vector{2}));
  scratch.write("mödel $(x)/merges.txt", "#version: 0.2\n");
  EXPECT_EQ(ids_in(tokenize(model, text)), (std::vector{0, 1}));
}

TEST_F(Hub, ABomAndCrlfChangeNoId) {
  EXPECT_EQ(ids_in(tokenize(model, scratch.write("text", "\uFEFFab\r\nba"))),
            (std::vector{2, 3, 1, 0}));
}

TEST_F(Hub, BadTextIsNamed) {
  EXPECT_CONTAINS(error_of([&] { tokenize(model, scratch.write("latin", "ab\xe9 b")); }),
                  "latin is not UTF-8 at byte 2");
  EXPECT_CONTAINS(error_of([&] { tokenize(model, scratch.path() / "absent"); }), "does not exist");
  EXPECT_CONTAINS(error_of([&] { tokenize(model, model); }), "is a folder");
}

TEST_F(Hub, ATokenizerThatCannotBeLoadedIsAnErrorAndNeverBytes) {
  EXPECT_FALSE(has_tokenizer(scratch.path()));
  const auto text = scratch.write("text", "ab");
  for (const char* file : {"pieces/tokenizer.model", "cut/tokenizer.json", "half/vocab.json"}) {
    const auto folder = scratch.write(file, "{\"version\"").parent_path();
    EXPECT_TRUE(has_tokenizer(folder));
    EXPECT_CONTAINS(error_of([&] { tokenize(folder, text); }), "cannot load the tokenizer");
  }
}

TEST_F(Hub, ANameThatCannotBeDownloadedSaysBothThingsThatWereTried) {
  const ScopedVariable offline("HF_HUB_OFFLINE", "1");
  EXPECT_CONTAINS(error_of([&] { resolve_model("nobody/nothing"); }),
                  "nobody/nothing is not a folder, and the hub did not deliver it");
}

TEST_F(Hub, AWholeSnapshotInTheHubsCacheNeedsNeitherPythonNorTheNetwork) {
  const ScopedVariable hub("HF_HUB_CACHE", scratch.path() / "hub");
  const ScopedVariable python("RANKWISE_PYTHON", "/no/python");
  const auto add = [&](const std::string& file, const std::string& text = "") {
    return scratch.write("hub/models--us--tiny/" + file, text).parent_path();
  };
  const auto downloads = [](bool with_weights) {
    return error_of([&] { resolve_model("us/tiny", with_weights); }) != "no error";
  };
  add("refs/main", "abc");
  const fs::path snapshot = add("snapshots/abc/config.json");
  EXPECT_TRUE(downloads(false));
  add("snapshots/abc/tokenizer.json");
  EXPECT_FALSE(downloads(false));
  add("snapshots/abc/model.safetensors.index.json", R"({"weight_map": {"a": "1", "b": "2"}})");
  add("snapshots/abc/1");
  EXPECT_TRUE(downloads(true));
  add("snapshots/abc/2");
  EXPECT_EQ(resolve_model("us/tiny"), snapshot);

  fs::remove(snapshot / "tokenizer.json");
  for (const std::string file : kTokenizerFiles) add(".no_exist/abc/" + file);
  EXPECT_EQ(resolve_model("us/tiny"), snapshot);
}

using SlowHub = Hub;

TEST_F(SlowHub, ANameIsDownloadedOnce) {
  fs::path folder;
  const auto error = error_of([&] { folder = resolve_model("distilbert/distilgpt2"); });
  if (error.find("did not deliver") != std::string::npos) GTEST_SKIP() << error;
  EXPECT_TRUE(fs::exists(folder / "model.safetensors"));
  EXPECT_EQ(ids_in(tokenize(folder, scratch.write("text", "Hello world"))),
            (std::vector{15496, 995}));
  const ScopedVariable python("RANKWISE_PYTHON", "/no/python");
  EXPECT_EQ(resolve_model("distilbert/distilgpt2"), folder);
}

}  // namespace
}  // namespace rankwise
