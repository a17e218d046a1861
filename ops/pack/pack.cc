#include "kiln/ops/pack/pack.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "kiln/core/base/out_of_memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/runtime/resource_checks.h"
#include "kiln/storage/packed/packer.h"
#include "kiln/storage/tensor/blob.h"

namespace kiln {
namespace {

absl::Status CheckMatrix(const TensorView& matrix) {
  KILN_RETURN_IF_ERROR(matrix.layout().Validate());
  if (matrix.rank() != 2) {
    return absl::InvalidArgumentError(
        StringPrintf("Pack: the source is %s, but must be a matrix. PackOp takes batches.",
                     matrix.layout().ToString()));
  }
  if (matrix.data() == nullptr && !matrix.layout().HasZeroExtent())
    return absl::InvalidArgumentError("Pack: the source is null.");
  return absl::OkStatus();
}

int AlignmentOf(const PanelFormat& format) {
  return std::max(format.Normalized().alignment, format.sums ? 4 : 1);
}

}  // namespace

absl::StatusOr<PackedMatrix> PackMatrix(const Context& context, const TensorView& matrix,
                                        const PanelFormat& format) try {
  KILN_RETURN_IF_ERROR(CheckMatrix(matrix));
  KILN_ASSIGN_OR_RETURN(const PackedView shape, PackedView::At(nullptr, format, matrix.dtype(),
                                                               matrix.rows(), matrix.cols()));
  KILN_ASSIGN_OR_RETURN(
      Blob blob, Blob::Allocate(shape.total_bytes(),
                                std::max<int64_t>(AlignmentOf(format), Blob::kDefaultAlignment)));
  KILN_ASSIGN_OR_RETURN(const PackedMatrix packed,
                        PackMatrixInto(context, matrix, format, blob.bytes()));
  return PackedMatrix(packed.view(), std::make_shared<const Blob>(std::move(blob)));
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::StatusOr<PackedMatrix> PackMatrixInto(const Context& context, const TensorView& matrix,
                                            const PanelFormat& format,
                                            absl::Span<std::byte> memory) try {
  KILN_RETURN_IF_ERROR(CheckMatrix(matrix));
  return PackSegmentInto(context, matrix, format, {0, matrix.rows()}, {0, matrix.cols()}, memory);
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::StatusOr<PackedMatrix> PackSegmentInto(const Context& context, const TensorView& matrix,
                                             const PanelFormat& format, Range lines, Range depth,
                                             absl::Span<std::byte> memory) try {
  Engine& engine = EngineOf(context);
  KILN_RETURN_IF_ERROR(engine.status());
  KILN_RETURN_IF_ERROR(CheckMatrix(matrix));
  if (lines.begin < 0 || lines.begin > std::min(lines.end, matrix.rows()) || depth.begin < 0 ||
      depth.begin > depth.end || depth.end > matrix.cols()) {
    return absl::OutOfRangeError(StringPrintf(
        "Pack: lines %d..%d and depths %d..%d are not a segment of %s. Only the lines' end may lie "
        "past it.",
        lines.begin, lines.end, depth.begin, depth.end, matrix.layout().ToString()));
  }
  KILN_ASSIGN_OR_RETURN(
      const PackedView packed,
      PackedView::At(memory.data(), format, matrix.dtype(), lines.size(), depth.size()));
  const int64_t bytes = packed.total_bytes();
  KILN_RETURN_IF_ERROR(CheckPackingMemory("Pack", memory, bytes, AlignmentOf(format), {matrix}));

  const StridedLines source = StridedLines::OfRows(matrix).Segment(lines, depth);
  KILN_RETURN_IF_ERROR(engine.RunRanges(packed.panels(), bytes, [&](Range panels) {
    Packer(engine.cache())
        .PackPanels(source, format, packed.lines, panels, memory.data(),
                    const_cast<int32_t*>(packed.sums));
    return absl::OkStatus();
  }));
  return PackedMatrix(packed, nullptr);
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

}  // namespace kiln
