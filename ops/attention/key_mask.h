#ifndef KILN_OPS_ATTENTION_KEY_MASK_H_
#define KILN_OPS_ATTENTION_KEY_MASK_H_

#include <array>
#include <cstdint>

#include "absl/types/span.h"
#include "kiln/core/kernel/softmax_abi.h"
#include "kiln/ops/attention/attention_call.h"
#include "kiln/ops/attention/attention_schedule.h"

namespace kiln {

// kBlockKeys lanes, which hold consecutive keys. The last block of a call starts early, so that it
// is whole, and masks the lanes that the one before it has.
struct KeyBlock {
  int64_t first_key = 0;
  int own_lane = 0;   // The first that is not the earlier block's.
  bool plain = true;  // No query of the unit masks a lane, or adds anything to one.
  uint64_t seen = 0;  // A bit for each lane that some query of the unit does not mask.
  Range queries;      // Those that do not mask every lane lie here.

  int64_t first_row = 0;  // Of K and V, unless the keys are scattered.
  bool scattered = false;
  uint64_t absent = 0;  // A bit for each lane that key_rows masks.
};

// All that a call adds to its scores: the mask, the causal rule, the window and ALiBi.
class KeyMask {
 public:
  // Both must outlive it.
  KeyMask(const AttentionCall& call, const AttentionUnit& unit) : call_(call), unit_(unit) {}

  // Lists, in order, the blocks that have a key for any query of the unit. `room` can hold them
  // all.
  absl::Span<const KeyBlock> ListBlocks(KeyBlock* room) const;

  // Adds to the scores of some of the unit's rows, for one of its key-value heads. A masked score
  // becomes minus infinity, whatever it was. `scores` has the unit's first row.
  void Apply(const KeyBlock& block, int64_t kv_head, Range rows, float* scores) const;

 private:
  // What one query adds to each lane, before its head's slope: minus infinity where it masks it.
  struct Biases {
    enum class Kind : uint8_t { kAllMasked, kAllZero, kMixed } kind;
    std::array<float, kBlockKeys> lanes;  // Only if kMixed.
  };

  void Locate(KeyBlock& block) const;
  Range KeysInReach(int64_t query) const;
  void Find(const KeyBlock& block, int64_t head, int64_t query, Biases& biases) const;
  void ReadMask(const KeyBlock& block, int64_t head, int64_t query, Biases& biases) const;
  bool BiasesByDistance() const;
  bool VariesByQuery() const;
  float BiasOf(const std::byte* element) const;
  uint64_t SeenLanes(KeyBlock& block, int64_t head, int64_t query, Range reach) const;

  const AttentionCall& call_;
  const AttentionUnit& unit_;
};

}  // namespace kiln

#endif  // KILN_OPS_ATTENTION_KEY_MASK_H_
