#include "common/weights/safetensors.h"

#include <gtest/gtest.h>

#include "common/numeric/compare.h"
#include "common/numeric/convert.h"
#include "support/bytes.h"
#include "support/scratch.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

std::string error_reading(const std::string& bytes) {
  return error_of([&] { parse_safetensors({.data = bytes, .name = "f.safetensors"}); });
}

std::string one_tensor(const std::string& dtype, const std::string& shape,
                       const std::string& offsets, size_t bytes) {
  return safetensors_bytes(
      R"({"w":{"dtype":)" + dtype + R"(,"shape":)" + shape + R"(,"data_offsets":)" + offsets + "}}",
      std::string(bytes, '\0'));
}

TEST(Safetensors, ReadsAnUnpaddedHeaderWithWhitespaceScalarsAndEmptyTensors) {
  const std::string bytes = safetensors_bytes(
      " \r\n{ \"s\": {\"shape\": [], \"data_offsets\": [0, 4], \"dtype\": \"F32\"},\n"
      "\"e\":{\"dtype\":\"I8\",\"shape\":[0,3],\"data_offsets\":[4,4]},\"__metadata__\":null}\t ",
      packed<float>({2.5F}));
  ASSERT_NE(bytes.size() % 4, 0);
  const auto file = parse_safetensors({.data = bytes});
  EXPECT_EQ(to_doubles(file.tensors.at("s")), std::vector{2.5});
  EXPECT_EQ(file.tensors.at("e").shape, (Shape{0, 3}));
}

TEST(Safetensors, NamesTheFileTheTensorAndTheDamage) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "f.safetensors is empty"},
      {"abc", "truncated"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"},
      {"\n<!DOCTYPE html><html>", "HTML page"},
      {"just some text in a file", "not a safetensors file"},
      {packed<uint64_t>({~uint64_t{0}}) + "{}", "the limit is 100.0 MB"},
      {packed<uint64_t>({1000}) + "{}", "truncated or damaged: the header"},
      {safetensors_bytes("{\"w\":" + std::string(99, '[')), "nests deeper than 64"},
      {safetensors_bytes("{\"w\":1}"), "tensor \"w\" lacks \"dtype\""},
      {one_tensor("\"F32\"", "[2]", "[0,8]", 7), "truncated or damaged: tensor \"w\""},
      {one_tensor("\"F32\"", "[2]", "[0,8]", 9), "1 byte after its last tensor"},
      {one_tensor("\"F32\"", "[3]", "[0,8]", 8), "\"w\" has 8 bytes, but shape [3] in F32"},
      {one_tensor("\"F32\"", "[1]", "[4,8]", 8), "4 bytes before tensor \"w\""},
      {one_tensor("\"F32\"", "[1]", "[8,4]", 8), "data_offsets"},
      {one_tensor("\"F32\"", "[-1]", "[0,8]", 8), "shape holds -1"},
      {one_tensor("\"F32\"", "[4294967296,4294967296]", "[0,0]", 0), "impossible shape"},
      {one_tensor("\"F\\u001b\"", "[2]", "[0,8]", 8), "unknown dtype \"F\\x1b\""},
      {safetensors_bytes(R"({"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]},)"
                         R"("b":{"dtype":"U8","shape":[2],"data_offsets":[1,3]}})",
                         "xyz"),
       R"("a" and "b" overlap)"}};
  for (const auto& [bytes, message] : cases) {
    EXPECT_CONTAINS(error_reading(bytes), message);
    EXPECT_CONTAINS(error_reading(bytes), "f.safetensors");
  }
}

TEST(SafetensorsWriter, TakesStridedViewsInAnyOrder) {
  const Scratch scratch;
  std::vector<double> values(400'000);
  std::iota(values.begin(), values.end(), 0);
  TensorView columns = view_of_doubles(values, {800, 500});
  columns.strides = {1, 800};
  const auto flags = TensorView::contiguous("\1\0\1", DType::Bool, {3});

  SafetensorsWriter writer(scratch.path() / "f",
                           {{"flags", DType::Bool, {3}}, {"columns", DType::Float64, {800, 500}}},
                           {{"format", "pt"}});
  writer.write("columns", columns);
  EXPECT_CONTAINS(error_of([&] { writer.finish(); }), "\"flags\" was not written");
  EXPECT_CONTAINS(error_of([&] { writer.write("flags", columns); }), "was declared");
  EXPECT_FALSE(fs::exists(scratch.path() / "f"));
  writer.write("flags", flags);
  writer.finish();

  const auto file = read_safetensors(scratch.path() / "f");
  EXPECT_TRUE(identical(file.tensors.at("columns"), columns));
  EXPECT_TRUE(identical(file.tensors.at("flags"), flags));
  EXPECT_EQ(reinterpret_cast<uintptr_t>(file.tensors.at("columns").data) % 8, 0);
  EXPECT_EQ(file.metadata.at("format"), "pt");
}

TEST(SafetensorsWriter, ReportsAFullDiskAndKeepsTheOldFile) {
  const Scratch scratch;
  const auto path = scratch.write("f", "old");
  fs::create_symlink("/dev/full", scratch.path() / "f.partial");
  EXPECT_CONTAINS(error_of([&] { SafetensorsWriter(path, {}).finish(); }), "No space left");
  EXPECT_EQ(bytes_of(path), "old");
  EXPECT_EQ(names_in(scratch.path()), std::vector<std::string>{"f"});
}

}  // namespace
}  // namespace rankwise
