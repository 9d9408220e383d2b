#include "common/weights/pickle.h"

#include <gtest/gtest.h>

#include "common/weights/torch_objects.h"
#include "support/bytes.h"
#include "support/scratch.h"

namespace rankwise {
namespace {

using namespace std::string_literals;

/// The names in a pickle whose every storage is 8 floats.
Contents read(const std::string& bytes) {
  static const std::string storage(8 * sizeof(float), '\0');
  const Bytes file{.data = bytes, .name = "p"};
  return flatten(pickle::Document(file).root(), "w", file,
                 [](std::string_view, const std::string&) { return Bytes{.data = storage}; });
}

std::string integer(int64_t value) { return "\x8a\x08" + packed<int64_t>({value}); }

std::string vector_at(int64_t offset, int64_t length, int64_t stride) {
  return "ctorch._utils\n_rebuild_tensor_v2\n((U\7storagectorch\nFloatStorage\nU\0010U\3cpuK\10tQ" +
         integer(offset) + integer(length) + "\x85" + integer(stride) + "\x85tR.";
}

TEST(Pickle, ReadsIntegersOfEveryWidth) {
  const auto text = [](const std::string& bytes) {
    return std::get<Plain>(read(bytes + ".").entries.at("w")).text;
  };
  EXPECT_EQ(text("M\xff\xff"), "65535");
  EXPECT_EQ(text("J\xff\xff\xff\xff"), "-1");
  EXPECT_EQ(text("\x8a\x05\0\0\0\0\xff"s), "-4294967296");
  EXPECT_EQ(text("\x8a\0"s), "0");
}

TEST(Pickle, RefusesMalformedPrograms) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {".", "a value is missing"},
      {"N(0.", "a value is missing"},
      {"Nt.", "a mark is missing"},
      {"h\1.", "before it is defined"},
      {"Nr\xff\xff\xff\xff.", "out of range"},
      {"\x8d" + packed<int64_t>({-1}) + ".", "breaks off"},
      {"cno line end", "breaks off"},
      {"}(Nu.", "a key has no value"},
      {"NNa.", "not their container"},
      {"NNR.", "not a tuple"},
      {"\x80\x06N.", "protocol 6"},
      {"\xff", "0xff is no opcode"},
      {std::string(100'000, ']') + std::string(99'999, 'a') + ".", "deeper than 64"}};
  for (const auto& [bytes, message] : cases) {
    EXPECT_CONTAINS(error_of([&, &bytes = bytes] { read(bytes); }), message);
  }
}

TEST(Pickle, ATensorCannotReachOutOfItsStorage) {
  constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();
  EXPECT_EQ(error_of([] { read(vector_at(1, 4, 2)); }), "no error");
  for (const auto& bytes : {vector_at(2, 4, 2), vector_at(-1, 1, 1), vector_at(8, 1, 1),
                            vector_at(7, 2, -1), vector_at(0, 3, kHuge), vector_at(kHuge, 2, 1)}) {
    EXPECT_CONTAINS(error_of([&] { read(bytes); }), "tensor \"w\" is damaged");
  }
  EXPECT_CONTAINS(error_of([] { read(vector_at(0, kHuge, 0)); }), "impossible shape");
  EXPECT_CONTAINS(error_of([] { read(vector_at(0, -1, 1)); }), "impossible shape");
}

}  // namespace
}  // namespace rankwise
