// The ways to multiply 8-bit integers that only Arm has.

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "kiln/jit/arm/arm_emitter.h"
#include "kiln/jit/tile/dot_recipe.h"

namespace kiln {
namespace {

constexpr auto V = ArmEmitter::V;

// Without a dot product: B is regrouped by depth and widened, and each depth meets its element of a
// 16-bit A in smlal.
class WideningDot final : public DotRecipe {
 public:
  WideningDot(ArmEmitter& e, TileFrame& frame)
      : e_(e),
        f_(frame),
        a_(e.TakeVecs(frame.acc.rows())),
        by_depth_(e.TakeVec()),
        low_(e.TakeVec()),
        high_(e.TakeVec()) {}

  void BeginSegment() override {
    // Depths 0, 2, 1, 3, which is the order of A.
    constexpr std::array<uint8_t, 16> kByDepth = {0, 4, 8, 12, 2, 6, 10, 14,
                                                  1, 5, 9, 13, 3, 7, 11, 15};
    e_.Lanewise(LaneOp::kCopy, by_depth_, by_depth_, e_.NewTable(kByDepth));
  }

  void EmitStep(int step, int /*steps*/) override {
    asmjit::a64::Assembler& as = e_.assembler();
    const Vec low = low_;
    const Vec high = high_;
    for (int row = 0; row < f_.acc.rows(); ++row) e_.Load(a_[row], f_.a.At(row, step), 8);
    for (int vector = 0; vector < f_.acc.vectors(); ++vector) {
      f_.Decode(low, vector, 2 * step, [&] {
        f_.LoadB(high, vector, step);
        e_.ShuffleBytes(high, by_depth_);
        as.sshll(V(low).h8(), V(high).b8(), 0);
      });
      f_.Decode(high, vector, 2 * step + 1, [&] { as.sshll2(V(high).h8(), V(high).b16(), 0); });
      for (int depth = 0; depth < 4; ++depth) {
        const Vec b = depth < 2 ? low : high;
        for (int row = 0; row < f_.acc.rows(); ++row) {
          if (depth % 2 == 0)
            as.smlal(V(f_.acc(row, vector)).s4(), V(b).h4(), V(a_[row]).h(depth));
          else
            as.smlal2(V(f_.acc(row, vector)).s4(), V(b).h8(), V(a_[row]).h(depth));
        }
      }
    }
  }

 private:
  ArmEmitter& e_;
  TileFrame& f_;
  std::vector<ScopedVec> a_;
  ScopedVec by_depth_;
  ScopedVec low_;
  ScopedVec high_;
};

// smmla multiplies two rows by two columns over eight depths, twice the work of sdot. Zipping two
// steps of a panel gives it its columns, so the weights need no layout of their own. An odd last
// row uses sdot.
class MatrixDot final : public DotRecipe {
 public:
  MatrixDot(ArmEmitter& e, TileFrame& frame)
      : e_(e), f_(frame), a_(e.TakeVecs((frame.acc.rows() + 1) / 2)) {}

  void BeginSegment() override { ExchangeHalves(); }
  void EndSegment() override { ExchangeHalves(); }

  void EmitStep(int step, int steps) override {
    if (step % 2 != 0) return;
    const int count = std::min(2, steps - step);
    const int rows = f_.acc.rows();
    for (int row = 0; row < rows; ++row) LoadA(row, step, count);
    const ScopedVec first = e_.TakeVec();
    const ScopedVec second = e_.TakeVec();
    const ScopedVec columns = e_.TakeVec();
    for (int vector = 0; vector < f_.acc.vectors(); ++vector) {
      f_.LoadB(first, vector, step);
      if (count == 2) f_.LoadB(second, vector, step + 1);  // Otherwise it meets zeros.
      for (int half = 0; half < 2 && rows > 1; ++half) {
        e_.Zip(columns, first, second, 4, half == 1);
        for (int row = 0; row + 1 < rows; row += 2) {
          e_.assembler().smmla(V(f_.acc(row + half, vector)).s4(), V(a_[row / 2]).b16(),
                               V(columns).b16());
        }
      }
      for (int word = 0; word < count && rows % 2 != 0; ++word) {
        e_.Accumulate(f_.key.kernel_family(), f_.acc(rows - 1, vector), word == 0 ? first : second,
                      a_.back(), word);
      }
    }
  }

 private:
  // Into its half of its pair's register.
  void LoadA(int row, int step, int count) {
    const int words = f_.a.baked_step_bytes() == 4 ? count : 1;
    for (int word = 0; word < count; word += words) {
      const int first = row % 2 * 8 + 4 * word;
      if (first == 0)
        e_.Load(a_[row / 2], f_.a.At(row, step), 4 * words);
      else
        e_.LoadPiece(a_[row / 2], first, f_.a.At(row, step + word), 4 * words);
    }
  }

  // Between two rows of four columns and two 2x2 squares, either way.
  void ExchangeHalves() {
    const ScopedVec low = e_.TakeVec();
    for (int row = 0; row + 1 < f_.acc.rows(); row += 2) {
      for (int vector = 0; vector < f_.acc.vectors(); ++vector) {
        const Vec upper = f_.acc(row, vector);
        const Vec lower = f_.acc(row + 1, vector);
        e_.Zip(low, upper, lower, 8, /*high=*/false);
        e_.Zip(lower, upper, lower, 8, /*high=*/true);
        e_.Lanewise(LaneOp::kCopy, upper, upper, low);
      }
    }
  }

  ArmEmitter& e_;
  TileFrame& f_;
  std::vector<ScopedVec> a_;
};

}  // namespace

std::unique_ptr<DotRecipe> ArmEmitter::NewOwnRecipe(Recipe recipe, TileFrame& frame) {
  if (recipe == Recipe::kByteMatrix) return std::make_unique<MatrixDot>(*this, frame);
  return std::make_unique<WideningDot>(*this, frame);
}

}  // namespace kiln
