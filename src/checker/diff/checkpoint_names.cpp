#include "checker/diff/checkpoint_names.h"

#include <algorithm>
#include <array>
#include <functional>
#include <iterator>
#include <map>
#include <utility>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/frameworks/training_state.h"
#include "common/weights/names.h"

namespace rankwise {
namespace {

using Names = std::vector<std::string>;
using Key = std::function<std::string(const std::string&)>;

std::map<std::string, Names> grouped(const Names& names, const Key& key) {
  std::map<std::string, Names> groups;
  for (const std::string& name : names) groups[key(name)].push_back(name);
  return groups;
}

/// Pairs the unpaired names whose keys are equal, unless a key is ambiguous.
void pair_by(PairedNames& pairing, const Key& reference_key, const Key& candidate_key) {
  const auto references = grouped(std::exchange(pairing.only_reference, {}), reference_key);
  auto candidates = grouped(std::exchange(pairing.only_candidate, {}), candidate_key);
  for (const auto& [key, names] : references) {
    const auto partners = candidates.find(key);
    if (names.size() == 1 && partners != candidates.end() && partners->second.size() == 1) {
      pairing.pairs.push_back({names[0], partners->second[0]});
      candidates.erase(partners);
    } else {
      std::ranges::copy(names, std::back_inserter(pairing.only_reference));
    }
  }
  for (const auto& [key, names] : candidates) {
    std::ranges::copy(names, std::back_inserter(pairing.only_candidate));
  }
}

void require_distinct(const Names& names, const Key& renamed) {
  for (const auto& [name, originals] : grouped(names, renamed)) {
    if (originals.size() == 1) continue;
    fail(R"(--rename turns both "{}" and "{}" into "{}": narrow it, or --ignore one)",
         printable(originals[0]), printable(originals[1]), printable(name));
  }
}

/// PEFT saves an adapter without its name, and Megatron a norm as if fused with the next layer.
constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kSpellings = {{
    {".modules_to_save.default.", "."},
    {".lora_magnitude_vector.default.weight.", ".lora_magnitude_vector."},
    {".default.", "."},
    {".self_attention.linear_qkv.layer_norm_", ".input_layernorm."},
    {".mlp.linear_fc1.layer_norm_", ".pre_mlp_layernorm."},
}};

std::string core_weight_name(std::string name) {
  for (const std::string_view nest : {"state_dict.", "model_state_dict.", "base_model."}) {
    if (name.starts_with(nest)) name.erase(0, nest.size());
  }
  name = base_model_name(name) + ".";
  for (const auto& [spelling, usual] : kSpellings) {
    if (const size_t at = name.find(spelling); at != std::string::npos)
      name.replace(at, spelling.size(), usual);
  }
  name.pop_back();
  return name;
}

}  // namespace

std::string core_name(const std::string& name) {
  std::string bare = without_wrappers(name);
  if (bare.starts_with("optim.")) bare.replace(0, bare.find('.'), "optimizer");
  // torch.distributed.checkpoint names the weight first, and then the key of its state.
  constexpr std::string_view kState = "optimizer.state.";
  if (const size_t dot = bare.rfind('.'); bare.starts_with(kState) && dot > kState.size()) {
    bare =
        optimizer_state_name(bare.substr(dot + 1), bare.substr(kState.size(), dot - kState.size()));
  }
  const size_t weight = bare.starts_with("optimizer.") ? bare.find('.', bare.find('.') + 1) + 1 : 0;
  return bare.substr(0, weight) + core_weight_name(bare.substr(weight));
}

PairedNames pair_names(Names reference, Names candidate, const NameRules& rules) {
  const Key as_stored = [](const std::string& name) { return name; };
  const Key renamed = [&](const std::string& name) { return rules.renamed(name); };
  const Key unwrapped = [&](const std::string& name) { return without_wrappers(renamed(name)); };
  const Key core = [&](const std::string& name) { return core_name(renamed(name)); };
  const auto is_ignored = [&](const std::string& name) {
    return rules.ignores(name) || rules.ignores(renamed(name)) || rules.ignores(unwrapped(name));
  };

  Names all = reference;
  all.insert(all.end(), candidate.begin(), candidate.end());
  PairedNames pairing{{}, std::move(reference), std::move(candidate), rules.idle_rules(all)};
  Names kept = pairing.only_candidate;
  std::erase_if(kept, is_ignored);
  require_distinct(kept, renamed);

  // A rule may have been written for either side's names; the candidate's are tried first.
  pair_by(pairing, as_stored, renamed);
  pair_by(pairing, renamed, renamed);
  pair_by(pairing, renamed, as_stored);
  const size_t exact = pairing.pairs.size();
  pair_by(pairing, unwrapped, unwrapped);
  pair_by(pairing, core, core);
  if (pairing.pairs.size() > exact) {
    const NamePair& example = pairing.pairs[exact];
    pairing.notes.push_back(fmt::format("matched {} without their prefixes, such as {} with {}",
                                        counted(std::ssize(pairing.pairs) - exact, "name"),
                                        example.reference, example.candidate));
  }

  size_t ignored = std::erase_if(pairing.pairs, [&](const NamePair& pair) {
    return is_ignored(pair.reference) || is_ignored(pair.candidate);
  });
  ignored += std::erase_if(pairing.only_reference, is_ignored);
  ignored += std::erase_if(pairing.only_candidate, is_ignored);
  if (ignored > 0) pairing.notes.push_back(fmt::format("ignored {}", counted(ignored, "name")));
  std::ranges::sort(pairing.pairs, {}, &NamePair::reference);
  return pairing;
}

}  // namespace rankwise
