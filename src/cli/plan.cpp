#include <algorithm>
#include <map>

#include "cli/commands.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/layout/layer_actions.h"
#include "engine/layout/mesh.h"
#include "engine/layout/partition.h"
#include "engine/layout/rules.h"
#include "engine/layout/schedule.h"
#include "engine/parallel/builder.h"
#include "engine/train/footprint.h"
#include "engine/train/memory.h"
#include "engine/train/workload.h"

namespace rankwise::cli {
namespace {

constexpr size_t kMostLines = 16;
constexpr int kMostColumns = 120;

struct Plan {
  Mesh mesh;
  Orders orders = training_orders(mesh.layout);
  Timeline timeline = simulate(orders, mesh.layout);
  Parts parts;
  StepSize step;
  std::vector<RankMemory> memory;
  std::vector<Footprint> footprints;

  const Footprint& footprint_of(const RankMemory& rank) const {
    return footprints[mesh.pipeline.coordinate(static_cast<int>(&rank - memory.data()))];
  }
};

template <typename Items>
std::string joined(const Items& items, std::string_view between, const auto& write) {
  std::string text;
  for (const auto& item : items) {
    if (&item != &*items.begin()) text += between;
    text += write(item);
  }
  return text;
}

std::string json_list(const auto& items, const auto& write) {
  return "[" + joined(items, ",", write) + "]";
}

std::string json_table(const auto& rows, const auto& write) {
  return json_list(rows, [&](const auto& row) { return json_list(row, write); });
}

// Written directly: a tree of a large plan's million values would take longer than the plan.
void print_json(const Plan& plan) {
  const auto number = [](int value) { return std::to_string(value); };
  const auto groups = joined(plan.mesh.group_kinds(), ",", [&](const auto& kind) {
    return fmt::format(R"("{}":{})", kind.first, json_table(plan.mesh.groups(kind.second), number));
  });
  const auto parts =
      json_table(plan.parts, [](const Range& r) { return fmt::format("[{},{}]", r.begin, r.end); });
  const auto orders = json_table(plan.orders, [](const Action& a) {
    return fmt::format(R"(["{}",{},{}])", letter_of(a.pass), a.chunk, a.microbatch);
  });
  const auto memory = json_list(plan.memory, [&](const RankMemory& m) {
    return fmt::format(R"({{"parameter_bytes":{},"gradient_bytes":{},"optimizer_bytes":{},)"
                       R"("gathered_bytes":{},"activation_bytes":{},"sent_bytes":{}}})",
                       m.parameters, m.gradients, m.optimizer, m.gathered,
                       plan.footprint_of(m).activations, plan.footprint_of(m).sent);
  });
  fmt::print(R"({{"world":{},"groups":{{{}}},"parts":{},"orders":{},"bubble":{},"memory":{}}})"
             "\n",
             plan.mesh.world.size, groups, parts, orders, plan.timeline.bubble, memory);
}

/// The first few of `items`, and a mark for the rest.
std::string abridged(const auto& items, size_t most, const auto& write) {
  const std::span shown(items.data(), std::min(items.size(), most));
  return joined(shown, " ", write) + (items.size() > most ? " ..." : "");
}

void print_groups(const Mesh& mesh) {
  for (const auto& [name, axes] : mesh.group_kinds()) {
    const auto groups = mesh.groups(axes);
    const size_t size = groups.front().size();
    if (size == 1 || name == "1d") continue;
    const auto write = [](const std::vector<int>& ranks) {
      return "{" + abridged(ranks, 8, [](int rank) { return std::to_string(rank); }) + "}";
    };
    fmt::print("  {:<18} {:>5} of {:<5} {}\n", name, groups.size(), size,
               abridged(groups, std::max<size_t>(1, 16 / size), write));
  }
}

void print_rest(size_t count, std::string_view what) {
  if (count > kMostLines) {
    fmt::print("  ... and {} more {}; --json lists all\n", count - kMostLines, what);
  }
}

void print_stages(const Plan& plan) {
  for (size_t stage = 0; stage < std::min(plan.orders.size(), kMostLines); ++stage) {
    const auto write = [](const Range& r) {
      return r.size() == 1 ? std::to_string(r.begin) : fmt::format("{}-{}", r.begin, r.end - 1);
    };
    std::string layers;
    if (!plan.parts.empty()) {
      const std::vector<Range>& own = plan.parts[stage];
      const bool is_one = own.size() == 1 && own[0].size() == 1;
      layers = (is_one ? "layer " : "layers ") + abridged(own, 8, write) + ", ";
    }
    fmt::print("  {:<3} {}at most {} awaiting backward\n", stage, layers,
               plan.timeline.peak_activations[stage]);
  }
  print_rest(plan.orders.size(), "stages");
}

void print_timeline(const Plan& plan) {
  const Layout& layout = plan.mesh.layout;
  const auto label = [&](const Action& a) {
    const std::string chunk =
        layout.chunks > 1 ? std::string(1, static_cast<char>('a' + a.chunk % 26)) : "";
    return fmt::format("{}{}{}", letter_of(a.pass), a.microbatch, chunk);
  };
  // Where the labels do not fit, a pass is one letter for each unit of time.
  const int labelled =
      static_cast<int>(label({.microbatch = layout.microbatch_count() - 1}).size()) + 1;
  const int cell = plan.timeline.length * labelled <= kMostColumns ? labelled : 1;
  const size_t columns = std::min(plan.timeline.length * cell, kMostColumns);
  for (size_t stage = 0; stage < std::min(plan.orders.size(), kMostLines); ++stage) {
    std::string line(static_cast<size_t>(plan.timeline.length) * cell, ' ');
    for (size_t at = 0; at < line.size(); at += cell) line[at] = '.';
    for (size_t i = 0; i < plan.orders[stage].size(); ++i) {
      const Action& action = plan.orders[stage][i];
      const size_t width = duration_of(action.pass, layout) * cell;
      std::string text = cell == 1 ? std::string(width, label(action)[0]) : label(action);
      text.resize(cell == 1 ? width : width - 1, '-');
      line.replace(static_cast<size_t>(plan.timeline.starts[stage][i]) * cell, text.size(), text);
    }
    fmt::print("  {:<3} {}{}\n", stage, line.substr(0, columns),
               line.size() > columns ? " ..." : "");
  }
  print_rest(plan.orders.size(), "stages");
}

/// What a layer in the middle of a chunk does in each pass, if that is more than to compute.
void print_layer_actions(const Layout& layout) {
  if (zero_stage(layout) < 2 && !layout.recompute) return;
  static const std::map<Verb, const char*> words = {{Verb::Compute, "compute"},
                                                    {Verb::Gather, "gather the next layer"},
                                                    {Verb::Release, "free the weights"},
                                                    {Verb::Recompute, "recompute"},
                                                    {Verb::Reduce, "reduce-scatter"}};
  for (const Pass pass : {Pass::Forward, Pass::Backward, Pass::Weights}) {
    if (pass > weights_pass(layout)) break;
    auto actions = by_layer({{.pass = pass}}, layout, {.layer_counts = {3}});
    const int next = pass == Pass::Forward ? 2 : 0;
    std::erase_if(actions,
                  [&](const Action& a) { return a.layer != (a.verb == Verb::Gather ? next : 1); });
    fmt::print("  each layer in {}: {}\n", letter_of(pass),
               joined(actions, ", ", [](const Action& a) { return words.at(a.verb); }));
  }
}

void print_memory(const Plan& plan) {
  const auto& memory = plan.memory;
  const bool gathers = zero_stage(plan.mesh.layout) >= 2;
  std::vector<std::pair<std::string, std::vector<int>>> lines;
  std::map<std::string, size_t> line_of;
  const auto row = [&](const std::array<std::string, 6>& cells) {
    return fmt::format("{:>10} {:>10} {:>10}{} {:>12} {:>10}", cells[0], cells[1], cells[2],
                       gathers ? fmt::format(" {:>10}", cells[3]) : "", cells[4], cells[5]);
  };
  for (int rank = 0; rank < std::ssize(memory); ++rank) {
    const auto& [parameters, gradients, optimizer, gathered] = memory[rank];
    const auto& [activations, sent] = plan.footprint_of(memory[rank]);
    const auto sizes = row({human_bytes(parameters), human_bytes(gradients), human_bytes(optimizer),
                            human_bytes(gathered), human_bytes(activations), human_bytes(sent)});
    if (line_of.emplace(sizes, lines.size()).second) lines.push_back({sizes, {}});
    lines[line_of[sizes]].second.push_back(rank);
  }
  fmt::print("  {}  ranks\n",
             row({"parameters", "gradients", "optimizer", "gathered", "activations", "sent"}));
  for (const auto& [sizes, ranks] : std::span(lines).first(std::min(lines.size(), kMostLines))) {
    fmt::print("  {}  {}\n", sizes,
               abridged(ranks, 8, [](int rank) { return std::to_string(rank); }));
  }
  print_rest(lines.size(), "sizes");
}

void print_text(const Plan& plan) {
  const Palette palette(stdout);
  fmt::print("{} on {}\n", palette.bold(plan.mesh.layout.text()),
             counted(plan.mesh.world.size, "rank"));
  if (plan.mesh.world.size > 1) fmt::print("\n{}\n", palette.bold("groups"));
  print_groups(plan.mesh);
  fmt::print("\n{}\n", palette.bold("stages"));
  print_stages(plan);
  fmt::print("\n{}  bubble {:.1f}%, if backward takes twice as long as forward\n",
             palette.bold("schedule"), 100 * plan.timeline.bubble);
  print_timeline(plan);
  print_layer_actions(plan.mesh.layout);
  if (plan.memory.empty()) return;
  fmt::print("\n{}  for each rank, in a step of {} x {} tokens\n", palette.bold("memory"),
             plan.step.batch, plan.step.seq_len);
  print_memory(plan);
}

}  // namespace

int run_plan(const PlanArguments& arguments) {
  const Layout layout = Layout::parse(arguments.layout);
  std::optional<LanguageModel> model;
  if (!arguments.model.empty() || arguments.seq_len || arguments.batch) {
    model = open_architecture(arguments.model);
  }
  const Capacity capacity =
      model ? capacity_of(model->model) : Capacity{.layers = arguments.layers};
  check_layout(layout, capacity);

  Plan plan{.mesh = Mesh(layout)};
  if (capacity.layers) {
    plan.parts = partition_layers(*capacity.layers, layout,
                                  model ? model->model.costs : std::vector<double>());
  }
  Settings settings{.seq_len = arguments.seq_len, .dtype = arguments.dtype};
  settings.batch = arguments.batch.value_or(settings.batch);
  const at::ScalarType dtype = settings.engine_options(layout).dtype;
  if (model) {
    plan.step = {settings.batch, sequence_length(settings, *model), dtype};
    plan.memory = memory_by_rank(model->model, layout, dtype);
    plan.footprints = footprint_by_stage(*model, layout, plan.step);
  }
  arguments.json ? print_json(plan) : print_text(plan);
  return kDone;
}

}  // namespace rankwise::cli
