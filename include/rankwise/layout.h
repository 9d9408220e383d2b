#pragma once

#include <string>
#include <string_view>

namespace rankwise {

enum class TensorMode { OneD, TwoD, TwoAndHalfD, ThreeD };
enum class Schedule { OneFOneB, GPipe, ZeroBubble };

/// How a job's work is dealt to its ranks. Each field is a key of the layout string.
struct Layout {
  int dp = 1;
  int pp = 1;
  int tp = 1;
  int ep = 1;
  TensorMode mode = TensorMode::OneD;
  int depth = 1;
  bool sp = false;
  /// 0 means `pp`.
  int microbatches = 0;
  int chunks = 1;
  Schedule schedule = Schedule::OneFOneB;
  bool overlap = false;
  bool scatter = false;
  bool balance = false;
  /// ZeRO's stage: 1 shards the optimizer's state, 2 the gradients too, and 3 the weights too.
  int zero = 0;
  /// 0 means `dp`.
  int zero_group = 0;
  int cp = 1;
  bool recompute = false;

  /// Reads "dp=2,pp=2,tp=4,mode=2d".
  static Layout parse(std::string_view text);
  /// The string of the keys that differ from their defaults.
  std::string text() const;

  int ranks() const { return dp * cp * pp * tp; }
  int microbatch_count() const { return microbatches > 0 ? microbatches : pp; }
  int zero_size() const { return zero == 0 ? 1 : (zero_group > 0 ? zero_group : dp) * cp; }

  bool operator==(const Layout&) const = default;
};

}  // namespace rankwise
