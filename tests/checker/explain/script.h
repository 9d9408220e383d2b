#pragma once

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <memory>
#include <numeric>

#include "checker/explain/explain.h"
#include "checker/trace/writer.h"
#include "support/scratch.h"

namespace rankwise::collective_log {

/// Writes the logs of a job that never ran. Its ranks finish unless told otherwise.
class Script {
 public:
  explicit Script(int ranks, uint64_t volume_bytes = 1 << 16) {
    for (int rank = 0; rank < ranks; ++rank) {
      world.members.push_back(rank);
      logs_.push_back(
          std::make_unique<Writer>(Writer::Options{rank, ranks, folder.path(), volume_bytes}));
      end(rank, Ending::Finished);
    }
  }

  static Arguments sum(Shape shape = {4}) {
    return {"all_reduce", "float32", {std::move(shape)}, "sum"};
  }

  void call(int rank, int line, Arguments arguments = sum(), Status status = Status::Done,
            const GroupInfo* group = nullptr) {
    write({rank, group != nullptr ? group : &world, std::move(arguments)}, line, status);
  }
  void all(int line, const Arguments& arguments = sum()) {
    for (const int rank : world.members) call(rank, line, arguments);
  }
  void send(int rank, int peer, Status status = Status::Done, Shape shape = {4}, int tag = 0) {
    write({rank, &world, {"send", "float32", {std::move(shape)}}, Direction::Send, peer, tag}, 80,
          status);
  }
  void recv(int rank, int peer, Status status = Status::Done, Shape shape = {4}, int tag = 0) {
    write({rank, &world, {"recv", "float32", {std::move(shape)}}, Direction::Receive, peer, tag},
          90, status);
  }
  void end(int rank, Ending ending) { logs_[rank]->set_ending(ending); }

  std::filesystem::path file(int rank) const {
    return folder.path() / fmt::format("rank-{}.trace", rank);
  }
  std::string text() const { return render_text(explain_folder(folder.path())); }

  Scratch folder;
  GroupInfo world{"world"};

 private:
  void write(Call call, int line, Status status) {
    call.frames = fmt::format("/app/train.py:{} in step\n", line);
    logs_[call.rank]->mark(logs_[call.rank]->begin(call), status);
    if (status == Status::Waiting || status == Status::Promised) end(call.rank, Ending::None);
    if (status == Status::Failed) end(call.rank, Ending::Raised);
  }

  std::vector<std::unique_ptr<Writer>> logs_;
};

}  // namespace rankwise::collective_log
