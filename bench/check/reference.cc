#include "kiln/bench/check/reference.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "kiln/bench/check/winograd_reference.h"
#include "kiln/core/portable/epilogue.h"
#include "kiln/core/portable/target.h"
#include "kiln/core/tensor/element.h"
#include "kiln/ops/conv/conv_shape.h"
#include "kiln/ops/conv/winograd/winograd_variant.h"
#include "kiln/ops/epilogue/epilogue_steps.h"
#include "kiln/ops/gemm/zero_point_steps.h"
#include "kiln/storage/quant/column_span.h"

namespace kiln {
namespace {

using Index = std::array<int64_t, kMaxRank>;

// One element of an output, at which operands are read as they broadcast.
struct Position {
  int64_t OffsetIn(const TensorView& view) const {
    int64_t offset = 0;
    for (int i = 0; i < view.rank(); ++i) {
      if (view.extent(i) > 1)
        offset += index[view.rank() == 1 ? column_axis : i + rank - view.rank()] * view.stride(i);
    }
    return offset;
  }
  double Read(const Operand& operand) const {
    if (operand.is_scalar()) return operand.scalar();
    const TensorView& view = operand.is_view() ? operand.view() : operands[operand.index()];
    return ReadElement(view.data(), view.dtype(), OffsetIn(view));
  }

  Index index;
  int rank;
  int column_axis;
  absl::Span<const TensorView> operands;
};

std::vector<float> RowsOf(const TensorView& matrix, int64_t depth) {
  std::vector<float> values;
  values.reserve(matrix.rows() * depth);
  for (int64_t i = 0; i < matrix.rows(); ++i) {
    for (int64_t k = 0; k < depth; ++k) {
      values.push_back(static_cast<float>(
          ReadElement(matrix.data(), matrix.dtype(), i * matrix.stride(0) + k * matrix.stride(1))));
    }
  }
  return values;
}

float OrderedSum(const float* a, const float* w, int64_t depth) {
  float total = 0;
  RunVectorized([&](auto /*target*/) {  // For its FMA instruction.
    for (int64_t first = 0; first < depth; first += kRunDepth) {
      float sum = 0;
      for (int64_t k = first; k < std::min(depth, first + kRunDepth); ++k)
        sum = std::fma(a[k], w[k], sum);
      total += sum;
    }
  });
  return total;
}

double ExactSum(const float* a, const float* w, int64_t depth, double a_zero, double w_zero) {
  double sum = 0;
  for (int64_t k = 0; k < depth; ++k) sum += (a[k] - a_zero) * (w[k] - w_zero);
  return sum;
}

// Returns the scale of the row, or of the span of a row.
float QuantizeRow(absl::Span<float> row) {
  float largest = 0;
  for (const float value : row)
    largest = std::isnan(value) ? INFINITY : std::max(largest, std::abs(value));
  const float multiplier = 127 / largest;
  for (float& value : row)
    value = std::isfinite(multiplier) && std::isfinite(largest) ? std::nearbyint(value * multiplier)
                                                                : 0;
  return std::isfinite(largest) ? largest / 127 : NAN;
}

// One column of block-quantised weights.
struct QuantizedColumn {
  QuantizedColumn(const PackedView& w, int64_t column) : layout(w.quant) {
    const std::byte* panel = w.data + column / kPanelWidth * w.panel_bytes;
    ColumnSpan span{};
    for (int64_t k = 0; k < w.depth; k += layout.span_depth()) {
      span.Load(layout, panel + layout.PanelBytes(k), static_cast<int>(column % kPanelWidth));
      for (int i = 0; i < layout.span_depth(); ++i)
        levels.push_back(static_cast<float>(LevelOf(layout, span.codes[i])));
      span_scales.push_back(span.SpanScale(layout));
      for (int i = 0; i < layout.span_blocks; ++i) {
        blocks.push_back(span.TermsOf(layout, i));
        block_scales.push_back(layout.has_block_scales() ? span.block_scales[i] : 1);
      }
    }
    for (int64_t k = 0; k < w.depth; ++k) {
      const ColumnSpan::Terms& block = blocks[k / layout.block_depth];
      values.push_back((levels[k] - block.zero) * block.scale - block.minimum);
    }
  }

  // What remains to be taken off (level - the layout's zero) * scale to give a weight.
  float OffsetOf(const ColumnSpan::Terms& block) const {
    if (!layout.has_minimum()) return block.zero * block.scale;
    if (layout.zero == 0) return block.minimum;
    return std::fma(-static_cast<float>(layout.zero), block.scale, block.minimum);
  }

  // With a row whose spans have been quantised.
  float Dot(const float* a, const float* scales, int64_t depth) const {
    const auto depths_of = [&](int64_t block) {
      return Range{std::min(depth, block * layout.block_depth),
                   std::min(depth, (block + 1) * layout.block_depth)};
    };
    float total = 0;
    for (int64_t span = 0; span * layout.span_depth() < depth; ++span) {
      const Range own = {span * layout.span_blocks, (span + 1) * layout.span_blocks};
      double sum = 0;
      for (int64_t i = own.begin; i < own.end; ++i) {
        const Range k = depths_of(i);
        sum += block_scales[i] *
               ExactSum(a + k.begin, levels.data() + k.begin, k.size(), 0, layout.zero);
      }
      total = std::fma(static_cast<float>(sum) * span_scales[span], scales[span], total);
      for (int64_t i = own.begin; i < own.end && layout.has_offset(); ++i) {
        const float offset = OffsetOf(blocks[i]);
        const float codes_sum = std::accumulate(a + depths_of(i).begin, a + depths_of(i).end, 0.0F);
        total = std::fma(offset, -codes_sum * scales[span], total);
      }
    }
    return total;
  }

  QuantLayout layout;
  std::vector<float> levels;
  std::vector<ColumnSpan::Terms> blocks;
  std::vector<double> block_scales;
  std::vector<float> span_scales;
  std::vector<float> values;
};

float FloatStep(EpilogueOp op, float x, float p, float q) {
  switch (op) {
      // clang-format off
    case EpilogueOp::kAdd: return x + p;
    case EpilogueOp::kSubtract: return x - p;
    case EpilogueOp::kSubtractFrom: return p - x;
    case EpilogueOp::kMultiply: return x * p;
    case EpilogueOp::kAtMost:
    case EpilogueOp::kMin: return std::isunordered(x, p) ? NAN : std::min(x, p);
    case EpilogueOp::kAtLeast:
    case EpilogueOp::kMax: return std::isunordered(x, p) ? NAN : std::max(x, p);
    case EpilogueOp::kAddProduct: return std::fma(p, q, x);
    case EpilogueOp::kRelu: return x < 0 ? 0 : x;
    case EpilogueOp::kLeakyRelu: return x < 0 ? x * p : x + 0 * p;
    case EpilogueOp::kRound: return std::isnan(x) ? 0 : std::nearbyint(std::clamp(x, -0x1p30F, 0x1p30F));
    case EpilogueOp::kToFloat: return x;
    // clang-format on
    default: {
      LaneSlots slots{};
      slots[0][0] = std::bit_cast<uint32_t>(x);
      Interpret(LaneProgramOf(op, /*on_float=*/true), slots, 1);
      return std::bit_cast<float>(slots[0][0]);
    }
  }
}

// The caller wraps the result to 32 bits.
int64_t IntegerStep(EpilogueOp op, int64_t x, int64_t p, int64_t q) {
  const auto saturate = [](int64_t value) {
    return std::clamp<int64_t>(value, INT32_MIN, INT32_MAX);
  };
  switch (op) {
      // clang-format off
    case EpilogueOp::kAdd: return x + p;
    case EpilogueOp::kSubtract: return x - p;
    case EpilogueOp::kSubtractFrom: return p - x;
    case EpilogueOp::kMultiply: return x * p;
    case EpilogueOp::kAtMost:
    case EpilogueOp::kMin: return std::min(x, p);
    case EpilogueOp::kAtLeast:
    case EpilogueOp::kMax: return std::max(x, p);
    case EpilogueOp::kAddProduct: return x + p * q;
    case EpilogueOp::kRelu: return std::max<int64_t>(x, 0);
    case EpilogueOp::kShiftLeft: return saturate(x << p);
    case EpilogueOp::kRoundingShift: return (x < 0 ? -1 : 1) * ((std::abs(x) + (int64_t{1} << p) / 2) >> p);
    case EpilogueOp::kMultiplyFixedPoint: return saturate((x * p + (1 << 30)) >> 31);
    case EpilogueOp::kMultiplyShift: return (x * p + (int64_t{1} << (32 + q))) >> (33 + q);
    default: return x;
      // clang-format on
  }
}

// A double holds any f32 or i32.
void FinishElement(double x, bool is_float, const Epilogue& epilogue, const Position& at,
                   const MutableView& output) {
  for (const EpilogueStep& step : StepsOf(epilogue)) {
    const double p = at.Read(step.operands[0]);
    const double q = at.Read(step.operands[1]);
    if (is_float || step.op == EpilogueOp::kToFloat) {
      x = FloatStep(step.op, static_cast<float>(x), static_cast<float>(p), static_cast<float>(q));
    } else {
      x = static_cast<int32_t>(IntegerStep(step.op, static_cast<int64_t>(x),
                                           static_cast<int64_t>(p), static_cast<int64_t>(q)));
    }
    is_float = YieldsFloat(step.op, is_float);
  }
  WriteElement(output.data(), output.dtype(), at.OffsetIn(output),
               IsFloat(output.dtype()) ? static_cast<float>(x) : x);
}

// `sum` is a float product's.
void FinishFloat(float sum, int64_t depth, const MatMulOptions& options, const Position& at,
                 const MutableView& c) {
  float x = depth > 0 ? options.alpha * sum : 0;
  if (options.beta != 0) x = std::fma(options.beta, static_cast<float>(at.Read(c)), x);
  FinishElement(x, /*is_float=*/true, options.epilogue, at, c);
}

// Moves to the next index in row-major order. False after the last.
bool Advance(Index& index, absl::Span<const int64_t> extents) {
  for (auto axis = std::ssize(extents) - 1; axis >= 0; --axis) {
    if (++index[axis] < extents[axis]) return true;
    index[axis] = 0;
  }
  return false;
}

}  // namespace

void ReferenceMatMul(const TensorView& a, const TensorView& w, const MutableView& c,
                     const MatMulOptions& options, absl::Span<const TensorView> operands) {
  const Quantization& quantization = options.quantization;
  const bool exact = KindOfProduct(a.dtype(), w.dtype(), quantization) == ProductKind::kInt8;
  const bool dynamic = quantization.quantize_activations.value_or(false);
  const int64_t depth = options.alpha == 0 ? 0 : a.cols();
  std::vector<float> rows = RowsOf(a, depth);
  const std::vector<float> cols = RowsOf(w.Transposed(), depth);
  for (int64_t i = 0; i < c.rows(); ++i) {
    float* row = rows.data() + i * depth;
    const float scale = dynamic ? QuantizeRow(absl::MakeSpan(row, depth)) : 1;
    for (int64_t j = 0; j < c.cols(); ++j) {
      const Position at = {{i, j}, 2, 1, operands};
      const float* col = cols.data() + j * depth;
      if (!exact) {
        FinishFloat(OrderedSum(row, col, depth), depth, options, at, c);
        continue;
      }
      const double sum = ExactSum(row, col, depth, at.Read(quantization.a_zero_point),
                                  at.Read(quantization.w_zero_point));
      FinishElement(dynamic ? static_cast<float>(sum) * scale : sum, dynamic, options.epilogue, at,
                    c);
    }
  }
}

void ReferenceMatMul(const TensorView& a, const PackedWeights& w, const MutableView& c,
                     const MatMulOptions& options, absl::Span<const TensorView> operands) {
  const bool quantizes = options.quantization.quantize_activations.value_or(true);
  const int64_t depth = options.alpha == 0 ? 0 : a.cols();
  const int64_t span_depth = w.view().quant.span_depth();
  std::vector<float> rows = RowsOf(a, depth);
  std::vector<float> scales;
  for (int64_t i = 0; i < c.rows() && quantizes; ++i) {
    for (int64_t k = 0; k < depth; k += span_depth)
      scales.push_back(
          QuantizeRow(absl::MakeSpan(&rows[i * depth + k], std::min(span_depth, depth - k))));
  }
  for (int64_t j = 0; j < c.cols(); ++j) {
    const QuantizedColumn column(w.view(), j);
    for (int64_t i = 0; i < c.rows(); ++i) {
      const float* row = rows.data() + i * depth;
      FinishFloat(quantizes ? column.Dot(row, scales.data() + i * CeilDiv(depth, span_depth), depth)
                            : OrderedSum(row, column.values.data(), depth),
                  depth, options, {{i, j}, 2, 1, operands}, c);
    }
  }
}

void ReferenceConv(const TensorView& input, const TensorView& filter, const MutableView& output,
                   const ConvOptions& options) {
  if (output.layout().HasZeroExtent()) return;
  const ConvAxes axes(filter.rank(), options.order);
  if (const int tile = WinogradTileFor(input.dtype(), filter.layout(), output.layout(), options)) {
    const std::vector<float> sums =
        WinogradReferenceSums(input, filter, output.layout(), options, tile);
    Position at = {{}, output.rank(), axes.channel, {}};
    do {
      int64_t index = 0;
      for (const int axis : {0, axes.first_spatial, axes.first_spatial + 1, axes.channel})
        index = index * output.extent(axis) + at.index[axis];
      FinishElement(sums[index], /*is_float=*/true, options.epilogue, at, output);
    } while (Advance(at.index, output.layout().shape()));
    return;
  }
  const Quantization& quantization = options.quantization;
  const bool exact =
      KindOfProduct(input.dtype(), filter.dtype(), quantization) == ProductKind::kInt8;
  const absl::Span<const int64_t> taps =
      filter.layout().shape().subspan(axes.first_spatial, axes.spatial_count);
  const int64_t channels = filter.extent(axes.channel);
  std::vector<float> patch;
  std::vector<float> weights;
  Position at = {{}, output.rank(), axes.channel, {}};
  do {
    const int64_t channel = at.index[axes.channel];
    patch.clear();
    weights.clear();
    Index tap{};
    do {
      int64_t pixel = at.index[0] * input.stride(0) + channel /
                                                          (filter.extent(0) / options.groups) *
                                                          channels * input.stride(axes.channel);
      int64_t weight = channel * filter.stride(0);
      bool inside = true;
      for (int i = 0; i < axes.spatial_count; ++i) {
        const int axis = axes.first_spatial + i;
        const int64_t position = at.index[axis] * options.strides[i] +
                                 tap[i] * options.dilations[i] - options.pad_before[i];
        inside &= position >= 0 && position < input.extent(axis);
        pixel += position * input.stride(axis);
        weight += tap[i] * filter.stride(axis);
      }
      for (int64_t c = 0; c < channels; ++c) {
        patch.push_back(static_cast<float>(
            inside
                ? ReadElement(input.data(), input.dtype(), pixel + c * input.stride(axes.channel))
                : quantization.a_zero_point.scalar()));
        weights.push_back(static_cast<float>(
            ReadElement(filter.data(), filter.dtype(), weight + c * filter.stride(axes.channel))));
      }
    } while (Advance(tap, taps));
    const double x =
        exact ? ExactSum(patch.data(), weights.data(), std::ssize(patch),
                         quantization.a_zero_point.scalar(), at.Read(quantization.w_zero_point))
              : OrderedSum(patch.data(), weights.data(), std::ssize(patch));
    FinishElement(x, !exact, options.epilogue, at, output);
  } while (Advance(at.index, output.layout().shape()));
}

void ReferenceConvTranspose(const TensorView& input, const TensorView& filter,
                            const MutableView& output, const ConvTransposeOptions& options) {
  if (output.layout().HasZeroExtent()) return;
  const ConvAxes axes(filter.rank(), options.order);
  const Quantization& quantization = options.quantization;
  const double zero_point = quantization.a_zero_point.scalar();
  const bool exact =
      KindOfProduct(input.dtype(), filter.dtype(), quantization) == ProductKind::kInt8;
  const absl::Span<const int64_t> taps =
      filter.layout().shape().subspan(axes.first_spatial, axes.spatial_count);
  const int64_t channels = filter.extent(0) / options.groups;
  const int64_t outputs = filter.extent(axes.channel);
  std::vector<float> patch;
  std::vector<float> weights;
  Position at = {{}, output.rank(), axes.channel, {}};
  do {
    const int64_t first_channel = at.index[axes.channel] / outputs * channels;
    patch.clear();
    weights.clear();
    Index from_last{};  // The taps go backwards, and so the inputs forwards.
    do {
      int64_t pixel = at.index[0] * input.stride(0);
      int64_t weight = at.index[axes.channel] % outputs * filter.stride(axes.channel);
      bool meets = true;
      bool inside = true;
      for (int i = 0; i < axes.spatial_count; ++i) {
        const int axis = axes.first_spatial + i;
        const int64_t tap = taps[i] - 1 - from_last[i];
        const int64_t start = at.index[axis] + options.pad_before[i] - tap * options.dilations[i];
        meets &= start % options.strides[i] == 0;
        inside &= start >= 0 && start / options.strides[i] < input.extent(axis);
        pixel += start / options.strides[i] * input.stride(axis);
        weight += tap * filter.stride(axis);
      }
      for (int64_t c = first_channel; c < first_channel + channels && meets; ++c) {
        patch.push_back(static_cast<float>(
            inside
                ? ReadElement(input.data(), input.dtype(), pixel + c * input.stride(axes.channel))
                : zero_point));
        weights.push_back(static_cast<float>(
            ReadElement(filter.data(), filter.dtype(), weight + c * filter.stride(0))));
      }
    } while (Advance(from_last, taps));
    const double x = exact ? ExactSum(patch.data(), weights.data(), std::ssize(patch), zero_point,
                                      at.Read(quantization.w_zero_point))
                           : OrderedSum(patch.data(), weights.data(), std::ssize(patch));
    FinishElement(x, !exact, options.epilogue, at, output);
  } while (Advance(at.index, output.layout().shape()));
}

uint32_t CanonicalBits(const TensorView& view, int64_t element_offset) {
  const double value = ReadElement(view.data(), view.dtype(), element_offset);
  if (!IsFloat(view.dtype())) return static_cast<int32_t>(value);
  if (std::isnan(value)) return 0x7FC00000;
  return value == 0 ? 0 : std::bit_cast<uint32_t>(static_cast<float>(value));
}

}  // namespace kiln
