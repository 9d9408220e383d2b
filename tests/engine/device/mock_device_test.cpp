#include "engine/device/mock_device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <ATen/Parallel.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <fmt/format.h>
#include <gtest/gtest.h>
#include <torch/library.h>

#include <bit>
#include <cstring>
#include <random>
#include <span>

#include "support/scratch.h"

namespace rankwise {
namespace {

using at::Tensor;
using Sizes = at::IntArrayRef;
template <typename T>
using Maybe = std::optional<T>;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

/// The host cannot follow an address that has this bit.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 55;

c10::Device device() { return {kMockDevice, 0}; }

void* other_side_of(const void* address) {
  return std::bit_cast<void*>(std::bit_cast<uintptr_t>(address) ^ kDeviceBit);
}

class Allocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = std::malloc(bytes + 1);
    std::memset(memory, 0xff, bytes);  // NaNs, for code that counts on zeros
    return {other_side_of(memory), memory, std::free, device()};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(other_side_of(to), other_side_of(from), bytes);
  }
};
Allocator allocator;

class Guard : public c10::impl::NoOpDeviceGuardImpl<kMockDevice> {
 public:
  c10::Device getDevice() const override { return device(); }
  c10::Device exchangeDevice(c10::Device /*to*/) const override { return device(); }
  c10::Stream getStream(c10::Device /*of*/) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device());
  }
  c10::Stream getDefaultStream(c10::Device of) const override { return getStream(of); }
  c10::Stream exchangeStream(c10::Stream to) const noexcept override { return to; }
  void record(void** /*event*/, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }
};

class Hooks : public at::PrivateUse1HooksInterface {
 public:
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
};

Tensor seen_from_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto* memory = static_cast<char*>(other_side_of(tensor.storage().data()));
  return at::from_blob(memory + tensor.storage_offset() * tensor.element_size(), tensor.sizes(),
                       tensor.strides(), tensor.scalar_type());
}

Tensor empty(Sizes sizes, Maybe<at::ScalarType> type, Maybe<at::Layout> /*layout*/,
             Maybe<at::Device> /*device*/, Maybe<bool> /*pinned*/, Maybe<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(type), format);
}

Tensor empty_strided(Sizes sizes, Sizes strides, Maybe<at::ScalarType> type,
                     Maybe<at::Layout> /*layout*/, Maybe<at::Device> /*device*/,
                     Maybe<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys,
                                           c10::dtype_or_default(type));
}

Tensor copy_across(const Tensor& from, const Tensor& to, bool /*non_blocking*/) {
  const at::NoGradGuard no_grad;
  if (to.numel() > 0) seen_from_host(to).copy_(seen_from_host(from));
  return to;
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the operator's own signature
const Tensor& reallocate(const Tensor& tensor, Sizes sizes, Maybe<at::MemoryFormat> /*format*/) {
  if (tensor.sizes() == sizes) return tensor;
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(at::empty(sizes, tensor.options()).storage());
  impl->set_storage_offset(0);
  impl->set_sizes_contiguous(sizes);
  return tensor;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

Tensor resize_and_copy(const Tensor& from, const Tensor& to) {
  return copy_across(from, reallocate(to, from.sizes(), {}), false);
}

at::Scalar item(const Tensor& tensor) { return seen_from_host(tensor).item(); }

void refuse_host_tensors(const c10::FunctionSchema& schema, const c10::IValue& argument) {
  if (argument.isList()) {
    for (const auto& item : argument.toListRef()) refuse_host_tensors(schema, item);
  } else if (argument.isTensor() && argument.toTensor().defined()) {
    const Tensor& tensor = argument.toTensor();
    TORCH_CHECK(!tensor.is_cpu() || tensor.dim() == 0, schema.name(), " mixes devices");
  }
}

/// Of (self, dim, index, source).
void shuffle_terms(c10::IValue* arguments) {
  const auto generator = at::detail::createCPUGenerator(std::random_device()());
  const auto order = at::randperm(arguments[2].toTensor().numel(), generator, at::kLong);
  arguments[2] = arguments[2].toTensor().cpu().index_select(0, order).to(device());
  arguments[3] =
      arguments[3].toTensor().cpu().index_select(arguments[1].toInt(), order).to(device());
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = std::span(*stack).last(schema.arguments().size());
  for (const auto& argument : arguments) refuse_host_tensors(schema, argument);
  if (schema.name().starts_with("aten::index_add")) shuffle_terms(arguments.data());
  // The host's kernel for this one is atomic, and a GPU's is not.
  const int threads = at::get_num_threads();
  at::set_num_threads(1);
  at::native::cpu_fallback(op, stack);
  at::set_num_threads(threads);
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::register_privateuse1_backend("mock");
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kMockDevice, &allocator);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", reallocate);
  library.impl("_copy_from", copy_across);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("_local_scalar_dense", item);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TEST(MockDevice, FaultsOnTheHostAndRefusesMixedDevices) {
  const auto ones = at::ones({4}, kMockDevice);
  EXPECT_EQ((ones + ones).sum().item<float>(), 8);
  EXPECT_CONTAINS(error_of([&] { std::ignore = ones.dot(at::ones({4})); }), "mixes devices");
  EXPECT_DEATH(std::ignore = fmt::format("{}", *ones.data_ptr<float>()), "");
}

TEST(MockDevice, AddsAtomicallyInAnyOrder) {
  const auto terms = at::randn({4096}).to(kMockDevice);
  const auto ids = at::randint(64, {4096}, at::kLong).to(kMockDevice);
  const auto sums = [&] { return at::zeros({64}, kMockDevice).index_add_(0, ids, terms).cpu(); };
  EXPECT_FALSE(sums().equal(sums()));
}

}  // namespace
}  // namespace rankwise
