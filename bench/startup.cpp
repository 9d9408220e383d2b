// bench_startup RANKS threads|gloo starts ranks, forms dp, pp and tp groups, reduces on each,
// exits.

#include <ATen/ATen.h>

#include "common/base/fail.h"
#include "rankwise/launch.h"

int main(int argc, char** argv) {
  using namespace rankwise;
  if (argc != 3) return 2;
  const int ranks = std::stoi(argv[1]);
  const auto transport = std::string_view(argv[2]) == "gloo" ? Transport::Gloo : Transport::Threads;
  launch(ranks, {.transport = transport}, [&](World& world) {
    const auto values = at::full({1024}, static_cast<float>(world.rank()));
    for (const auto& [name, size, stride] :
         {std::tuple{"dp", ranks / 4, 4}, {"pp", 2, 2}, {"tp", 2, 1}}) {
      const int first = world.rank() - world.rank() / stride % size * stride;
      std::vector<int> members(size);
      for (int i = 0; i < size; ++i) members[i] = first + i * stride;
      world.group(name, members).all_reduce(values);
    }
    if (values[0].item<int>() != ranks * (ranks - 1) / 2) fail("the sum is wrong");
    return std::string();
  });
}
