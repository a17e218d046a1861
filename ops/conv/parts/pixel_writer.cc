// The epilogue runs in an ordinary microkernel, whose one segment has no depth and only adds the
// totals.

#include "kiln/ops/conv/parts/pixel_writer.h"

#include <algorithm>
#include <utility>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/fp_mode.h"
#include "kiln/ops/gemm/zero_point_steps.h"
#include "kiln/storage/packed/packer.h"

namespace kiln {
namespace {

constexpr Segment kOnlyTotals = {.flags = Segment::kAddTotal | Segment::kFinish | Segment::kLast};
constexpr int64_t kWriterTileCols = PixelWriter::kMostChannels;

TileKey WriterKey(const GemmCall& call, const KernelFamily& family) {
  TileKey key = {.family = IndexOf(family),
                 .cols = kWriterTileCols,
                 .segmented = true,
                 .across = PixelWriter::IsPlanar(call),
                 .unroll = 1,
                 .a_row_bytes = 4,
                 .a_step_bytes = 4,
                 .b_panel_bytes = kPanelStepBytes,
                 .b_step_bytes = kPanelStepBytes,
                 .epilogue = call.epilogue};
  if (key.across) {
    for (MatrixShape& shape : key.epilogue.matrices) std::swap(shape.rows, shape.columns);
  }
  return key;
}

}  // namespace

absl::Status FinishPixelCall(const Engine& engine, const Epilogue& epilogue,
                             const Quantization& quantization,
                             absl::Span<const TensorView> operands, GemmCall& call) {
  if (!quantization.a_zero_point.is_scalar() || quantization.quantize_activations.value_or(false)) {
    return call.Invalid(
        "the image's zero point must be a scalar, and only MatMul can quantise activations.");
  }
  KILN_RETURN_IF_ERROR(
      AddQuantizationSteps(engine, quantization, operands, call, WeightBatches::kNone));
  const FpModeGuard guard(/*flush_denormals=*/false);  // Scalars are rounded here.
  KILN_RETURN_IF_ERROR(call.AddSteps(epilogue, operands));
  return call.Finish(operands);
}

EpilogueKey StoreOnlyEpilogue() {
  using enum MatrixShape::Spacing;
  return {.matrix_count = 1, .matrices = {MatrixShape{DType::kF32, kStrided, kAdjacent}}};
}

bool PixelWriter::IsPlanar(const GemmCall& call) {
  const MatrixShape& output = call.epilogue.matrices[0];
  return output.columns == MatrixShape::Spacing::kStrided &&
         output.rows == MatrixShape::Spacing::kAdjacent;
}

int64_t PixelWriter::Locate(const GemmCall& call, int64_t pixel,
                            std::array<MatrixRef, kMaxMatrices>& matrices) {
  GemmOperand unused;
  call.Locate(pixel / EvenPixels(call), unused, unused, matrices);
  return pixel % EvenPixels(call);
}

PixelWriter::PixelWriter(const GemmCall& call, const KernelFamily& family, KernelProvider& kernels,
                         std::byte* scratch)
    : call_(call),
      family_(family),
      kernels_(kernels),
      scratch_(scratch),
      tiles_(WriterKey(call, family), kernels) {
  args_.a = args_.b = scratch;
  args_.segments = &kOnlyTotals;
}

void PixelWriter::Write(std::byte* sums, Range pixels, Range channels) {
  const int64_t pixel_bytes = PixelBytes(channels.size());
  while (!pixels.empty()) {
    const int64_t row = Locate(call_, pixels.begin, args_.matrices);
    const int64_t count = std::min({pixels.size(), EvenPixels(call_) - row, kPixelsAtOnce});
    if (IsPlanar(call_)) {
      WritePlanes(sums, {row, row + count}, channels);
    } else {
      args_.tiles = count;
      args_.row = row;
      args_.col = channels.begin;
      args_.sums = sums;
      args_.sums_tile_bytes = pixel_bytes;
      tiles_.RunTiles(1, channels.size(), args_);
    }
    sums += count * pixel_bytes;
    pixels.begin += count;
  }
}

void PixelWriter::WritePlanes(const std::byte* sums, Range rows, Range channels) {
  for (int i = 0; i < call_.epilogue.matrix_count; ++i)
    std::swap(args_.matrices[i].row_bytes, args_.matrices[i].col_bytes);
  const int64_t pixel_stride = PixelBytes(channels.size()) / 4;
  // Whole panels of pixels, and then the rest.
  for (int64_t done = 0, count = 0; done < rows.size(); done += count) {
    const int64_t cols = std::min(rows.size() - done, kWriterTileCols);
    const int64_t width = RoundUp(cols, kPanelWidth);
    args_.tiles = (rows.size() - done) / cols;
    args_.sums_tile_bytes = channels.size() * width * 4 + kCacheLineBytes;
    args_.col = rows.begin + done;
    count = args_.tiles * cols;
    Packer(kernels_).PackBlock(
        {DType::kF32, sums, done * pixel_stride, count, channels.size(), pixel_stride, 1},
        {.dtype = DType::kF32, .width = static_cast<int>(width)},
        {scratch_, args_.sums_tile_bytes});
    const int64_t most_rows = std::min<int64_t>(4, family_.max_rows[width / kPanelWidth - 1]);
    for (int64_t channel = 0; channel < channels.size(); channel += most_rows) {
      args_.row = channels.begin + channel;
      args_.sums = scratch_ + channel * width * 4;
      tiles_.RunTiles(std::min(most_rows, channels.size() - channel), cols, args_);
    }
  }
}

}  // namespace kiln
