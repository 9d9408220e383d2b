#include "engine/comm/tracing/operator_tap.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <fmt/format.h>
#include <torch/library.h>

#include <numeric>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "engine/comm/reduce_op.h"
#include "engine/comm/tracing/traced_work.h"

namespace rankwise {
namespace {

using collective_log::Arguments;
using collective_log::Direction;
using collective_log::GroupInfo;
using Tensors = std::vector<at::Tensor>;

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

std::atomic<FrameSource> frame_source = nullptr;

/// An operator's arguments, by name.
class Frame {
 public:
  Frame(const c10::FunctionSchema& schema, const torch::jit::Stack& stack)
      : schema_(schema), values_(torch::jit::last(stack, schema.arguments().size())) {}

  const c10::IValue* find(std::string_view name) const {
    const auto index = schema_.argumentIndexWithName(name);
    return index ? &values_[*index] : nullptr;
  }

  Tensors tensors(const char* name) const {
    Tensors found;
    if (name != nullptr) flatten(*find(name), found);
    return found;
  }

 private:
  static void flatten(const c10::IValue& value, Tensors& found) {
    if (value.isTensor()) return found.push_back(value.toTensor());
    for (const auto& item : value.toListRef()) flatten(item, found);
  }

  const c10::FunctionSchema& schema_;
  c10::ArrayRef<c10::IValue> values_;
};

GroupInfo info_of(const c10d::ProcessGroup& group) {
  GroupInfo info{group.getGroupName().substr(0, 12)};
  if (const std::string& purpose = group.getGroupDesc(); purpose == "default_pg") {
    info.name = "world";
  } else {
    info.name = (purpose.empty() || purpose == "undefined" ? "pg" : purpose) + "#" + info.name;
  }
  try {
    const auto options = group.getDefaultBackend()->getBackendOptions();
    if (options)
      info.members.assign(options->global_ranks_in_group.begin(),
                          options->global_ranks_in_group.end());
  } catch (const c10::Error&) {
    info.members.clear();  // a backend without options
  }
  if (std::ssize(info.members) != group.getSize()) {
    info.members.resize(group.getSize());
    std::iota(info.members.begin(), info.members.end(), 0);
  }
  return info;
}

std::vector<int64_t> split_counts(const at::Tensor& tensor, std::vector<int64_t> rows, int ranks) {
  if (rows.empty() || tensor.numel() == 0 || tensor.dim() == 0) return {tensor.numel() / ranks};
  for (int64_t& count : rows) count *= tensor.numel() / tensor.size(0);
  return collective_log::condensed(std::move(rows));
}

/// The shape, with -1 for the rows, that all of an all-to-all's tensors have. A rank that sends
/// rows of one width to every peer, and expects the same, can be held to its peers' width.
std::vector<Shape> row_shape(const Arguments& arguments, Tensors tensors, const Tensors& outputs) {
  if (std::ranges::count(arguments.sent, 0) + std::ranges::count(arguments.received, 0) > 0) {
    return {};
  }
  tensors.insert(tensors.end(), outputs.begin(), outputs.end());
  std::vector<Shape> shapes;
  for (const auto& tensor : tensors) {
    if (tensor.dim() < 2) return {};
    shapes.emplace_back(tensor.sizes().vec())[0] = -1;
  }
  shapes = collective_log::condensed(std::move(shapes));
  return shapes.size() == 1 ? shapes : std::vector<Shape>();
}

Arguments read_arguments(const Operator& op, const Frame& frame, int ranks) {
  if (op.name == "alltoall_") {
    const Tensors inputs = frame.tensors("input_tensors");
    const Tensors outputs = frame.tensors("output_tensors");
    Arguments arguments = exchange_arguments(inputs, outputs);
    arguments.shapes = row_shape(arguments, inputs, outputs);
    return arguments;
  }
  if (op.name == "alltoall_base_") {
    const auto& input = frame.find("input")->toTensor();
    const auto& output = frame.find("output")->toTensor();
    const auto send_rows = frame.find("input_split_sizes")->toIntVector();
    const auto receive_rows = frame.find("output_split_sizes")->toIntVector();
    Arguments arguments = exchange_arguments(input, output);
    arguments.sent = split_counts(input, send_rows, ranks);
    arguments.received = split_counts(output, receive_rows, ranks);
    arguments.shapes = send_rows.empty() && receive_rows.empty()
                           ? std::vector<Shape>{input.sizes().vec()}
                           : row_shape(arguments, {input}, {output});
    return arguments;
  }
  return (op.by_rank ? arguments_by_rank : arguments_of)(op.op, frame.tensors(op.tensors));
}

/// The callers outside torch and Rankwise, as offsets for addr2line.
std::string native_frames() {
  std::array<void*, 48> addresses{};
  std::string frames;
  for (void* address : std::span(addresses.data(), backtrace(addresses.data(), addresses.size()))) {
    Dl_info found;
    if (dladdr(address, &found) == 0 || found.dli_fname == nullptr) continue;
    const std::string file = std::filesystem::path(found.dli_fname).filename();
    constexpr std::array kOurs = {"libtorch", "libc10", "librankwise", "libc.so", "libstdc++"};
    if (std::ranges::any_of(kOurs, [&](const char* name) { return file.starts_with(name); })) {
      continue;
    }
    frames += fmt::format("{}:{:#x} in {}\n", found.dli_fname,
                          static_cast<char*>(address) - static_cast<char*>(found.dli_fbase) - 1,
                          found.dli_sname != nullptr ? c10::demangle(found.dli_sname) : "?");
  }
  return frames;
}

Call read_call(const Operator& op, const Frame& frame, const c10d::ProcessGroup& group,
               const GroupInfo& info) {
  const auto member = [&](const char* name) -> std::optional<int> {
    const auto* value = frame.find(name);
    if (value == nullptr) return std::nullopt;
    // The backend is about to refuse a rank that is out of range.
    const auto local = static_cast<size_t>(value->toInt());
    return info.members[local < info.members.size() ? local : group.getRank()];
  };
  Call call{info.members.at(group.getRank()), &info, read_arguments(op, frame, group.getSize())};
  call.arguments.root = member("root_rank");
  if (const auto* value = frame.find("reduce_op")) {
    call.arguments.reduce_op = name_of(*value->toCustomClass<c10d::ReduceOp>());
  }
  if (const auto* value = frame.find("async_op")) call.async = value->toBool();
  if (const auto* tag = frame.find("tag")) {
    call.direction = op.name == "send" ? Direction::Send : Direction::Receive;
    call.peer = member(op.name == "send" ? "dst" : "src").value_or(collective_log::kAnyRank);
    call.tag = static_cast<int>(tag->toInt());
    call.async = true;
  }
  const FrameSource source = frame_source;
  if (source == nullptr || !source(call)) call.frames = native_frames();
  return call;
}

void tap(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys =
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  // A compiler that traces the program sends nothing.
  if (keys.has(c10::DispatchKey::Meta)) return handle.redispatchBoxed(keys, stack);

  const std::string_view name =
      std::string_view(handle.schema().name()).substr(std::strlen("c10d::"));
  const Frame frame(handle.schema(), *stack);
  const auto group = frame.find("process_group")->toCustomClass<c10d::ProcessGroup>();
  const GroupInfo info = info_of(*group);
  Call call = read_call(*std::ranges::find(kOperators, name, &Operator::name), frame, *group, info);
  const bool on_device = keys.highestBackendKey() != c10::BackendComponent::CPUBit;
  if (on_device) call.tag = 0;  // NCCL ignores it
  TracedCall traced_call = announce(call);

  const bool blocks = handle.schema().returns().empty();
  if (blocks) traced_call.mark(Status::Waiting);
  try {
    handle.redispatchBoxed(keys, stack);
  } catch (const std::exception& error) {
    traced_call.mark(is_argument_check(error) && !blocks ? Status::Refused : Status::Failed);
    throw;
  }
  if (blocks) return traced_call.mark(Status::Done);
  auto work = stack->back().toCustomClass<c10d::Work>();
  if (auto traced = traced_work(work, std::move(traced_call), on_device,
                                call.peer == collective_log::kAnyRank)) {
    stack->back() = std::move(traced);
  }
}

std::mutex mutex;
int taps = 0;
// Not destroyed at exit, when the dispatcher may already be gone.
torch::Library* library = nullptr;

}  // namespace

OperatorTap::OperatorTap() {
  const std::scoped_lock lock(mutex);
  if (taps++ > 0) return;
  library = new torch::Library(torch::Library::IMPL, "c10d", c10::DispatchKey::BackendSelect,
                               __FILE__, __LINE__);
  for (const Operator& op : kOperators) {
    library->impl(std::string(op.name).c_str(), torch::CppFunction::makeFromBoxedFunction<&tap>());
  }
}

OperatorTap::~OperatorTap() {
  const std::scoped_lock lock(mutex);
  if (--taps == 0) delete std::exchange(library, nullptr);
}

void set_frame_source(FrameSource source) { frame_source = source; }

}  // namespace rankwise
