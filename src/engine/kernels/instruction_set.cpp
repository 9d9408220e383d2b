// ATEN_CPU_CAPABILITY, which holds torch's kernels to an instruction set, holds ours to it too.
#include <ATen/Version.h>
#include <hwy/targets.h>

#include <cstdlib>

namespace rankwise {
namespace {

[[gnu::constructor]] void follow_torch() {
  if (std::getenv("ATEN_CPU_CAPABILITY") == nullptr) return;
  // A better target has a lower bit.
  if (at::get_cpu_capability() == "AVX2") hwy::DisableTargets(HWY_AVX2 - 1);
}

}  // namespace
}  // namespace rankwise
