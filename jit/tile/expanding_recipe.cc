// The depth loop for a few rows of floats times integer weights. It expands each weight in a
// register, to the very f32 that Unpack gives, and multiplies as the f32 microkernel does.
//
// A word of codes has four depths of a column. For each, a byte shuffle leaves one code in the
// lane, which is converted and then becomes a weight in the cheapest way that is exact:
//
//     int8                          q
//     with a minimum                fma(q, s, -minimum)     q * s has at most 23 bits
//     a fixed zero, f16 scales      (q - zero) * 2^24 times s * 2^-24
//     otherwise                     (q - zero) * s
//
// In the third, the zero is taken off four bytes at once, and the shuffle puts the code at the top
// of its lane so that it keeps its sign. A turn of the loop is one group of blocks. The depth need
// not be whole blocks, so the loop may end after any step.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "kiln/jit/tile/dot_recipe.h"

namespace kiln {
namespace {

using enum LaneOp;

class ExpandingRecipe final : public DotRecipe {
 public:
  ExpandingRecipe(TileFrame& frame, Gp work)
      : f_(frame),
        e_(frame.e),
        acc_(frame.acc),
        quant_(frame.key.quant),
        work_(work),
        turn_blocks_(frame.key.unroll / quant_.block_depth),
        scales_(e_, quant_.empty() ? 0 : acc_.vectors(), HasRoomForScales()),
        offsets_(e_, quant_.has_offset() ? acc_.vectors() : 0, /*in_registers=*/false),
        span_scales_(e_, quant_.has_block_scales() ? acc_.vectors() : 0, /*in_registers=*/false),
        span_offsets_(e_, HasBlockMinimums() ? acc_.vectors() : 0, /*in_registers=*/false) {}

  void BeginSegment() override {
    if (quant_.empty()) return;
    if (CountsTurns()) turns_left_ = e_.TakeGp();
    BeginSpan();
    if (quant_.span_depth() <= kRunDepth) return;
    static_assert(kLongestSpan == 2 * kRunDepth);
    const Label placed = e_.NewLabel();
    const ScopedGp flags = e_.TakeGp();
    e_.Load(flags, {work_, offsetof(Segment, flags)});
    e_.JumpIfBits(flags, Segment::kMidSpan, /*any_set=*/false, placed);
    f_.b.Advance(int64_t{quant_.span_blocks} / 2 * quant_.block_bytes());
    e_.Bind(placed);
  }

  void EndSegment() override { e_.Bind(done_); }

  void EmitStep(int step, int steps) override {
    const int depth = step % quant_.block_depth;
    if (depth == 0) BeginBlock(step / quant_.block_depth);
    if (depth % 4 == 0) LoadCodes(depth / 4);
    if (acc_.rows() == 1)
      MultiplyOneRow(step);
    else
      MultiplyRows(step);
    if (depth % 4 == 3) codes_.clear();
    e_.SubtractAndJump(work_, 1, /*negative=*/true, done_);
    if (step + 1 < steps) return;
    e_.Add(work_, steps);
    EndTurn();
  }

 private:
  bool HasBlockMinimums() const { return quant_.offset == QuantLayout::Offset::kMinimum; }
  bool HasSignedBytes() const { return quant_.empty() && IsSigned(f_.key.b_stored); }
  bool CentresBytes() const {
    return !quant_.empty() && !quant_.has_offset() && quant_.scale_type == DType::kF16;
  }
  // A longer span outlasts the segment, and a shorter one is a single turn.
  bool CountsTurns() const {
    return quant_.span_depth() < kRunDepth && quant_.span_blocks > turn_blocks_;
  }
  bool HasRoomForScales() const {
    const int working = acc_.rows() == 1 ? 4 : acc_.vectors() + 2;
    return e_.free_vecs() >= 2 * acc_.vectors() + working;
  }
  static VecSource FloatSplat(float value) {
    return VecSource::Splat(std::bit_cast<uint32_t>(value));
  }

  void BeginSpan() {
    const ScopedVec spare = e_.TakeVec();
    for (int vector = 0; vector < acc_.vectors(); ++vector) {
      const RunningValues& scales = quant_.has_block_scales() ? span_scales_ : scales_;
      const Vec scale = scales.Target(vector, spare);
      f_.LoadSpanScale(scale, vector, 0);
      if (CentresBytes()) e_.Lanewise(kMulF32, scale, scale, FloatSplat(0x1p-24F));
      scales.Set(vector, scale);
      if (!quant_.has_offset()) continue;
      f_.LoadSpanOffset(spare, vector, 0);
      if (HasBlockMinimums()) e_.Lanewise(kXor, spare, spare, FloatSplat(-0.0F));
      (HasBlockMinimums() ? span_offsets_ : offsets_).Set(vector, spare);
    }
    if (turns_left_) e_.Set(*turns_left_, quant_.span_blocks / turn_blocks_ - 1);
  }

  void BeginBlock(int block) {
    f_.BeginBlock(block);
    const ScopedVec spare = e_.TakeVec();
    for (int vector = 0; vector < acc_.vectors() && quant_.has_block_scales(); ++vector) {
      const Vec scale = scales_.Target(vector, spare);
      f_.LoadBlockScale(scale, vector, 0, block);
      e_.Lanewise(kToF32, scale, scale, scale);
      e_.Lanewise(kMulF32, scale, scale, span_scales_[vector]);
      scales_.Set(vector, scale);
      if (!HasBlockMinimums()) continue;
      f_.LoadBlockMinimum(spare, vector, 0, block);
      e_.Lanewise(kToF32, spare, spare, spare);
      e_.Lanewise(kMulF32, spare, spare, span_offsets_[vector]);
      offsets_.Set(vector, spare);
    }
  }

  // There is more depth in the segment.
  void EndTurn() {
    if (quant_.empty()) return f_.b.Advance(f_.key.BytesOfB(f_.key.unroll));
    f_.b.Advance(int64_t{turn_blocks_} * quant_.block_bytes());
    if (quant_.span_depth() >= kRunDepth) return;
    const Label in_span = e_.NewLabel();
    if (turns_left_) e_.SubtractAndJump(*turns_left_, 1, /*negative=*/false, in_span);
    f_.b.Advance(quant_.header_bytes());
    BeginSpan();
    e_.Bind(in_span);
  }

  void LoadCodes(int word) {
    codes_ = e_.TakeVecs(acc_.vectors());
    f_.HoldCodeConstants();
    for (int vector = 0; vector < acc_.vectors(); ++vector) {
      const Vec codes = codes_[vector];
      f_.LoadStoredB(codes, vector, word);
      // Unsigned weights are packed less 128.
      const int added = quant_.empty() ? (HasSignedBytes() ? 0 : 128) : -quant_.zero;
      if (added != 0 && (quant_.empty() || CentresBytes()))
        e_.AddElements(codes, VecSource::Splat(static_cast<uint8_t>(added) * 0x01010101U), 1);
    }
    f_.ReleaseCodeConstants();
  }

  // The indices of the shuffle that leaves one byte in each lane.
  ScopedVec LoadSelector(int byte) {
    ScopedVec selector = e_.TakeVec();
    if (HasSignedBytes()) return selector;
    std::vector<uint8_t> indices(e_.vector_bytes(), 0x80);
    for (size_t lane = 0; lane < indices.size(); lane += 4)
      indices[lane + (CentresBytes() ? 3 : 0)] = lane % kSliceBytes + byte;
    e_.Lanewise(kCopy, selector, selector, e_.NewTable(indices));
    return selector;
  }

  void ConvertCode(Vec d, int vector, int byte, Vec selector) {
    if (HasSignedBytes()) {
      if (byte < 3) e_.Lanewise(kShiftLeft, d, codes_[vector], VecSource::Splat(24 - 8 * byte));
      e_.Lanewise(kShiftRightSigned, d, byte < 3 ? d : Vec{codes_[vector]}, VecSource::Splat(24));
    } else {
      e_.LookUpBytes(d, codes_[vector], selector);
    }
    e_.Lanewise(kToF32, d, d, d);
  }

  void Expand(Vec weights, int vector, int byte, Vec selector) {
    if (quant_.has_minimum()) {
      const ScopedVec code = e_.TakeVec();
      ConvertCode(code, vector, byte, selector);
      e_.Lanewise(kCopy, weights, weights, offsets_[vector]);
      e_.Lanewise(kAddProductF32, weights, code, scales_[vector]);
      return;
    }
    ConvertCode(weights, vector, byte, selector);
    if (quant_.empty()) return;
    if (!CentresBytes()) {
      e_.Lanewise(kSubF32, weights, weights,
                  quant_.has_offset() ? offsets_[vector] : FloatSplat(quant_.zero));
    }
    e_.Lanewise(kMulF32, weights, weights, scales_[vector]);
  }

  void MultiplyOneRow(int step) {
    const ScopedVec selector = LoadSelector(step % 4);
    const ScopedVec a = e_.TakeVec();
    const ScopedVec weights = e_.TakeVec();
    e_.LoadSplats(a, f_.a.At(0, step), 1);
    for (int vector = 0; vector < acc_.vectors(); ++vector) {
      Expand(weights, vector, step % 4, selector);
      e_.Accumulate(f_.key.kernel_family(), acc_(0, vector), weights, a, 0);
    }
  }

  void MultiplyRows(int step) {
    const std::vector<ScopedVec> weights = e_.TakeVecs(acc_.vectors());
    {
      const ScopedVec selector = LoadSelector(step % 4);
      for (int vector = 0; vector < acc_.vectors(); ++vector)
        Expand(weights[vector], vector, step % 4, selector);
    }
    const ScopedVec a = e_.TakeVec();
    for (int row = 0; row < acc_.rows(); ++row) {
      e_.LoadSplats(a, f_.a.At(row, step), 1);
      for (int vector = 0; vector < acc_.vectors(); ++vector)
        e_.Accumulate(f_.key.kernel_family(), acc_(row, vector), weights[vector], a, 0);
    }
  }

  TileFrame& f_;
  Emitter& e_;
  const Accumulators& acc_;
  const QuantLayout quant_;
  const Gp work_;
  const int turn_blocks_;
  const Label done_ = e_.NewLabel();
  // These two are the block's. An offset is its zero point, or what is added to each weight.
  const RunningValues scales_;
  const RunningValues offsets_;
  // Where blocks have fields of their own, those multiply these.
  const RunningValues span_scales_;
  const RunningValues span_offsets_;
  std::optional<ScopedGp> turns_left_;
  std::vector<ScopedVec> codes_;
};

}  // namespace

std::unique_ptr<DotRecipe> NewExpandingRecipe(TileFrame& frame, Gp work) {
  return std::make_unique<ExpandingRecipe>(frame, work);
}

}  // namespace kiln
