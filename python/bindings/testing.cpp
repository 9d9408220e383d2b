#include "bindings.h"
#include "engine/testing/values.h"

namespace rankwise {
namespace {

std::optional<std::string> mismatch(const at::Tensor& actual, const at::Tensor& expected,
                                    std::optional<double> rtol, std::optional<double> atol,
                                    bool equal_nan) {
  return test::mismatch(
      actual, expected,
      test::tolerance_for(actual.scalar_type(), expected.scalar_type(), rtol, atol, equal_nan));
}

const Bindings kTesting([](py::module_& module) {
  const py::call_guard<py::gil_scoped_release> unlocked;
  module.def("mismatch", &mismatch, unlocked);
  module.def("fingerprint", &test::fingerprint, unlocked);
  module.def("odd_ones_out", &test::odd_ones_out);
  module.def("listed", &test::listed);
});

}  // namespace
}  // namespace rankwise
