#ifndef KILN_OPS_GEMM_PREPARED_GEMM_H_
#define KILN_OPS_GEMM_PREPARED_GEMM_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "kiln/core/kernel/tile_abi.h"
#include "kiln/ops/gemm/gemm_call.h"
#include "kiln/ops/gemm/operand_reader.h"
#include "kiln/ops/gemm/task_blocks.h"
#include "kiln/ops/planner/schedule.h"

namespace kiln {

// Where each part of a task's scratch lies. Its size follows from the blocking alone.
struct ScratchLayout {
  struct Operand {
    int64_t offset = 0;
    OperandReader::ScratchSize size;
  };

  ScratchLayout() = default;
  // The problem is in the schedule's orientation.
  ScratchLayout(const Problem& problem, const Schedule& schedule);

  Operand lhs;
  Operand rhs;
  int64_t decoded = 0;
  int64_t sums = 0;
  bool sums_outlive_call = false;  // Whether there is more than one depth block.
  int64_t open_run_bytes = 0;
  int64_t row_terms = 0;
  int64_t col_terms = 0;
  int64_t segments = 0;
  int64_t gathered_rows = 0;
  int64_t row_groups = 0;
  int64_t bytes = 0;

  // A shared LHS lies apart from the tasks' scratch: for each product its panels, and then its
  // rows' terms.
  struct Shared {
    int64_t panel_bytes = 0;
    int64_t terms = 0;
    int64_t product_bytes = 0;
    int64_t bytes = 0;
  } shared;
};

// A product that is ready to run on any operands of its problem's structure. It is serial: it knows
// nothing of threads, caches of plans or who owns the scratch. The scheduler shares its blocks
// among threads, and an operation that is made of several products can run them in a task of its
// own:
//
//     PreparedGemm scores;
//     scores.Prepare(call.problem(), ChooseSchedule(call.problem(), family, HostCpu(), 1));
//     scores.Orient(call);
//     scores.Run(call, /*task=*/0, engine.cache(), scratch);
//
// Any number of threads may run one at once, with the same provider of kernels.
class PreparedGemm {
 public:
  // Starts over.
  void Prepare(const Problem& problem, const Schedule& schedule);

  const Schedule& schedule() const { return schedule_; }
  const ScratchLayout& scratch() const { return scratch_; }
  TaskBlocks BlocksOf(int task) const {
    return task == 0 ? first_task_ : TaskBlocks(schedule_, m_, n_, task);
  }

  // Transposes the call if the schedule asks for that. Once for each call, before it runs.
  void Orient(GemmCall& call) const {
    if (schedule_.transposed) call.Transpose();
  }
  // Computes a task's blocks on this thread, which must be in Kiln's floating-point mode. The
  // scratch has scratch().bytes, and starts at a cache line. The LHS must not be a shared one.
  absl::Status Run(const GemmCall& call, int task, KernelProvider& kernels,
                   std::byte* scratch) const;

  // Remembers the microkernel for a tile of this many rows, in a full strip or the narrower last
  // one. Whichever task needs it first finds it. A decoder has no rows.
  std::atomic<const TileKernel*>& KernelSlot(int64_t rows, bool narrow_strip) const {
    return kernels_[2 * rows + narrow_strip];
  }

 private:
  Schedule schedule_;
  ScratchLayout scratch_;
  int64_t m_ = 0;
  int64_t n_ = 0;
  TaskBlocks first_task_;
  mutable std::array<std::atomic<const TileKernel*>, 2 * (kMaxTileRows + size_t{1})> kernels_;
};

}  // namespace kiln

#endif  // KILN_OPS_GEMM_PREPARED_GEMM_H_
