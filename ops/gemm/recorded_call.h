#ifndef KILN_OPS_GEMM_RECORDED_CALL_H_
#define KILN_OPS_GEMM_RECORDED_CALL_H_

// Checking a small product and walking the loop nest take far longer than its arithmetic. So the
// plan cache keeps, beside such a product's plan, the microkernel calls that it came down to. A
// later call that differs only in its addresses just makes them again.

#include <array>
#include <cstddef>
#include <cstdint>

#include "kiln/core/kernel/tile_abi.h"
#include "kiln/ops/gemm/gemm_call.h"
#include "kiln/ops/gemm/prepared_gemm.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/storage/input/input.h"

namespace kiln {

// A product of two matrices, as its caller gave it.
struct SmallCall {
  // Stands for all else about the call: a plan's id, or an engine's if there is no epilogue.
  uint64_t owner;
  float alpha;
  float beta;
  const Input& a;
  const Input& w;
  const MutableView& c;

  // Whether it may be worth recording. Nothing about it has been checked yet.
  bool IsCandidate() const;
};

class RecordedCall {
 public:
  // False, having done nothing, unless this was recorded from such a call and its operands lie
  // apart. `scratch` is at least as large as the recorded call's was.
  bool Repeat(const SmallCall& small, Engine& engine, std::byte* scratch);

  // Forgets the last recording. If this call can be recorded it returns true, and then the loop
  // nest adds each microkernel that it calls, and End follows. The call has been oriented.
  bool Begin(const SmallCall& small, const GemmCall& call, const PreparedGemm& gemm,
             const std::byte* scratch);
  void Add(const TileKernel& kernel, const TileArgs& args);
  void End() { ready_ = step_count_ <= std::ssize(steps_); }
  void Forget() { ready_ = false; }

  static constexpr int kMostSegments = 8;

 private:
  struct Matrix {
    static Matrix Of(const Layout& layout);
    bool Matches(const Layout& layout) const;

    Range bytes;
    DType dtype = DType::kF32;
    std::array<int64_t, 2> extents{};
    std::array<int64_t, 2> strides{};
  };
  // How the LHS or the RHS gets to where the microkernels read it.
  struct Source {
    const std::byte* Fetch(const std::byte* data, Engine& engine, std::byte* scratch);

    bool packs = false;
    StridedLines lines;
    const PanelFormat* format = nullptr;
    ScratchLayout::Operand place;
    const std::byte* recorded_at = nullptr;
  };
  struct Step {
    TileFunction function;
    int64_t a_offset;
    int64_t a_tile_bytes;
    int64_t b_offset;
    int64_t tiles;
    int64_t row;
    int64_t col;
  };

  bool ready_ = false;
  bool transposed_ = false;
  uint64_t owner_ = 0;
  float alpha_ = 0;
  float beta_ = 0;
  std::array<Matrix, 3> matrices_;  // A, W and C.
  uint32_t outputs_ = 0;            // A bit for each of the epilogue's matrices that is C.
  int step_count_ = 0;
  Source lhs_;
  Source rhs_;
  std::array<Step, 24> steps_;
  std::array<Segment, kMostSegments> segments_;
  int64_t sums_offset_ = 0;  // In the scratch.
  TileArgs args_;
  std::array<uint32_t, kMaxMatrices> scalars_;
  // While it is being recorded.
  const GemmCall* call_ = nullptr;
  const std::byte* output_ = nullptr;
};

}  // namespace kiln

#endif  // KILN_OPS_GEMM_RECORDED_CALL_H_
