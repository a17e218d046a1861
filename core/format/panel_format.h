#ifndef KILN_CORE_FORMAT_PANEL_FORMAT_H_
#define KILN_CORE_FORMAT_PANEL_FORMAT_H_

#include <cstdint>
#include <string>
#include <tuple>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kiln/core/base/api.h"
#include "kiln/core/tensor/dtype.h"

namespace kiln {

// Where the element (w, d) lies in a cell of cell_width lines by depth_group depths.
enum class CellOrder : uint8_t {
  kWidthMajor,   // w * depth_group + d
  kDepthMajor,   // d * cell_width + w
  kDiagonal,     // (w - d) mod cell_width * cell_width + d; the cell must be square
  kEvenThenOdd,  // Width-major, with each line's even depths before its odd ones.
};

// Both operands of a product are a set of lines (rows of A, columns of W), each of depth K. A panel
// holds `width` lines in the order a kernel reads them. With width = 3, depth_group = 2 and two
// lines of depth 3 (letter = line):
//
//     a0 a1 a2         depth 0..1           depth 2..3
//     b0 b1 b2  ->  | a0 a1 b0 b1 .  .  | a2 .  b2 .  .  .  |      . = padding
//
// Depth is grouped because a dot instruction folds adjacent values into one lane. Padding is always
// written as zero: kernels multiply it, and 0 * NaN is not 0. From the outside in, the order is
// slab, panel, depth group, cell, position in the cell.
struct PanelFormat {
  DType dtype = DType::kF32;  // As stored.
  int width = 1;              // Lines per panel.
  int depth_group = 1;        // 1 for FMA, 2 for 16-bit pairs, 4 for 8-bit dot products.
  int cell_width = 0;         // Divides width. Zero means width.
  CellOrder order = CellOrder::kWidthMajor;
  int depth_multiple = 0;   // Depth is padded to this multiple of depth_group. Zero means that.
  int slab_depth = 0;       // A multiple of depth_multiple. Zero keeps each panel whole.
  int end_padding = 0;      // Spare depths after each panel, for kernels that load ahead.
  int length_multiple = 0;  // A panel's elements are padded to this. Zero keeps panels aligned.
  int alignment = 0;        // Of the buffer, in bytes. Zero means one element.
  int shift = 0;            // Integers are stored as value - shift, wrapping.
  bool sums = false;        // Packing also gives each line's sum of value - shift.

  static constexpr int kMaxWidth = 1024;
  static constexpr int kMaxDepthGroup = 256;

  KILN_API absl::Status Validate() const;
  // Whether this format can hold values of type `source`.
  KILN_API absl::Status ValidateSource(DType source) const;

  // The rest need a valid format.

  // With the zeros above resolved, and fields that have no effect reset.
  KILN_API PanelFormat Normalized() const;
  // Whether data packed in this format can serve a kernel that asks for `wanted`.
  KILN_API bool Serves(const PanelFormat& wanted) const;

  // Lengths and offsets count elements.
  KILN_API int64_t PaddedDepth(int64_t depth) const;
  // One panel's part of a slab of `padded_depth`.
  KILN_API int64_t RunLength(int64_t padded_depth) const;
  KILN_API int64_t PanelLength(int64_t depth) const;
  // Of `lines` lines. Fails if a size is negative or the bytes would overflow.
  KILN_API absl::StatusOr<int64_t> Length(int64_t depth, int64_t lines) const;
  // Within one panel's part of one slab.
  KILN_API int64_t OffsetInRun(int lane, int64_t k) const;
  // Of depth k of line x, in a packed matrix of `lines` lines and `depth`.
  KILN_API int64_t Offset(int64_t x, int64_t k, int64_t depth, int64_t lines) const;

  KILN_API std::string ToString() const;

  // Formats are equal when they are equal once normalised.
  friend bool operator==(const PanelFormat& a, const PanelFormat& b) {
    return a.Normalized().Fields() == b.Normalized().Fields();
  }
  template <typename H>
  friend H AbslHashValue(H state, const PanelFormat& format) {
    return H::combine(std::move(state), format.Normalized().Fields());
  }

 private:
  std::tuple<DType, int, int, int, CellOrder, int, int, int, int, int, int, bool> Fields() const {
    return {dtype,      width,       depth_group,     cell_width, order, depth_multiple,
            slab_depth, end_padding, length_multiple, alignment,  shift, sums};
  }
};

}  // namespace kiln

#endif  // KILN_CORE_FORMAT_PANEL_FORMAT_H_
