// Block-quantised weights, for every format and instruction set. A turn of the depth loop is one
// block: the family's recipe takes its exact dot product in the accumulators, and then
//
//     total = fma(f32(dot) * scale of B, scale of A, total)
//     total = fma(offset of B, offset factor of A, total)         if the format has offsets
//
// The f32 totals wait on the stack, because they are touched only once a block and the tile can
// then be twice as large.

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "kiln/jit/dot_recipe.h"
#include "kiln/jit/element_access.h"

namespace kiln {
namespace {

using enum LaneOp;

class BlockRecipe final : public DotRecipe {
 public:
  explicit BlockRecipe(TileFrame& frame)
      : f_(frame),
        e_(frame.e),
        acc_(frame.acc),
        blocks_(frame.key.blocks),
        activations_(frame.key.activations()),
        totals_(NewLocals(acc_.rows() * acc_.vectors())),
        span_scales_(NewLocals(SharesHeaders() ? acc_.vectors() : 0)),
        span_offsets_(NewLocals(SharesHeaders() && blocks_.has_offset() ? acc_.vectors() : 0)) {}

  void BeginSegment() override {
    if (SharesHeaders()) e_.Set(blocks_left_.emplace(e_.TakeGp()), 0);
    for (int row = 0; row < acc_.rows(); ++row) {
      for (int vector = 0; vector < acc_.vectors(); ++vector)
        e_.Store(Total(row, vector), acc_(row, vector), 0, e_.vector_bytes());
    }
  }

  void EndSegment() override {
    for (int row = 0; row < acc_.rows(); ++row) {
      for (int vector = 0; vector < acc_.vectors(); ++vector)
        e_.Load(acc_(row, vector), Total(row, vector), e_.vector_bytes());
    }
  }

  void EmitStep(int step, int steps) override {
    if (step == 0) BeginBlock();
    dot_->EmitStep(step, steps);
    if (step == steps - 1) EndBlock();
  }

 private:
  bool SharesHeaders() const { return blocks_.span_blocks > 1 && f_.decodes(); }
  Address Total(int row, int vector) const { return totals_[row * acc_.vectors() + vector]; }

  std::vector<Address> NewLocals(int count) {
    std::vector<Address> locals(count);
    for (Address& local : locals) local = e_.NewLocal(e_.vector_bytes());
    return locals;
  }

  void BeginBlock() {
    if (SharesHeaders()) ReadHeaderIfDue();
    for (int row = 0; row < acc_.rows(); ++row) {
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

  void ReadHeaderIfDue() {
    const Label done = e_.NewLabel();
    const ScopedVec value = e_.TakeVec();
    e_.SubtractAndJump(*blocks_left_, 1, /*negative=*/false, done);
    for (int vector = 0; vector < acc_.vectors(); ++vector) {
      LoadField(value, vector, 0, blocks_.scale_type);
      e_.Store(span_scales_[vector], value, 0, e_.vector_bytes());
      if (!blocks_.has_offset()) continue;
      LoadOffset(value, vector);
      e_.Store(span_offsets_[vector], value, 0, e_.vector_bytes());
    }
    f_.b.Advance(blocks_.header_bytes());
    e_.Set(*blocks_left_, blocks_.span_blocks - 1);
    e_.Bind(done);
  }

  void LoadField(Vec d, int vector, int at, DType type, bool as_float = true) {
    LoadLanes(e_, d, {type, f_.FieldOfB(vector, at, BytesOf(type)), e_.lanes()}, as_float);
  }

  void LoadOffset(Vec d, int vector) {
    LoadField(d, vector, blocks_.offsets_at(), blocks_.offset_type, /*as_float=*/false);
    if (IsFloat(blocks_.offset_type)) return;
    if (blocks_.bits < 8) e_.Lanewise(kAnd, d, d, VecSource::Splat((1U << blocks_.bits) - 1));
    e_.Lanewise(kToF32, d, d, d);
  }

  void LoadBlockScale(Vec d, int vector) {
    if (blocks_.block_scales) {
      LoadField(d, vector, 0, DType::kI8);
      e_.Lanewise(kMulF32, d, d, span_scales_[vector]);
    } else if (SharesHeaders()) {
      e_.Load(d, span_scales_[vector], e_.vector_bytes());
    } else {
      LoadField(d, vector, 0, blocks_.scale_type);
    }
  }

  // What is taken off each weight: its minimum, or its zero point times its scale.
  void LoadBlockOffset(Vec d, int vector, Vec scale) {
    if (blocks_.offset == BlockLayout::Offset::kMinimum) {
      LoadField(d, vector, blocks_.minimums_at(), DType::kU8);
      e_.Lanewise(kMulF32, d, d, span_offsets_[vector]);
    } else if (SharesHeaders()) {
      e_.Lanewise(kMulF32, d, scale, span_offsets_[vector]);
    } else {
      LoadOffset(d, vector);
      e_.Lanewise(kMulF32, d, d, scale);
    }
  }

  void EndBlock() {
    dot_->EndSegment();
    dot_.reset();
    f_.code_constant.reset();
    // One register takes A's factors, and one is left to the emitter.
    const int at_once = std::max(1, (e_.free_vecs() - 2) / (blocks_.has_offset() ? 2 : 1));
    for (int first = 0; first < acc_.vectors(); first += at_once)
      Fold(first, std::min(at_once, acc_.vectors() - first));
  }

  void Fold(int first, int count) {
    const std::vector<ScopedVec> scales = e_.TakeVecs(count);
    const std::vector<ScopedVec> offsets = e_.TakeVecs(blocks_.has_offset() ? count : 0);
    const ScopedVec factor = e_.TakeVec();
    for (int i = 0; i < count; ++i) {
      const int vector = first + i;
      const int index = f_.key.unroll * f_.key.kernel_family().decoded_parts();
      f_.Decode(scales[i], vector, index, [&] { LoadBlockScale(scales[i], vector); });
      if (!blocks_.has_offset()) continue;
      f_.Decode(offsets[i], vector, index + 1,
                [&] { LoadBlockOffset(offsets[i], vector, scales[i]); });
    }
    for (int row = 0; row < acc_.rows(); ++row) {
      e_.Broadcast(factor, f_.a.At(row, 0) + activations_.scale_at());
      for (int i = 0; i < count; ++i) {
        const Vec acc = acc_(row, first + i);
        if (f_.key.kernel_family().recipe == Recipe::kPairDot) e_.SumPairs(acc, acc, DType::kI16);
        e_.Lanewise(kToF32, acc, acc, acc);
        e_.Lanewise(kMulF32, acc, acc, scales[i]);
        e_.Lanewise(kHornerF32, acc, factor, Total(row, first + i));
      }
      if (blocks_.has_offset())
        e_.Broadcast(factor, f_.a.At(row, 0) + activations_.offset_factor_at());
      for (int i = 0; i < count; ++i) {
        const Vec acc = acc_(row, first + i);
        if (blocks_.has_offset()) e_.Lanewise(kAddProductF32, acc, offsets[i], factor);
        e_.Store(Total(row, first + i), acc, 0, e_.vector_bytes());
      }
    }
  }

  TileFrame& f_;
  Emitter& e_;
  const Accumulators& acc_;
  const BlockLayout blocks_;
  const ActivationLayout activations_;
  const std::vector<Address> totals_;
  // For a header that serves several blocks.
  const std::vector<Address> span_scales_;
  const std::vector<Address> span_offsets_;
  std::optional<ScopedGp> blocks_left_;
  std::unique_ptr<DotRecipe> dot_;  // It holds registers, so it lasts for one block.
};

}  // namespace

std::unique_ptr<DotRecipe> NewBlockRecipe(TileFrame& frame) {
  return std::make_unique<BlockRecipe>(frame);
}

}  // namespace kiln
