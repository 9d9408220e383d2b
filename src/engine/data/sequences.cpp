#include "engine/data/sequences.h"

#include <algorithm>

namespace rankwise {

int64_t TokenStream::count() const { return std::max<int64_t>(token_count() - 1, 0) / seq_len_; }

int64_t TokenStream::token_count() const {
  return std::visit([](const auto& tokens) { return static_cast<int64_t>(tokens.size()); },
                    tokens_);
}

void TokenStream::read(int64_t index, const Sequence& sequence) const {
  read_ids(index * seq_len_, sequence.tokens);
  std::ranges::copy(sequence.tokens.subspan(1), sequence.labels.begin());
  read_ids((index + 1) * seq_len_, sequence.labels.last(1));
}

void TokenStream::read_ids(int64_t offset, std::span<int64_t> ids) const {
  if (const auto* file = std::get_if<TokenFile>(&tokens_)) return file->read(offset, ids);
  const auto bytes = std::string_view(std::get<std::string>(tokens_)).substr(offset, ids.size());
  std::ranges::transform(bytes, ids.begin(), [](unsigned char byte) { return byte; });
}

}  // namespace rankwise
