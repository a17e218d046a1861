#ifndef KILN_OPS_CONV_SLIDING_SLIDING_CALL_H_
#define KILN_OPS_CONV_SLIDING_SLIDING_CALL_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kiln/ops/conv/conv_shape.h"
#include "kiln/ops/conv/sliding/sliding_filter.h"
#include "kiln/ops/gemm/gemm_call.h"
#include "kiln/storage/image/image_patches.h"

namespace kiln {

// A convolution that sliding kernels compute, with its epilogue.
struct SlidingCall {
  // The output, or an operand of a step.
  struct Matrix {
    const std::byte* data;
    DType dtype;
    int64_t image_bytes;
    std::array<int64_t, 3> pixel_bytes;
    int64_t channel_bytes;
  };

  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): Adopt sets the matrices that are used.
  SlidingCall(const ImagePatches::Geometry& g, const SlidingFilter& blocks, const std::byte* packed)
      : image(g), filter(blocks), packed_filter(packed) {}

  // Takes the rest from `product`: the same convolution as one matrix product, with all its steps.
  // It finishes that, which checks it, and which must outlive this object.
  absl::Status Adopt(GemmCall& product, const ConvAxes& axes, const Quantization& quantization,
                     absl::Span<const TensorView> operands);

  bool empty() const { return image.images == 0; }
  bool has_filter_zero_points() const {
    return filter_zero_points.data != nullptr || filter_zero_point != 0;
  }

  ImagePatches::Geometry image;
  SlidingFilter filter;
  const std::byte* packed_filter;  // If null, each task packs what it needs,
  GemmOperand filter_lines;        // from here.

  bool integer = false;
  float image_zero_point = 0;
  float filter_zero_point = 0;
  Matrix filter_zero_points = {};  // In its place, if the data is not null.
  EpilogueKey epilogue;            // Without the spacing of its matrices.
  std::array<Matrix, kMaxMatrices> matrices;
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_SLIDING_SLIDING_CALL_H_
