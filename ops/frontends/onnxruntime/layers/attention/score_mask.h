#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_SCORE_MASK_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_SCORE_MASK_H_

// Turns all that a model does to its scores into the one mask that kiln::Attention takes.

#include <cstdint>
#include <limits>

#include "absl/container/inlined_vector.h"
#include "kiln/kiln.h"
#include "kiln/ops/frontends/onnxruntime/call.h"

namespace kiln::ort {

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();
inline constexpr float kLowestFloat = std::numeric_limits<float>::lowest();

struct MaskStep {
  // It broadcasts against the scores. Floats are added, and bools are a condition.
  TensorView values;
  // Where the condition is this, a score becomes `fill`, which is so low that adding it would do.
  bool fills_where = false;
  float fill = kMinusInfinity;
};
using MaskSteps = absl::InlinedVector<MaskStep, 3>;

// What a query gives if the mask holds only minus infinity and the lowest float for its keys.
enum class MaskedRows : uint8_t {
  kZeros,
  kAsSoftmax,         // The mean over the keys with the lowest float, or NaN if there are none.
  kAsSoftmaxOrZeros,  // The same, with zeros for that NaN.
};

// Has no rank if there are no steps.
TensorView CombineMasks(Call& call, MaskSteps steps, MaskedRows masked_rows);

// The step that adds bias(entry, query, key) in every head.
template <typename Bias>
MaskStep TabulateMask(Call& call, int64_t batch, int64_t queries, int64_t keys, Bias bias) {
  const Array table = call.Temporary(kFloat, {batch, 1, queries, keys});
  call.ForRanges(batch * queries, table.bytes() * kWorkPerByte, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t entry = row / queries;
      const int64_t query = row % queries;
      for (int64_t key = 0; key < keys; ++key)
        table.as<float>()[row * keys + key] = bias(entry, query, key);
    }
  });
  return {table.view()};
}

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_SCORE_MASK_H_
