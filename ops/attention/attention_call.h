#ifndef KILN_OPS_ATTENTION_ATTENTION_CALL_H_
#define KILN_OPS_ATTENTION_ATTENTION_CALL_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "absl/status/statusor.h"
#include "kiln/ops/attention/attention.h"

namespace kiln {

inline constexpr int kMaxAttentionBatchAxes = kMaxRank - 3;

// A tensor of [..., heads, rows, elements], with strides in bytes that are zero where it
// broadcasts.
struct HeadTensor {
  const std::byte* data = nullptr;
  DType dtype = DType::kF32;
  WeightType blocks = WeightType::kAuto;  // If not kAuto, a row is ggml's blocks of this type.
  std::array<int64_t, kMaxAttentionBatchAxes> batch_bytes = {};
  int64_t head_bytes = 0;
  int64_t row_bytes = 0;
  int64_t element_bytes = 0;
  int64_t elements = 0;  // In a row. For blocks, its bytes.

  const std::byte* Row(int64_t head, int64_t row) const {
    return data + head * head_bytes + row * row_bytes;
  }
};

// A checked call.
struct AttentionCall {
  // With `query_only`, the data of the inputs and the output may be null.
  static absl::StatusOr<AttentionCall> Of(const AttentionInputs& inputs, const MutableView& output,
                                          const AttentionOptions& options, bool query_only);

  bool empty() const { return batch == 0 || heads == 0 || queries == 0 || value_depth == 0; }
  // Query heads for each key-value head.
  int64_t group() const { return heads / kv_heads; }
  // With key_rows, the row of K and V that holds this key.
  int32_t RowOfKey(int64_t key) const {
    int32_t row = 0;
    std::memcpy(&row, key_rows.data + key * key_rows.element_bytes, sizeof(row));
    return row;
  }
  // The same call, with its tensors moved to one entry of the batch.
  AttentionCall InBatch(int64_t index) const;

  HeadTensor q;
  HeadTensor k;
  HeadTensor v;
  HeadTensor mask;
  HeadTensor key_rows;
  HeadTensor output;
  bool has_mask = false;
  bool has_key_rows = false;
  std::array<int64_t, kMaxAttentionBatchAxes> batch_extents = {};
  int64_t batch = 1;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t cache_rows = 0;  // Of K and V.
  int64_t depth = 0;
  int64_t value_depth = 0;
  float query_factor = 1;  // The scale, over the soft cap if there is one.
  const AttentionOptions* options = nullptr;
};

// Checks all that does not depend on the inputs.
absl::Status CheckAttentionOptions(const AttentionOptions& options);

}  // namespace kiln

#endif  // KILN_OPS_ATTENTION_ATTENTION_CALL_H_
