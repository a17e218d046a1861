#include "kiln/core/format/panel_format.h"

#include <algorithm>
#include <array>
#include <bit>

#include "kiln/core/base/arithmetic.h"
#include "kiln/core/base/string_printf.h"

namespace kiln {
namespace {

int Or(int value, int fallback) { return value != 0 ? value : fallback; }

int LengthMultiple(const PanelFormat& format) {
  return Or(format.length_multiple, std::max(1, format.alignment / BytesOf(format.dtype)));
}

const char* FirstFault(const PanelFormat& f) {
  if (!IsKnown(f.dtype) || IsSubByte(f.dtype)) return "the stored type must be of whole bytes";
  if (f.width < 1 || f.width > PanelFormat::kMaxWidth) return "width must be in 1..1024";
  if (f.depth_group < 1 || f.depth_group > PanelFormat::kMaxDepthGroup)
    return "depth_group must be in 1..256";
  if (std::min({f.cell_width, f.depth_multiple, f.slab_depth, f.end_padding, f.length_multiple,
                f.alignment}) < 0) {
    return "only shift may be negative";
  }
  const int cell_width = Or(f.cell_width, f.width);
  const int depth_multiple = Or(f.depth_multiple, f.depth_group);
  if (f.width % cell_width != 0) return "cell_width must divide width";
  if (depth_multiple % f.depth_group != 0) return "depth_group must divide depth_multiple";
  if (f.slab_depth % depth_multiple != 0) return "depth_multiple must divide slab_depth";
  if (f.order > CellOrder::kEvenThenOdd) return "the cell order is unknown";
  if (f.order == CellOrder::kDiagonal && cell_width != f.depth_group) {
    return "diagonal cells need cell_width equal to depth_group";
  }
  if (f.alignment != 0 && !std::has_single_bit(static_cast<unsigned>(f.alignment))) {
    return "alignment must be a power of two";
  }
  if (IsFloat(f.dtype) && (f.shift != 0 || f.sums)) return "shift and sums need an integer type";
  return nullptr;
}

}  // namespace

absl::Status PanelFormat::Validate() const {
  const char* fault = FirstFault(*this);
  if (fault == nullptr) return absl::OkStatus();
  return absl::InvalidArgumentError(
      StringPrintf("Panel format %s is invalid: %s.", ToString(), fault));
}

absl::Status PanelFormat::ValidateSource(DType source) const {
  const bool known = IsKnown(dtype) && IsKnown(source);
  if (known && (IsFloat(dtype) || source == dtype)) return absl::OkStatus();
  if (known && !IsFloat(source) && MinOf(source) - shift >= MinOf(dtype) &&
      MaxOf(source) - shift <= MaxOf(dtype)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(StringPrintf(
      "Panel format %s cannot hold every %s value. Choose a wider stored type, or a shift that "
      "brings the values into its range.",
      ToString(), DTypeName(source)));
}

PanelFormat PanelFormat::Normalized() const {
  PanelFormat f = *this;
  f.cell_width = Or(cell_width, width);
  f.depth_multiple = Or(depth_multiple, depth_group);
  f.length_multiple = LengthMultiple(*this);
  f.alignment = Or(alignment, BytesOf(dtype));
  if (depth_group == 1 || (order == CellOrder::kDepthMajor && f.cell_width == 1) ||
      (order == CellOrder::kEvenThenOdd && depth_group == 2)) {
    f.order = CellOrder::kWidthMajor;
  }
  if (f.order == CellOrder::kWidthMajor || f.order == CellOrder::kEvenThenOdd) f.cell_width = width;
  return f;
}

bool PanelFormat::Serves(const PanelFormat& wanted) const {
  PanelFormat have = Normalized();
  const PanelFormat want = wanted.Normalized();
  if (have.alignment % want.alignment != 0 || have.end_padding < want.end_padding) return false;
  have.alignment = want.alignment;
  have.end_padding = want.end_padding;
  have.length_multiple = want.length_multiple;
  return have.Fields() == want.Fields();
}

int64_t PanelFormat::PaddedDepth(int64_t depth) const {
  return RoundUp(depth, Or(depth_multiple, depth_group));
}

int64_t PanelFormat::RunLength(int64_t padded_depth) const {
  return RoundUp((padded_depth + end_padding) * width, LengthMultiple(*this));
}

int64_t PanelFormat::PanelLength(int64_t depth) const {
  const int64_t padded = PaddedDepth(depth);
  if (slab_depth == 0 || padded <= slab_depth) return RunLength(padded);
  const int64_t last = padded % slab_depth;
  return padded / slab_depth * RunLength(slab_depth) + (last != 0 ? RunLength(last) : 0);
}

absl::StatusOr<int64_t> PanelFormat::Length(int64_t depth, int64_t lines) const {
  // An upper bound, in floating point so that it cannot itself overflow.
  const double padded = static_cast<double>(depth) + Or(depth_multiple, depth_group);
  const double slabs = slab_depth == 0 ? 1 : padded / slab_depth + 1;
  const double panel =
      padded * width + slabs * (static_cast<double>(end_padding) * width + LengthMultiple(*this));
  if (depth < 0 || lines < 0 || panel * (static_cast<double>(lines) / width + 1) > 0x1p57) {
    return absl::InvalidArgumentError(StringPrintf(
        "Cannot pack %d lines of depth %d as %s: a size is negative, or the length overflows.",
        lines, depth, ToString()));
  }
  return CeilDiv(lines, width) * PanelLength(depth);
}

int64_t PanelFormat::OffsetInRun(int lane, int64_t k) const {
  if (depth_group == 1) return k * width + lane;
  const int d = static_cast<int>(k % depth_group);
  const int64_t group = (k - d) * width;
  const int cells = Or(cell_width, width);
  const int w = lane % cells;
  int in_cell = w * depth_group + d;
  if (order == CellOrder::kDepthMajor) in_cell = d * cells + w;
  if (order == CellOrder::kDiagonal) in_cell = (w - d + cells) % cells * cells + d;
  if (order == CellOrder::kEvenThenOdd)
    in_cell = w * depth_group + d % 2 * ((depth_group + 1) / 2) + d / 2;
  return group + int64_t{lane - w} * depth_group + in_cell;
}

int64_t PanelFormat::Offset(int64_t x, int64_t k, int64_t depth, int64_t lines) const {
  const int64_t padded = PaddedDepth(depth);
  const int64_t full = slab_depth != 0 ? slab_depth : padded;
  const int64_t slab = k / full;
  return slab * CeilDiv(lines, width) * RunLength(full) +
         x / width * RunLength(std::min(full, padded - slab * full)) +
         OffsetInRun(static_cast<int>(x % width), k % full);
}

std::string PanelFormat::ToString() const {
  constexpr std::array<const char*, 4> kOrders = {"", " depth-major", " diagonal",
                                                  " even-then-odd"};
  std::string text = StringPrintf("%s{width %d", DTypeName(dtype), width);
  const auto mention = [&](const char* name, int value, int usual) {
    if (value != 0 && value != usual) text += StringPrintf(", %s %d", name, value);
  };
  mention("depth_group", depth_group, 1);
  mention("cell_width", cell_width, width);
  if (static_cast<size_t>(order) < kOrders.size()) text += kOrders[static_cast<size_t>(order)];
  mention("depth_multiple", depth_multiple, depth_group);
  mention("slab_depth", slab_depth, 0);
  mention("end_padding", end_padding, 0);
  mention("length_multiple", length_multiple, 1);
  mention("alignment", alignment, 0);
  mention("shift", shift, 0);
  return text + (sums ? ", sums}" : "}");
}

}  // namespace kiln
