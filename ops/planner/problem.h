#ifndef KILN_OPS_PLANNER_PROBLEM_H_
#define KILN_OPS_PLANNER_PROBLEM_H_

// What the planner is asked: a product's structure, without any address or value.

#include <cstdint>

#include "kiln/core/format/panel_format.h"
#include "kiln/core/kernel/tile_abi.h"
#include "kiln/storage/image/staged_image.h"
#include "kiln/storage/input/gemm_operand.h"

namespace kiln {

// How an operand arrives.
enum class OperandForm : uint8_t {
  kStrided,
  kPanels,            // Prepacked, in any panel format.
  kQuantizedWeights,  // Prepacked and block-quantised.
  kQuantizedRows,     // Activations that are quantised already.
  kVirtual,           // Can only fill panels.
  kLocated,           // Virtual, and can also tell where its rows lie.
  kStagedImage,       // Located, once a band of its pixels has been copied.
};

struct OperandShape {
  // The fields of a PanelFormat that decide whether a kernel can read it as it is.
  struct Panels {
    DType dtype = DType::kF32;
    CellOrder order = CellOrder::kWidthMajor;
    bool sums = false;
    int width = 0;  // Zero unless the form is kPanels and the format has no slabs.
    int depth_group = 0;
    int depth_multiple = 0;
    int shift = 0;

    static Panels Of(const PanelFormat& format);
    // Whether a kernel that wants `format` can read these, if their width suits it.
    bool Serve(const PanelFormat& format) const;
    friend bool operator==(const Panels&, const Panels&) = default;
  };

  OperandForm form = OperandForm::kStrided;
  DType dtype = DType::kF32;
  bool serves_bytes = false;  // Of a locator.
  Panels panels;
  QuantLayout quant;  // Of kQuantizedWeights.
  int64_t lines = 0;
  int64_t line_stride = 0;   // Of kStrided.
  int64_t depth_stride = 0;  // Of kStrided, or of the stretches that a locator gives.
  StagedImage::Size staged;  // Of kStagedImage.

  static OperandShape Of(const GemmOperand& operand);
  bool has_locator() const {
    return form == OperandForm::kLocated || form == OperandForm::kStagedImage;
  }
  friend bool operator==(const OperandShape&, const OperandShape&) = default;
};

struct Problem {
  ProductKind kind = ProductKind::kF32;
  OperandShape lhs;
  OperandShape rhs;
  int64_t depth = 0;
  int64_t batch = 1;
  bool batch_shares_rhs = false;
  // There is one row of outputs, and each is the dot product of its column with a row of the LHS of
  // its own. Both are contiguous f32.
  bool dots = false;
  bool needs_lhs_sums = false;
  bool needs_rhs_sums = false;
  EpilogueKey epilogue;

  // The product of the transposes, in the other order.
  Problem Transposed() const;
  bool output_is_strided() const {
    return epilogue.matrices[0].columns == MatrixShape::Spacing::kStrided;
  }
  friend bool operator==(const Problem&, const Problem&) = default;
};

}  // namespace kiln

#endif  // KILN_OPS_PLANNER_PROBLEM_H_
