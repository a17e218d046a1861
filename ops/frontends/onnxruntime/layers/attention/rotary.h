#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_ROTARY_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_ROTARY_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "kiln/kiln.h"
#include "kiln/ops/frontends/onnxruntime/call.h"

namespace kiln::ort {

// A rotary position embedding. It turns pairs among the first elements of each head.
struct Rotary {
  Array cosines;  // [positions, pairs]
  Array sines;
  bool is_interleaved = false;  // Whether a pair is two neighbours, or has one in each half.
  absl::FunctionRef<int64_t(int64_t entry, int64_t token)> position;

  // Both are [batch, heads, tokens, depth], with adjacent elements. An entry's tokens are written
  // from first_token(entry) on, where there must be room. `to` has the type of `from`, or f32.
  void Apply(Call& call, const TensorView& from, const MutableView& to,
             absl::FunctionRef<int64_t(int64_t)> first_token) const;
};

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_ROTARY_H_
