#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_ATTEND_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_ATTEND_H_

// Every form of attention in ONNX comes down to one AttentionJob.

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "kiln/kiln.h"
#include "kiln/ops/frontends/onnxruntime/call.h"
#include "kiln/ops/frontends/onnxruntime/layers/attention/score_mask.h"

namespace kiln::ort {

// One entry of a batch.
struct Sequence {
  int64_t keys = 0;         // Any more are padding.
  int64_t first_query = 0;  // Its position, where the first key's is zero.

  friend bool operator==(const Sequence&, const Sequence&) = default;
};

struct AttentionJob {
  // As for kiln::Attention.
  TensorView q;
  TensorView k;
  TensorView v;
  MutableView y;
  AttentionOptions options;  // Without `causal` and `window`.

  MaskSteps masks;
  MaskedRows masked_rows = MaskedRows::kZeros;

  // None, one for the whole batch, or one for each entry of the one batch axis.
  absl::InlinedVector<Sequence, 16> sequences;
  // How many keys a query sees on either side of its position, or -1 for all. They need sequences.
  int64_t keys_before = -1;
  int64_t keys_after = -1;
};

void Attend(Call& call, const Context& context, AttentionJob job);

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_ATTEND_H_
