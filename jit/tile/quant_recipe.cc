// The depth loop for block-quantised weights, for every format and instruction set. The family's
// dot recipe takes each block's exact dot product in the accumulators. Those start from a value
// that A's quantiser prepared, which takes the weights' zero out of the product. The dot products
// of a span (a super-block), each times its block scale, are summed as integers, and then
//
//     total = fma(f32(sum) * scale of B, scale of A, total)
//     total = fma(offset of B, offset factor of A, total)       for each block, if it has an offset
//
// A turn of the loop is one block, or two short ones, and the span's end is a branch within it.
//
// Of the sums and the totals, whichever is touched once a block stays in registers if the tile
// leaves room. Otherwise it waits on the stack, so that a tile on 16 registers can be twice as
// large. Arm's dot products and AMX make a block's sums outside the accumulators (see BlockDots),
// and then those are the running sums.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kiln/jit/tile/block_dots.h"
#include "kiln/jit/tile/dot_recipe.h"

namespace kiln {
namespace {

using enum LaneOp;

class QuantRecipe final : public DotRecipe {
 public:
  explicit QuantRecipe(TileFrame& frame)
      : f_(frame),
        e_(frame.e),
        acc_(frame.acc),
        quant_(frame.key.quant),
        activations_(frame.key.activations()),
        in_pairs_(frame.key.kernel_family().recipe == Recipe::kPairDot),
        short_dots_(frame.key.kernel_family().recipe == Recipe::kByteDot &&
                    !IsSigned(frame.key.kernel_family().b_type) &&
                    (LargestBlockDot(quant_) <= INT16_MAX || HasSplitStart())),
        turn_blocks_(frame.key.unroll / quant_.block_steps()),
        block_dots_(e_.NewBlockDots(frame)),
        totals_(quant_.span_blocks == 1 ? ValuesForEachBlock()
                                        : RunningValues(e_, Count(), /*in_registers=*/false)),
        sums_(quant_.span_blocks > 1 ? ValuesForEachBlock()
                                     : RunningValues(e_, 0, /*in_registers=*/false)) {}

  void BeginSegment() override {
    ForEachAccumulator([&](Vec acc, int index) { totals_.Set(index, acc); });
    if (block_dots_) block_dots_->BeginSegment();
    if (quant_.span_blocks == 1) return;
    turns_left_ = e_.TakeGp();
    BeginSpan();
  }

  void EndSegment() override {
    if (block_dots_ && quant_.span_blocks == 1) return;
    ForEachAccumulator([&](Vec acc, int index) { e_.Lanewise(kCopy, acc, acc, totals_[index]); });
  }

  void EmitStep(int step, int steps) override {
    const int block_steps = quant_.block_steps();
    const bool ends_block = (step + 1) % block_steps == 0;
    if (block_dots_) {
      if (ends_block) EmitBlockByVectors(step / block_steps);
    } else {
      if (step % block_steps == 0) BeginBlock(step / block_steps);
      dot_->EmitStep(step % block_steps, block_steps);
      if (ends_block) EndBlock();
    }
    if (step + 1 == steps) EndTurn();
  }

 private:
  int Count() const { return acc_.rows() * acc_.vectors(); }
  // A byte dot product holds the tile's shorter side, and streams the other through one register.
  // Other recipes may hold either side.
  bool HasRoom() const {
    const auto [shorter, longer] = std::minmax({acc_.rows(), acc_.vectors()});
    const bool holds_shorter =
        f_.key.kernel_family().recipe == Recipe::kByteDot && e_.splat_words() == 1;
    return e_.free_vecs() >= Count() + (holds_shorter ? shorter : longer) + 1 + f_.SpareVecs();
  }
  RunningValues ValuesForEachBlock() const {
    return block_dots_ || f_.ScalesLevels() ? RunningValues(e_, acc_)
                                            : RunningValues(e_, Count(), HasRoom());
  }
  bool ScalesDots() const { return quant_.has_block_scales() && !f_.ScalesLevels(); }
  bool ScalesShortDots() const { return short_dots_ && ScalesDots(); }
  bool HasSplitStart() const { return activations_.start == ActivationLayout::Start::kSplit; }
  int IndexOf(int row, int vector) const { return row * acc_.vectors() + vector; }

  void ForEachAccumulator(absl::FunctionRef<void(Vec, int)> visit) {
    for (int row = 0; row < acc_.rows(); ++row) {
      for (int vector = 0; vector < acc_.vectors(); ++vector)
        visit(acc_(row, vector), IndexOf(row, vector));
    }
  }

  void BeginSpan() {
    const ScopedVec zero = e_.TakeVec();
    e_.Zero(zero);
    for (int i = 0; i < Count(); ++i) sums_.Set(i, zero);
    e_.Set(*turns_left_, quant_.span_blocks / turn_blocks_ - 1);
  }

  void EmitBlockByVectors(int block) {
    f_.BeginBlock(block);
    block_dots_->BeginBlock();
    for (int vector = 0; vector < acc_.vectors(); ++vector) {
      block_dots_->Multiply(vector);
      const ScopedVec scale = e_.TakeVec();
      if (quant_.span_blocks == 1) {
        DecodeSpanScale(scale, vector);
        for (int row = 0; row < acc_.rows(); ++row) {
          const ScopedVec dots = block_dots_->TakeFloats(row);
          const ScopedVec factor = e_.TakeVec();
          e_.Lanewise(kMulF32, dots, dots, scale);
          e_.LoadSplats(factor, f_.a.At(row, 0) + activations_.scale_at(), 1);
          AddTimesFactor(acc_(row, vector), dots, factor);
        }
        continue;
      }
      std::optional<Vec> block_scale;
      if (ScalesDots()) DecodeBlockScale(block_scale.emplace(scale), vector);
      for (int row = 0; row < acc_.rows(); ++row)
        block_dots_->AddTo(acc_(row, vector), row, block_scale);
    }
    block_dots_->EndBlock();
  }

  // total += values * the float that LoadSplats put in `factor`.
  void AddTimesFactor(Vec total, Vec values, Vec factor) {
    e_.Accumulate({.recipe = Recipe::kFma}, total, values, factor, 0);
  }

  void BeginBlock(int block) {
    f_.BeginBlock(block);
    f_.starts_from_products = in_pairs_ && activations_.start_factor == 0;
    // With levels that are scaled already, the accumulators run on through the span.
    const bool restarts = !f_.starts_from_products && !f_.ScalesLevels();
    for (int row = 0; row < acc_.rows() && restarts; ++row) {
      for (int vector = 0; vector < acc_.vectors(); ++vector) {
        const Vec acc = acc_(row, vector);
        if (activations_.start_factor == 0 || f_.CentresCodebook())
          e_.Zero(acc);
        else if (vector == 0 || e_.lanes() == kPanelWidth)  // A copy may take one of two ports.
          e_.Broadcast(acc, f_.a.At(row, 0) + activations_.start_at());
        else
          e_.Lanewise(kCopy, acc, acc, acc_(row, 0));
      }
    }
    dot_ = NewDotRecipe(f_);
    f_.HoldCodeConstants();
    dot_->BeginSegment();
  }

  void EndBlock() {
    dot_->EndSegment();
    dot_.reset();
    f_.ReleaseCodeConstants();
    if (quant_.span_blocks == 1 || f_.ScalesLevels()) return;
    for (int vector = 0; vector < acc_.vectors(); ++vector) AddToSums(vector);
  }

  void EndTurn() {
    if (quant_.span_blocks == 1) {
      if (!block_dots_ || quant_.has_offset()) FoldSpan();
      return;
    }
    const Label in_span = e_.NewLabel();
    e_.SubtractAndJump(*turns_left_, 1, /*negative=*/false, in_span);
    FoldSpan();
    BeginSpan();
    f_.b.Advance(quant_.header_bytes());
    e_.Bind(in_span);
  }

  void AddToSums(int vector) {
    const ScopedVec scale = e_.TakeVec();
    const bool scaled = quant_.has_block_scales();
    if (scaled) DecodeBlockScale(scale, vector);
    for (int row = 0; row < acc_.rows(); ++row) {
      const Vec acc = acc_(row, vector);
      const int index = IndexOf(row, vector);
      const Vec sum = sums_.Target(index, acc);
      if (ScalesShortDots()) {
        if (HasSplitStart()) e_.Lanewise(kXor, acc, acc, VecSource::Splat(0x8000));
        const ScopedVec loaded = e_.TakeVec();
        const Vec target = sums_.Target(index, loaded);
        if (sum == acc) e_.Lanewise(kCopy, target, target, sums_[index]);
        e_.AddPairProducts(target, acc, scale);
        sums_.Set(index, target);
        continue;
      }
      if (scaled && in_pairs_)
        e_.MultiplyPairs(acc, acc, scale, DType::kI16);
      else if (scaled)
        e_.Lanewise(kMulI32, acc, acc, scale);
      else if (in_pairs_)
        e_.SumPairs(acc, acc, DType::kI16);
      e_.Lanewise(kAddI32, sum, acc, sums_[index]);
      sums_.Set(index, sum);
    }
  }

  // Adds the span to the totals. The frame is at its last block.
  void FoldSpan() {
    // One register takes A's factors, and one is left to the emitter.
    const int at_once = std::max(1, (e_.free_vecs() - 2) / FoldVecs());
    for (int first = 0; first < acc_.vectors(); first += at_once)
      Fold(first, std::min(at_once, acc_.vectors() - first));
  }

  // The registers that a vector of columns needs: for its scale, and to work out its offsets.
  int FoldVecs() const {
    if (!quant_.has_offset() || !f_.decodes()) return 1;
    return CentresBlockMinimums() ? 3 : 2;
  }

  void Fold(int first, int count) {
    const std::vector<ScopedVec> scales = e_.TakeVecs(count);
    // With BlockDots, a span of one block has only its offsets left to add.
    const bool has_products = !block_dots_ || quant_.span_blocks > 1;
    for (int i = 0; i < count && (has_products || f_.decodes()); ++i)
      DecodeSpanScale(scales[i], first + i);
    const ScopedVec factor = e_.TakeVec();
    for (int row = 0; row < acc_.rows() && has_products; ++row) {
      e_.Broadcast(factor, f_.a.At(row, 0) + activations_.scale_at());
      for (int i = 0; i < count; ++i) {
        const Vec acc = acc_(row, first + i);
        const int index = IndexOf(row, first + i);
        if (in_pairs_ && quant_.span_blocks == 1) e_.SumPairs(acc, acc, DType::kI16);
        const Vec dot = quant_.span_blocks == 1 ? acc : sums_.Target(index, acc);
        // Other sums that wait on the stack were made in the accumulators, and are still there.
        if (quant_.span_blocks > 1 && dot == acc && ScalesShortDots())
          e_.Lanewise(kCopy, acc, acc, sums_[index]);
        e_.Lanewise(kToF32, acc, dot, dot);
        e_.Lanewise(kMulF32, acc, acc, scales[i]);
        const Vec total = totals_.Target(index, acc);
        if (total == acc)
          e_.Lanewise(kHornerF32, acc, factor, totals_[index]);
        else
          e_.Lanewise(kAddProductF32, total, acc, factor);
        if (!quant_.has_offset()) totals_.Set(index, total);
      }
    }
    if (quant_.has_offset()) FoldOffsets(first, scales, factor);
  }

  bool HasBlockMinimums() const { return quant_.offset == QuantLayout::Offset::kMinimum; }
  bool CentresBlockMinimums() const { return HasBlockMinimums() && quant_.zero != 0; }
  VecSource MinusZero() const {
    return VecSource::Splat(std::bit_cast<uint32_t>(-static_cast<float>(quant_.zero)));
  }

  // A block's offset is what remains to be taken off each of its weights: its zero point times its
  // scale, or its minimum less the layout's zero times its scale. It overwrites `scales`.
  void FoldOffsets(int first, const std::vector<ScopedVec>& scales, Vec factor) {
    const int count = static_cast<int>(scales.size());
    // Decoded offsets take the scales' place. So does the unit of block minimums, unless centring
    // needs the scales too.
    const std::vector<ScopedVec> second = e_.TakeVecs(FoldVecs() > 1 ? count : 0);
    const std::vector<ScopedVec> third = e_.TakeVecs(FoldVecs() > 2 ? count : 0);
    const std::vector<ScopedVec>& offsets = second.empty() ? scales : second;
    const std::vector<ScopedVec>& units = third.empty() ? scales : third;
    for (int i = 0; i < count && HasBlockMinimums() && f_.decodes(); ++i) {
      f_.LoadSpanOffset(units[i], first + i, SpanAt());
      if (CentresBlockMinimums()) e_.Lanewise(kMulF32, scales[i], scales[i], MinusZero());
    }
    for (int block = 0; block < quant_.span_blocks; ++block) {
      const int back = block + 1 - quant_.span_blocks;  // From the frame's block.
      for (int i = 0; i < count && (HasBlockMinimums() || block == 0); ++i) {
        f_.Decode(offsets[i], first + i, DecodedRow(1, back), [&] {
          if (HasBlockMinimums())
            LoadBlockOffset(offsets[i], first + i, block, units[i], scales[i], factor);
          else
            LoadSharedOffset(offsets[i], first + i, scales[i]);
        });
      }
      for (int row = 0; row < acc_.rows(); ++row) {
        const int at = back * activations_.block_bytes() + activations_.offset_factor_at();
        e_.LoadSplats(factor, f_.a.At(row, 0) + at, 1);
        for (int i = 0; i < count; ++i) {
          const int index = IndexOf(row, first + i);
          const Vec total = totals_.Target(index, acc_(row, first + i));
          AddTimesFactor(total, offsets[i], factor);
          if (back == 0) totals_.Set(index, total);
        }
      }
    }
  }

  // `centre` is the span's scale times minus the layout's zero.
  void LoadBlockOffset(Vec d, int vector, int block, Vec unit, Vec centre, Vec spare) {
    f_.LoadBlockMinimum(d, vector, SpanAt(), block);
    e_.Lanewise(kToF32, d, d, d);
    e_.Lanewise(kMulF32, d, d, unit);
    if (!CentresBlockMinimums()) return;
    f_.LoadBlockScale(spare, vector, SpanAt(), block);
    e_.Lanewise(kToF32, spare, spare, spare);
    e_.Lanewise(kAddProductF32, d, spare, centre);
  }

  // The offset of a span whose blocks all have the same.
  void LoadSharedOffset(Vec d, int vector, Vec scale) {
    f_.LoadSpanOffset(d, vector, SpanAt());
    if (quant_.offset == QuantLayout::Offset::kZeroPoint) {
      e_.Lanewise(kMulF32, d, d, scale);
      return;
    }
    e_.Lanewise(kXor, d, d, VecSource::Splat(0x80000000));
    if (quant_.zero != 0) e_.Lanewise(kAddProductF32, d, scale, MinusZero());
  }

  // From B's pointers, in a span's last turn, to the start of the span.
  int SpanAt() const { return (turn_blocks_ - quant_.span_blocks) * quant_.block_bytes(); }
  // A block's decoded scales are field 0, and its offsets field 1. `block` counts from the frame's.
  int DecodedRow(int field, int block = 0) const {
    const auto rows = f_.key.DecodedBytes(quant_.block_depth) / f_.key.sums_row_bytes();
    return static_cast<int>(block * rows) +
           quant_.block_steps() * f_.key.kernel_family().decoded_parts() + field;
  }

  void DecodeSpanScale(Vec d, int vector) {
    const auto load = [&] { f_.LoadSpanScale(d, vector, SpanAt()); };
    if (quant_.span_blocks == 1)
      f_.Decode(d, vector, DecodedRow(0), load);
    else
      load();
  }

  void DecodeBlockScale(Vec d, int vector) {
    f_.Decode(d, vector, DecodedRow(0), [&] { LoadBlockScale(d, vector); });
  }

  // That of the frame's block. If both halves of a lane hold sums then both hold the scale, and for
  // other short dot products only the low half does.
  void LoadBlockScale(Vec d, int vector) {
    f_.LoadBlockScale(d, vector, 0, f_.block());
    if (!in_pairs_ && !(short_dots_ && HasSplitStart())) {
      if (short_dots_ && quant_.block_scales == QuantLayout::BlockScales::kBytes)
        e_.Lanewise(kAnd, d, d, VecSource::Splat(0xFFFF));
      return;
    }
    std::vector<uint8_t> low_halves(e_.vector_bytes());
    for (size_t i = 0; i < low_halves.size(); ++i) low_halves[i] = i % kSliceBytes & ~2U;
    e_.ShuffleBytes(d, e_.NewTable(low_halves));
  }

  TileFrame& f_;
  Emitter& e_;
  const Accumulators& acc_;
  const QuantLayout quant_;
  const ActivationLayout activations_;
  const bool in_pairs_;  // A lane of the accumulators is two 16-bit sums.
  // A block's dot product fits the low half of its lane, or is split between the halves, and the
  // family has x86's 16-bit dot product, which then scales it and adds it in one instruction.
  const bool short_dots_;
  const int turn_blocks_;
  const std::unique_ptr<BlockDots> block_dots_;  // Null if the accumulators take the dot products.
  const RunningValues totals_;
  // For spans of several blocks.
  const RunningValues sums_;
  std::optional<ScopedGp> turns_left_;
  std::unique_ptr<DotRecipe> dot_;  // It holds registers, so it lasts for one block.
};

}  // namespace

std::unique_ptr<DotRecipe> NewQuantRecipe(TileFrame& frame) {
  return std::make_unique<QuantRecipe>(frame);
}

}  // namespace kiln
