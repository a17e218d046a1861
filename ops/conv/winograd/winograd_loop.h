#ifndef KILN_OPS_CONV_WINOGRAD_WINOGRAD_LOOP_H_
#define KILN_OPS_CONV_WINOGRAD_WINOGRAD_LOOP_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "kiln/core/kernel/winograd_abi.h"
#include "kiln/ops/conv/parts/line_prefetcher.h"
#include "kiln/ops/conv/parts/pixel_writer.h"
#include "kiln/ops/conv/parts/tile_runner.h"
#include "kiln/ops/conv/winograd/winograd_schedule.h"

namespace kiln {

// Runs the units of one task of Winograd's method.
class WinogradLoop {
 public:
  // `planes` are a plan's transformed filter, or null.
  WinogradLoop(Engine& engine, const WinogradCall& call, const WinogradSchedule& schedule,
               const std::byte* planes, std::byte* scratch);

  absl::Status Run(int64_t unit_index);

 private:
  // Some of the unit's tiles that lie side by side.
  struct TileRow {
    int64_t image;
    int64_t y;  // These two are of the first tile's first output.
    int64_t x;
    int64_t count;
    int64_t first;  // Its row in the planes.
  };
  // What the transforms of one call differ in.
  struct Variety {
    WinogradStage stage;
    bool fused;
    uint8_t channels;
    WinogradKey::Part part;

    friend bool operator==(const Variety&, const Variety&) = default;
  };
  struct KnownTransform {
    Variety variety;
    WinogradFunction function;
  };

  template <typename Visit>
  void ForEachTileRow(Range tiles, int64_t most_tiles, Visit visit) const;
  void TransformInputs();
  void TransformInputRow(const TileRow& row, const WinogradArgs::Grid& pixels, int64_t first_x,
                         Range channels);
  void ListPixelsToCome(LinePrefetcher& prefetcher);
  void Multiply();
  void TransformOutputs();
  // Without `pixels`, it runs the epilogue into the output. If there is no code for that, it
  // returns false, and has written nothing.
  bool TransformOutputRow(const TileRow& row, Range cols, const WinogradArgs::Grid* pixels);
  void WriteThroughScratch(const TileRow& row);
  WinogradArgs::Grid GridOf(const WinogradSchedule::Planes& planes, int64_t row,
                            int64_t channel) const;

  WinogradKey KeyOf(const Variety& variety) const;
  WinogradFunction Find(const Variety& variety);
  // Runs args_ on so many channels: whole vectors, and then the rest.
  void Transform(Variety variety, int64_t channels);

  Engine& engine_;
  const WinogradCall& call_;
  const WinogradSchedule& schedule_;
  const int64_t tile_;
  const int64_t lanes_;
  const std::byte* planes_;
  std::byte* scratch_;
  TileRunner products_;
  std::optional<PixelWriter> writer_;
  WinogradSchedule::Unit unit_;
  std::array<KnownTransform, 48> known_;
  size_t known_count_ = 0;
  WinogradArgs args_ = {};
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_WINOGRAD_WINOGRAD_LOOP_H_
