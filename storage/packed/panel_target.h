#ifndef KILN_STORAGE_PACKED_PANEL_TARGET_H_
#define KILN_STORAGE_PACKED_PANEL_TARGET_H_

#include <cstddef>
#include <cstdint>

#include "kiln/core/format/panel_format.h"

namespace kiln {

// Where panels are being written. It borrows that memory.
struct PanelTarget {
  std::byte* data;
  int64_t panel_bytes;      // From one panel to the next.
  int32_t* sums = nullptr;  // If not null, each line's sum of value - shift is added here.
  // Internal, and null for a source. Each line of floats is multiplied by its entry and rounded to
  // nearest even, and these integers are what is packed. The panels must be one line wide.
  const float* multipliers = nullptr;

  // The part from line `x`, which starts a panel, and from depth `k`, which starts a group.
  PanelTarget From(const PanelFormat& format, int64_t x, int64_t k) const {
    return {data + x / format.width * panel_bytes + k * format.width * BytesOf(format.dtype),
            panel_bytes, sums != nullptr ? sums + x : nullptr,
            multipliers != nullptr ? multipliers + x : nullptr};
  }
};

}  // namespace kiln

#endif  // KILN_STORAGE_PACKED_PANEL_TARGET_H_
