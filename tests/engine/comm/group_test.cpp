#include <limits>

#include "engine/comm/ranks.h"

namespace rankwise {
namespace {

class Collectives : public OnEachTransport {
 protected:
  static void on_group_sizes(const std::function<void(const Group&)>& body) {
    for (const int ranks : {1, 2, 3}) {
      EXPECT_EQ(run(ranks, [&](World& world) { body(world.everyone()); }), "no error") << ranks;
    }
  }
};
ON_EACH_TRANSPORT(Collectives);

/// A strided matrix of small integers that differs from rank to rank.
at::Tensor matrix_of(int rank, int64_t rows, int64_t columns = 3) {
  const auto values = (at::arange(rows * columns * 2) * (rank + 2) + rank).remainder(17);
  return values.to(at::kFloat).view({columns * 2, rows}).slice(0, 0, columns * 2, 2).t();
}

at::Tensor stacked(const Group& group, int64_t rows) {
  std::vector<at::Tensor> all(group.size());
  for (int rank = 0; rank < group.size(); ++rank) all[rank] = matrix_of(rank, rows);
  return at::stack(all);
}

TEST_P(Collectives, ReduceEmptySmallAndLargeStridedTensors) {
  on_group_sizes([](const Group& group) {
    for (const int64_t rows : {0, 5, 100'003}) {
      const auto all = stacked(group, rows);
      const auto reduced = [&](Reduction op) {
        auto tensor = matrix_of(group.rank(), rows);
        group.all_reduce(tensor, op);
        return tensor;
      };
      require_equal(reduced(Reduction::Sum), all.sum(0));
      require_equal(reduced(Reduction::Max), all.amax(0));
      require_equal(reduced(Reduction::Min), all.amin(0));

      const int root = group.size() - 1;
      const auto tensor = matrix_of(group.rank(), rows);
      group.reduce(tensor, root);
      if (group.rank() == root) require_equal(tensor, all.sum(0));
      group.broadcast(tensor, root);
      require_equal(tensor, all.sum(0));
    }
    group.barrier();
  });
}

TEST_P(Collectives, LeaveTheGapsOfAStridedTensorAlone) {
  on_group_sizes([](const Group& group) {
    const auto whole = at::ones({4, 2}, at::kLong);
    group.all_reduce(whole.select(1, 0));
    require_equal(whole.select(1, 0), at::full({4}, group.size(), at::kLong));
    require_equal(whole.select(1, 1), at::ones({4}, at::kLong));
  });
}

TEST_P(Collectives, RoundASumOfNarrowFloatsOnce) {
  const auto body = [](World& world) {
    for (const auto& [type, big] : {std::pair{at::kBFloat16, 256}, {at::kHalf, 2048}}) {
      const auto terms = at::eye(3).mul(big - 1).add(1).to(type)[world.rank()];
      const Group group = world.everyone();
      require_equal(group.reduce_scatter(terms), at::full({1}, big + 2, type));
      group.all_reduce(terms);
      require_equal(terms, at::full({3}, big + 2, type));
    }
  };
  EXPECT_EQ(run(3, body), "no error");
}

TEST_P(Collectives, GatherAndScatterEqualUnevenAndEmptyShares) {
  on_group_sizes([](const Group& group) {
    using Rows = std::vector<int64_t>;
    for (Rows rows : {Rows{2, 2, 2}, Rows{50'000, 0, 1}, Rows{0, 0, 0}}) {
      rows.resize(group.size());
      const Rows given = rows.back() == 2 ? Rows() : rows;
      std::vector<at::Tensor> parts(group.size());
      for (int rank = 0; rank < group.size(); ++rank) parts[rank] = matrix_of(rank, rows[rank]);
      const auto whole = at::cat(parts);
      require_equal(group.all_gather(parts[group.rank()], given), whole);
      require_equal(group.reduce_scatter(matrix_of(group.rank(), whole.size(0)), given),
                    stacked(group, whole.size(0)).sum(0).split_with_sizes(rows)[group.rank()]);
    }
  });
}

TEST_P(Collectives, AllToAllDeliversUnevenAndEmptyPieces) {
  on_group_sizes([](const Group& group) {
    const auto piece = [](int from, int to) {
      return matrix_of(from * 5 + to, (from + 2 * to) % 4);
    };
    std::vector<at::Tensor> sent, received;
    std::vector<int64_t> send_rows, receive_rows;
    for (int peer = 0; peer < group.size(); ++peer) {
      send_rows.push_back(sent.emplace_back(piece(group.rank(), peer)).size(0));
      receive_rows.push_back(received.emplace_back(piece(peer, group.rank())).size(0));
    }
    require_equal(group.all_to_all(at::cat(sent), send_rows, receive_rows), at::cat(received));
    require_equal(group.all_to_all(matrix_of(group.rank(), group.size())),
                  stacked(group, group.size()).select(1, group.rank()));
  });
}

TEST_P(Collectives, GatherAndScatterThroughARoot) {
  on_group_sizes([](const Group& group) {
    const int root = group.size() / 2;
    const auto parts = group.gather(matrix_of(group.rank(), 4), root);
    require(parts.empty() == (group.rank() != root));
    if (group.rank() == root) require_equal(at::stack(parts), stacked(group, 4));
    const auto mine = matrix_of(9, 4);
    group.scatter(mine, parts, root);
    require_equal(mine, matrix_of(group.rank(), 4));
  });
}

TEST_P(Collectives, MessagesArePairedByTagAndOrder) {
  const auto body = [](World& world) {
    const Group group = world.group("reversed", {1, 0});
    require(group.rank() == 1 - world.rank());
    if (group.rank() == 0) {
      std::array sends = {group.start_send(matrix_of(1, 4), 1, 7),
                          group.start_send(matrix_of(2, 4), 1, 7),
                          group.start_send(matrix_of(3, 0), 1, 8)};
      for (auto& send : sends) send.wait();
      return;
    }
    group.recv(matrix_of(0, 0), 0, 8);
    for (const int expected : {1, 2}) {
      const auto tensor = matrix_of(0, 4);
      group.recv(tensor, 0, 7);
      require_equal(tensor, matrix_of(expected, 4));
    }
  };
  EXPECT_EQ(run(2, body), "no error");
}

TEST_P(Collectives, AReductionCompletesWhileAPeerWaitsForSomethingElse) {
  const auto body = [](World& world) {
    const Group group = world.everyone();
    const auto big = at::ones({1 << 20});
    Pending sum = group.start_all_reduce(big);
    if (world.rank() == 0) group.recv(at::empty({1}), 1);
    sum.wait();
    sum.wait();
    if (world.rank() == 1) group.send(at::empty({1}), 0);
    require_equal(big, at::full({1 << 20}, 2.0F));
  };
  EXPECT_EQ(run(2, body), "no error");
}

TEST(ThreadCollectives, SumInHalvesAndKeepNaN) {
  const auto terms = at::randn({5, 70'001});
  const auto expected = ((terms[0] + terms[1]) + terms[2]) + (terms[3] + terms[4]);
  const auto body = [&](World& world) {
    const Group group = world.everyone();
    const auto mine = terms[world.rank()].clone();
    group.all_reduce(mine);
    require_equal(mine, expected);
    const auto odd = at::full({1}, world.rank() == 2 ? std::numeric_limits<float>::quiet_NaN() : 1);
    group.all_reduce(odd, Reduction::Max);
    require(odd.isnan().item<bool>());
  };
  EXPECT_EQ(run_ranks(5, {}, body), "no error");
}

TEST(GroupArguments, AreRefusedWithTheRule) {
  const auto refusal = [](const std::function<void(const Group&)>& call) {
    return run_ranks(2, {}, [&](World& world) { call(world.everyone()); });
  };
  const auto three = at::ones({3});
  EXPECT_CONTAINS(refusal([&](auto& g) { g.broadcast(three, 2); }), "root 2 is not in group world");
  EXPECT_CONTAINS(refusal([&](auto& g) { g.reduce_scatter(three); }), "cannot deal 3 rows");
  EXPECT_CONTAINS(refusal([&](auto& g) { g.all_gather(three, {1, 1}); }), "but it has 3");
  EXPECT_CONTAINS(refusal([&](auto& g) { g.all_gather(three[0]); }), "scalar");
  EXPECT_CONTAINS(refusal([&](auto& g) { g.send(three, g.rank()); }), "with itself");
  EXPECT_CONTAINS(refusal([&](auto& g) { g.all_reduce(three.to(at::kShort)); }), "type Short");
  EXPECT_CONTAINS(run_ranks(2, {}, [](World& world) { world.group("g", {0, 0}); }), "[0, 0]");
}

}  // namespace
}  // namespace rankwise
