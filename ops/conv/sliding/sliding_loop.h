#ifndef KILN_OPS_CONV_SLIDING_SLIDING_LOOP_H_
#define KILN_OPS_CONV_SLIDING_SLIDING_LOOP_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <tuple>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kiln/core/kernel/sliding_abi.h"
#include "kiln/ops/conv/sliding/sliding_call.h"
#include "kiln/ops/conv/sliding/sliding_passes.h"
#include "kiln/ops/conv/sliding/sliding_schedule.h"

namespace kiln {

// Computes pieces of a sliding convolution. It belongs to one task.
class SlidingLoop {
 public:
  struct Means {
    // Null leaves the key to the compiled-in kernel.
    absl::FunctionRef<SlidingFunction(const SlidingKey&)> find_kernel;
    PackerProvider& packers;
    std::byte* scratch;
    bool query_only = false;  // Looks up kernels and packers, but touches no operand.
  };

  SlidingLoop(const SlidingCall& call, const SlidingSchedule& schedule, const Means& means);

  absl::Status RunPieces(Range indices);

 private:
  // What tells this call's kernels apart.
  using Variant = std::tuple<int64_t, int64_t, int64_t>;
  struct KnownKernel {
    Variant variant;
    SlidingFunction function;
  };

  absl::Status RunPiece();
  absl::Status PrepareFilter(Range units);
  void SubtractZeroPoints(Range units, const std::byte* packed, std::byte* target) const;
  void RunTiles(int64_t z, const TileRun& rows, const TileRun& columns);
  // Runs `count` blocks of `cols` channels, from this block of the piece on.
  void RunBlocks(int64_t block, int64_t count, int64_t cols);
  void TransposeSums();
  void TransposeStretch(SlidingKey& key, std::array<int64_t, 3> place, int64_t pixels);
  const std::byte* Locate(const SlidingCall::Matrix& matrix, const std::array<int64_t, 3>& place,
                          int64_t channel) const;
  SlidingFunction KernelOf(const SlidingKey& key);
  void Call(SlidingFunction kernel, const SlidingKey& key) const;

  const SlidingCall& call_;
  const SlidingSchedule& schedule_;
  const Means& means_;

  SlidingSchedule::Piece piece_;
  Range channels_;  // The piece's outputs.
  PixelMap input_;
  int64_t input_unit_bytes_ = 0;
  const std::byte* filter_ = nullptr;  // Of the piece's first unit.
  Range prepared_units_;
  SlidingCall::Matrix sums_;

  std::array<int64_t, 3> place_;  // Of the first output of the tiles at hand.
  int64_t place_bytes_ = 0;       // Of its first tap.
  int64_t tile_rows_ = 0;
  SlidingKey key_;
  SlidingArgs args_;
  std::array<KnownKernel, 32> known_;
  size_t lookups_ = 0;
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_SLIDING_SLIDING_LOOP_H_
