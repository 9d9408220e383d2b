#include "engine/comm/tracing/operator_tap.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <fmt/format.h>
#include <torch/library.h>

#include <numeric>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "checker/trace/operators.h"
#include "engine/comm/tracing/tensor_metas.h"
#include "engine/comm/tracing/traced_work.h"

namespace rankwise {
namespace {

using collective_log::GroupInfo;
using collective_log::OperatorCall;

constexpr std::string_view kNamespace = "c10d::";

void copy_argument(const std::string& name, const c10::IValue& value, OperatorCall& call) {
  if (value.isList()) {
    for (const auto& item : value.toListRef()) copy_argument(name, item, call);
  } else if (value.isTensor() && value.toTensor().defined()) {
    call.tensors[name].push_back(metas_of(value.toTensor()).front());
  } else if (value.isInt() || value.isBool()) {
    call.numbers[name].push_back(value.toScalar().toLong());
  } else if (name == "reduce_op") {
    call.numbers[name].push_back(value.toCustomClass<c10d::ReduceOp>()->op_);
  }
}

GroupInfo info_of(const c10d::ProcessGroup& group) {
  std::vector<int> members;
  try {
    if (const auto options = group.getDefaultBackend()->getBackendOptions()) {
      members.assign(options->global_ranks_in_group.begin(), options->global_ranks_in_group.end());
    }
  } catch (const c10::Error&) {
    members.clear();  // a backend without options
  }
  if (std::ssize(members) != group.getSize()) {
    members.resize(group.getSize());
    std::iota(members.begin(), members.end(), 0);
  }
  return collective_log::process_group_info(group.getGroupName(), group.getGroupDesc(),
                                            std::move(members));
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

void tap(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys =
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  // A compiler that traces the program sends nothing.
  if (keys.has(c10::DispatchKey::Meta)) return handle.redispatchBoxed(keys, stack);

  const c10::FunctionSchema& schema = handle.schema();
  const auto values = torch::jit::last(*stack, schema.arguments().size());
  const auto group = values[schema.argumentIndexWithName("process_group").value()]
                         .toCustomClass<c10d::ProcessGroup>();
  const bool on_device = keys.highestBackendKey() != c10::BackendComponent::CPUBit;
  OperatorCall copied{.name = schema.name().substr(kNamespace.size()),
                      .rank = group->getRank(),
                      .on_device = on_device};
  for (size_t i = 0; i < values.size(); ++i)
    copy_argument(schema.arguments()[i].name(), values[i], copied);
  const GroupInfo info = info_of(*group);
  Call call = read_call(copied, info);
  call.frames = native_frames();
  TracedCall traced_call = announce(call);

  const bool blocks = handle.schema().returns().empty();
  if (blocks) traced_call.mark(Status::Waiting);
  try {
    handle.redispatchBoxed(keys, stack);
  } catch (const std::exception& error) {
    traced_call.mark(is_argument_check(error) && !blocks ? Status::Refused : Status::Failed,
                     error.what());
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
  for (const std::string& name : collective_log::traced_operators()) {
    library->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&tap>());
  }
}

OperatorTap::~OperatorTap() {
  const std::scoped_lock lock(mutex);
  if (--taps == 0) delete std::exchange(library, nullptr);
}

}  // namespace rankwise
