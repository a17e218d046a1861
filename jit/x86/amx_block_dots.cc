// The dot products of a block of quantised weights on AMX: one tile multiplication for up to 16
// rows and one panel. The sums come back through the stack, and vectors scale them.
//
// Both operands are unsigned. A's codes are stored plus 128, so the tile of sums starts from -128
// times each column's sum of levels, and each row's start takes the weights' zero out afterwards.
//
// A block's trip through the unit takes far longer than scaling it does, and tile registers are not
// renamed. So four blocks are multiplied together, into four tiles, while the four before them are
// scaled. That needs a decoded strip. Without one, each block is decoded and then waited for.

#include <memory>
#include <optional>

#include "kiln/jit/tile/block_dots.h"
#include "kiln/jit/tile/tile_frame.h"
#include "kiln/jit/x86/x86_emitter.h"

namespace kiln {
namespace {

namespace x86 = asmjit::x86;

class AmxBlockDots final : public BlockDots {
 public:
  AmxBlockDots(X86Emitter& e, TileFrame& frame)
      : e_(e),
        f_(frame),
        key_(frame.key),
        activations_(frame.key.activations()),
        steps_(frame.key.quant.block_steps()) {}

  void BeginSegment() override {
    if (key_.rows == 0) return;
    e_.ConfigureTiles(Configuration());
    ring_ = NewRows((f_.decodes() ? 1 : kBlocksAhead) * kSumsBytes / kPanelStepBytes);
    if (f_.decodes()) levels_ = NewRows(steps_ + 1);
    e_.Set(a_stride_, key_.a_row_bytes);
    e_.Set(row_stride_, kPanelStepBytes);
    e_.Set(no_stride_, 0);
    e_.Set(slot_, 0);
    PointAtSlot();
    if (!f_.decodes()) MultiplyBatch(0);
  }

  void BeginBlock() override {
    f_.HoldCodeConstants();
    if (f_.decodes()) return;
    const Label in_batch = e_.NewLabel();
    e_.JumpIfBits(slot_, kBatchBytes - 1, /*any_set=*/true, in_batch);
    e_.Set(sums_, slot_);
    e_.assembler().xor_(x86::gpq(sums_.id), kBatchBytes);
    e_.Add(sums_, ring_.base);
    MultiplyBatch(kBatch);
    e_.Bind(in_batch);
    PointAtSlot();
  }

  void Multiply(int /*vector*/) override {
    if (!f_.decodes()) return;
    const ScopedVec levels = e_.TakeVec();
    const ScopedVec start = e_.TakeVec();
    const ScopedVec minus_128 = e_.TakeVec();
    e_.Zero(start);
    e_.Lanewise(LaneOp::kCopy, minus_128, minus_128, VecSource::Splat(0x80808080));
    for (int step = 0; step < steps_; ++step) {
      f_.LoadStoredB(levels, 0, step);
      e_.Accumulate(key_.kernel_family(), start, levels, minus_128, 0);
      e_.Store(Levels(0) + int64_t{step} * kPanelStepBytes, levels, 0, kPanelStepBytes);
    }
    e_.Store(ColumnStarts(0), start, 0, kPanelStepBytes);
    if (key_.rows == 0) return;
    MultiplyBlock(0, 0);
    StoreSums(0);
  }

  ScopedVec TakeFloats(int row) override {
    ScopedVec dots = e_.TakeVec();
    e_.assembler().emit(x86::Inst::kIdVcvtdq2ps, e_.Whole(dots), e_.OperandOf(DotsOf(row, dots)));
    return dots;
  }

  void AddTo(Vec sum, int row, std::optional<Vec> scale) override {
    const ScopedVec spare = e_.TakeVec();
    const VecSource dots = DotsOf(row, spare);
    if (scale) e_.Lanewise(LaneOp::kMulI32, spare, *scale, dots);
    e_.Lanewise(LaneOp::kAddI32, sum, sum, scale ? VecSource(spare) : dots);
  }

  void EndBlock() override {
    f_.ReleaseCodeConstants();
    if (f_.decodes()) return;
    e_.Add(slot_, int64_t{kSumsBytes});
    e_.assembler().and_(x86::gpq(slot_.id), 2 * kBatchBytes - 1);
  }

 private:
  static constexpr int kBatch = kBlocksAhead / 2;
  static constexpr int kSumsBytes = 16 * kPanelStepBytes;
  static constexpr int kBatchBytes = kBatch * kSumsBytes;

  // Of the eight tile registers, four hold sums, and two each take A and B in turn.
  static x86::Tmm SumsTile(int index) { return x86::tmm(index); }
  static x86::Tmm CodesTile(int index) { return x86::tmm(kBatch + index % 2); }
  static x86::Tmm LevelsTile(int index) { return x86::tmm(kBatch + 2 + index % 2); }

  TileShapes Configuration() const {
    TileShapes shapes;
    for (int i = 0; i < kBatch; ++i) {
      shapes.Set(SumsTile(i), key_.rows, kPanelStepBytes);
      shapes.Set(CodesTile(i), key_.rows, key_.quant.block_depth);
      shapes.Set(LevelsTile(i), steps_, kPanelStepBytes);
    }
    return shapes;
  }

  // Successive locals of one size are adjacent.
  Address NewRows(int count) {
    const Address first = e_.NewLocal(kPanelStepBytes);
    for (int i = 1; i < count; ++i) e_.NewLocal(kPanelStepBytes);
    return first;
  }

  void PointAtSlot() {
    e_.Set(sums_, slot_);
    e_.Add(sums_, ring_.base);
  }

  // These two are for a block that many past the frame's.
  Address Levels(int64_t ahead) const {
    if (key_.decoding == TileKey::Decoding::kEveryTile) return levels_;
    return f_.DecodedAt(0, 0) + ahead * key_.DecodedBytes(key_.quant.block_depth);
  }
  Address ColumnStarts(int ahead) const {
    if (key_.decoding == TileKey::Decoding::kEveryTile)
      return levels_ + int64_t{steps_} * kPanelStepBytes;
    return Levels(ahead + 1) + -kPanelStepBytes;
  }

  void MultiplyBatch(int ahead) {
    for (int i = 0; i < kBatch; ++i) MultiplyBlock(i, ahead + i);
    for (int i = 0; i < kBatch; ++i) StoreSums(i);
  }

  void MultiplyBlock(int index, int ahead) {
    x86::Assembler& as = e_.assembler();
    const Address codes = f_.a.At(0, 0) + int64_t{ahead} * activations_.block_bytes();
    as.tileloadd(SumsTile(index), X86Emitter::Rows(ColumnStarts(ahead), no_stride_));
    as.tileloadd(CodesTile(index), X86Emitter::Rows(codes, a_stride_));
    as.tileloadd(LevelsTile(index), X86Emitter::Rows(Levels(ahead), row_stride_));
    as.tdpbuud(SumsTile(index), CodesTile(index), LevelsTile(index));
  }

  void StoreSums(int index) {
    const Address first = {sums_, ring_.offset + int64_t{index} * kSumsBytes};
    e_.assembler().tilestored(X86Emitter::Rows(first, row_stride_), SumsTile(index));
  }

  // Where they lie, or in `spare` if they need the row's start.
  VecSource DotsOf(int row, Vec spare) {
    const Address stored = {sums_, ring_.offset + int64_t{row} * kPanelStepBytes};
    if (key_.quant.zero == 0) return stored;
    e_.Broadcast(spare, f_.a.At(row, 0) + activations_.start_at());
    e_.Lanewise(LaneOp::kAddI32, spare, spare, stored);
    return spare;
  }

  X86Emitter& e_;
  TileFrame& f_;
  const TileKey& key_;
  const ActivationLayout activations_;
  const int steps_;
  const ScopedGp a_stride_ = e_.TakeGp();
  const ScopedGp row_stride_ = e_.TakeGp();
  const ScopedGp no_stride_ = e_.TakeGp();
  const ScopedGp slot_ = e_.TakeGp();  // Of the frame's block, in bytes into the ring.
  const ScopedGp sums_ = e_.TakeGp();  // The stack pointer plus a slot.
  Address ring_;                       // The sums of two batches.
  Address levels_;                     // A decoded block and its columns' starts, if no strip is.
};

}  // namespace

std::unique_ptr<BlockDots> X86Emitter::NewBlockDots(TileFrame& frame) {
  if (frame.key.kernel_family().recipe != Recipe::kTileMatrix) return nullptr;
  return std::make_unique<AmxBlockDots>(*this, frame);
}

}  // namespace kiln
