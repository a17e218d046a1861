#ifndef KILN_OPS_ATTENTION_ATTENTION_H_
#define KILN_OPS_ATTENTION_ATTENTION_H_

// output = softmax(scale * Q K^T + mask) V, for each head.
//
// A query's output depends only on that query and on the sequence of its unmasked keys and values.
// Other queries, threads, the ISA and masked keys change no bit, even if those keys hold NaNs. A
// query with no keys gives zeros.

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kiln/core/base/api.h"
#include "kiln/core/format/weight_format.h"
#include "kiln/ops/gemm/description.h"
#include "kiln/ops/runtime/context.h"
#include "kiln/ops/runtime/resources.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

// Each is f32, f16 or bf16, with any strides, so that an engine's cache is read where it lies. The
// batch axes broadcast against those of the output, which is [..., heads, queries, value depth].
// Query head h reads key-value head h / (heads / key-value heads).
struct AttentionInputs {
  TensorView q;  // [..., heads, queries, depth]
  TensorView k;  // [..., key-value heads, keys, depth]
  TensorView v;  // [..., key-value heads, keys, value depth]
  // Broadcasts to [..., heads, queries, keys]. Floats are added to the scores, and minus infinity
  // or the type's lowest finite value masks a key. Among 8-bit integers, zero does.
  TensorView mask = {};
  // For a cache that is paged, or shared by sequences: i32, [..., keys]. Key i is then this row of
  // K and of V, which may have any number of rows. A negative entry masks the key.
  TensorView key_rows = {};
};

struct AttentionOptions {
  std::optional<float> scale = std::nullopt;  // By default 1 / sqrt(depth).

  // For these, the last query has the position of the last key. They add to the mask.
  bool causal = false;  // Masks the keys after the query.
  int64_t window = 0;   // If positive, masks the keys that are this far from it, or farther.

  // If positive, a score s becomes soft_cap * tanh(s / soft_cap), before the mask.
  float soft_cap = 0;
  // A float for each query head. A head's slope multiplies a mask of floats, which then holds minus
  // the distances, as llama.cpp's does. Without one, it multiplies minus the distance in positions.
  TensorView alibi_slopes = {};
  // A float for each query head: the score of one more key, whose value is zero.
  TensorView sinks = {};

  // kQ8_0 or kQ4_0 if K, or V, holds ggml's blocks. It is then u8, with each row's bytes along its
  // last axis.
  WeightType k_type = WeightType::kAuto;
  WeightType v_type = WeightType::kAuto;
};

// The output may share no element with an input.
KILN_API absl::Status Attention(const Context& context, const AttentionInputs& inputs,
                                const MutableView& output, const AttentionOptions& options = {},
                                const Resources& resources = {});

// In these two, the data of the inputs and the output may be null.

// The least Resources::scratch for that call or, with `shares`, for any one of its shares. It has
// the scores of at most 256 queries for each thread, and never more than 16 MiB of those.
KILN_API absl::StatusOr<int64_t> AttentionScratchBytes(const Context& context,
                                                       const AttentionInputs& inputs,
                                                       const MutableView& output,
                                                       const AttentionOptions& options = {},
                                                       int shares = 0);
// How that call would run.
KILN_API absl::StatusOr<Description> DescribeAttention(const Context& context,
                                                       const AttentionInputs& inputs,
                                                       const MutableView& output,
                                                       const AttentionOptions& options = {});

// A layer's options, ready for any number of queries and keys. Immutable, cheap to copy, and safe
// to run from many threads at once.
class AttentionPlan {
 public:
  KILN_API absl::Status Run(const AttentionInputs& inputs, const MutableView& output,
                            const Resources& resources = {}) const;
  // These three are as for MatMulPlan. The data of the views may be null.
  KILN_API absl::StatusOr<int64_t> ScratchBytes(const AttentionInputs& inputs,
                                                const MutableView& output, int shares = 0) const;
  KILN_API absl::Status WarmUp(const AttentionInputs& inputs, const MutableView& output,
                               const Resources& resources = {}) const;
  KILN_API absl::StatusOr<Description> Describe(const AttentionInputs& inputs,
                                                const MutableView& output) const;

 private:
  struct State;
  friend absl::StatusOr<AttentionPlan> PlanAttention(const Context&, const AttentionOptions&);
  explicit AttentionPlan(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

// The plan shares the context, and copies the slopes and the sinks.
KILN_API absl::StatusOr<AttentionPlan> PlanAttention(const Context& context,
                                                     const AttentionOptions& options = {});

}  // namespace kiln

#endif  // KILN_OPS_ATTENTION_ATTENTION_H_
