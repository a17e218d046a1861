#include "kiln/ops/planner/schedule.h"

#include <algorithm>

#include "kiln/core/base/string_printf.h"
#include "kiln/storage/input/row_locator.h"

namespace kiln {
namespace {

const char* DescribeAccess(Access access, const SideShape& side) {
  const InputKind kind = side.kind;
  if (access == Access::kInPlace) return "read in place";
  if (access == Access::kPanels) return "prepacked, read in place";
  if (access == Access::kGathered) return "virtual, read in place through row pointers";
  if (!side.blocks.empty()) return "block-quantised, and expanded to f32 a block at a time";
  if (kind == InputKind::kPacked)
    return "prepacked in a format that this kernel does not read, so it goes through a panel "
           "extractor";
  return kind == InputKind::kVirtual ? "virtual, filled a block at a time"
                                     : "packed a block at a time";
}

}  // namespace

SideShape SideShape::Of(const Side& side) {
  SideShape shape = {.kind = side.kind, .dtype = side.dtype, .lines = side.lines};
  if (side.kind == InputKind::kStrided) {
    // A stride that is never taken must not make two problems differ.
    shape.line_stride = side.lines > 1 ? side.line_stride : 0;
    shape.depth_stride = side.depth > 1 ? side.depth_stride : 1;
  } else if (side.kind == InputKind::kPacked) {
    const PanelFormat& format = side.packed->format;
    shape.blocks = side.packed->blocks;
    if (format.slab_depth != 0 || !shape.blocks.empty()) return shape;
    shape.panels = {
        format.dtype,       format.depth_group == 1 ? CellOrder::kWidthMajor : format.order,
        format.sums,        format.width,
        format.depth_group, std::max(format.depth_multiple, format.depth_group),
        format.shift};
  } else if (const RowLocator* locator = side.source->locator()) {
    shape.has_locator = true;
    shape.depth_stride = locator->step_bytes() / BytesOf(side.dtype);
  }
  return shape;
}

std::string Schedule::Describe(const Problem& problem) const {
  const char* a = DescribeAccess(transposed ? right : left, problem.left);
  if (!tile.blocks.empty()) a = "quantised to int8 by blocks";
  if (staged_bytes > 0)
    a = "copied a band of pixels at a time, and read there through row pointers";
  return StringPrintf(
      "%s%dx%dx%d: kernel %s%s. A is %s; W is %s. Blocks of %dx%dx%d in chunks of %d rows, on %d "
      "thread%s.",
      problem.batch > 1 ? StringPrintf("%d x ", problem.batch) : "", problem.left.lines,
      problem.right.lines, problem.depth, tile.ToString(),
      transposed ? ", on the transposed product, which fills more of each vector" : "", a,
      DescribeAccess(transposed ? left : right, problem.right), block_rows, block_cols,
      std::min(depth_block, problem.depth), chunk_rows, tasks, tasks == 1 ? "" : "s");
}

}  // namespace kiln
