#include "checker/check/check.h"

#include "abi.h"
#include "checker/check/draws.h"
#include "checker/check/guide.h"
#include "checker/check/sketch.h"
#include "checker/report/render.h"
#include "common/files/text_file.h"
#include "common/numeric/convert.h"
#include "common/numeric/digest.h"
#include "common/weights/torch_types.h"

namespace rankwise::abi {

using check::WholeTensor;
using nlohmann::json;

/// What one rank of the reference follows.
struct Follower {
  Follower(const json& settings, int rank)
      : choice(settings.at("data")),
        guide(settings.at("candidate"), settings.at("probe"), settings.at("rules"), choice),
        rank(rank),
        draws(guide.map, rank) {}

  /// The reply of `read`, or null for a tensor that the probe did not have.
  Reply about(const char* name, const auto& read) const {
    return guarded([&] {
      const WholeTensor* whole = guide.map.find(rank, name);
      return whole == nullptr ? json_reply(nullptr) : read(*whole);
    });
  }

  check::DataChoice choice;
  check::Guide guide;
  int rank;
  check::DrawJoiner draws;
};

namespace {

/// Null, or `fields` and where the contiguous values lie until the thread's next such reply.
Reply tensor_reply(const std::optional<TensorView>& values, json fields = json::object()) {
  thread_local std::vector<std::byte> kept;
  if (!values) return json_reply(nullptr);
  kept.resize(values->numel() * size_of(values->dtype));
  to_bytes(*values, kept);
  fields.update({{"address", reinterpret_cast<uintptr_t>(kept.data())},
                 {"bytes", kept.size()},
                 {"dtype", torch_name_of(values->dtype)},
                 {"shape", values->shape}});
  return json_reply(fields);
}

/// `run` returns whether the ranks succeeded. If not, Python holds their error.
class FunctionRunner : public check::Runner {
 public:
  using Function = bool (*)(const char* settings);

  FunctionRunner(Function run, bool has_own_reference)
      : run_(run), has_own_reference_(has_own_reference) {}

  std::string run(const json& settings) override {
    if (run_(settings.dump().c_str())) return "";
    return "failed:\n" + read_text(settings.at("folder").get<std::filesystem::path>() / "output");
  }
  bool has_own_reference() const override { return has_own_reference_; }

 private:
  Function run_;
  bool has_own_reference_;
};

}  // namespace

extern "C" {

/// [the report as JSON, and as text]
Reply rankwise_check(const char* given, bool (*run)(const char* settings)) {
  return guarded([&] {
    const json fields = json::parse(given);
    const check::CheckOptions options{.first_step = fields.at("first_step"),
                                      .last_step = fields.at("last_step"),
                                      .rules = fields.at("rules"),
                                      .accepted = fields.at("accept")};
    const check::Workspace workspace({});
    FunctionRunner runner(run, fields.at("has_own_reference"));
    const Report report = check::check(options, workspace, runner);
    return json_reply({json(to_json(report)), to_text(report)});
  });
}

/// Without a `store`, it only describes the tensor.
Reply rankwise_store_put(const char* store, const Tensor* tensor) {
  return guarded([&] {
    const TensorView values = tensor->values().view;
    if (*store == '\0')
      return json_reply(check::StoredTensor{digest_of(values), values.dtype, values.shape});
    return json_reply(check::TensorStore(store).put(values));
  });
}

Reply rankwise_sketch(const Tensor* tensor) {
  return guarded([&] { return tensor_reply(check::sketch_of(tensor->values().view)); });
}

Reply rankwise_follower_open(const char* settings, int rank) {
  return guarded([&] { return Reply{.handle = new Follower(json::parse(settings), rank)}; });
}

Reply rankwise_follower_sources(const Follower* follower) {
  return guarded([&] {
    json columns = json::object();
    for (const auto& [source, batch] : follower->guide.data.replacements) {
      if (source.first == follower->rank) columns[source.second] = join_columns(batch);
    }
    return json_reply(columns);
  });
}

Reply rankwise_follower_source(const Follower* follower, const char* name, int index) {
  return guarded([&] {
    const check::Guide& guide = follower->guide;
    const check::Batch& batch = guide.data.replacements.at({follower->rank, name});
    return tensor_reply(join(guide.candidate, batch, index, follower->choice.extra_padding));
  });
}

Reply rankwise_follower_state(const Follower* follower, const char* name, int step) {
  return follower->about(name, [&](const WholeTensor& whole) {
    return tensor_reply(follower->guide.state(whole, step));
  });
}

Reply rankwise_follower_keeps_own(const Follower* follower, const char* name, int step,
                                  const Tensor* own) {
  return follower->about(name, [&](const WholeTensor& whole) {
    return json_reply(follower->guide.keeps_own(whole, step, own->values().view));
  });
}

Reply rankwise_follower_recorded(const Follower* follower, const char* name, const char* role,
                                 int step) {
  return follower->about(name, [&](const WholeTensor& whole) {
    return tensor_reply(follower->guide.joined(whole, check::role_named(role), step));
  });
}

Reply rankwise_follower_sketch_pieces(const Follower* follower, const char* name, const char* slot,
                                      int step, const Tensor* tensor) {
  return guarded([&] {
    const WholeTensor* whole = follower->guide.map.find(follower->rank, name);
    if (whole == nullptr) return json_reply(json::array());
    return json_reply(follower->guide.sketch_pieces(*whole, step, slot, tensor->values().view));
  });
}

Reply rankwise_follower_is_optimized(const Follower* follower, const char* name, int step) {
  return guarded([&] {
    const check::Entry* own =
        follower->guide.probe.find(check::Role::Gradient, step, follower->rank, name);
    return json_reply(own != nullptr && !own->is_by_hand());
  });
}

Reply rankwise_follower_gradient(const Follower* follower, const char* name, int step) {
  return follower->about(name, [&](const WholeTensor& whole) {
    const auto gradient = follower->guide.gradient(whole, step);
    if (!gradient) return tensor_reply(std::nullopt);
    return tensor_reply(gradient->values, {{"scale", gradient->scale}});
  });
}

Reply rankwise_follower_optimizer_state(const Follower* follower, const char* name,
                                        const char* slot, const char* shape) {
  return follower->about(name, [&](const WholeTensor& whole) {
    return tensor_reply(follower->guide.optimizer_state(whole, slot, json::parse(shape)));
  });
}

Reply rankwise_follower_settings(const Follower* follower, const char* name, int step,
                                 const char* own) {
  return follower->about(name, [&](const WholeTensor& whole) {
    return json_reply(follower->guide.settings_to_take(whole, step, json::parse(own)));
  });
}

/// The sampled rows, or null if some row is not the candidate's. `input` may be null.
Reply rankwise_follower_begin_pass(Follower* follower, int step, const Tensor* input,
                                   const char* keys) {
  return guarded([&] {
    const auto values = input == nullptr ? std::nullopt : std::optional(input->values().view);
    check::DrawJoiner& draws = follower->draws;
    if (!draws.begin_pass(step, values, json::parse(keys))) return json_reply(json());
    return json_reply({{"sampled", draws.sampled_rows()},
                       {"is_interleaved", draws.is_interleaved()},
                       {"has_ties", draws.has_ties()}});
  });
}

Reply rankwise_follower_draw(Follower* follower, const char* request) {
  return guarded([&] {
    const auto draw = follower->draws.draw(json::parse(request));
    if (!draw) return tensor_reply(std::nullopt);
    return tensor_reply(draw->values, {{"is_guess", draw->is_guess},
                                       {"is_by_order", draw->is_by_order},
                                       {"has_rivals", draw->has_rivals},
                                       {"parts", draw->parts},
                                       {"is_repeated", draw->is_repeated}});
  });
}
}
}  // namespace rankwise::abi
