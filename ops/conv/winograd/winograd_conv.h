#ifndef KILN_OPS_CONV_WINOGRAD_WINOGRAD_CONV_H_
#define KILN_OPS_CONV_WINOGRAD_WINOGRAD_CONV_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kiln/ops/conv/parts/image_batch.h"
#include "kiln/ops/conv/winograd/winograd_filter.h"
#include "kiln/ops/gemm/gemm_call.h"

namespace kiln {

// A checked convolution for which WinogradTileFor has chosen a tile.
struct WinogradCall {
  ImageBatch image;
  const Window& y;
  const Window& x;
  WinogradFilter filter;
  const WinogradFilterStore* store;  // A plan's. Null for a one-shot call.
  // Finished, with a row for each pixel of the output and a column for each of its channels.
  const GemmCall& pixels;
};

// These are as RunGemm, GemmScratchBytes and DescribeGemm.
absl::Status RunWinograd(Engine& engine, const WinogradCall& call, const Resources& resources);
absl::StatusOr<int64_t> WinogradScratchBytes(const Engine& engine, const WinogradCall& call,
                                             int shares);
Description DescribeWinograd(const Engine& engine, const WinogradCall& call);

}  // namespace kiln

#endif  // KILN_OPS_CONV_WINOGRAD_WINOGRAD_CONV_H_
