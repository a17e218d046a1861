#ifndef KILN_OPS_MATMUL_EXPERT_MATMUL_H_
#define KILN_OPS_MATMUL_EXPERT_MATMUL_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/ops/runtime/context.h"
#include "kiln/ops/runtime/resources.h"
#include "kiln/ops/weights/packed_weights.h"
#include "kiln/storage/input/input.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

struct ExpertOptions {
  // Whether a float A is quantised to meet block-quantised weights.
  bool quantize_activations = true;
  bool fast_math = false;  // As for MatMul.
};

// One layer of a mixture of experts, with the tokens in their own order:
//
//     C[token, slot, :] = A[token * R + slot % R, :] x experts[ids[token, slot]]
//
// `ids` is i32, and -1 gives a row of zeros. A is a matrix with R rows for each token, where R
// divides the number of slots: one if the slots share their input, or else usually one for each
// slot. It is a view of floats or, which spares quantising a token for each of its experts,
// QuantizedActivations. The rows of A and C are contiguous, and the experts have one format and
// shape. Each row of C has the bits that MatMul would give it.
KILN_API absl::Status MatMulExperts(const Context& context, const Input& a,
                                    absl::Span<const PackedWeights* const> experts,
                                    const TensorView& ids, const MutableView& c,
                                    const ExpertOptions& options = {},
                                    const Resources& resources = {});

// Resources::scratch that is enough for that call or, with `shares`, for any one of its shares,
// whatever the ids are. The data of A, `ids` and C may be null. It plans every product that the
// call might run, so ask once for each shape.
KILN_API absl::StatusOr<int64_t> MatMulExpertsScratchBytes(
    const Context& context, const Input& a, absl::Span<const PackedWeights* const> experts,
    const TensorView& ids, const MutableView& c, const ExpertOptions& options = {}, int shares = 0);

}  // namespace kiln

#endif  // KILN_OPS_MATMUL_EXPERT_MATMUL_H_
