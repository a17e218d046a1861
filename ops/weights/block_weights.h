#ifndef KILN_OPS_WEIGHTS_BLOCK_WEIGHTS_H_
#define KILN_OPS_WEIGHTS_BLOCK_WEIGHTS_H_

// Block-quantised weights to and from the formats of ggml and ONNX Runtime. Nothing is lost either
// way: an export gives back the bytes that were imported. PackWeights makes the same from floats.
//
// Packing and exporting copy the data. Each buffer must have exactly the size that BlockBytes or
// NBitsBytes gives.

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/ops/weights/packed_weights.h"
#include "kiln/storage/tensor/tensor.h"

namespace kiln {

// ggml's layout is N rows, each a run of blocks along K. This is its size.
KILN_API absl::StatusOr<int64_t> BlockBytes(WeightType type, int64_t n, int64_t k);
// `type` is block-quantised and has a GgmlTypeOf, and K is whole blocks of it.
KILN_API absl::StatusOr<PackedWeights> PackBlocks(const Context& context,
                                                  absl::Span<const std::byte> blocks,
                                                  WeightType type, int64_t n, int64_t k,
                                                  const WeightPlacement& placement = {});
// The same for an NxK tensor with BlockQuantizedStorage.
KILN_API absl::StatusOr<PackedWeights> PackBlocks(const Context& context, const Tensor& blocks,
                                                  const WeightPlacement& placement = {});
// Fails unless the weights are of one of those types.
KILN_API absl::Status ExportBlocks(const PackedWeights& weights, absl::Span<std::byte> blocks);

// The three inputs of MatMulNBits that hold weights, or their sizes in bytes.
template <typename Buffer>
struct NBitsBuffers {
  Buffer codes = {};  // The input that the operator calls B.
  Buffer scales = {};
  Buffer zero_points = {};  // Empty for ZeroPoints::kNone.
};

struct NBitsWeights {
  WeightFormat format = {.type = WeightType::kNBits4};
  int64_t n = 0;
  int64_t k = 0;
  NBitsBuffers<absl::Span<const std::byte>> data;
};

// These three fail unless the type is kNBits2, kNBits4 or kNBits8.
KILN_API absl::StatusOr<NBitsBuffers<int64_t>> NBitsBytes(const WeightFormat& format, int64_t n,
                                                          int64_t k);
KILN_API absl::StatusOr<PackedWeights> PackNBits(const Context& context,
                                                 const NBitsWeights& weights,
                                                 const WeightPlacement& placement = {});
KILN_API absl::Status ExportNBits(const PackedWeights& weights,
                                  const NBitsBuffers<absl::Span<std::byte>>& data);

}  // namespace kiln

#endif  // KILN_OPS_WEIGHTS_BLOCK_WEIGHTS_H_
