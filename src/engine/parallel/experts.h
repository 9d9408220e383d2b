#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/parallel/builder.h"
#include "engine/parallel/microbatch.h"

namespace rankwise {

/// Works on the stream rows that were routed to it, of which there may be none.
using Expert = std::function<at::Tensor(const at::Tensor& rows, Rank&, const RowCounts&)>;

/// Sends each token to its top few experts, wherever those are, and mixes their answers.
class MixtureOfExperts {
 public:
  struct Options {
    int64_t width = 0;
    int experts = 0;
    int per_token = 0;
    double init_std = 0.02;
  };

  /// `make_expert(index)` is called for the experts that this rank holds.
  MixtureOfExperts(Builder& builder, std::string router_name, const Options& options,
                   const std::function<Expert(int)>& make_expert);

  at::Tensor operator()(const at::Tensor& x, const Microbatch& microbatch) const;

 private:
  struct Routing {
    at::Tensor experts;  // [tokens, per_token]
    at::Tensor weights;  // the same
  };

  Routing route(const at::Tensor& x, const MicrobatchState& state) const;
  /// `arrived[source, expert]` counts the rows, which are in that order. The answers are too.
  at::Tensor run_experts(const at::Tensor& rows, const at::Tensor& arrived, Rank& rank) const;

  std::string name_;
  Options options_;
  ParameterPtr router_;
  std::vector<Expert> experts_;
};

}  // namespace rankwise
