#include "bindings.h"
#include "checker/diff/recordings.h"
#include "checker/recording/recording.h"
#include "checker/report/render.h"
#include "common/files/json_file.h"
#include "engine/tensors/tensor_view.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;
using recording::Ending;
using recording::RecordingWriter;
using Texts = std::vector<std::string>;

void add(RecordingWriter& writer, const std::string& line, const at::Tensor& tensor) {
  writer.add(parse_json(line, "a recorded tensor's description"), view_of(tensor));
}

/// The report as JSON and as text.
std::pair<std::string, std::string> diff(const fs::path& reference, const fs::path& candidate,
                                         const std::optional<fs::path>& calibrate,
                                         const Texts& ignore, const Texts& place) {
  const Report report =
      diff_recordings(reference, candidate,
                      {.calibrate = calibrate.value_or(""), .ignore = ignore, .place = place});
  return {to_json(report).dump(), to_text(report)};
}

const Bindings kRecord([](py::module_& module) {
  py::enum_<Ending>(module, "Ending")
      .value("FAILED", Ending::Failed)
      .value("FINISHED", Ending::Finished)
      .value("LIMIT", Ending::Limit);
  py::class_<RecordingWriter>(module, "RecordingWriter")
      .def(py::init<const fs::path&, int, int, bool>())
      .def("add", &add)
      .def("flush", &RecordingWriter::flush)
      .def("finish_step", &RecordingWriter::finish_step)
      .def("end", &RecordingWriter::end);
  module.def("diff_recordings", &diff, py::call_guard<py::gil_scoped_release>());
});

}  // namespace
}  // namespace rankwise
