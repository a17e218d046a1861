#ifndef KILN_OPS_CONV_WINOGRAD_WINOGRAD_FILTER_H_
#define KILN_OPS_CONV_WINOGRAD_WINOGRAD_FILTER_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/storage/input/gemm_operand.h"
#include "kiln/storage/tensor/blob.h"

namespace kiln {

// A 3x3 filter, and its transform for one size of tile. That has a *plane* for each element of the
// grid: the RHS of one product, as ordinary panels.
struct WinogradFilter {
  int planes() const { return (tile + 2) * (tile + 2); }
  int64_t panels() const { return CeilDiv(outputs, kPanelWidth); }
  int64_t panel_bytes() const { return channels * kPanelStepBytes; }
  // For so many panels. The extra line spreads the planes over the sets of the caches.
  int64_t PlaneBytes(int64_t count) const { return count * panel_bytes() + kCacheLineBytes; }
  int64_t group_bytes() const { return planes() * PlaneBytes(panels()); }
  // What Transform needs beside its target.
  int64_t ScratchBytes() const { return lines.kind == InputKind::kPacked ? 0 : 9 * panel_bytes(); }

  // Writes some of a group's panels in each plane.
  absl::Status Transform(Engine& engine, int64_t group, Range some, std::byte* target,
                         int64_t plane_bytes, std::byte* scratch) const;

  int tile;
  int64_t groups;
  int64_t channels;  // These two are of one group.
  int64_t outputs;
  // The first group, with a line for each output channel, and depth over (tap, channel).
  const GemmOperand& lines;
  int64_t group_stride;  // In the units of its origin.
};

// A plan's transformed filters. They are 1.8, 4 and 7.1 times as large as the filter, and the size
// of the image decides which is needed, so each is made by the first call that needs it.
class WinogradFilterStore {
 public:
  // The groups' planes, one after another. Once they are made, this is only an atomic load.
  absl::StatusOr<const std::byte*> Find(Engine& engine, const WinogradFilter& filter) const;
  int64_t bytes() const;

 private:
  static constexpr int32_t kUnmade = -1;
  static constexpr int32_t kMade = 0;

  struct Slot {
    // Otherwise the process that is making it. A forked child takes over from its parent.
    std::atomic<int32_t> maker = kUnmade;
    Blob planes;
  };

  mutable std::array<Slot, 3> slots_;
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_WINOGRAD_WINOGRAD_FILTER_H_
