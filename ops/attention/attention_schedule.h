#ifndef KILN_OPS_ATTENTION_ATTENTION_SCHEDULE_H_
#define KILN_OPS_ATTENTION_ATTENTION_SCHEDULE_H_

#include <cstdint>
#include <string>

#include "kiln/core/base/arithmetic.h"
#include "kiln/core/kernel/kernel_family.h"
#include "kiln/ops/attention/attention_call.h"
#include "kiln/ops/attention/block_prefetch.h"

namespace kiln {

// In all of a unit's heads.
inline constexpr int64_t kMostUnitRows = 256;

// A row's exact sum of weights, in the units of SoftmaxRow.
struct WeightTotal {
  int64_t high = 0;
  int64_t low = 0;
  bool sink_is_nan = false;  // A key's weight would show that in the sums, but a sink has no value.
};

// A task's unit of work. For each of its key-value heads, the rows of both products are its queries
// times its members of that head's group, with the members adjacent.
struct AttentionUnit {
  int64_t batch_index = 0;
  Range kv_heads;
  Range members;  // Of the group of query heads that read one key-value head.
  Range queries;
  Range value_cols;

  int64_t rows() const { return queries.size() * members.size(); }
};

// How to run a call. No choice here changes a result, and none depends on the mask.
struct AttentionSchedule {
  // How the microkernels get at a block of V.
  enum class Values : uint8_t { kInPlace, kPacked };

  // Where each part of a task's scratch lies.
  struct Scratch {
    int64_t queries = 0;
    int64_t query_row_bytes = 0;
    int64_t blocks = 0;
    int64_t scores = 0;
    int64_t weights = 0;
    int64_t states = 0;
    int64_t totals = 0;
    int64_t sums = 0;
    int64_t tile_sums = 0;
    int64_t panels = 0;
    int64_t staging = 0;
    int64_t gathered = 0;
    int64_t key_lines = 0;
    int64_t value_lines = 0;
    int64_t bytes = 0;
  };

  // The call has at least one output.
  AttentionSchedule(const AttentionCall& call, const KernelFamily& kernel_family, int threads);

  int64_t units() const { return units_; }
  // The longest come first, if the mask is causal.
  AttentionUnit Unit(const AttentionCall& call, int64_t index) const;
  std::string Describe(const AttentionCall& call) const;

  const KernelFamily& family;
  AttentionUnit largest;  // Its ranges start at zero.
  int tasks = 1;
  int tile_rows = 0;
  int tile_panels = 0;
  // Each block of K and V is read by one or two tiles of rows, so it is not worth widening first.
  bool few_rows = false;
  Values values = Values::kPacked;
  // The scores of this many blocks of keys wait in scratch for their maximum. Those of any more are
  // computed twice.
  int64_t kept_blocks = 0;
  BlockPrefetch key_prefetch;
  BlockPrefetch value_prefetch;
  Scratch scratch;

 private:
  void ChooseUnit(const AttentionCall& call, int threads);
  void CutUnitForTasks(const AttentionCall& call);
  void ChooseTile(const AttentionCall& call);
  void LayOutScratch(const AttentionCall& call);
  int64_t CountUnits(const AttentionCall& call) const;

  int64_t units_ = 0;
};

}  // namespace kiln

#endif  // KILN_OPS_ATTENTION_ATTENTION_SCHEDULE_H_
