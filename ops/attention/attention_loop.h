#ifndef KILN_OPS_ATTENTION_ATTENTION_LOOP_H_
#define KILN_OPS_ATTENTION_ATTENTION_LOOP_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "kiln/core/kernel/softmax_abi.h"
#include "kiln/core/kernel/tile_abi.h"
#include "kiln/ops/attention/attention_schedule.h"
#include "kiln/ops/attention/cache_reader.h"
#include "kiln/ops/attention/key_mask.h"

namespace kiln {

// The microkernels of attention's two products, which one task finds as it needs them.
class AttentionKernels {
 public:
  struct Tile {
    TileKey key;
    const TileKernel* kernel = nullptr;
  };

  AttentionKernels(const AttentionCall& call, const AttentionSchedule& schedule,
                   KernelProvider& provider);

  // scores = Q K^T for some rows and this many panels of keys.
  const Tile& Scores(int64_t rows, int64_t panels);
  // sums += weights V for some rows and this many panels.
  const Tile& Sums(int64_t rows, int64_t panels);
  // Finds all that the unit can need, whatever its mask.
  void FindFor(const AttentionUnit& unit);

  const SoftmaxFunction maxima;
  const SoftmaxFunction weights;
  const SoftmaxFunction half_of_weights;  // For a block whose second half no row sees.

 private:
  static constexpr int kMostRows = 8;
  static constexpr int kMostPanels = kBlockKeys / kPanelWidth;

  using Kernels = std::array<std::array<const TileKernel*, kMostPanels + 1>, kMostRows + 1>;

  const Tile& Find(const TileKernel*& slot, Tile& tile, int64_t rows, int64_t panels);

  const AttentionSchedule& schedule_;
  KernelProvider& provider_;
  Tile scores_;
  Tile sums_;
  Kernels score_kernels_ = {};
  Kernels sum_kernels_ = {};
};

// Runs units of one call. It belongs to one task, which is in Kiln's floating-point mode.
class AttentionLoop {
 public:
  AttentionLoop(const AttentionCall& call, const AttentionSchedule& schedule,
                KernelProvider& provider, std::byte* scratch);

  void Run(const AttentionUnit& unit);

 private:
  void RunOnce();
  void LocateRows();
  void LoadQueries();
  void FindMaxima(absl::Span<const KeyBlock> blocks);
  void SumValues(absl::Span<const KeyBlock> blocks);
  void ComputeScores(const KeyBlock& block, int64_t kv_head, const std::byte* next_keys,
                     float* scores);
  void AddValues(const KeyBlock& block, int64_t kv_head, const std::byte* next_values);
  void ListSeenKeys(const KeyBlock& block, int64_t step_bytes);
  void StartWeights();
  void MoveSumsToTotals();
  void StoreRows();

  template <typename Call>
  void ForEachRunOfTiles(Range rows, Call call) const;
  Range RowsOf(const KeyBlock& block) const;
  // Among the rows of all the unit's key-value heads.
  int64_t FirstRowOf(int64_t kv_head) const {
    return (kv_head - unit_.kv_heads.begin) * unit_.rows();
  }
  int64_t all_rows() const { return unit_.kv_heads.size() * unit_.rows(); }
  AttentionUnit UnitOfRow(int64_t row) const;
  int64_t HeadOf(const AttentionUnit& row) const {
    return row.kv_heads.begin * call_.group() + row.members.begin;
  }
  // Where the block after this one starts, for the unit's first head. After the last, it is the
  // first.
  const std::byte* NextBlock(const HeadTensor& tensor, absl::Span<const KeyBlock> blocks,
                             int64_t index) const;
  float* ScoresOf(int64_t block_index, int64_t kv_head) const;
  float* SumsOf(int64_t row, int64_t first_col) const;
  int64_t StripCols(int64_t first_col) const;

  const AttentionCall& whole_call_;
  const AttentionSchedule& schedule_;
  std::byte* const scratch_;
  SoftmaxRow* const states_;
  WeightTotal* const totals_;
  float* const weights_;
  int64_t* const key_lines_;
  int64_t* const value_lines_;
  AttentionKernels kernels_;
  CacheReader reader_;

  AttentionCall call_;  // At the unit's entry of the batch.
  AttentionUnit unit_;
  // For each row.
  std::array<const std::byte*, kMostUnitRows> query_rows_;
  std::array<std::byte*, kMostUnitRows> output_rows_;
  std::array<bool, kMostUnitRows> has_nan_;
  Segment whole_depth_;
  std::array<Segment, kBlockKeys / 2> seen_keys_;
  TileArgs score_args_;
  TileArgs sum_args_;
};

}  // namespace kiln

#endif  // KILN_OPS_ATTENTION_ATTENTION_LOOP_H_
