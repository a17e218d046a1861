#include "kiln/ops/gemm/segments.h"

#include <algorithm>
#include <utility>

namespace kiln {
namespace {

Segment PartOfOneChain(const TileKey& tile, Range depth, int64_t total_depth) {
  const int64_t resume = depth.begin > 0 ? Segment::kResume : 0;
  const int64_t end = depth.end < total_depth ? Segment::kSuspend : Segment::kFinish;
  const int64_t whole_spans = RoundUp(depth.size(), tile.quant.span_depth());
  return {.steps = whole_spans / tile.kernel_family().depth_group(),
          .flags = resume | end | Segment::kLast};
}

// For weights that the kernel expands. It needs a span's header, even to start in its middle.
void PlaceInSpan(const TileKey& tile, int64_t k, Segment& segment) {
  const int64_t into_span = k % tile.quant.span_depth();
  segment.b_offset = tile.BytesOfB(k - into_span);
  if (into_span != 0) segment.flags |= Segment::kMidSpan;
}

}  // namespace

int64_t MostSegments(const TileKey& tile, int64_t block_depth) {
  return (tile.gathered ? block_depth : block_depth / kRunDepth) + 2;
}

void ListSegments(const TileKey& tile, Range depth, int64_t total_depth, const FetchedBlock& lhs,
                  const FetchedBlock& rhs, int64_t pattern, Segment* segments) {
  const SumOrder order = tile.traits().order;
  if (order == SumOrder::kOneChain) {
    *segments = PartOfOneChain(tile, depth, total_depth);
    return;
  }
  // ORing a depth with this gives the last of its run. Without runs, all depths are in one.
  const int64_t run_mask = order == SumOrder::kRuns ? kRunDepth - 1 : INT64_MAX / 2;
  const int group_shift = tile.kernel_family().depth_group() / 2;
  Segment* next = segments;
  bool has_total = depth.begin >= kRunDepth;
  int64_t run = 0;
  const auto close_run = [&](int64_t flag) {
    next[-1].flags |= (has_total ? Segment::kAddTotal : 0) | flag;
    has_total = true;
  };
  const auto add_stretch = [&](Range stretch, int64_t a_offset) {
    for (int64_t k = stretch.begin, end = 0; k < stretch.end; k = end) {
      end = std::min(stretch.end, (k | run_mask) + 1);
      if (std::exchange(run, k | run_mask) != (k | run_mask) && next != segments)
        close_run(Segment::kSaveTotal);
      *next++ = {a_offset + ((k - stretch.begin) >> group_shift) * lhs.step_bytes,
                 ((k - depth.begin) >> group_shift) * rhs.step_bytes,
                 ((end - k - 1) >> group_shift) + 1, 0};
      if (tile.expands()) PlaceInSpan(tile, k - depth.begin, next[-1]);
    }
  };
  if (lhs.locator != nullptr)
    lhs.locator->ForEachStretch(pattern, depth, add_stretch);
  else
    add_stretch(depth, 0);
  if (next == segments) *next++ = {};

  if (depth.begin % kRunDepth != 0) segments->flags |= Segment::kResume;
  if (depth.end == total_depth)
    close_run(Segment::kFinish);
  else if (depth.end % kRunDepth == 0)
    close_run(Segment::kSaveTotal);
  else
    next[-1].flags |= Segment::kSuspend;
  next[-1].flags |= Segment::kLast;
}

}  // namespace kiln
