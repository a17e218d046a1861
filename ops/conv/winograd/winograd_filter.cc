#include "kiln/ops/conv/winograd/winograd_filter.h"

#include <chrono>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/process.h"
#include "kiln/core/portable/winograd.h"

namespace kiln {

absl::Status WinogradFilter::Transform(Engine& engine, int64_t group, Range some, std::byte* target,
                                       int64_t plane_bytes, std::byte* scratch) const {
  const KernelFamily& family = engine.Family(ProductKind::kF32);
  const WinogradKey key = {.stage = WinogradStage::kFilter,
                           .tile = static_cast<uint8_t>(tile),
                           .family = IndexOf(family),
                           .channels = static_cast<uint8_t>(family.lanes),
                           .part = {.end_row = 3, .end_col = 3}};
  const WinogradFunction function = engine.cache().FindWinograd(key);
  // A tap of a panel is one long run of lanes.
  WinogradArgs args = {.source = {scratch, 3 * panel_bytes(), panel_bytes()},
                       .target = {target, (tile + 2) * plane_bytes, plane_bytes},
                       .tiles = 1,
                       .vectors = channels * kPanelWidth / family.lanes};
  GemmOperand source = lines;
  source.origin += group * group_stride;
  for (int64_t panel = some.begin; panel < some.end; ++panel, args.target.data += panel_bytes()) {
    if (source.kind == InputKind::kPacked) {
      const PackedView packed = source.Packed();
      args.source.data = const_cast<std::byte*>(packed.data) + panel * packed.panel_bytes;
    } else {
      KILN_RETURN_IF_ERROR(
          source.Fill({FormatOfFloatWeights(DType::kF32),
                       {panel * kPanelWidth, std::min(outputs, (panel + 1) * kPanelWidth)},
                       {0, 9 * channels},
                       {scratch, ScratchBytes()},
                       Packer(engine.cache())}));
    }
    if (function != nullptr)
      function(&args);
    else
      RunPortableWinograd(key, args);
  }
  return absl::OkStatus();
}

absl::StatusOr<const std::byte*> WinogradFilterStore::Find(Engine& engine,
                                                           const WinogradFilter& filter) const {
  Slot& slot = slots_[filter.tile / 2 - 1];
  for (int32_t maker = slot.maker; maker != kMade; maker = slot.maker) {
    if (maker == ProcessId() || !slot.maker.compare_exchange_strong(maker, ProcessId())) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
      continue;
    }
    int32_t outcome = kUnmade;  // If memory runs out, the next call tries again.
    const absl::Cleanup finish = [&] { slot.maker = outcome; };
    KILN_ASSIGN_OR_RETURN(Blob planes, Blob::Allocate(filter.groups * filter.group_bytes()));
    // On this thread alone, since a host's other threads may be waiting here.
    KILN_RETURN_IF_ERROR(engine.RunTasks(1, [&](int) {
      absl::Status status;
      for (int64_t group = 0; group < filter.groups; ++group) {
        status.Update(filter.Transform(engine, group, {0, filter.panels()},
                                       planes.data() + group * filter.group_bytes(),
                                       filter.PlaneBytes(filter.panels()), /*scratch=*/nullptr));
      }
      return status;
    }));
    slot.planes = std::move(planes);
    outcome = kMade;
  }
  return slot.planes.data();
}

int64_t WinogradFilterStore::bytes() const {
  int64_t total = 0;
  for (const Slot& slot : slots_) total += slot.maker == kMade ? slot.planes.size() : 0;
  return total;
}

}  // namespace kiln
