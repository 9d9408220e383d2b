#include "engine/kernels/simd/gemm_plan.h"

#include <algorithm>
#include <utility>

#include "common/sharding/shares.h"

namespace rankwise::simd {
namespace {

class Planner {
 public:
  Planner(const Gemm& gemm, int64_t elements_per_word, int64_t grain, std::vector<Slab>& slabs)
      : gemm_(gemm), per_word_(elements_per_word), grain_(grain), slabs_(slabs) {}

  void add_tree(int64_t first, int64_t count) {
    if (count <= 1) return add_leaf(first);
    add_tree(first, (count + 1) / 2);
    add_tree(first + (count + 1) / 2, count / 2);
    ++slabs_.back().chains.back().merges;
  }

 private:
  /// Its chains are added one after another.
  void add_leaf(int64_t leaf) {
    int merges = 0;
    for (const GemmTerm& term : gemm_.terms) {
      const int64_t length = term.inner / term.blocks;
      const Range own = halved_share(length, gemm_.leaves, leaf, term.unit);
      for (int64_t block = 0; block < term.inner; block += length) {
        for (int64_t begin = own.begin; begin < own.end;) {
          if (words_ == kSlabWords) end_chain(std::exchange(merges, 1));
          const int64_t elements = std::min(own.end - begin, (kSlabWords - words_) * per_word_);
          const int64_t words = ((elements - 1) / (per_word_ * grain_) + 1) * grain_;
          pieces_.push_back({&term, block + begin, elements, words_, words});
          words_ += words;
          begin += elements;
        }
      }
    }
    end_chain(merges);
  }

  void end_chain(int merges) {
    if (slabs_.back().words + words_ > kSlabWords) {
      slabs_.push_back({.start = slabs_.back().start + slabs_.back().words});
    }
    Slab& slab = slabs_.back();
    for (InnerPiece piece : std::exchange(pieces_, {})) {
      piece.offset += slab.words;
      slab.pieces.push_back(piece);
    }
    slab.chains.push_back({.offset = slab.words, .words = words_, .merges = merges});
    slab.words += std::exchange(words_, 0);
  }

  const Gemm& gemm_;
  int64_t per_word_, grain_;
  std::vector<Slab>& slabs_;
  /// Of the chain that is being made.
  std::vector<InnerPiece> pieces_;
  int64_t words_ = 0;
};

}  // namespace

GemmPlan::GemmPlan(const Gemm& gemm, int64_t elements_per_word, int64_t grain) : slabs(1) {
  Planner(gemm, elements_per_word, grain, slabs).add_tree(0, gemm.leaves);
  int height = 0;
  for (Slab& slab : slabs) {
    levels = std::max(levels, height);
    std::vector<Chain*> made_here;
    for (Chain& chain : slab.chains) {
      for (; chain.local_merges < chain.merges && !made_here.empty(); ++chain.local_merges) {
        made_here.back()->is_local = true;
        made_here.pop_back();
      }
      made_here.push_back(&chain);
      chain.level = height - chain.merges;
      height = chain.level + 1;
    }
  }
}

}  // namespace rankwise::simd
