#ifndef KILN_STORAGE_INPUT_GEMM_OPERAND_H_
#define KILN_STORAGE_INPUT_GEMM_OPERAND_H_

#include <cstdint>

#include "absl/status/status.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/storage/input/input.h"
#include "kiln/storage/input/panel_source.h"
#include "kiln/storage/packed/packed_matrix.h"
#include "kiln/storage/packed/packer.h"

namespace kiln {

class StagedImage;

// One operand of a product as the loop nest sees it, whatever its kind: lines and depth, which can
// be had as panels in any format. It borrows everything.
struct GemmOperand : StridedLines {
  InputKind kind = InputKind::kStrided;
  // `origin` picks a matrix of a batch. It counts elements if strided; if packed, entries of
  // `batch` where there is one, and otherwise bytes; and lines if virtual.
  const PackedView* packed = nullptr;
  const PackedMatrix* batch = nullptr;
  const PanelSource* source = nullptr;
  const StagedImage* staged = nullptr;  // If not null, `source` is the patches of its copy.
  uint8_t family = 0;                   // Of the kernels that a quantised input is laid out for.

  PackedView Packed() const;
  // Packed data in another format goes through the panel extractor.
  absl::Status Fill(const PanelRequest& request) const;
};

// Empty unless the input is block-quantised weights, or activations that are quantised for some.
inline const QuantLayout& QuantLayoutOf(const Input& input) { return input.packed_.quant; }

// The input's first matrix, as A or as W. The result borrows the input.
GemmOperand GemmOperandOf(const Input& input, bool is_weights);

// An operand that is never read may be null, and C++ allows no offset from null. This gives it an
// address that no offset of a valid layout can wrap, and that is not in any process.
inline const std::byte* OrNowhere(const std::byte* data) {
  return data != nullptr ? data : reinterpret_cast<const std::byte*>(uintptr_t{1} << 62);
}

}  // namespace kiln

#endif  // KILN_STORAGE_INPUT_GEMM_OPERAND_H_
