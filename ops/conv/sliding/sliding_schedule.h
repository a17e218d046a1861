#ifndef KILN_OPS_CONV_SLIDING_SLIDING_SCHEDULE_H_
#define KILN_OPS_CONV_SLIDING_SLIDING_SCHEDULE_H_

#include <array>
#include <cstdint>
#include <string>

#include "kiln/core/kernel/sliding_abi.h"
#include "kiln/ops/conv/sliding/sliding_call.h"
#include "kiln/storage/image/image_box.h"

namespace kiln {

// How a SlidingCall runs. No choice here changes a result.
//
// The output is cut into pieces, each a range of units by a box of one image's pixels. Where the
// channels lie apart, a task copies the piece's input to scratch before it sums, or leaves the sums
// there and transposes them afterwards.
struct SlidingSchedule {
  enum Axis : uint8_t { kUnit, kImage, kZ, kY, kX, kAxes };
  using Extents = std::array<int64_t, kAxes>;
  using Piece = std::array<Range, kAxes>;

  // With `all_threads`, even a small call is spread over them, as they are running anyway.
  SlidingSchedule(const SlidingCall& call, const KernelFamily& f32_family, int threads,
                  bool all_threads);

  // Takes the first of `indices`, joined to as many of the next as can run with it.
  Piece TakePiece(Range& indices) const;
  // Those of one of `parts` parts, which have nearly the same number of outputs.
  Range PiecesOf(int64_t part, int64_t parts) const;
  std::string Describe(const SlidingCall& call) const;

  SlidingKey key;  // For the largest tile, of a whole block, without padding.
  bool copies_input;
  bool transposes_output;
  bool prepares_filter;
  ImageBox box;  // If it copies the input.
  Extents extents;
  Extents piece;
  // The axes along which pieces are numbered, the last fastest.
  std::array<Axis, kAxes> order = {kUnit, kImage, kZ, kY, kX};
  int64_t pieces = 1;
  int tasks;
  int64_t band_tiles;  // The most rows of tiles whose left edges run before their middles.

  // Where the parts of a task's scratch lie. The passes come first.
  int64_t filter_offset = 0;
  int64_t input_offset = 0;
  int64_t sums_offset = 0;
  int64_t sums_pixel_bytes = 0;
  int64_t scratch_bytes = 0;

 private:
  void ChooseTile(const SlidingCall& call);
  void CutForCache(const SlidingCall& call);
  void CutForTasks();
  void FitWindowToInput(const SlidingCall& call);
  void ChooseOrder();
  void DescribeEpilogue(const SlidingCall& call);
  void LayOutScratch(const SlidingCall& call);
  int64_t FirstPieceOf(int64_t part, int64_t parts) const;
};

MatrixShape::Spacing SpacingOfColumns(int64_t bytes, DType type);

}  // namespace kiln

#endif  // KILN_OPS_CONV_SLIDING_SLIDING_SCHEDULE_H_
