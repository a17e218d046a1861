#include "kiln/ops/conv/winograd/winograd_conv.h"

#include "absl/hash/hash.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/jit/runtime/kernel_lister.h"
#include "kiln/ops/conv/winograd/winograd_loop.h"
#include "kiln/ops/runtime/resource_checks.h"
#include "kiln/ops/runtime/verbose.h"

namespace kiln {

absl::Status RunWinograd(Engine& engine, const WinogradCall& call, const Resources& resources) {
  KILN_RETURN_IF_ERROR(CheckShare(call.pixels.name(), resources.share, resources.shares));
  const WinogradSchedule schedule(engine, call, resources.shares);
  ReportPlanIfNew(engine,
                  absl::HashOf(call.image.extents, schedule.units.count, schedule.units.task_bytes),
                  [&] { return DescribeWinograd(engine, call).summary; });
  const std::byte* planes = nullptr;
  if (call.store != nullptr) {
    KILN_ASSIGN_OR_RETURN(planes, call.store->Find(engine, call.filter));
  }
  return RunWorkUnits(engine, call.pixels.name(), schedule.units, resources,
                      [&](NextUnit next, std::byte* scratch) {
                        WinogradLoop loop(engine, call, schedule, planes, scratch);
                        while (const std::optional<int64_t> unit = next())
                          KILN_RETURN_IF_ERROR(loop.Run(*unit));
                        return absl::OkStatus();
                      });
}

absl::StatusOr<int64_t> WinogradScratchBytes(const Engine& engine, const WinogradCall& call,
                                             int shares) {
  KILN_RETURN_IF_ERROR(CheckShare(call.pixels.name(), 0, shares));
  return WinogradSchedule(engine, call, shares).units.ScratchBytes(shares);
}

Description DescribeWinograd(const Engine& engine, const WinogradCall& call) {
  const WinogradSchedule schedule(engine, call, /*shares=*/0);
  const auto tile = static_cast<uint8_t>(call.filter.tile);
  const auto side = static_cast<uint8_t>(tile + 2);
  const uint8_t family = schedule.product.family;
  const auto lanes = static_cast<uint8_t>(schedule.product.kernel_family().lanes);
  KernelLister lister(engine.isa().isa);
  lister.ListWinograd({WinogradStage::kInput, tile, family, lanes, {0, side, 0, side}});
  lister.FindTile(schedule.product);
  lister.ListWinograd({WinogradStage::kOutput,
                       tile,
                       family,
                       lanes,
                       {0, tile, 0, tile},
                       schedule.fuses ? call.pixels.epilogue : EpilogueKey()});
  const WinogradSchedule::Unit unit = schedule.UnitAt(0);
  const WorkUnits& units = schedule.units;
  return {StringPrintf(
              "Winograd F(%dx%d, 3x3): kernel %s. %d unit%s of %d tiles and %d channels, on "
              "%d thread%s. The image is %s, and the output is written %s. ISA: %s",
              tile, tile, schedule.product.ToString(), units.count, units.count == 1 ? "" : "s",
              unit.tiles.size(), unit.cols.size(), units.tasks, units.tasks == 1 ? "" : "s",
              call.image.IsReadInPlace() ? "read in place" : "copied a row of tiles at a time",
              schedule.fuses ? "by the transform" : "through scratch", engine.isa().reason),
          lister.listing()};
}

}  // namespace kiln
