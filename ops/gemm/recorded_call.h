#ifndef KILN_OPS_GEMM_RECORDED_CALL_H_
#define KILN_OPS_GEMM_RECORDED_CALL_H_

// Checking and planning a small product takes far longer than its arithmetic. So each thread notes
// the kernel calls that a small product came down to, and when a call differs from it only in its
// addresses, makes them again.

#include <array>
#include <cstddef>
#include <cstdint>

#include "kiln/core/kernel/tile_abi.h"
#include "kiln/ops/gemm/gemm_call.h"
#include "kiln/ops/planner/schedule.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/storage/input/input.h"

namespace kiln {

class Replay {
 public:
  struct Call {
    // Stands for all else about the call: a plan's id, or an engine's if there is no epilogue,
    // with the engine's epoch.
    uint64_t owner;
    float alpha;
    float beta;
    const Input& a;
    const Input& w;
    const MutableView& c;
  };

  // This thread's place for the call, or null if it is not one of small f32 matrices.
  static Replay* For(const Call& call);

  // False, having done nothing, unless this was noted from such a call and its operands lie apart.
  bool Run(const Call& call, Engine& engine);

  // To note a call: Expect, then Begin once it has been checked and planned and, if that returns
  // true, the rest in the order that the call does them.
  void Expect(const Call& call);
  bool Begin(const Product& product, const Schedule& schedule, int64_t right_scratch_bytes);
  void NoteKernel(const TileKernel& kernel, const TileArgs& args);
  void NotePacking(const Side& right, const PanelFormat& format, PanelTarget target);
  void End() { ready_ = step_count_ <= std::ssize(steps_); }

 private:
  struct Matrix {
    bool Matches(const Layout& layout) const;
    const std::byte* data = nullptr;  // In the call that was noted.
    Range bytes;
    DType dtype = DType::kF32;
    std::array<int64_t, 2> extents{};
    std::array<int64_t, 2> strides{};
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
  bool packs_right_ = false;
  uint64_t owner_ = 0;
  float alpha_ = 0;
  float beta_ = 0;
  std::array<Matrix, 3> matrices_;  // A, W and C.
  uint32_t outputs_ = 0;            // A bit for each of the epilogue's matrices that is C.
  int step_count_ = 0;
  std::array<Step, 24> steps_{};
  TileArgs args_{};
  std::array<uint32_t, kMaxMatrices> scalars_{};
  const Product* product_ = nullptr;  // While it is being noted.
  const std::byte* right_data_ = nullptr;
  StridedLines right_;
  PanelFormat right_format_;
  int64_t right_panel_bytes_ = 0;
};

}  // namespace kiln

#endif  // KILN_OPS_GEMM_RECORDED_CALL_H_
