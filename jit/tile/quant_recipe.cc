// Block-quantised weights, for every format and instruction set. A turn of the depth loop is one
// block, whose exact dot product the family's recipe takes in the accumulators. A span's dot
// products, each times its block scale, are summed as integers, and then
//
//     total = fma(f32(sum) * scale of B, scale of A, total)
//     total = fma(offset of B, offset factor of A, total)       for each block, if it has an offset
//
// Of the sums and the totals, whichever is touched once a block stays in registers if the tile
// leaves room. Otherwise it waits on the stack, so that a tile on 16 registers can be twice as
// large.

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kiln/jit/emit/element_access.h"
#include "kiln/jit/tile/dot_recipe.h"

namespace kiln {
namespace {

using enum LaneOp;

// A vector for each accumulator, which outlasts a block.
class RunningValues {
 public:
  RunningValues(Emitter& e, int count, bool in_registers)
      : e_(e), registers_(e.TakeVecs(in_registers ? count : 0, /*highest=*/true)) {
    for (int i = 0; i < count && !in_registers; ++i)
      locals_.push_back(e.NewLocal(e.vector_bytes()));
  }

  VecSource operator[](int index) const {
    return registers_.empty() ? VecSource(locals_[index]) : VecSource(registers_[index]);
  }
  // Where to compute a new value: in its own register, or else in `spare`.
  Vec Target(int index, Vec spare) const {
    return registers_.empty() ? spare : Vec{registers_[index]};
  }
  void Set(int index, Vec value) const {
    if (registers_.empty())
      e_.Store(locals_[index], value, 0, e_.vector_bytes());
    else if (value != Vec{registers_[index]})
      e_.Lanewise(kCopy, registers_[index], value, value);
  }

 private:
  Emitter& e_;
  std::vector<ScopedVec> registers_;
  std::vector<Address> locals_;
};

class QuantRecipe final : public DotRecipe {
 public:
  explicit QuantRecipe(TileFrame& frame)
      : f_(frame),
        e_(frame.e),
        acc_(frame.acc),
        quant_(frame.key.quant),
        activations_(frame.key.activations()),
        in_pairs_(frame.key.kernel_family().recipe == Recipe::kPairDot),
        totals_(e_, Count(), quant_.span_blocks == 1 && HasRoom()),
        sums_(e_, quant_.span_blocks > 1 ? Count() : 0, HasRoom()) {}

  void BeginSegment() override {
    ForEachAccumulator([&](Vec acc, int index) { totals_.Set(index, acc); });
    if (quant_.span_blocks == 1) return;
    blocks_left_ = e_.TakeGp();
    BeginSpan();
  }

  void EndSegment() override {
    ForEachAccumulator([&](Vec acc, int index) { e_.Lanewise(kCopy, acc, acc, totals_[index]); });
  }

  void EmitStep(int step, int steps) override {
    if (step == 0) BeginBlock();
    dot_->EmitStep(step, steps);
    if (step == steps - 1) EndBlock();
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
    e_.Set(*blocks_left_, quant_.span_blocks - 1);
  }

  void BeginBlock() {
    f_.starts_from_products = in_pairs_ && activations_.start_factor == 0;
    for (int row = 0; row < acc_.rows() && !f_.starts_from_products; ++row) {
      for (int vector = 0; vector < acc_.vectors(); ++vector) {
        const Vec acc = acc_(row, vector);
        if (activations_.start_factor == 0)
          e_.Zero(acc);
        else if (vector == 0)
          e_.Broadcast(acc, f_.a.At(row, 0) + activations_.start_at());
        else
          e_.Lanewise(kCopy, acc, acc, acc_(row, 0));
      }
    }
    dot_ = NewDotRecipe(f_);
    if (f_.CodeConstant() != 0 && e_.free_vecs() >= f_.SpareVecs()) {
      const Vec constant = f_.code_constant.emplace(e_.TakeVec());
      e_.Lanewise(kCopy, constant, constant, VecSource::Splat(f_.CodeConstant()));
    }
    dot_->BeginSegment();
  }

  void EndBlock() {
    dot_->EndSegment();
    dot_.reset();
    f_.code_constant.reset();
    if (quant_.span_blocks == 1) {
      FoldSpan();
      return;
    }
    const Label in_span = e_.NewLabel();
    for (int vector = 0; vector < acc_.vectors(); ++vector) AddToSums(vector);
    e_.SubtractAndJump(*blocks_left_, 1, /*negative=*/false, in_span);
    FoldSpan();
    BeginSpan();
    f_.b.Advance(quant_.header_bytes());
    e_.Bind(in_span);
  }

  void AddToSums(int vector) {
    const ScopedVec scale = e_.TakeVec();
    if (quant_.block_scales)
      f_.Decode(scale, vector, DecodedRow(0), [&] { LoadBlockScale(scale, vector); });
    for (int row = 0; row < acc_.rows(); ++row) {
      const Vec acc = acc_(row, vector);
      if (quant_.block_scales && in_pairs_)
        e_.MultiplyPairs(acc, acc, scale, DType::kI16);
      else if (quant_.block_scales)
        e_.Lanewise(kMulI32, acc, acc, scale);
      else if (in_pairs_)
        e_.SumPairs(acc, acc, DType::kI16);
      const int index = IndexOf(row, vector);
      e_.Lanewise(kAddI32, sums_.Target(index, acc), acc, sums_[index]);
      sums_.Set(index, sums_.Target(index, acc));
    }
  }

  // The pointers are at the span's last block.
  void FoldSpan() {
    // One register takes A's factors, and one is left to the emitter.
    const int at_once = std::max(1, (e_.free_vecs() - 2) / (quant_.has_offset() ? 2 : 1));
    for (int first = 0; first < acc_.vectors(); first += at_once)
      Fold(first, std::min(at_once, acc_.vectors() - first));
  }

  void Fold(int first, int count) {
    const std::vector<ScopedVec> scales = e_.TakeVecs(count);
    for (int i = 0; i < count; ++i) {
      const auto load = [&] { LoadField(scales[i], first + i, HeaderAt(), quant_.scale_type); };
      if (quant_.span_blocks == 1)
        f_.Decode(scales[i], first + i, DecodedRow(0), load);
      else
        load();
    }
    const ScopedVec factor = e_.TakeVec();
    for (int row = 0; row < acc_.rows(); ++row) {
      e_.Broadcast(factor, f_.a.At(row, 0) + activations_.scale_at());
      for (int i = 0; i < count; ++i) {
        const Vec acc = acc_(row, first + i);
        const int index = IndexOf(row, first + i);
        if (in_pairs_ && quant_.span_blocks == 1) e_.SumPairs(acc, acc, DType::kI16);
        const Vec dot = quant_.span_blocks == 1 ? acc : sums_.Target(index, acc);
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

  // What is taken off each weight is its minimum, or its zero point times its scale.
  void FoldOffsets(int first, const std::vector<ScopedVec>& scales, Vec factor) {
    const int count = static_cast<int>(scales.size());
    const std::vector<ScopedVec> offsets = e_.TakeVecs(count);
    const bool minimums = quant_.offset == QuantLayout::Offset::kMinimum;
    for (int i = 0; i < count && minimums; ++i) LoadOffset(scales[i], first + i);
    for (int block = 1 - quant_.span_blocks; block <= 0; ++block) {
      for (int i = 0; i < count && (minimums || block == 1 - quant_.span_blocks); ++i) {
        f_.Decode(offsets[i], first + i, DecodedRow(1, block), [&] {
          if (minimums)
            LoadField(offsets[i], first + i, BlockAt(block) + quant_.minimums_at(), DType::kU8);
          else
            LoadOffset(offsets[i], first + i);
          e_.Lanewise(kMulF32, offsets[i], offsets[i], scales[i]);
        });
      }
      for (int row = 0; row < acc_.rows(); ++row) {
        e_.Broadcast(factor, f_.a.At(row, 0) + (block * activations_.block_bytes() +
                                                activations_.offset_factor_at()));
        for (int i = 0; i < count; ++i) {
          const int index = IndexOf(row, first + i);
          const Vec total = totals_.Target(index, acc_(row, first + i));
          e_.Lanewise(kAddProductF32, total, offsets[i], factor);
          if (block == 0) totals_.Set(index, total);
        }
      }
    }
  }

  // From B's pointers: to a block, counted from this one, and from a span's last block to its
  // header.
  int BlockAt(int block) const { return quant_.header_bytes() + block * quant_.block_bytes(); }
  int HeaderAt() const { return (1 - quant_.span_blocks) * quant_.block_bytes(); }
  // A block's decoded scales are field 0, and its offsets field 1.
  int DecodedRow(int field, int block = 0) const {
    const auto rows = f_.key.DecodedBytes(quant_.block_depth) / f_.key.sums_row_bytes();
    return static_cast<int>(block * rows) + f_.key.unroll * f_.key.kernel_family().decoded_parts() +
           field;
  }

  void LoadField(Vec d, int vector, int at, DType type, bool as_float = true) {
    LoadLanes(e_, d, {type, f_.FieldOfB(vector, at, BytesOf(type)), e_.lanes()}, as_float);
  }

  void LoadOffset(Vec d, int vector) {
    LoadField(d, vector, HeaderAt() + quant_.offsets_at(), quant_.offset_type,
              /*as_float=*/false);
    if (IsFloat(quant_.offset_type)) return;
    if (quant_.bits < 8) e_.Lanewise(kAnd, d, d, VecSource::Splat((1U << quant_.bits) - 1));
    e_.Lanewise(kToF32, d, d, d);
  }

  // For sums in pairs, both halves of a lane hold it.
  void LoadBlockScale(Vec d, int vector) {
    LoadField(d, vector, BlockAt(0), DType::kI8, /*as_float=*/false);
    if (!in_pairs_) return;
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
  const RunningValues totals_;
  // For spans of several blocks.
  const RunningValues sums_;
  std::optional<ScopedGp> blocks_left_;
  std::unique_ptr<DotRecipe> dot_;  // It holds registers, so it lasts for one block.
};

}  // namespace

std::unique_ptr<DotRecipe> NewQuantRecipe(TileFrame& frame) {
  return std::make_unique<QuantRecipe>(frame);
}

}  // namespace kiln
