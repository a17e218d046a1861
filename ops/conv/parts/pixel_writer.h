#ifndef KILN_OPS_CONV_PARTS_PIXEL_WRITER_H_
#define KILN_OPS_CONV_PARTS_PIXEL_WRITER_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "kiln/core/base/arithmetic.h"
#include "kiln/core/kernel/sliding_abi.h"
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

  static bool IsPlanar(const GemmCall& call);
  // So many pixels in a row are evenly spaced, in the output and in every operand.
  static int64_t EvenPixels(const GemmCall& call) { return call.lhs.lines; }
  // Points `matrices` at the even stretch that a pixel is in, and returns its row there.
  static int64_t Locate(const GemmCall& call, int64_t pixel,
                        std::array<MatrixRef, kMaxMatrices>& matrices);
  // From one pixel's sums to the next's.
  // Some multiples would put the pixels in few cache sets.
  static int64_t PixelBytes(int64_t channels) {
    const int64_t bytes = RoundUp(channels, kPanelWidth) * int64_t{sizeof(float)};
    return bytes % 256 == 0 ? bytes + kPanelStepBytes : bytes;
  }

  PixelWriter(const GemmCall& call, const KernelFamily& family, KernelCache& kernels);

  void Write(std::byte* sums, Range pixels, Range channels);

 private:
  struct KnownTransposer {
    int64_t channels = 0;
    int64_t pixels = 0;
    SlidingFunction function = nullptr;
  };

  void WritePlanes(const std::byte* sums, Range rows, Range channels);
  void Transpose(int64_t channels, int64_t pixels);

  const GemmCall& call_;
  KernelCache& kernels_;
  TileRunner tiles_;
  SlidingKey transposer_;
  std::array<KnownTransposer, 4> known_;  // For whole tiles, and those that either edge cuts.
  SlidingArgs args_ = {};
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_PARTS_PIXEL_WRITER_H_
