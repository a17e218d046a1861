#include "kiln/ops/attention/block_prefetch.h"

#include <algorithm>

namespace kiln {
namespace {

constexpr int64_t kMostLinesPerTurn = 16;

}  // namespace

BlockPrefetch::BlockPrefetch(const HeadTensor& tensor, int64_t keys, int64_t heads, int64_t calls,
                             int64_t turns)
    : heads_(heads) {
  const int64_t bytes = BytesOf(tensor.dtype);
  const bool by_rows = tensor.element_bytes == bytes;
  if (keys < kBlockKeys || turns == 0 || !(by_rows || tensor.row_bytes == bytes)) return;
  runs_ = by_rows ? kBlockKeys : tensor.elements;
  run_stride_ = by_rows ? tensor.row_bytes : tensor.element_bytes;
  run_lines_ = CeilDiv((by_rows ? tensor.elements : kBlockKeys) * bytes, kCacheLineBytes);
  const int64_t lines = runs_ * run_lines_;
  lines_per_call_ = CeilDiv(lines, calls);
  lines_per_turn_ =
      static_cast<int16_t>(std::min(CeilDiv(lines_per_call_, turns), kMostLinesPerTurn));
  // The last call may run on past its share.
  entries_ = heads * lines + calls + turns * lines_per_turn_;
}

void BlockPrefetch::WriteList(const HeadTensor& tensor, int64_t* list) const {
  int64_t* next = list;
  for (int64_t run = 0; run < runs_; ++run) {
    for (int64_t head = 0; head < heads_; ++head) {
      for (int64_t line = 0; line < run_lines_; ++line)
        *next++ = run * run_stride_ + head * tensor.head_bytes + line * kCacheLineBytes;
    }
  }
  std::fill(next, list + entries_, 0);
}

void BlockPrefetch::Aim(const int64_t* list, int64_t head, int64_t call, const std::byte* next,
                        TileArgs& args) const {
  args.prefetch_list = list + head * runs_ * run_lines_ + call * lines_per_call_;
  args.prefetch_offset = reinterpret_cast<intptr_t>(next);
}

}  // namespace kiln
