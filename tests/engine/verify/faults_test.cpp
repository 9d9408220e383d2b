// The checker can fail: one collective or message at a time is dropped or doubled.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <mutex>
#include <set>

#include "checker/report/render.h"
#include "engine/train/engine_core.h"
#include "engine/verify/verify.h"
#include "support/tapped_world.h"
#include "support/tiny_models.h"

namespace rankwise {
namespace {

enum class Fault { None, Drop, Double };

/// One call of one group: on all its members or, for a message, on its receiver.
struct CallSite {
  std::string group;
  std::string op;
  int index;
  int rank;

  bool is(const TappedCall& call) const {
    const bool involved = op == "recv" ? call.members[call.local_rank] == rank
                                       : std::ranges::count(call.members, rank) > 0;
    return involved && call.group == group && call.op == op && call.index == index;
  }
};

/// A dropped call leaves what the rank had by itself. A doubled one delivers everything twice.
void inject(Fault fault, const TappedCall& call) {
  for (int i = 0; i < std::ssize(call.outputs); ++i) {
    const at::Tensor output = call.outputs[i].variable_data();
    if (fault == Fault::Double) {
      output.mul_(2);
    } else if (call.op == "all_reduce" || call.op == "reduce" || call.op == "reduce_scatter") {
      output.copy_(call.inputs[call.op == "reduce_scatter" ? call.local_rank : 0]);
    } else if (call.outputs.size() == 1 || i != call.local_rank) {
      output.zero_();
    }
  }
}

class Experiment {
 public:
  Experiment(const std::string& layout, LanguageModel model, bool is_early = false)
      : model_(std::move(model)),
        options_{.engine = {.layout = Layout::parse(layout),
                            .optimizer = {.lr = 0.01},
                            .reduce_in_backward = is_early},
                 .steps = 1} {}

  Report verdict(const CallSite& site, Fault fault) const {
    Report report;
    on_ranks(breaking(site, fault), [&](World& world) {
      const Report mine = verify_on(world, model_.model, batches_, options_);
      if (world.rank() == 0) report = mine;
    });
    return report;
  }

  /// The calls that carry floats, as the first and the last rank see them.
  std::vector<CallSite> sites() const {
    std::vector<CallSite> found;
    std::mutex mutex;
    const auto note = [&](const TappedCall& call) {
      const int rank = call.members[call.local_rank];
      const bool is_end = rank == 0 || rank == options_.engine.layout.ranks() - 1;
      const Tensors& carried = call.outputs.empty() ? call.inputs : call.outputs;
      if (!is_end || (!carried.empty() && !carried[0].is_floating_point())) return;
      const std::scoped_lock lock(mutex);
      if (std::ranges::none_of(found, [&](const CallSite& site) { return site.is(call); })) {
        found.push_back({call.group, call.op, call.index, rank});
      }
    };
    on_ranks(note, [&](World& world) { step(world); });
    return found;
  }

  using Snapshot = std::map<std::pair<Kind, std::string>, at::Tensor>;

  /// All ranks' tensors after one step, taken without the checker.
  std::vector<Snapshot> snapshots(const CallSite& site, Fault fault) const {
    std::vector<Snapshot> by_rank(options_.engine.layout.ranks());
    on_ranks(breaking(site, fault), [&](World& world) { by_rank[world.rank()] = step(world); });
    return by_rank;
  }

 private:
  static TappedWorld::Tap breaking(const CallSite& site, Fault fault) {
    return [=](const TappedCall& call) {
      if (fault != Fault::None && site.is(call)) inject(fault, call);
    };
  }

  void on_ranks(const TappedWorld::Tap& tap, const std::function<void(World&)>& body) const {
    launch(options_.engine.layout.ranks(), {}, [&](World& world) {
      TappedWorld tapped(world, tap);
      body(tapped);
      return std::string();
    });
  }

  Snapshot step(World& world) const {
    Engine engine(world, model_.model, options_.engine);
    Probe probe;
    Snapshot seen;
    seen[{Kind::Loss, "loss"}] = at::scalar_tensor(engine.core().run(batches_(1), true, &probe));
    seen[{Kind::GradNorm, "grad_norm"}] = at::scalar_tensor(engine.step().grad_norm);
    for (const LocalTensor& activation : probe.activations) {
      at::Tensor& all = seen[{Kind::Activation, activation.name}];
      all = all.defined() ? at::cat({all, activation.values}) : activation.values;
    }
    for (const ParameterPtr& parameter : engine.core().parameters) {
      seen[{Kind::Gradient, parameter->name}] = parameter->kept_gradient;
      seen[{Kind::Update, parameter->name}] = parameter->kept_value.detach();
    }
    return seen;
  }

  LanguageModel model_;
  VerifyOptions options_;
  Batches batches_ = random_batches(model_.vocabulary, 8, 5);
};

/// The first tensor, in the order of `order`, that the fault changed by more than `threshold`.
size_t first_change(const std::vector<Measurement>& order,
                    const std::vector<Experiment::Snapshot>& honest,
                    const std::vector<Experiment::Snapshot>& faulty, double threshold) {
  for (size_t i = 0; i < order.size(); ++i) {
    const std::pair key{order[i].kind, order[i].name};
    for (size_t rank = 0; order[i].step == 1 && rank < honest.size(); ++rank) {
      if (!honest[rank].contains(key)) continue;
      const at::Tensor& expected = honest[rank].at(key);
      if (!((faulty[rank].at(key) - expected).norm() <= threshold * expected.norm()).item<bool>()) {
        return i;
      }
    }
  }
  return order.size();
}

void expect_every_fault_found(const std::string& layout, const LanguageModel& model) {
  const Experiment experiment(layout, model, true);
  const Report clean = experiment.verdict({}, Fault::None);
  EXPECT_EQUAL_VERDICT(clean);
  const auto honest = experiment.snapshots({}, Fault::None);
  const auto& order = clean.measurements;
  const auto sites = experiment.sites();
  size_t caught = 0;
  for (const CallSite& site : sites) {
    for (const Fault fault : {Fault::Drop, Fault::Double}) {
      const auto faulty = experiment.snapshots(site, fault);
      const size_t touched = first_change(order, honest, faulty, 0);
      const size_t wrong = first_change(order, honest, faulty, 1e-5);
      // Softmax does not care by which maximum it shifts. That changes only the rounding, though
      // Adam then turns the key bias's gradient, which is nothing else, into another full step.
      if (wrong == order.size() ||
          (order[wrong].kind == Kind::Update && order[touched].kind != Kind::Update))
        continue;
      const Report report = experiment.verdict(site, fault);
      SCOPED_TRACE(fmt::format("{}: {} {} {} of {} at rank {}\n{}", layout,
                               fault == Fault::Drop ? "dropped" : "doubled", site.op, site.index,
                               site.group, site.rank, describe(report)));
      ASSERT_TRUE(report.verdict == Verdict::Diverged);
      const size_t root = std::ranges::find(report.measurements, false, &Measurement::passed) -
                          report.measurements.begin();
      EXPECT_GE(root, touched) << "the fault begins at " << order[touched].name;
      // Under ZeRO an update is judged twice: as the master's rows, and as the gathered weight.
      const bool is_same =
          order[root].kind == order[wrong].kind && order[root].name == order[wrong].name;
      EXPECT_TRUE(root < wrong || is_same) << "the fault is plain at " << order[wrong].name;
      EXPECT_EQ(report.findings[0].name, order[root].name);
      ++caught;
    }
  }
  EXPECT_GT(caught, sites.size() * 3 / 2) << layout;
  testing::Test::RecordProperty(layout, fmt::format("{} faults at {} calls", caught, sites.size()));
}

TEST(Faults, EveryOneIsFoundUnderDataPipelineAndTensorParallelism) {
  expect_every_fault_found("dp=2,pp=2,tp=2", tiny_model("gpt2"));
}

TEST(Faults, AreNamedWithTheirCauseAndRanks) {
  const Experiment experiment("dp=2,pp=2,tp=2", tiny_model("gpt2"));
  const auto root = [&](const CallSite& site, Fault fault) {
    return experiment.verdict(site, fault).findings.at(0);
  };

  const Finding attention = root({"tensor", "all_reduce", 1, 0}, Fault::Drop);
  EXPECT_EQ(attention.name, "h.0.attn");
  EXPECT_EQ(attention.step, 1);
  EXPECT_EQ(attention.ranks, (std::vector{0, 1}));

  const Finding norm = root({"data", "all_reduce", 0, 7}, Fault::Drop);
  EXPECT_EQ(norm.name, "ln_f.bias");
  EXPECT_TRUE(norm.kind == Kind::Gradient);

  const Finding loss = root({"world", "all_reduce", 0, 0}, Fault::Double);
  EXPECT_TRUE(loss.kind == Kind::Loss && loss.cause == Cause::Scaled);
  EXPECT_NEAR(loss.factor.value_or(0), 2, 1e-5);

  const Finding unreduced = Experiment("dp=2", tiny_model("gpt2"))
                                .verdict({"data", "all_reduce", 1, 0}, Fault::Drop)
                                .findings.at(0);
  EXPECT_EQ(name_of(unreduced.cause), "unreduced");
}

TEST(SlowFaults, EveryOneIsFoundInEachTensorMode) {
  for (const char* layout :
       {"tp=2,sp=1", "tp=4,mode=2d", "tp=8,mode=2.5d,depth=2", "tp=8,mode=3d"}) {
    expect_every_fault_found(layout, tiny_model("gpt2", 1));
  }
}

TEST(SlowFaults, EveryOneIsFoundWithInterleavingZeroAndExperts) {
  expect_every_fault_found("pp=2,tp=2,chunks=2,overlap=1,scatter=1", tiny_model("gpt2", 4));
  expect_every_fault_found("dp=4,zero=1,zero_group=2", tiny_model("llama", 1));
  expect_every_fault_found("dp=4,ep=2,zero=1", tiny_model("mixtral", 1));
}

TEST(SlowFaults, EveryOneIsFoundWithShardedLayersARingAndWeightPasses) {
  expect_every_fault_found("dp=4,zero=2,zero_group=2", tiny_model("llama", 1));
  expect_every_fault_found("dp=2,zero=3", tiny_model("llama", 1));
  expect_every_fault_found("cp=3,recompute=1", tiny_model("llama", 1));
  expect_every_fault_found("pp=2,tp=2,sp=1,schedule=zero_bubble", tiny_model("llama", 2));
}

}  // namespace
}  // namespace rankwise
