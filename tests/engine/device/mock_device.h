#pragma once

#include <c10/core/DeviceType.h>

namespace rankwise {

/// Stands in for a GPU. Its memory faults on the host, its operators refuse tensors from the host,
/// and those that add atomically on a GPU add in a random order.
constexpr c10::DeviceType kMockDevice = c10::kPrivateUse1;

}  // namespace rankwise
