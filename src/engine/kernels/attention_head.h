#pragma once

#include <cstdint>

namespace rankwise::simd {

/// One head's features of one sequence, inside a wider matrix.
struct Rows {
  float* data;
  int64_t stride;
};

/// Causal attention of one head on one sequence.
struct AttentionHead {
  int64_t length;
  int64_t width;
  float scale;
  Rows query, key, value;
  /// The softmax, a square of the padded length. `attend` writes it for `attend_backward`.
  float* weights;
  /// Null, or for [length, length] whether dropout keeps the weight.
  const bool* kept;
  float kept_scale;
  /// If not, backward adds to the gradients of key and value.
  bool is_first_of_key;
};

/// `count`, rounded up to whole tiles.
int64_t padded_for_attention(int64_t count);

void attend(const AttentionHead& head, Rows output);
void attend_backward(const AttentionHead& head, Rows d_output, Rows d_query, Rows d_key,
                     Rows d_value);

}  // namespace rankwise::simd
