#ifndef KILN_OPS_ATTENTION_CACHE_READER_H_
#define KILN_OPS_ATTENTION_CACHE_READER_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "kiln/core/kernel/pack_abi.h"
#include "kiln/ops/attention/attention_schedule.h"
#include "kiln/ops/attention/key_mask.h"
#include "kiln/storage/packed/packer.h"

namespace kiln {

// Brings blocks of keys and values to where, and as, the microkernels read them.
class CacheReader {
 public:
  // As the RHS of a tile.
  struct Panels {
    const std::byte* data;
    int64_t panel_bytes;
    int64_t step_bytes;
  };

  CacheReader(const AttentionSchedule& schedule, PackerProvider& packers, std::byte* scratch);

  // What the panels hold, and how far apart their steps are.
  static DType TypeOfKeys(const AttentionCall& call, const AttentionSchedule& schedule);
  static DType TypeOfValues(const AttentionCall& call, const AttentionSchedule& schedule);
  static int64_t KeyStepBytes(DType type);

  // K^T, with a column for each key of the block.
  Panels Keys(const AttentionCall& call, int64_t kv_head, const KeyBlock& block);
  // Some columns of V, with a step for each key of the block.
  Panels Values(const AttentionCall& call, int64_t kv_head, const KeyBlock& block, Range cols);

 private:
  // Packs blocks that mostly have one shape, and so spares them the search for a packer.
  class Repacker {
   public:
    explicit Repacker(PackerProvider& provider) : packer_(provider) {}
    void Pack(const StridedLines& source, const PanelFormat& format, PanelTarget target);

   private:
    Packer packer_;
    std::array<int64_t, 3> shape_ = {-1};  // All that can change from one block to the next.
    PackCall call_;
  };

  // One head of a block of K or V, where it lies or, if it is scattered, gathered.
  HeadTensor BlockOf(const AttentionCall& call, const HeadTensor& tensor, int64_t kv_head,
                     const KeyBlock& block);
  // Its rows, as they are or expanded to f32.
  StridedLines RowsOf(const HeadTensor& block, int64_t keys, int64_t depth);

  const AttentionSchedule& schedule_;
  std::byte* panels_;
  std::byte* staging_;
  std::byte* gathered_;
  Repacker transposer_;
  Repacker widener_;
  Repacker value_packer_;
};

}  // namespace kiln

#endif  // KILN_OPS_ATTENTION_CACHE_READER_H_
