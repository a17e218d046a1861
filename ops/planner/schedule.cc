#include "kiln/ops/planner/schedule.h"

#include <algorithm>

#include "kiln/core/base/string_printf.h"

namespace kiln {
namespace {

const char* DescribePacking(OperandForm form) {
  if (form == OperandForm::kStrided) return "packed a block at a time";
  if (form == OperandForm::kQuantizedWeights)
    return "block-quantised, and expanded to f32 a block at a time";
  if (form != OperandForm::kPanels) return "virtual, filled a block at a time";
  return "prepacked in a format that this kernel does not read, so it goes through a panel "
         "extractor";
}

const char* DescribeAccess(Access access, OperandForm form) {
  switch (access) {
    case Access::kStrided:
      return "read in place";
    case Access::kPanels:
    case Access::kQuantizedWeights:
      return "prepacked, read in place";
    case Access::kQuantizedRows:
      return "quantised already, and read in place";
    case Access::kGathered:
      return "virtual, read in place through row pointers";
    case Access::kQuantizing:
      return "quantised to int8 by blocks";
    case Access::kStaging:
      return "copied a band of pixels at a time, and read there through row pointers";
    case Access::kPacking:
      break;
  }
  return DescribePacking(form);
}

}  // namespace

std::string Schedule::Describe(const Problem& problem) const {
  return StringPrintf(
      "%s%dx%dx%d: kernel %s%s. A is %s; W is %s. Blocks of %dx%dx%d in chunks of %d rows, on %d "
      "thread%s%s.",
      problem.batch > 1 ? StringPrintf("%d x ", problem.batch) : "", problem.lhs.lines,
      problem.rhs.lines, problem.depth, tile.ToString(),
      transposed ? ", on the transposed product, which fills more of each vector" : "",
      DescribeAccess(transposed ? rhs : lhs, problem.lhs.form),
      DescribeAccess(transposed ? lhs : rhs, problem.rhs.form), block_rows, block_cols,
      std::min(depth_block, problem.depth), chunk_rows, division.tasks,
      division.tasks == 1 ? "" : "s", shared_lhs ? ", which first convert the LHS together" : "");
}

}  // namespace kiln
