#include "checker/trace/arguments.h"

#include <algorithm>
#include <array>

namespace rankwise::collective_log {
namespace {

int64_t numel(const TensorMeta& tensor) { return element_count(tensor.shape); }

std::string dtype_name(const TensorMetas& tensors) {
  const auto moved = std::ranges::find_if(tensors, [](const auto& t) { return numel(t) > 0; });
  return moved == tensors.end() ? "" : moved->dtype;
}

std::vector<int64_t> element_counts(const TensorMetas& tensors) {
  std::vector<int64_t> counts(tensors.size());
  std::ranges::transform(tensors, counts.begin(), numel);
  return condensed(std::move(counts));
}

}  // namespace

Arguments arguments_of(std::string op, const TensorMetas& tensors) {
  Arguments arguments{.op = std::move(op), .dtype = dtype_name(tensors)};
  for (const auto& tensor : tensors) arguments.shapes.push_back(tensor.shape);
  return arguments;
}

Arguments arguments_by_rank(std::string op, const TensorMetas& tensors) {
  Arguments arguments = arguments_of(std::move(op), tensors);
  arguments.shapes = condensed(std::move(arguments.shapes));
  return arguments;
}

Arguments exchange_arguments(const TensorMetas& inputs, const TensorMetas& outputs) {
  const std::string sent = dtype_name(inputs);
  return {.op = "all_to_all",
          .dtype = sent.empty() ? dtype_name(outputs) : sent,
          .sent = element_counts(inputs),
          .received = element_counts(outputs)};
}

const char* reduce_op_name(int64_t op) {
  constexpr std::array kNames = {"sum",  "avg", "product", "min",       "max",
                                 "band", "bor", "bxor",    "premul_sum"};
  return op >= 0 && op < std::ssize(kNames) ? kNames[op] : "unknown";
}

}  // namespace rankwise::collective_log
