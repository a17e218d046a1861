#ifndef KILN_BENCH_HARNESS_ATTENTION_ATTENTION_SHAPE_H_
#define KILN_BENCH_HARNESS_ATTENTION_ATTENTION_SHAPE_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kiln/bench/harness/product_type.h"
#include "kiln/ops/attention/attention.h"

namespace kiln::bench {

// Causal attention of one sequence, with Q and the output in f32.
struct AttentionShape {
  int64_t queries = 1;
  int64_t keys = 1;
  int64_t depth = 1;
  int64_t heads = 1;
  int64_t kv_heads = 1;
  bool interleaved = false;  // A token's heads lie side by side, as in llama.cpp.

  // Of Q and of the output.
  Layout QueryLayout() const;
  // In these three, the type is that of K and V.
  absl::Status Validate(const ProductType& type) const;
  Layout CacheLayout(const ProductType& type) const;
  static AttentionOptions OptionsFor(const ProductType& type);
  // As ParseAttentionShape reads it.
  std::string ToString() const;
};

// Reads QUERIESxKEYSxDEPTH-hHEADS, then kvHEADS if those are fewer, and i if they are interleaved:
// "1x4096x64-h32kv8i". No operand has so many bytes as to overflow.
absl::StatusOr<AttentionShape> ParseAttentionShape(absl::string_view text);

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_ATTENTION_ATTENTION_SHAPE_H_
