#include "kiln/core/kernel/sliding_abi.h"

#include <type_traits>

#include "kiln/core/base/string_printf.h"
#include "kiln/core/kernel/epilogue_text.h"

namespace kiln {

static_assert(std::has_unique_object_representations_v<SlidingKey>);
// The epilogue's generator finds the matrices where a microkernel has them.
static_assert(offsetof(SlidingArgs, output) == 0);

TileKey SlidingKey::EpilogueTile(int rows) const {
  return {.family = integer ? IndexOf(SelectFamily(ProductKind::kInt8, {})) : family,
          .rows = static_cast<uint8_t>(rows),
          .cols = cols,
          .epilogue = epilogue};
}

std::string SlidingKey::ToString() const {
  std::string text;
  if (job == Job::kTranspose) {
    text = StringPrintf("transpose %d channels by %d pixels", y.outputs, cols);
  } else {
    text = StringPrintf(
        "sliding %s %dx%d pixels, %dx%d taps on [%d,%d)x[%d,%d), %d groups of %d to %d channels",
        DTypeName(image), y.outputs, x.outputs, y.taps, x.taps, y.first, y.end, x.first, x.end,
        groups, group_inputs, cols / groups);
  }
  return text + EpilogueSuffix(epilogue);
}

}  // namespace kiln
