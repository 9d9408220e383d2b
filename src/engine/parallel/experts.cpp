#include "engine/parallel/experts.h"

#include "common/sharding/shares.h"
#include "engine/kernels/differentiable.h"
#include "engine/kernels/precision.h"
#include "engine/parallel/stream_ops.h"

namespace rankwise {
namespace {

Shape counts_of(const at::Tensor& counts) {
  const auto dense = counts.cpu().contiguous();
  return {dense.data_ptr<int64_t>(), dense.data_ptr<int64_t>() + dense.numel()};
}

at::Tensor exchange(const at::Tensor& rows, const Group& group, const Shape& sent,
                    const Shape& received) {
  if (group.size() == 1) return rows;
  return conjugates(
      rows, [&](const at::Tensor& x) { return group.all_to_all(x, sent, received); },
      [=](const at::Tensor& gradient) { return group.all_to_all(gradient, received, sent); });
}

/// How each local expert's rows lie along the exchange axes, given how many are here.
std::vector<RowCounts> row_counts_of(const at::Tensor& loads, Rank& rank) {
  const Mesh& mesh = rank.mesh();
  std::vector<RowCounts> counts(loads.size(0));
  if (mesh.uses_summa() || !mesh.stream.splits_tokens_along(mesh.stream.exchange)) return counts;
  const auto all = rank.group(mesh.stream.exchange).all_gather(loads.unsqueeze(0));
  for (int64_t e = 0; e < loads.size(0); ++e) {
    counts[e].stream = counts_of(all.select(1, e));
    if (mesh.inner.splits_tokens_along(mesh.inner.exchange)) {
      counts[e].inner =
          share_sizes(all.select(1, e).sum().item<int64_t>(), mesh.inner.exchange.size);
    }
  }
  return counts;
}

}  // namespace

MixtureOfExperts::MixtureOfExperts(Builder& builder, std::string router_name,
                                   const Options& options,
                                   const std::function<Expert(int)>& make_expert)
    : name_(std::move(router_name)),
      options_(options),
      router_(builder.declare_on_stream(name_ + ".weight", {options.experts, options.width},
                                        {.std = options.init_std})) {
  const Axis axis = builder.mesh().expert;
  const Range mine = share(options.experts, axis.size, axis.coordinate(builder.rank()));
  builder.as_expert([&] {
    for (int64_t e = mine.begin; e < mine.end; ++e) {
      experts_.push_back(make_expert(static_cast<int>(e)));
    }
  });
}

MixtureOfExperts::Routing MixtureOfExperts::route(const at::Tensor& x,
                                                  const MicrobatchState& state) const {
  const auto logits =
      sum_over_features(at::linear(widened(x), widened(router_->value)), state.rank);
  const Side whole_rows{.tokens = state.mesh().stream.tokens,
                        .cuts_sequences = state.mesh().stream.cuts_sequences};
  const auto own = std::get<1>(logits.detach().topk(options_.per_token, 1));
  // A tie may flip the choice, but not the logits that it picks: judging those judges the choice.
  state.observe(name_, whole_rows, logits);
  state.observe(name_ + ".top", whole_rows, logits.detach().gather(1, own));
  const auto chosen = state.choose(name_, whole_rows, own);
  return {chosen, logits.gather(1, chosen).softmax(1)};
}

at::Tensor MixtureOfExperts::run_experts(const at::Tensor& rows, const at::Tensor& arrived,
                                         Rank& rank) const {
  const auto expert_of_run =
      at::arange(arrived.size(1), arrived.options()).repeat({arrived.size(0)});
  const auto by_expert = expert_of_run.repeat_interleave(arrived.flatten()).argsort(true, 0);
  const auto loads = arrived.sum(0);
  const auto counts = row_counts_of(loads, rank);
  // An expert without rows runs all the same: its peers are waiting in its collectives.
  Tensors parts = rows.index_select(0, by_expert).split(counts_of(loads));
  for (size_t e = 0; e < experts_.size(); ++e) parts[e] = experts_[e](parts[e], rank, counts[e]);
  return at::cat(parts).index_select(0, by_expert.argsort());
}

at::Tensor MixtureOfExperts::operator()(const at::Tensor& x, const Microbatch& microbatch) const {
  Rank& rank = microbatch.state().rank;
  const Group& group = rank.group(rank.mesh().expert);
  const Routing routing = route(x, microbatch.state());

  const auto requests = routing.experts.flatten();
  const auto by_expert = requests.argsort(true, 0);
  const auto leaving = at::bincount(requests, {}, options_.experts).view({group.size(), -1});
  const auto arriving = group.all_to_all(leaving);
  const Shape sent = counts_of(leaving.sum(1));
  const Shape received = counts_of(arriving.sum(1));

  const auto by_request = by_expert.argsort();
  const Shape per_token = {x.size(0), options_.per_token, x.size(1)};
  // Autograd's own adjoint would add a token's rows atomically on a GPU, and so in any order.
  const auto rows = conjugates(
      x,
      [&](const at::Tensor& all) {
        return all.index_select(0, by_expert.div(options_.per_token, "floor"));
      },
      [=](const at::Tensor& gradient) {
        return gradient.index_select(0, by_request).view(per_token).sum(1);
      });
  const auto answers = run_experts(exchange(rows, group, sent, received), arriving, rank);
  const auto returned = exchange(answers, group, received, sent).index_select(0, by_request);
  const auto by_token = widened(returned).view(per_token);
  return (by_token * routing.weights.unsqueeze(2)).sum(1).to(x.scalar_type());
}

}  // namespace rankwise
