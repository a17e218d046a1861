// The ways to multiply 8-bit integers on x86 without VNNI.

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "kiln/jit/tile/dot_recipe.h"
#include "kiln/jit/x86/x86_emitter.h"

namespace kiln {
namespace {

namespace x86 = asmjit::x86;

// vpmaddubsw would saturate, so B's even and odd bytes are widened in turn and meet the pairs
// of a 16-bit A in vpmaddwd, which cannot.
class WideningDot final : public DotRecipe {
 public:
  WideningDot(X86Emitter& e, TileFrame& frame)
      : e_(e),
        f_(frame),
        b_(e.TakeVecs(frame.acc.rows() == 1 && frame.acc.vectors() > 2 ? 1 : frame.acc.vectors())),
        a_(e.TakeVec()),
        bytes_(e.TakeVecs(KeepsBytes() ? static_cast<int>(b_.size()) : 0)) {}

  void EmitStep(int step, int /*steps*/) override {
    if (std::ssize(b_) < f_.acc.vectors()) return EmitWideRow(step);
    for (int odd = 0; odd < 2; ++odd) {
      for (int vector = 0; vector < f_.acc.vectors(); ++vector)
        LoadWidened(b_[vector], vector, step, odd);
      for (int row = 0; row < f_.acc.rows(); ++row) {
        e_.Broadcast(a_, f_.a.At(row, step) + int64_t{4} * odd);
        AddProducts(f_, row, b_, a_, DType::kI16, step == 0 && odd == 0);
      }
    }
  }

 private:
  // Narrow codes take several instructions to become bytes. If there is room, those wait in a
  // register between their even and odd halves.
  bool KeepsBytes() const {
    return f_.key.quantized() && f_.key.quant.bits < 8 && f_.decodes() &&
           e_.free_vecs() > std::ssize(b_);
  }

  // B streams through one register, which leaves the others to the sums.
  void EmitWideRow(int step) {
    const ScopedVec odd_a = e_.TakeVec();
    e_.Broadcast(a_, f_.a.At(0, step));
    e_.Broadcast(odd_a, f_.a.At(0, step) + 4);
    for (int vector = 0; vector < f_.acc.vectors(); ++vector) {
      for (int odd = 0; odd < 2; ++odd) {
        LoadWidened(b_[0], vector, step, odd);
        e_.MultiplyPairs(b_[0], b_[0], odd == 0 ? a_ : odd_a, DType::kI16);
        e_.AddElements(f_.acc(0, vector), b_[0], 4);
      }
    }
  }

  void LoadWidened(Vec d, int vector, int step, int odd) {
    f_.Decode(d, vector, 2 * step + odd, [&] { Widen(d, vector, step, odd == 1); });
  }

  void Widen(Vec d, int vector, int step, bool odd) {
    x86::Assembler& as = e_.assembler();
    const Vec bytes = bytes_.empty() ? d : Vec{bytes_[vector % bytes_.size()]};
    if (bytes_.empty() || !odd) f_.LoadB(bytes, vector, step);
    if (IsSigned(f_.key.kernel_family().b_type)) {
      if (!odd) as.vpsllw(e_.Whole(d), e_.Whole(bytes), 8);
      as.vpsraw(e_.Whole(d), e_.Whole(odd ? bytes : d), 8);
    } else if (odd) {
      as.vpsrlw(e_.Whole(d), e_.Whole(bytes), 8);
    } else {
      e_.Lanewise(LaneOp::kAnd, d, bytes, VecSource::Splat(0x00FF00FF));
    }
  }

  X86Emitter& e_;
  TileFrame& f_;
  std::vector<ScopedVec> b_;
  ScopedVec a_;
  std::vector<ScopedVec> bytes_;
};

// One row times bytes in -127..127, on AVX2. With A's signs moved to B, a pair of products fits
// vpmaddubsw. That takes four instructions for a vector of B, where widening it takes six.
class SignMovingDot final : public DotRecipe {
 public:
  SignMovingDot(X86Emitter& e, TileFrame& frame) : e_(e), f_(frame) {}

  void EmitStep(int step, int /*steps*/) override {
    x86::Assembler& as = e_.assembler();
    // The low bytes of A's 16-bit codes, back in the order of their depths.
    constexpr std::array<uint8_t, 4> kLowBytes = {0, 4, 2, 6};
    std::vector<uint8_t> indices(e_.vector_bytes());
    for (size_t i = 0; i < indices.size(); ++i) indices[i] = kLowBytes[i % 4];
    as.vpbroadcastq(e_.Whole(a_), X86Emitter::At(f_.a.At(0, step)));
    e_.ShuffleBytes(a_, e_.NewTable(indices));
    as.vpabsb(e_.Whole(magnitudes_), e_.Whole(a_));
    for (int vector = 0; vector < f_.acc.vectors(); ++vector) {
      f_.LoadB(b_, vector, step);
      as.vpsignb(e_.Whole(b_), e_.Whole(b_), e_.Whole(a_));
      e_.MultiplyPairs(b_, magnitudes_, b_, DType::kU8);
      e_.SumPairs(b_, b_, DType::kI16);
      e_.AddElements(f_.acc(0, vector), b_, 4);
    }
  }

 private:
  X86Emitter& e_;
  TileFrame& f_;
  const ScopedVec a_ = e_.TakeVec();
  const ScopedVec magnitudes_ = e_.TakeVec();
  const ScopedVec b_ = e_.TakeVec();
};

}  // namespace

std::unique_ptr<DotRecipe> X86Emitter::NewOwnRecipe(Recipe /*recipe*/, TileFrame& frame) {
  if (frame.CentresCodebook()) return std::make_unique<SignMovingDot>(*this, frame);
  return std::make_unique<WideningDot>(*this, frame);
}

}  // namespace kiln
