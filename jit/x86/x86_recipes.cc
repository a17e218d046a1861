// The way to multiply 8-bit integers on x86 without VNNI.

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
        a_(e.TakeVec()) {}

  void EmitStep(int step, int /*steps*/) override {
    for (int odd = 0; odd < 2; ++odd) {
      if (std::ssize(b_) < f_.acc.vectors()) {
        EmitWideRow(step, odd);
        continue;
      }
      for (int vector = 0; vector < f_.acc.vectors(); ++vector)
        LoadWidened(b_[vector], vector, step, odd);
      for (int row = 0; row < f_.acc.rows(); ++row) {
        e_.Broadcast(a_, f_.a.At(row, step) + int64_t{4} * odd);
        AddProducts(f_, row, b_, a_, DType::kI16, step == 0 && odd == 0);
      }
    }
  }

 private:
  // B streams through one register, which leaves the others to the sums.
  void EmitWideRow(int step, int odd) {
    e_.Broadcast(a_, f_.a.At(0, step) + int64_t{4} * odd);
    for (int vector = 0; vector < f_.acc.vectors(); ++vector) {
      LoadWidened(b_[0], vector, step, odd);
      e_.MultiplyPairs(b_[0], b_[0], a_, DType::kI16);
      e_.AddElements(f_.acc(0, vector), b_[0], 4);
    }
  }

  void LoadWidened(Vec d, int vector, int step, int odd) {
    f_.Decode(d, vector, 2 * step + odd, [&] { Widen(d, vector, step, odd == 1); });
  }

  void Widen(Vec d, int vector, int step, bool odd) {
    x86::Assembler& as = e_.assembler();
    const x86::Vec b = e_.Whole(d);
    f_.LoadB(d, vector, step);
    if (IsSigned(f_.key.kernel_family().b_type)) {
      if (!odd) as.vpsllw(b, b, 8);
      as.vpsraw(b, b, 8);
    } else if (odd) {
      as.vpsrlw(b, b, 8);
    } else {
      e_.Lanewise(LaneOp::kAnd, d, d, VecSource::Splat(0x00FF00FF));
    }
  }

  X86Emitter& e_;
  TileFrame& f_;
  std::vector<ScopedVec> b_;
  ScopedVec a_;
};

}  // namespace

std::unique_ptr<DotRecipe> X86Emitter::NewOwnRecipe(Recipe /*recipe*/, TileFrame& frame) {
  return std::make_unique<WideningDot>(*this, frame);
}

}  // namespace kiln
