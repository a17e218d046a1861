#ifndef KILN_OPS_CONV_PARTS_PIXEL_WRITER_H_
#define KILN_OPS_CONV_PARTS_PIXEL_WRITER_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "kiln/core/base/arithmetic.h"
#include "kiln/ops/conv/parts/tile_runner.h"
#include "kiln/ops/epilogue/quantization.h"
#include "kiln/ops/gemm/gemm_call.h"
#include "kiln/ops/runtime/engine.h"

namespace kiln {

// Checks a convolution's epilogue and zero points, and finishes `call`, which then has a row for
// each pixel of the output, in order, and a column for each channel. Its operands have only their
// types and their depth.
absl::Status FinishPixelCall(const Engine& engine, const Epilogue& epilogue,
                             const Quantization& quantization,
                             absl::Span<const TensorView> operands, GemmCall& call);

// The epilogue of a plain f32 matrix in scratch.
EpilogueKey StoreOnlyEpilogue();

// Runs the epilogue of such a call on sums that wait in scratch, and stores the results. That is
// for outputs that a kernel cannot write as vectors of channels. Where each channel is a plane, it
// transposes the sums first, and so reads operands and writes results as vectors of pixels.
class PixelWriter {
 public:
  static constexpr int64_t kMostChannels = 64;
  static constexpr int64_t kPixelsAtOnce = 256;
  static constexpr int64_t kScratchBytes = (kPixelsAtOnce + 16) * kMostChannels * 4;

  static bool IsPlanar(const GemmCall& call);
  // So many pixels in a row are evenly spaced, in the output and in every operand.
  static int64_t EvenPixels(const GemmCall& call) { return call.lhs.lines; }
  // Points `matrices` at the even stretch that a pixel is in, and returns its row there.
  static int64_t Locate(const GemmCall& call, int64_t pixel,
                        std::array<MatrixRef, kMaxMatrices>& matrices);
  // From one pixel's sums to the next's.
  static int64_t PixelBytes(int64_t channels) { return RoundUp(channels, kPanelWidth) * 4; }

  PixelWriter(const GemmCall& call, const KernelFamily& family, KernelProvider& kernels,
              std::byte* scratch);

  void Write(std::byte* sums, Range pixels, Range channels);

 private:
  void WritePlanes(const std::byte* sums, Range rows, Range channels);

  const GemmCall& call_;
  const KernelFamily& family_;
  KernelProvider& kernels_;
  std::byte* scratch_;
  TileRunner tiles_;
  TileArgs args_ = {};
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_PARTS_PIXEL_WRITER_H_
