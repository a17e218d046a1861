#ifndef KILN_STORAGE_INPUT_ROW_LOCATOR_H_
#define KILN_STORAGE_INPUT_ROW_LOCATOR_H_

#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "kiln/core/base/arithmetic.h"
#include "kiln/core/kernel/tile_abi.h"

namespace kiln {

// Tells kernels where a virtual input's values lie, so that nothing is copied. Its lines fall into
// patterns. Lines of one pattern have their values at the same offsets from each line's own start,
// and are zero everywhere else.
class RowLocator {
 public:
  struct Group {
    int64_t pattern;
    int64_t first;  // Its rows in the table.
    int64_t count;
    int64_t spare = 0;  // For SortLines to work with.
  };

  virtual ~RowLocator() = default;

  // Offsets count bytes from here.
  virtual const std::byte* base() const = 0;
  // From one depth to the next within a stretch.
  virtual int64_t step_bytes() const = 0;
  // Whether a kernel of 8-bit integers can follow it: each stretch is whole groups of four adjacent
  // bytes, and what lies between stretches is the code zero.
  virtual bool serves_bytes() const { return false; }
  // Lists `lines` in `table`, pattern by pattern, with row = line - `row_origin`. Both arrays have
  // room for one entry a line. Returns the number of groups.
  virtual int64_t SortLines(Range lines, int64_t row_origin, GatheredRow* table,
                            Group* groups) const = 0;
  // Visits, in ascending order, the stretches of `depth` that hold values, each with its offset.
  virtual void ForEachStretch(int64_t pattern, Range depth,
                              absl::FunctionRef<void(Range, int64_t)> visit) const = 0;
};

}  // namespace kiln

#endif  // KILN_STORAGE_INPUT_ROW_LOCATOR_H_
