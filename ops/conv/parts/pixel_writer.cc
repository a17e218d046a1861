// With channels adjacent, the epilogue runs in an ordinary microkernel, whose one segment has no
// depth and only adds the totals. Planes are written by the sliding kernels' transposer.

#include "kiln/ops/conv/parts/pixel_writer.h"

#include <algorithm>
#include <utility>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/fp_mode.h"
#include "kiln/core/portable/sliding.h"
#include "kiln/ops/gemm/zero_point_steps.h"

namespace kiln {
namespace {

constexpr Segment kOnlyTotals = {.flags = Segment::kAddTotal | Segment::kFinish | Segment::kLast};

TileKey WriterKey(const GemmCall& call, const KernelFamily& family) {
  return {.family = IndexOf(family),
          .cols = PixelWriter::kMostChannels,
          .segmented = true,
          .unroll = 1,
          .a_row_bytes = 4,
          .a_step_bytes = 4,
          .b_panel_bytes = kPanelStepBytes,
          .b_step_bytes = kPanelStepBytes,
          .epilogue = call.epilogue};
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

PixelWriter::PixelWriter(const GemmCall& call, const KernelFamily& family, KernelCache& kernels)
    : call_(call),
      kernels_(kernels),
      tiles_(WriterKey(call, family), kernels),
      transposer_{.job = SlidingKey::Job::kTranspose,
                  .family = IndexOf(family),
                  .epilogue = call.epilogue} {
  for (MatrixShape& shape : transposer_.epilogue.matrices) std::swap(shape.rows, shape.columns);
  args_.output.segments = &kOnlyTotals;
}

void PixelWriter::Write(std::byte* sums, Range pixels, Range channels) {
  const int64_t pixel_bytes = PixelBytes(channels.size());
  TileArgs& args = args_.output;
  while (!pixels.empty()) {
    const int64_t row = Locate(call_, pixels.begin, args.matrices);
    const int64_t count = std::min(pixels.size(), EvenPixels(call_) - row);
    if (IsPlanar(call_)) {
      WritePlanes(sums, {row, row + count}, channels);
    } else {
      args.a = args.b = args.sums = sums;
      args.tiles = count;
      args.row = row;
      args.col = channels.begin;
      args.sums_tile_bytes = pixel_bytes;
      tiles_.RunTiles(1, channels.size(), args);
    }
    sums += count * pixel_bytes;
    pixels.begin += count;
  }
}

void PixelWriter::WritePlanes(const std::byte* sums, Range rows, Range channels) {
  const int count = call_.epilogue.matrix_count;
  std::array<MatrixRef, kMaxMatrices> located;
  std::copy_n(args_.output.matrices.begin(), count, located.begin());
  const int64_t lanes = transposer_.lanes();
  args_.image_row_bytes = PixelBytes(channels.size());
  for (int64_t channel = channels.begin; channel < channels.end;) {
    // With sixteen registers, eight leave room for any epilogue.
    const int64_t height = std::min(std::max<int64_t>(lanes, 8), channels.end - channel);
    args_.blocks = (channels.end - channel) / height;
    for (int64_t row = rows.begin; row < rows.end;) {
      const int64_t width = std::min(lanes, rows.end - row);
      args_.tiles = (rows.end - row) / width;
      args_.image =
          sums + (row - rows.begin) * args_.image_row_bytes + (channel - channels.begin) * 4;
      for (int i = 0; i < count; ++i) {
        const auto& [data, pixel_bytes, channel_bytes] = located[i];
        args_.output.matrices[i] = {data + row * pixel_bytes + channel * channel_bytes,
                                    channel_bytes, pixel_bytes};
      }
      Transpose(height, width);
      row += args_.tiles * width;
    }
    channel += args_.blocks * height;
  }
}

void PixelWriter::Transpose(int64_t channels, int64_t pixels) {
  transposer_.y.outputs = static_cast<int32_t>(channels);
  transposer_.cols = static_cast<uint8_t>(pixels);
  const int64_t lanes = transposer_.lanes();
  KnownTransposer& known = known_[(channels < lanes ? 2 : 0) + (pixels < lanes ? 1 : 0)];
  if (known.channels != channels || known.pixels != pixels)
    known = {channels, pixels, kernels_.FindSliding(transposer_)};
  if (known.function != nullptr)
    known.function(&args_);
  else
    SlidePortably(transposer_, args_);
}

}  // namespace kiln
