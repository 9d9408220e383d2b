#include <fmt/format.h>
#include <fmt/ranges.h>
#include <pybind11/functional.h>

#include "bindings.h"
#include "checker/explain/order.h"
#include "common/base/text.h"
#include "engine/comm/tracing/trace_session.h"

namespace rankwise {
namespace {

constexpr int kMostFrames = 32;

/// Files that are not the user's. Installed packages may lie inside the standard library.
std::vector<std::string> hidden_folders;
std::vector<std::string> standard_folders;

bool is_under(std::string_view file, const std::vector<std::string>& folders) {
  return std::ranges::any_of(folders, [&](const auto& folder) { return file.starts_with(folder); });
}

bool is_users(std::string_view file) {
  if (file.find("/torchinductor_") != file.npos) return false;
  return !is_under(file, hidden_folders) &&
         (!is_under(file, standard_folders) || file.find("-packages/") != file.npos);
}

/// DDP, or the context that stands in for it on a rank that has run out of inputs.
bool is_ddp(std::string_view file) {
  return file.ends_with("/nn/parallel/distributed.py") || file.ends_with("/algorithms/join.py");
}

std::string_view text_of(PyObject* string) {
  Py_ssize_t length = 0;
  const char* text = PyUnicode_AsUTF8AndSize(string, &length);
  if (text != nullptr) return {text, static_cast<size_t>(length)};
  PyErr_Clear();
  return "?";
}

bool python_frames(Call& call) {
  // A transport's own thread has no frames, and must not wait for the interpreter.
  if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) return false;
  const py::gil_scoped_acquire gil;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  bool via_torch = false;
  for (int count = 0; frame && count < kMostFrames;) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    PyCodeObject* code = PyFrame_GetCode(raw);
    const auto owner = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(code));
    const auto file = text_of(code->co_filename);
    const auto function = text_of(code->co_name);
    if (is_users(file)) {
      call.frames += fmt::format("{}:{} in {}{}\n", file, PyFrame_GetLineNumber(raw), function,
                                 via_torch ? collective_log::kViaTorch : "");
      via_torch = false;
      ++count;
    } else if (function == "_engine_run_backward" || (count == 0 && is_ddp(file))) {
      via_torch = true;
    } else if (count == 0 && (function == "send" || function == "recv")) {
      call.async = false;  // these are isend and irecv, and then a wait
    }
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  return true;
}

using Printer = std::function<void(const std::string& op, const std::string& summary,
                                   const std::vector<std::string>& frames)>;

/// Hands every call to a Python function, until it is closed.
class Watcher {
 public:
  explicit Watcher(Printer print) {
    tap_.emplace();
    subscription_.emplace(
        [print = std::move(print)](const Call& call, TracedCall& /*traced_call*/) {
          std::vector<std::string> frames;
          for (const auto line : collective_log::split_frames(call.frames)) {
            frames.push_back(printable(line));
          }
          print(call.arguments.op,
                fmt::format("[rank {}] {} on {} of ranks {}", call.rank,
                            describe(call.arguments, call.direction, call.peer, call.tag),
                            printable(call.group->name), call.group->members),
                frames);
        });
  }

  void close() {
    subscription_.reset();
    tap_.reset();
  }

 private:
  std::optional<OperatorTap> tap_;
  std::optional<Subscription> subscription_;
};

struct Session {
  std::unique_ptr<TraceSession> open;
};

const Bindings kTrace([](py::module_& module) {
  module.def("trace_python_frames",
             [](std::vector<std::string> hidden, std::vector<std::string> standard) {
               hidden_folders = std::move(hidden);
               standard_folders = std::move(standard);
               set_frame_source(python_frames);
             });
  py::class_<Session>(module, "TraceSession")
      .def(py::init([](const std::filesystem::path& folder, std::optional<int> rank, int world) {
        return Session{std::make_unique<TraceSession>(folder, rank, world)};
      }))
      .def("close", [](Session& session, bool raised) {
        if (const auto open = std::move(session.open)) open->end(raised);
      });
  py::class_<Watcher>(module, "CallWatcher").def(py::init<Printer>()).def("close", &Watcher::close);
});

}  // namespace
}  // namespace rankwise
