#ifndef KILN_OPS_ATTENTION_BLOCK_PREFETCH_H_
#define KILN_OPS_ATTENTION_BLOCK_PREFETCH_H_

// Hardware prefetchers do not follow a cache's strides and gaps, and a burst of prefetches stalls
// the core. So the cache lines of a block of K, or of V, are listed once, in the order of their
// addresses, and the microkernels work through the list for the next block as they multiply this
// one.

#include <cstddef>
#include <cstdint>

#include "kiln/core/kernel/tile_abi.h"
#include "kiln/ops/attention/attention_call.h"

namespace kiln {

class BlockPrefetch {
 public:
  BlockPrefetch() = default;
  // For units of this many heads. Each head's block takes `calls` calls of a microkernel, with up
  // to `turns` turns of its depth loop in each.
  BlockPrefetch(const HeadTensor& tensor, int64_t keys, int64_t heads, int64_t calls,
                int64_t turns);

  int16_t lines_per_turn() const { return lines_per_turn_; }
  int64_t list_bytes() const { return entries_ * int64_t{sizeof(int64_t)}; }
  void WriteList(const HeadTensor& tensor, int64_t* list) const;

  // Gives one call of a microkernel, for the unit's head of this index, its share of the block at
  // `next`.
  void Aim(const int64_t* list, int64_t head, int64_t call, const std::byte* next,
           TileArgs& args) const;

 private:
  int64_t heads_ = 0;
  // A head's block is `runs` stretches of adjacent bytes.
  int64_t runs_ = 0;
  int64_t run_stride_ = 0;
  int64_t run_lines_ = 0;
  int64_t lines_per_call_ = 0;
  int16_t lines_per_turn_ = 0;
  int64_t entries_ = 0;
};

}  // namespace kiln

#endif  // KILN_OPS_ATTENTION_BLOCK_PREFETCH_H_
