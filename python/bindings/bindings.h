#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>  // at::Tensor, at::ScalarType and at::Device as arguments

namespace rankwise {

/// Adds one area's functions to rankwise._core. Each file here has one at namespace scope,
///
///     const Bindings kArea([](py::module_& module) { module.def("name", &function); });
///
/// and declares what it binds in rankwise/_core.pyi. Areas are added in no particular order.
struct Bindings {
  explicit Bindings(void (*add)(py::module_& module));
};

}  // namespace rankwise
