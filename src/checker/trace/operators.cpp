#include "checker/trace/operators.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "common/base/fail.h"

namespace rankwise::collective_log {
namespace {

struct Operator {
  std::string_view name;
  const char* op;
  /// The argument whose shapes all ranks must agree on.
  const char* tensors = nullptr;
  bool by_rank = false;
};

constexpr std::array<Operator, 21> kOperators = {{
    {"allreduce_", "all_reduce", "tensors"},
    {"allreduce_coalesced_", "all_reduce", "tensors"},
    {"broadcast_", "broadcast", "tensors"},
    {"reduce_", "reduce", "tensors"},
    {"allgather_", "all_gather", "output_tensors", true},
    {"_allgather_base_", "all_gather", "input_tensor"},
    {"allgather_coalesced_", "all_gather", "input_list"},
    {"allgather_into_tensor_coalesced_", "all_gather", "inputs"},
    {"reduce_scatter_", "reduce_scatter", "input_tensors", true},
    {"_reduce_scatter_base_", "reduce_scatter", "output_tensor"},
    {"reduce_scatter_tensor_coalesced_", "reduce_scatter", "outputs"},
    {"gather_", "gather", "input_tensors"},
    {"gather_into_tensor_", "gather", "input_tensor"},
    {"scatter_", "scatter", "output_tensors"},
    {"alltoall_", "all_to_all"},
    {"alltoall_base_", "all_to_all"},
    {"barrier", "barrier"},
    {"monitored_barrier_", "monitored_barrier"},
    {"send", "send", "tensors"},
    {"recv_", "recv", "tensors"},
    {"recv_any_source_", "recv", "tensors"},
}};

std::vector<int64_t> split_counts(const Shape& shape, std::vector<int64_t> rows, int64_t ranks) {
  const int64_t elements = element_count(shape);
  if (rows.empty() || elements == 0 || shape.empty()) return {elements / ranks};
  for (int64_t& count : rows) count *= elements / shape[0];
  return condensed(std::move(rows));
}

/// The shape, with -1 for the rows, that all of an all-to-all's tensors have. A rank that sends
/// rows of one width to every peer, and expects the same, can be held to its peers' width.
std::vector<Shape> row_shape(const Arguments& arguments, TensorMetas tensors,
                             const TensorMetas& outputs) {
  if (std::ranges::count(arguments.sent, 0) + std::ranges::count(arguments.received, 0) > 0) {
    return {};
  }
  tensors.insert(tensors.end(), outputs.begin(), outputs.end());
  std::vector<Shape> shapes;
  for (const auto& tensor : tensors) {
    if (tensor.shape.size() < 2) return {};
    shapes.emplace_back(tensor.shape)[0] = -1;
  }
  shapes = condensed(std::move(shapes));
  return shapes.size() == 1 ? shapes : std::vector<Shape>();
}

/// An empty list does not show what it would hold, so it may be in neither map.
template <typename List>
List argument(const std::map<std::string, List>& arguments, const char* name) {
  const auto found = name == nullptr ? arguments.end() : arguments.find(name);
  return found == arguments.end() ? List() : found->second;
}

Arguments read_arguments(const Operator& op, const OperatorCall& call, int64_t ranks) {
  if (op.name == "alltoall_") {
    const TensorMetas inputs = argument(call.tensors, "input_tensors");
    const TensorMetas outputs = argument(call.tensors, "output_tensors");
    Arguments arguments = exchange_arguments(inputs, outputs);
    arguments.shapes = row_shape(arguments, inputs, outputs);
    return arguments;
  }
  if (op.name == "alltoall_base_") {
    const TensorMeta& input = call.tensors.at("input").at(0);
    const TensorMeta& output = call.tensors.at("output").at(0);
    const auto send_rows = argument(call.numbers, "input_split_sizes");
    const auto receive_rows = argument(call.numbers, "output_split_sizes");
    Arguments arguments = exchange_arguments({input}, {output});
    arguments.sent = split_counts(input.shape, send_rows, ranks);
    arguments.received = split_counts(output.shape, receive_rows, ranks);
    arguments.shapes = send_rows.empty() && receive_rows.empty()
                           ? std::vector<Shape>{input.shape}
                           : row_shape(arguments, {input}, {output});
    return arguments;
  }
  return (op.by_rank ? arguments_by_rank : arguments_of)(op.op, argument(call.tensors, op.tensors));
}

}  // namespace

std::vector<std::string> traced_operators() {
  std::vector<std::string> names(kOperators.size());
  std::ranges::transform(kOperators, names.begin(), &Operator::name);
  return names;
}

GroupInfo process_group_info(std::string_view name, std::string_view description,
                             std::vector<int> members) {
  if (description == "default_pg") return {"world", std::move(members)};
  const bool is_described = !description.empty() && description != "undefined";
  return {fmt::format("{}#{}", is_described ? description : "pg", name.substr(0, 12)),
          std::move(members)};
}

Call read_call(const OperatorCall& call, const GroupInfo& group) {
  const int rank = group.members.at(call.rank);
  if (call.name == "new_group") {
    const auto members = argument(call.numbers, "members");
    return {.rank = rank,
            .group = &group,
            .arguments = {.op = call.name, .members = {members.begin(), members.end()}},
            .tag = kNewGroupTag};
  }
  const auto op = std::ranges::find(kOperators, call.name, &Operator::name);
  if (op == kOperators.end()) fail("c10d::{} is not a traced operator", call.name);
  const auto number = [&](const char* name) -> std::optional<int64_t> {
    const auto values = argument(call.numbers, name);
    return values.empty() ? std::nullopt : std::optional(values.front());
  };
  const auto member = [&](const char* name) -> std::optional<int> {
    const auto local = number(name);
    if (!local) return std::nullopt;
    // The backend is about to refuse a rank that is out of range.
    return *local >= 0 && *local < std::ssize(group.members) ? group.members[*local] : rank;
  };

  Call read{rank, &group, read_arguments(*op, call, std::ssize(group.members))};
  read.arguments.root = member("root_rank");
  if (const auto reduce_op = number("reduce_op"))
    read.arguments.reduce_op = reduce_op_name(*reduce_op);
  const auto tag = number("tag");
  read.async = number("async_op").value_or(tag.has_value()) != 0;
  if (tag) {
    read.direction = op->name == "send" ? Direction::Send : Direction::Receive;
    read.peer = member(op->name == "send" ? "dst" : "src").value_or(kAnyRank);
    read.tag = call.on_device ? 0 : static_cast<int>(*tag);  // NCCL ignores it
  }
  return read;
}

}  // namespace rankwise::collective_log
