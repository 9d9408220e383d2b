#include <gtest/gtest.h>
#include <sys/stat.h>

#include "common/files/json_file.h"
#include "common/files/mapped_file.h"
#include "common/files/text_file.h"
#include "common/weights/names.h"
#include "support/scratch.h"

namespace rankwise {
namespace {

using namespace std::string_literals;

TEST(TextFile, DropsTheByteOrderMarkAndNothingElse) {
  const Scratch scratch;
  EXPECT_EQ(read_text(scratch.write("mes données/a b.txt", "\xef\xbb\xbfé\r\n")), "é\r\n");
}

TEST(TextFile, NamesWhatItCannotRead) {
  const Scratch scratch;
  EXPECT_CONTAINS(error_of([&] { read_text(scratch.path() / "no"); }), "no does not exist");
  EXPECT_CONTAINS(error_of([&] { read_text(scratch.path()); }), "is a folder");
  EXPECT_CONTAINS(error_of([&] { read_text(scratch.write("a", "12345"), 4); }), "larger than 4 B");
}

TEST(MappedFile, DoesNotWaitOnAPipe) {
  const Scratch scratch;
  ASSERT_EQ(mkfifo((scratch.path() / "pipe").c_str(), 0600), 0);
  EXPECT_CONTAINS(error_of([&] { map_file(scratch.path() / "pipe"); }), "is a pipe");
}

TEST(JsonFile, ReadsFilesAsPeopleAndPythonSaveThem) {
  const Scratch scratch;
  const auto json = read_json(scratch.write(
      "c.json", "\xef\xbb\xbf{\r\n\t\"b\" : [NaN, -Infinity],\r\n\"a\":\"NaN \\\" [\"}\r\n"));
  EXPECT_EQ(json, nlohmann::json::parse(R"({"a": "NaN \" [", "b": [null, null]})"));
}

TEST(JsonFile, NamesTheCause) {
  const Scratch scratch;
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "is empty"},
      {"{\"a\": [1, 2", "truncated"},
      {"{\"a\": \"cut", "truncated"},
      {"{\n\"a\": 1,\n}", "line 3"},
      {"{\"a\": 1e999}", "not valid JSON"},
      {"{} \0 more"s, "zero byte"},
      {"\xff\xfe{\0}\0"s, "save it as UTF-8"},
      {"<html><body>404", "HTML page"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS"},
      {std::string(100'000, '['), "deeper than 64"}};
  for (const auto& [text, message] : cases) {
    const auto path = scratch.write("c.json", text);
    EXPECT_CONTAINS(error_of([&] { read_json(path); }), message);
    EXPECT_CONTAINS(error_of([&] { read_json(path); }), "c.json");
  }
}

TEST(Names, WrappersGoAtAnyDepthAndOnlyAsWholeParts) {
  EXPECT_EQ(without_wrappers("module._orig_mod.h.0._checkpoint_wrapped_module.mlp.weight"),
            "h.0.mlp.weight");
  EXPECT_EQ(without_wrappers("my_module.module"), "my_module.module");
  EXPECT_EQ(wrappers_in("module.a._orig_mod.b"), (std::vector{"module."s, "_orig_mod."s}));
  EXPECT_EQ(base_model_name("module.transformer.h.0.model.w"), "h.0.model.w");
}

TEST(Names, OnlyTheMasksOfGpt2AreMasks) {
  EXPECT_TRUE(is_gpt2_mask("transformer.h.11.attn.bias"));
  EXPECT_TRUE(is_gpt2_mask("h.0.attn.masked_bias"));
  EXPECT_FALSE(is_gpt2_mask("h.0.attn.c_attn.bias"));
  EXPECT_FALSE(is_gpt2_mask("blocks.0.attn.bias"));
}

}  // namespace
}  // namespace rankwise
