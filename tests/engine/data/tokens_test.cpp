#include "engine/data/tokens.h"

#include <gtest/gtest.h>

#include <fstream>

#include "support/bytes.h"
#include "support/scratch.h"

namespace rankwise {
namespace {

using namespace std::string_literals;
using Ids = std::vector<int64_t>;

Ids all_of(const TokenFile& file) {
  Ids ids(file.size());
  file.read(0, ids);
  return ids;
}

std::string npy(const std::string& descr, const std::string& shape, const std::string& data,
                const std::string& fortran = "False") {
  const std::string header =
      "{'descr': '" + descr + "', 'fortran_order': " + fortran + ", 'shape': " + shape + ", }  \n";
  return "\x93NUMPY\1\0"s + packed<uint16_t>({static_cast<uint16_t>(header.size())}) + header +
         data;
}

std::string llmc(int32_t magic, int32_t count, const std::string& data) {
  std::vector<int32_t> header = {magic, 1, count};
  header.resize(256);
  return packed(header) + data;
}

TEST(Tokens, ReadsNpyOfAnyIntegerTypeAndOrder) {
  const Scratch scratch;
  const auto read = [&](const std::string& bytes) {
    return all_of(TokenFile(scratch.write("t.npy", bytes)));
  };
  EXPECT_EQ(read(npy("<u2", "(2,)", packed<uint16_t>({7, 65535}))), (Ids{7, 65535}));
  EXPECT_EQ(read(npy("<i8", "(1, 2)", packed<int64_t>({-1, 5}))), (Ids{-1, 5}));
  EXPECT_EQ(read(npy(">i4", "(1,)", "\0\0\1\2"s)), Ids{258});
  EXPECT_EQ(read(npy("|u1", "(2, 3)", "\1\4\2\5\3\6", "True")), (Ids{1, 2, 3, 4, 5, 6}));
  EXPECT_CONTAINS(error_of([&] { read(npy("<f4", "(1,)", "abcd")); }), "must be integers");
  EXPECT_CONTAINS(error_of([&] { read(npy("<u2", "(3,)", "abcd")); }), "t.npy is truncated");
  EXPECT_CONTAINS(error_of([&] { read(npy("<u2", "(1,)", "abcd")); }), "goes on after");
}

TEST(Tokens, ReadsBothWidthsOfLlmC) {
  const Scratch scratch;
  const auto narrow = scratch.write("a", llmc(20240520, 2, packed<uint16_t>({50256, 3})));
  const auto wide = scratch.write("b.bin", llmc(20240801, 1, packed<uint32_t>({128000})));
  EXPECT_TRUE(TokenFile::holds_tokens(narrow));
  EXPECT_EQ(all_of(TokenFile(narrow)), (Ids{50256, 3}));
  EXPECT_EQ(all_of(TokenFile(wide, 4)), Ids{128000});
  EXPECT_CONTAINS(error_of([&] { TokenFile(wide, 2).size(); }), "says 4");
  const auto cut = scratch.write("c.bin", llmc(20240520, 9, "ab"));
  EXPECT_CONTAINS(error_of([&] { TokenFile(cut).size(); }), "truncated: its header gives it 9");
}

TEST(Tokens, ReadsMegatronsPairByAnyOfItsNames) {
  const Scratch scratch;
  scratch.write("d.idx", "MMIDIDX\0\0"s + packed<uint64_t>({1}) + "\4" + packed<uint64_t>({2, 3}) +
                             packed<int32_t>({1, 2}) + packed<int64_t>({0, 4, 0, 1, 2}));
  scratch.write("d.bin", packed<int32_t>({9, 70000, 8}));
  for (const char* name : {"d.idx", "d.bin", "d"}) {
    EXPECT_TRUE(TokenFile::holds_tokens(scratch.path() / name));
    EXPECT_EQ(all_of(TokenFile(scratch.path() / name)), (Ids{9, 70000, 8}));
  }
  const auto cut = scratch.write("d.bin", packed<int32_t>({9, 70000}));
  EXPECT_CONTAINS(error_of([&] { TokenFile(cut).size(); }), "d.bin is truncated");
}

TEST(Tokens, AsksForTheWidthOfAHeaderlessFile) {
  const Scratch scratch;
  const auto path = scratch.write("t.bin", packed<uint16_t>({1, 2, 3}));
  EXPECT_CONTAINS(error_of([&] { TokenFile(path).size(); }), "--token-width");
  EXPECT_CONTAINS(error_of([&] { TokenFile(path, 4).size(); }), "no whole number");
  EXPECT_EQ(all_of(TokenFile(path, 2)), (Ids{1, 2, 3}));
  EXPECT_FALSE(TokenFile::holds_tokens(scratch.write("t.txt", "To be")));
}

TEST(Tokens, ReachesPastFourGibibytes) {
  const Scratch scratch;
  constexpr int64_t kPosition = int64_t{5} << 29;
  const auto path = scratch.path() / "sparse.bin";
  std::ofstream(path, std::ios::binary).seekp(2 * kPosition) << packed<uint16_t>({77});
  const TokenFile file(path, 2);
  Ids ids(2);
  file.read(kPosition - 1, ids);
  EXPECT_EQ(ids, (Ids{0, 77}));
  EXPECT_CONTAINS(error_of([&] { file.read(kPosition, ids); }), "cannot read 2");
}

}  // namespace
}  // namespace rankwise
