// Each kernel is one loop over the rows, with a row's block of keys unrolled. The weights' lane
// program is a long chain, so several vectors run it in step, and its constants stay in whatever
// registers that leaves.

#include "kiln/jit/tile/softmax_generator.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <map>
#include <memory>
#include <vector>

namespace kiln {
namespace {

class SoftmaxGenerator {
 public:
  SoftmaxGenerator(Emitter& e, int keys) : e_(e), vectors_(keys / e.lanes()) {}

  void EmitMaxima() {
    const std::vector<ScopedVec> maxima = e_.TakeVecs(2);  // Two chains.
    const ScopedVec score = e_.TakeVec();
    EmitRowLoop([&] {
      e_.Load(maxima[0], State(offsetof(SoftmaxRow, maxima)), e_.vector_bytes());
      e_.Load(maxima[1], Vector(scores_, 0), e_.vector_bytes());
      for (int vector = 1; vector < vectors_; ++vector) {
        e_.Load(score, Vector(scores_, vector), e_.vector_bytes());
        e_.Lanewise(LaneOp::kMaxF32, maxima[vector % 2], maxima[vector % 2], score);
      }
      e_.Lanewise(LaneOp::kMaxF32, maxima[0], maxima[0], maxima[1]);
      e_.Store(State(offsetof(SoftmaxRow, maxima)), maxima[0], 0, e_.vector_bytes());
    });
  }

  void EmitWeights() {
    const ScopedVec maximum = e_.TakeVec();
    const ScopedVec high = e_.TakeVec();
    const ScopedVec low = e_.TakeVec();
    const int in_step = std::min(vectors_, e_.free_vecs() > 16 ? 4 : 2);
    const std::vector<ScopedVec> x = e_.TakeVecs(in_step);
    const std::vector<ScopedVec> t0 = e_.TakeVecs(in_step);
    const std::vector<ScopedVec> t1 = e_.TakeVecs(in_step);
    HoldConstants();
    EmitRowLoop([&] {
      e_.Broadcast(maximum, State(offsetof(SoftmaxRow, maxima)));
      StartSum(high, offsetof(SoftmaxRow, high), kHighRounder);
      StartSum(low, offsetof(SoftmaxRow, low), kLowRounder);
      for (int first = 0; first < vectors_; first += in_step) {
        for (int i = 0; i < in_step; ++i)
          e_.Load(x[i], Vector(scores_, first + i), e_.vector_bytes());
        for (const LaneInstruction& instruction : SoftmaxWeightProgram()) {
          for (int i = 0; i < in_step; ++i)
            Emit(instruction, {x[i], maximum, maximum, t0[i], t1[i]});
        }
        for (int i = 0; i < in_step; ++i) {
          e_.Store(Vector(weights_, first + i), x[i], 0, e_.vector_bytes());
          e_.Lanewise(LaneOp::kAddI32, high, high, t0[i]);
          e_.Lanewise(LaneOp::kAddI32, low, low, t1[i]);
        }
      }
      e_.Store(State(offsetof(SoftmaxRow, high)), high, 0, e_.vector_bytes());
      e_.Store(State(offsetof(SoftmaxRow, low)), low, 0, e_.vector_bytes());
    });
  }

 private:
  Address State(size_t offset) const { return {states_, static_cast<int64_t>(offset)}; }
  Address Vector(Gp row, int vector) const { return {row, int64_t{vector} * e_.vector_bytes()}; }

  template <typename Body>
  void EmitRowLoop(Body body) {
    const ScopedGp rows_left = e_.TakeGp();
    const Label row = e_.NewLabel();
    e_.Load(scores_, e_.Argument(offsetof(SoftmaxArgs, scores)));
    e_.Load(weights_, e_.Argument(offsetof(SoftmaxArgs, weights)));
    e_.Load(states_, e_.Argument(offsetof(SoftmaxArgs, states)));
    e_.Load(rows_left, e_.Argument(offsetof(SoftmaxArgs, rows)));
    e_.Add(rows_left, int64_t{-1});
    e_.BindLoop(row);
    body();
    e_.Add(scores_, int64_t{kBlockKeys * sizeof(float)});
    e_.Add(weights_, int64_t{kBlockKeys * sizeof(float)});
    e_.Add(states_, int64_t{sizeof(SoftmaxRow)});
    e_.SubtractAndJump(rows_left, 1, /*negative=*/false, row);
  }

  // The rounder's own bits come with every vector, so they are taken off first.
  void StartSum(Vec sum, size_t offset, float rounder) {
    e_.Load(sum, State(offset), e_.vector_bytes());
    e_.Lanewise(LaneOp::kSubI32, sum, sum,
                VecSource::Splat(std::bit_cast<uint32_t>(rounder) * vectors_));
  }

  void HoldConstants() {
    constexpr int kLeftToEmitter = 2;
    for (const LaneInstruction& instruction : SoftmaxWeightProgram()) {
      const bool wanted =
          instruction.b == LaneSlot::kConstant && instruction.op != LaneOp::kShiftLeft;
      if (!wanted || constants_.contains(instruction.constant) || e_.free_vecs() <= kLeftToEmitter)
        continue;
      const Vec held = constants_.emplace(instruction.constant, e_.TakeVec()).first->second;
      e_.Lanewise(LaneOp::kCopy, held, held, VecSource::Splat(instruction.constant));
    }
  }

  // `slots` is in the order of LaneSlot.
  void Emit(const LaneInstruction& instruction, const std::array<Vec, 5>& slots) {
    const auto slot = [&](LaneSlot name) { return slots[static_cast<size_t>(name)]; };
    VecSource b = VecSource::Splat(instruction.constant);
    if (instruction.b != LaneSlot::kConstant)
      b = slot(instruction.b);
    else if (const auto held = constants_.find(instruction.constant); held != constants_.end())
      b = Vec{held->second};
    e_.Lanewise(instruction.op, slot(instruction.d), slot(instruction.a), b);
  }

  Emitter& e_;
  const int vectors_;  // In a row.
  const ScopedGp scores_ = e_.TakeGp();
  const ScopedGp weights_ = e_.TakeGp();
  const ScopedGp states_ = e_.TakeGp();
  std::map<uint32_t, ScopedVec> constants_;
};

}  // namespace

absl::StatusOr<Code> GenerateSoftmax(Isa isa, SoftmaxKey key, bool with_listing) {
  const std::unique_ptr<Emitter> emitter = Emitter::Create(isa, with_listing);
  if (key.stage == SoftmaxKey::Stage::kMaxima)
    SoftmaxGenerator(*emitter, key.keys).EmitMaxima();
  else
    SoftmaxGenerator(*emitter, key.keys).EmitWeights();
  return emitter->Finish();
}

}  // namespace kiln
