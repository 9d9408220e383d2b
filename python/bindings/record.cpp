#include "abi.h"
#include "checker/diff/recordings.h"
#include "checker/recording/recording.h"
#include "checker/report/render.h"
#include "common/files/json_file.h"

namespace rankwise::abi {

using recording::RecordingWriter;

extern "C" {

Reply rankwise_recording_open(const char* folder, int rank, int world, bool filtered) {
  return guarded(
      [&] { return Reply{.handle = new RecordingWriter(folder, rank, world, filtered)}; });
}

Reply rankwise_recording_add(RecordingWriter* writer, const char* line, const Tensor* tensor) {
  return guarded([&] {
    writer->add(parse_json(line, "a recorded tensor's description"), tensor->values().view);
  });
}

Reply rankwise_recording_remark(RecordingWriter* writer, const char* line) {
  return guarded([&] { writer->remark(parse_json(line, "a line of a recording")); });
}

Reply rankwise_recording_flush(RecordingWriter* writer) {
  return guarded([&] { writer->flush(); });
}

Reply rankwise_recording_finish_step(RecordingWriter* writer, int step) {
  return guarded([&] { writer->finish_step(step); });
}

Reply rankwise_recording_end(RecordingWriter* writer, int ending, const char* reason) {
  return guarded([&] { writer->end(static_cast<recording::Ending>(ending), reason); });
}

Reply rankwise_recording_free(RecordingWriter* writer) {
  return guarded([&] { delete writer; });
}

/// [the report, its text]
Reply rankwise_diff_recordings(const char* reference, const char* candidate, const char* calibrate,
                               const char* options) {
  return guarded([&] {
    const auto given = nlohmann::json::parse(options);
    const Report report = diff_recordings(
        reference, candidate,
        {.calibrate = calibrate, .ignore = given.at("ignore"), .place = given.at("place")});
    return json_reply({to_json(report), to_text(report)});
  });
}
}
}  // namespace rankwise::abi
