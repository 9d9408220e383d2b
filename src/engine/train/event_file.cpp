#include "engine/train/event_file.h"

#include <bit>
#include <chrono>

// An event is a protobuf message in a TFRecord. The fields' numbers are those of TensorBoard's
// event.proto and summary.proto.

namespace rankwise {
namespace {

template <typename T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string field(int number, int64_t value) { return varint(number << 3) + varint(value); }
std::string field(int number, double value) { return varint(number << 3 | 1) + bytes_of(value); }
std::string field(int number, float value) { return varint(number << 3 | 5) + bytes_of(value); }
std::string field(int number, const std::string& value) {
  return varint(number << 3 | 2) + varint(value.size()) + value;
}

std::string with_checksum(const std::string& bytes) {
  uint32_t crc32c = ~0U;
  for (const unsigned char byte : bytes) {
    crc32c ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc32c = (crc32c >> 1) ^ ((crc32c & 1) * 0x82f63b78U);
  }
  return bytes + bytes_of<uint32_t>(std::rotr(~crc32c, 15) + 0xa282ead8U);
}

std::string event(int64_t step, const std::string& content) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const std::string message = field(1, now.count()) + field(2, step) + content;
  return with_checksum(bytes_of<uint64_t>(message.size())) + with_checksum(message);
}

std::string scalar(int64_t step, const std::string& tag, float value) {
  return event(step, field(5, field(1, field(1, tag) + field(2, value))));
}

}  // namespace

std::string opening_events(int64_t first_step) {
  constexpr int64_t kSessionStarts = 1;
  return event(0, field(3, "brain.Event:2")) +
         event(first_step, field(7, field(1, kSessionStarts)));
}

std::string events_of(const nlohmann::ordered_json& metrics) {
  const int64_t step = metrics["step"];
  std::string events;
  for (const auto& entry : metrics.items()) {
    const auto& number = entry.value();
    if (entry.key() == "step" || number.is_boolean()) continue;
    const float value =
        number.is_string() ? std::stof(number.get<std::string>()) : number.get<float>();
    if (entry.key() != "initial_eval_loss") {
      events += scalar(step, entry.key(), value);
    } else if (step > 0) {
      events += scalar(0, "eval_loss", value);
    }
  }
  return events;
}

}  // namespace rankwise
