#include "checker/diff/checkpoint_ties.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <tuple>
#include <vector>

#include "checker/diff/checkpoint_values.h"

namespace rankwise {
namespace {

constexpr std::string_view kHead = "lm_head.weight";

bool is_head(const std::string& name) {
  const std::string core = core_name(name);
  return core == kHead || core == "output_layer.weight";
}

bool is_embedding(const std::string& name) {
  const std::string core = core_name(name);
  return core == "wte.weight" || core == "embed_tokens.weight" ||
         core == "decoder.embed_tokens.weight" || core == "word_embeddings.weight" ||
         core == "embedding.word_embeddings.weight";
}

/// Whether `tie_word_embeddings` ties tensors of these names, in models such as T5 and BERT. Equal
/// values alone prove nothing: fresh biases and norms are all alike.
bool may_be_tied(const std::string& name, const std::string& tied_name) {
  constexpr std::string_view kBias = "decoder.bias";
  if (name.ends_with(kBias))
    return tied_name == name.substr(0, name.size() - kBias.size()) + "bias";
  constexpr std::array kEnds = {"shared.weight",   "embed_tokens.weight", "word_embeddings.weight",
                                "embed_in.weight", "embed_out.weight",    "lm_head.weight",
                                "decoder.weight",  "proj_out.weight"};
  const auto is_vocabulary = [&](const std::string& text) {
    return std::ranges::any_of(kEnds, [&](const char* end) { return text.ends_with(end); });
  };
  return is_vocabulary(name) && is_vocabulary(tied_name);
}

const LazyTensor* tensor_at(const CheckpointSource& source, const std::string& name) {
  return std::get_if<LazyTensor>(&source.contents.entries.at(name));
}

std::optional<std::string> find_tensor(const CheckpointSource& source,
                                       bool (*matches)(const std::string&)) {
  for (const auto& [name, entry] : source.contents.entries) {
    if (std::holds_alternative<LazyTensor>(entry) && matches(name)) return name;
  }
  return std::nullopt;
}

TensorDiff diff_within(const CheckpointSource& source, const std::string& name,
                       const std::string& other) {
  return diff_tensor(name, (*tensor_at(source, name))(), (*tensor_at(source, other))(), {});
}

bool is_copy(const CheckpointSource& source, const std::string& name, const std::string& other) {
  if (tensor_at(source, other) == nullptr) return false;
  const ShardedTensor a = (*tensor_at(source, name))();
  const ShardedTensor b = (*tensor_at(source, other))();
  return a.shape == b.shape && a.dtype == b.dtype && !diff_tensor(name, a, b, {}).finding;
}

/// Equal for tensors that are the same view of one storage.
using Identity = std::tuple<const std::byte*, DType, Shape, Shape>;

std::optional<Identity> identity_of(const CheckpointSource& source, const std::string& name) {
  const LazyTensor* lazy = tensor_at(source, name);
  if (lazy == nullptr) return std::nullopt;
  const ShardedTensor tensor = (*lazy)();
  if (tensor.pieces.empty() || element_count(tensor.shape) == 0) return std::nullopt;
  const TensorView& view = tensor.pieces[0].values;
  return Identity{view.data, view.dtype, tensor.shape, view.strides};
}

/// Finds, for names that `holder` has and `other` lacks, a paired name that they are tied to.
class TieFinder {
 public:
  TieFinder(const CheckpointSource& holder, const CheckpointSource& other,
            std::map<std::string, std::string> partners)
      : holder_(holder), other_(other), partners_(std::move(partners)) {
    if (!other.contents.drops_ties) return;
    for (const auto& [name, partner] : partners_) {
      if (const auto identity = identity_of(holder, name)) by_identity_[*identity] = partner;
    }
  }

  /// The name in `other` under which `name` is stored.
  std::optional<std::string> stand_in_for(const std::string& name) const {
    if (other_.ties_head == false || tensor_at(holder_, name) == nullptr) return std::nullopt;
    if (!by_identity_.empty()) {
      const auto identity = identity_of(holder_, name);
      if (identity && by_identity_.contains(*identity)) return by_identity_.at(*identity);
    }
    if (other_.ties_head == true) {
      for (const auto& [tied_name, partner] : partners_) {
        if (may_be_tied(name, tied_name) && is_copy(holder_, name, tied_name)) return partner;
      }
    }
    if (!is_head(name) && !is_embedding(name)) return std::nullopt;
    const auto tied_name = find_tensor(holder_, is_head(name) ? is_embedding : is_head);
    if (!tied_name || !partners_.contains(*tied_name)) return std::nullopt;
    const bool is_tied =
        other_.ties_head == true ||
        (holder_.ties_head != false && !diff_within(holder_, name, *tied_name).finding);
    return is_tied ? std::optional(partners_.at(*tied_name)) : std::nullopt;
  }

 private:
  const CheckpointSource& holder_;
  const CheckpointSource& other_;
  std::map<std::string, std::string> partners_;
  std::map<Identity, std::string> by_identity_;
};

}  // namespace

void pair_tied_names(const CheckpointSource& reference, const CheckpointSource& candidate,
                     PairedNames& pairing) {
  const auto resolve = [&](bool in_reference, std::vector<std::string>& unpaired) {
    if (unpaired.empty()) return;
    std::map<std::string, std::string> partners;
    for (const NamePair& pair : pairing.pairs) {
      partners.emplace(in_reference ? pair.reference : pair.candidate,
                       in_reference ? pair.candidate : pair.reference);
    }
    const TieFinder finder(in_reference ? reference : candidate,
                           in_reference ? candidate : reference, std::move(partners));
    std::erase_if(unpaired, [&](const std::string& name) {
      const auto stand_in = finder.stand_in_for(name);
      if (!stand_in) return false;
      pairing.pairs.push_back(in_reference ? NamePair{name, *stand_in}
                                           : NamePair{*stand_in, name, /*borrowed=*/true});
      pairing.notes.push_back(
          fmt::format("the {} has no {}: compared with its {}, as they are tied",
                      in_reference ? "candidate" : "reference", name, *stand_in));
      return true;
    });
  };
  resolve(true, pairing.only_reference);
  resolve(false, pairing.only_candidate);
}

std::optional<Finding> check_head_against_config(const CheckpointSource& source,
                                                 std::string_view side) {
  if (!source.ties_head) return std::nullopt;
  const auto head = find_tensor(source, is_head);
  const auto embedding = find_tensor(source, is_embedding);
  if (!embedding) return std::nullopt;
  if (!*source.ties_head && source.has_head && !head) {
    return Finding{
        .name = std::string(kHead),
        .error = std::numeric_limits<double>::infinity(),
        .cause = Cause::Missing,
        .detail = fmt::format("is not in the {}, whose config.json does not tie it", side)};
  }
  if (!*source.ties_head || !head) return std::nullopt;
  std::optional<Finding> finding = diff_within(source, *head, *embedding).finding;
  if (!finding) return std::nullopt;
  return Finding{.name = *head,
                 .error = finding->error,
                 .cause = Cause::ReplicasDiffer,
                 .detail = fmt::format("differs from {} in the {}, whose config.json ties the two",
                                       *embedding, side)};
}

}  // namespace rankwise
