#include <vector>

#include "bindings.h"
#include "rankwise/error.h"

namespace rankwise {
namespace {

std::vector<void (*)(py::module_&)>& areas() {
  static std::vector<void (*)(py::module_&)> all;
  return all;
}

/// A message may quote a path or a name that is not UTF-8.
void raise_as(py::handle type, std::string_view message) {
  py::set_error(type, py::bytes(message).attr("decode")("utf-8", "backslashreplace"));
}

void translate(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    raise_as(py::module_::import("rankwise._core").attr("Error"), error.what());
  } catch (const c10::Error& error) {
    raise_as(PyExc_RuntimeError, error.what_without_backtrace());
  }
}

}  // namespace

Bindings::Bindings(void (*add)(py::module_&)) { areas().push_back(add); }

}  // namespace rankwise

PYBIND11_MODULE(_core, module) {
  module.attr("__version__") = RANKWISE_VERSION;
  module.attr("Error") = py::reinterpret_steal<py::object>(PyErr_NewExceptionWithDoc(
      "rankwise.Error", "Bad input or a failed run.", PyExc_RuntimeError, nullptr));
  py::register_local_exception_translator(rankwise::translate);
  for (const auto add : rankwise::areas()) add(module);
}
