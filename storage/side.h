#ifndef KILN_STORAGE_SIDE_H_
#define KILN_STORAGE_SIDE_H_

#include <cstdint>

#include "absl/status/status.h"
#include "kiln/storage/packed_matrix.h"
#include "kiln/storage/packer.h"
#include "kiln/storage/panel_source.h"

namespace kiln {

enum class InputKind : uint8_t { kStrided, kPacked, kVirtual };

// The type that a product takes packed values to have: floats as they are stored, and integers as
// they were before any shift, widened to a byte.
DType ExtractedType(const PackedView& packed);

// One operand of a product as the driver sees it, whatever its kind: lines and depth, which can be
// had as panels in any format. It borrows everything.
struct Side : StridedLines {
  InputKind kind = InputKind::kStrided;
  // `origin` picks a matrix of a batch. It counts elements if strided; if packed, entries of
  // `batch` where there is one, and otherwise bytes; and lines if virtual.
  const PackedView* packed = nullptr;
  const PackedMatrix* batch = nullptr;
  const PanelSource* source = nullptr;

  PackedView Packed() const;
  // Packed data in another format goes through the panel extractor.
  absl::Status Fill(const PanelRequest& request) const;
};

}  // namespace kiln

#endif  // KILN_STORAGE_SIDE_H_
