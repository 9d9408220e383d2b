#pragma once

#include <cstdint>

namespace rankwise::simd {

/// One head's features of one sequence, inside a wider matrix.
struct Rows {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
};

/// Causal attention of one head on one sequence.
struct AttentionHead {
  int64_t length;
  int64_t width;
  float scale;
  Rows query, key, value;
  /// For each query, the first key that it sees.
  const int64_t* first_seen;
  /// The softmax, a square of the padded length, which `attend` writes for `attend_backward`. If
  /// null, that computes it again.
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
