// Prints the GFLOP/s of our matrix product on one thread, for each ROWS,INNER,COLUMNS,WAY. WAY says
// which factors are transposed in memory: nn, nt or tn.
// Usage: bench_product fp32|bf16 LEAVES SHAPE...
#include "engine/kernels/product.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <fmt/format.h>

#include <chrono>
#include <sstream>

#include "engine/train/tensor_memory.h"

namespace rankwise {
namespace {

double best_rate(const std::string& shape, at::ScalarType type, int64_t leaves) {
  int64_t rows = 0, inner = 0, columns = 0;
  char comma = 0;
  std::string way;
  std::istringstream(shape) >> rows >> comma >> inner >> comma >> columns >> comma >> way;
  const auto factor = [&](int64_t height, int64_t width, char order) {
    return order == 't' ? at::randn({width, height}, type).t() : at::randn({height, width}, type);
  };
  const Factors factors{factor(rows, inner, way.at(0)), factor(inner, columns, way.at(1))};
  using Clock = std::chrono::steady_clock;
  auto best = std::chrono::duration<double>::max();
  for (const auto end = Clock::now() + std::chrono::milliseconds(200); Clock::now() < end;) {
    const auto start = Clock::now();
    product({factors}, {leaves});
    best = std::min<decltype(best)>(best, Clock::now() - start);
  }
  return 2e-9 * static_cast<double>(rows * inner * columns) / best.count();
}

}  // namespace
}  // namespace rankwise

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv, argv + argc);
  rankwise::keep_tensor_memory();
  at::set_num_threads(1);
  const at::ScalarType type = words.at(1) == "bf16" ? at::kBFloat16 : at::kFloat;
  for (size_t i = 3; i < words.size(); ++i) {
    fmt::print("{}\n", rankwise::best_rate(words[i], type, std::stoi(words[2])));
  }
}
