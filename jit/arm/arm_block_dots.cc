// The dot products of a block of quantised weights, with sdot or smmla. The block's rows of A stay
// in registers while each vector of columns passes them.
//
// smmla multiplies two rows by two columns over eight depths. Zipping two steps of a panel gives it
// its columns, which a strip's decoder does once, and zipping two rows of A gives it its rows. An
// odd last row is paired with itself.
//
// Neoverse cores convert integers to floats at half the rate of their other instructions. So a dot
// product that is wanted as a float starts from the bits of 1.5 * 2^23, among whose neighbours a
// float's bits count as integers do, and subtracting that float converts it exactly.

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "kiln/jit/arm/arm_emitter.h"
#include "kiln/jit/tile/block_dots.h"
#include "kiln/jit/tile/tile_frame.h"

namespace kiln {
namespace {

constexpr uint32_t kCountingFloat = 0x4B400000;
static_assert(kMaxBlockDepth * kLargestActivation * UINT8_MAX < 1 << 22);

class ArmBlockDots final : public BlockDots {
 public:
  ArmBlockDots(ArmEmitter& e, TileFrame& frame)
      : e_(e),
        f_(frame),
        quant_(frame.key.quant),
        activations_(frame.key.activations()),
        group_rows_(frame.key.kernel_family().recipe == Recipe::kByteMatrix ? 2 : 1),
        groups_(static_cast<int>(CeilDiv(frame.acc.rows(), group_rows_))),
        held_steps_(std::min(quant_.block_steps(), kMostHeldSteps)),
        centres_(frame.key.decoding != TileKey::Decoding::kEveryTile &&
                 LargestLevel(quant_) - quant_.zero <= INT8_MAX),
        starts_(e, activations_.start_factor != 0 && !centres_ ? groups_ : 0,
                /*in_registers=*/false) {}

  void BeginBlock() override {
    for (int group = 0; group < groups_ && HasStarts(); ++group) StoreStart(group);
    a_ = e_.TakeVecs(groups_ * group_rows_ * held_steps_ / 4);
    if (e_.free_vecs() >= groups_ * group_rows_ + kRoomForConstants) f_.HoldCodeConstants();
  }

  void Multiply(int vector) override {
    dots_.clear();
    dots_ = e_.TakeVecs(groups_ * group_rows_);
    for (int i = 0; i < std::ssize(dots_); ++i) Start(dots_[i], i / group_rows_);
    for (int step = 0; step < quant_.block_steps(); step += 2) {
      if (step % held_steps_ == 0 && (vector == 0 || held_steps_ < quant_.block_steps()))
        LoadA(step);
      if (group_rows_ == 1)
        MultiplyRows(vector, step);
      else
        MultiplyPairsOfRows(vector, step);
    }
    for (int row = 0; row < f_.acc.rows() && group_rows_ == 2; row += 2) SquaresToRows(row);
  }

  ScopedVec TakeFloats(int row) override {
    if (row == 0) {
      counting_float_ = e_.TakeVec();
      e_.Lanewise(LaneOp::kCopy, *counting_float_, {}, VecSource::Splat(kCountingFloat));
    }
    e_.Lanewise(LaneOp::kSubF32, dots_[row], dots_[row], *counting_float_);
    if (row + 1 == f_.acc.rows()) counting_float_.reset();
    return std::move(dots_[row]);
  }

  void AddTo(Vec sum, int row, std::optional<Vec> scale) override {
    if (scale)
      e_.assembler().mla(Of(sum).s4(), Of(dots_[row]).s4(), Of(*scale).s4());
    else
      e_.Lanewise(LaneOp::kAddI32, sum, sum, dots_[row]);
  }

  void EndBlock() override {
    f_.ReleaseCodeConstants();
    dots_.clear();
    a_.clear();
  }

 private:
  static constexpr int kMostHeldSteps = 8;
  // Two constants, two steps of codes, and a piece of a code with its mask.
  static constexpr int kRoomForConstants = 6;

  static constexpr auto Of = ArmEmitter::V;
  bool HasStarts() const { return activations_.start_factor != 0 && !centres_; }
  bool GivesFloats() const { return quant_.span_blocks == 1; }
  int LastRowOf(int group) const { return std::min((group + 1) * group_rows_, f_.acc.rows()) - 1; }

  // Each vector of columns then starts from a load, which takes no arithmetic pipe.
  void StoreStart(int group) {
    const ScopedVec start = e_.TakeVec();
    e_.Broadcast(start, f_.a.At(group * group_rows_, 0) + activations_.start_at());
    if (group_rows_ == 2) {
      const ScopedVec second = e_.TakeVec();
      e_.Broadcast(second, f_.a.At(LastRowOf(group), 0) + activations_.start_at());
      e_.Zip(start, start, second, 8, /*high=*/false);
    }
    if (GivesFloats()) e_.Lanewise(LaneOp::kAddI32, start, start, VecSource::Splat(kCountingFloat));
    starts_.Set(group, start);
  }

  void Start(Vec dots, int group) {
    if (HasStarts())
      e_.Lanewise(LaneOp::kCopy, dots, dots, starts_[group]);
    else if (GivesFloats())
      e_.Lanewise(LaneOp::kCopy, dots, dots, VecSource::Splat(kCountingFloat));
    else
      e_.Zero(dots);
  }

  // The register with this step of a group: four steps of one row, or two steps of two rows.
  Vec HeldA(int group, int step) const {
    return a_[(group * held_steps_ + step % held_steps_) * group_rows_ / 4];
  }

  void LoadA(int first) {
    for (int group = 0; group < groups_; ++group) {
      for (int step = first; step < first + held_steps_; step += 4) {
        const Vec early = HeldA(group, step);
        e_.Load(early, f_.a.At(group * group_rows_, step), kSliceBytes);
        if (group_rows_ == 1) continue;
        const ScopedVec second = e_.TakeVec();
        e_.Load(second, f_.a.At(LastRowOf(group), step), kSliceBytes);
        e_.Zip(HeldA(group, step + 2), early, second, 8, /*high=*/true);
        e_.Zip(early, early, second, 8, /*high=*/false);
      }
    }
  }

  void LoadLevels(Vec d, int vector, int step) {
    f_.LoadStoredB(d, vector, step);
    if (centres_ && activations_.start_factor != 0) {
      const auto byte = static_cast<uint8_t>(activations_.start_factor);
      e_.AddElements(d, VecSource::Splat(byte * 0x01010101U), 1);
    }
  }

  // These two take two steps, and load both first, which an in-order core needs.
  void MultiplyRows(int vector, int first) {
    const std::vector<ScopedVec> b = e_.TakeVecs(2);
    for (int i = 0; i < 2; ++i)
      f_.Decode(b[i], vector, first + i, [&] { LoadLevels(b[i], vector, first + i); });
    for (int step = first; step < first + 2; ++step) {
      for (int row = 0; row < groups_; ++row)
        e_.Accumulate(f_.key.kernel_family(), dots_[row], b[step % 2], HeldA(row, step), step % 4);
    }
  }

  void MultiplyPairsOfRows(int vector, int first) {
    const std::vector<ScopedVec> b = e_.TakeVecs(2);
    for (int i = 0; i < 2 && f_.decodes(); ++i) LoadLevels(b[i], vector, first + i);
    const std::vector<ScopedVec> columns = e_.TakeVecs(2);
    for (int half = 0; half < 2; ++half) {
      f_.Decode(columns[half], vector, first + half,
                [&] { e_.Zip(columns[half], b[0], b[1], 4, /*high=*/half == 1); });
    }
    for (int half = 0; half < 2; ++half) {
      for (int group = 0; group < groups_; ++group) {
        e_.assembler().smmla(Of(dots_[2 * group + half]).s4(), Of(HeldA(group, first)).b16(),
                             Of(columns[half]).b16());
      }
    }
  }

  // From two squares of 2x2 to two rows of four columns.
  void SquaresToRows(int row) {
    ScopedVec upper = e_.TakeVec();
    e_.Zip(upper, dots_[row], dots_[row + 1], 8, /*high=*/false);
    e_.Zip(dots_[row + 1], dots_[row], dots_[row + 1], 8, /*high=*/true);
    dots_[row] = std::move(upper);
  }

  ArmEmitter& e_;
  TileFrame& f_;
  const QuantLayout quant_;
  const ActivationLayout activations_;
  const int group_rows_;  // That one instruction multiplies.
  const int groups_;
  const int held_steps_;
  const bool centres_;  // The strip's decoder takes the zero off, so there is no need for a start.
  const RunningValues starts_;
  std::vector<ScopedVec> a_;
  std::vector<ScopedVec> dots_;
  std::optional<ScopedVec> counting_float_;
};

}  // namespace

std::unique_ptr<BlockDots> ArmEmitter::NewBlockDots(TileFrame& frame) {
  if (frame.key.kernel_family().recipe == Recipe::kWideningDot) return nullptr;
  return std::make_unique<ArmBlockDots>(*this, frame);
}

}  // namespace kiln
