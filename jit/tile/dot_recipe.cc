#include "kiln/jit/tile/dot_recipe.h"

#include <algorithm>
#include <cstddef>
#include <vector>

#include "kiln/jit/emit/tracked_vec.h"

namespace kiln {
namespace {

// Each step multiplies one 32-bit word of each row of A by every vector of B. The shorter side
// stays in registers while the longer streams past it, so a 6x2 tile needs 12 + 2 + 1 registers and
// fits in AVX2's sixteen.
class OuterProduct final : public DotRecipe {
 public:
  explicit OuterProduct(TileFrame& frame)
      : f_(frame),
        e_(frame.e),
        family_(frame.key.kernel_family()),
        hold_a_(e_.splat_words() > 1 || f_.acc.rows() < f_.acc.vectors()),
        held_(e_.TakeVecs(hold_a_ ? f_.acc.rows() : f_.acc.vectors())),
        streamed_(e_.TakeVecs(std::clamp(e_.free_vecs() - f_.SpareVecs(), 1, 2))) {}

  void EmitStep(int step, int steps) override {
    if (hold_a_)
      EmitHoldingA(step, steps);
    else
      EmitHoldingB(step);
  }

 private:
  void EmitHoldingA(int step, int steps) {
    const int words = f_.a.baked_step_bytes() == 4 ? e_.splat_words() : 1;
    for (int row = 0; row < f_.acc.rows() && step % words == 0; ++row) {
      e_.LoadSplats(held_[row], f_.a.At(row, step), std::min(words, steps - step));
    }
    // With a second register, each load comes a vector early, which an in-order core needs.
    const int ahead = static_cast<int>(streamed_.size()) - 1;
    for (int vector = -ahead; vector < f_.acc.vectors(); ++vector) {
      if (vector + ahead < f_.acc.vectors())
        f_.LoadB(Streamed(vector + ahead), vector + ahead, step);
      for (int row = 0; row < f_.acc.rows() && vector >= 0; ++row) {
        Accumulate(step, f_.acc(row, vector), Streamed(vector), held_[row], step % words);
      }
    }
  }

  void EmitHoldingB(int step) {
    for (int vector = 0; vector < f_.acc.vectors(); ++vector) f_.LoadB(held_[vector], vector, step);
    for (int row = 0; row < f_.acc.rows(); ++row) {
      e_.LoadSplats(Streamed(row), f_.a.At(row, step), 1);
      if (family_.recipe == Recipe::kPairDot) {
        AddProducts(f_, row, held_, Streamed(row), DType::kU8, step == 0);
        continue;
      }
      for (int vector = 0; vector < f_.acc.vectors(); ++vector)
        Accumulate(step, f_.acc(row, vector), held_[vector], Streamed(row), 0);
    }
  }

  void Accumulate(int step, Vec acc, Vec b, Vec a, int word) {
    if (step == 0 && f_.starts_from_products)
      e_.MultiplyPairs(acc, b, a, family_.b_type);
    else
      e_.Accumulate(family_, acc, b, a, word);
  }

  Vec Streamed(int index) const { return streamed_[index % streamed_.size()]; }

  TileFrame& f_;
  Emitter& e_;
  const KernelFamily& family_;
  bool hold_a_;
  std::vector<ScopedVec> held_;
  std::vector<ScopedVec> streamed_;
};

// For a few rows of A and a B whose columns are contiguous, which is not worth packing. The sums
// run along k in each lane, so four depths of each column are transposed in registers. For a batch
// of dot products, so are A's.
class TransposingProduct final : public DotRecipe {
 public:
  explicit TransposingProduct(TileFrame& frame)
      : f_(frame), e_(frame.e), dots_(frame.key.b_layout == TileKey::BLayout::kDots) {}

  // One vector takes all the turn's steps, to use up its cache lines before others evict them.
  void EmitStep(int step, int steps) override {
    if (step != 0) return;
    const int at_once = kSquare * std::max(1, (e_.free_vecs() - 2) / kSquare / (dots_ ? 2 : 1));
    for (int vector = 0; vector < f_.acc.vectors(); ++vector) {
      for (int first = 0; first < steps; first += at_once) {
        const int end = std::min(steps, first + at_once);
        if (dots_)
          EmitDots(vector, first, end);
        else
          EmitRows(vector, first, end);
      }
    }
  }

 private:
  static constexpr int kSquare = kSliceBytes / 4;
  // Four depths of a vector's lines: at first a line in each slice, and once it is interleaved a
  // depth in each register.
  using Square = std::vector<TrackedVec>;

  std::vector<Square> LoadSquares(Gp origin, size_t stride_argument, int vector, int first,
                                  int end) {
    std::vector<Square> squares(CeilDiv(end - first, kSquare));
    const Address stride = e_.Argument(stride_argument);
    const ScopedGp line = e_.TakeGp();
    e_.Set(line, int64_t{vector} * e_.lanes());
    e_.Multiply(line, stride);
    e_.Add(line, origin);
    const int lines = f_.acc.ColumnsIn(vector);
    // Wide vectors load two squares' depths at once: a shuffle costs less than a second load.
    const int paired = lines == 4 * kSquare ? (end - first) / (2 * kSquare) * 2 : 0;
    for (int lane = 0; lane < std::max(kSquare, lines); ++lane) {
      const int slice = lane / kSquare;
      for (int i = 0; i < std::ssize(squares); ++i) {
        if (lane < kSquare) squares[i].push_back({e_.TakeVec()});
        const Vec d = squares[i][lane % kSquare].vec;
        const int step = first + i * kSquare;
        const Address source = {line, int64_t{4} * (i < paired ? step - i % 2 * kSquare : step)};
        if (i >= paired)
          LoadSlice(d, slice, source, lane < lines ? std::min(kSquare, end - step) : 0);
        else if (slice == 2 * (i % 2))
          e_.Load(d, source, 2 * kSliceBytes);
        else if (slice == 2 * (i % 2) + 1)
          e_.InsertUpperHalf(d, source);
      }
      if (lane + 1 < lines) e_.Add(line, stride);
    }
    for (int i = 0; i < paired; i += 2) {
      for (int j = 0; j < kSquare; ++j) {
        TrackedVec earlier = {e_.TakeVec()};
        const Vec later = squares[i + 1][j].vec;
        e_.UnzipSlices(earlier.vec, squares[i][j].vec, later, /*odd=*/false);
        e_.UnzipSlices(later, squares[i][j].vec, later, /*odd=*/true);
        squares[i][j] = std::move(earlier);
      }
    }
    return squares;
  }

  // The vector of one depth. It is asked for each in turn, counted from the squares' first.
  Vec DepthOf(std::vector<Square>& squares, int depth) {
    Square& square = squares[depth / kSquare];
    if (depth % kSquare == 0) Interleave(e_, square, /*unit=*/1, /*element_bytes=*/4);
    return square[depth % kSquare].vec;
  }

  void EmitRows(int vector, int first, int end) {
    std::vector<Square> b =
        LoadSquares(f_.b.pointer(0), offsetof(TileArgs, b_col_bytes), vector, first, end);
    const ScopedGp scratch = e_.TakeGp();
    // Where the rows share a pointer but the steps are not constants, the scratch walks ahead of
    // it.
    const bool walks = f_.a.baked_step_bytes() == TileKey::kAtRunTime &&
                       (f_.acc.rows() == 1 || f_.key.a_row_bytes != TileKey::kAtRunTime);
    if (walks) f_.a.Ahead(0, first, scratch);
    for (int step = first; step < end; ++step) {
      const Vec values = DepthOf(b, step - first);
      const ScopedVec a = e_.TakeVec();
      for (int row = 0; row < f_.acc.rows(); ++row) {
        e_.LoadSplats(
            a, walks ? Address{scratch, f_.a.At(row, 0).offset} : f_.a.Ahead(row, step, scratch),
            1);
        e_.Accumulate(f_.key.kernel_family(), f_.acc(row, vector), values, a, 0);
      }
      if (walks) e_.Add(scratch, e_.Argument(offsetof(TileArgs, a_step_bytes)));
    }
  }

  void EmitDots(int vector, int first, int end) {
    std::vector<Square> a =
        LoadSquares(f_.a.pointer(0), offsetof(TileArgs, a_row_bytes), vector, first, end);
    std::vector<Square> b =
        LoadSquares(f_.b.pointer(0), offsetof(TileArgs, b_col_bytes), vector, first, end);
    for (int depth = 0; depth < end - first; ++depth) {
      const Vec a_values = DepthOf(a, depth);
      e_.Lanewise(LaneOp::kAddProductF32, f_.acc(0, vector), a_values, DepthOf(b, depth));
    }
  }

  void LoadSlice(Vec d, int slice, Address source, int depths) {
    if (depths == 0) {
      e_.Zero(d);
    } else if (slice == 0) {
      e_.Load(d, source, 4 * depths);
    } else if (depths == kSquare) {
      e_.InsertSlice(d, slice, source);
    } else {
      const ScopedVec part = e_.TakeVec();
      e_.Load(part, source, 4 * depths);
      e_.InsertSlice(d, slice, part);
    }
  }

  TileFrame& f_;
  Emitter& e_;
  bool dots_;
};

}  // namespace

// Two multiplications and then two additions keep a Zen core's pipes fuller than one of each does.
void AddProducts(TileFrame& frame, int row, const std::vector<ScopedVec>& b, Vec a, DType type,
                 bool first_step) {
  Emitter& e = frame.e;
  const int vectors = frame.acc.vectors();
  if (first_step && frame.starts_from_products) {
    for (int vector = 0; vector < vectors; ++vector)
      e.MultiplyPairs(frame.acc(row, vector), b[vector], a, type);
    return;
  }
  const ScopedVec product = e.TakeVec();
  for (int vector = 0; vector < vectors; ++vector) {
    const bool last_two = vector + 2 == vectors;
    e.MultiplyPairs(product, b[vector], a, type);
    if (last_two) e.MultiplyPairs(a, b[vector + 1], a, type);
    e.AddElements(frame.acc(row, vector), product, 2 * BytesOf(type));
    if (last_two) e.AddElements(frame.acc(row, ++vector), a, 2 * BytesOf(type));
  }
}

std::unique_ptr<DotRecipe> NewDotRecipe(TileFrame& frame) {
  const Recipe recipe = frame.key.kernel_family().recipe;
  if (frame.key.transposes()) return std::make_unique<TransposingProduct>(frame);
  if (recipe == Recipe::kWideningDot || recipe == Recipe::kByteMatrix)
    return frame.e.NewOwnRecipe(recipe, frame);
  return std::make_unique<OuterProduct>(frame);
}

}  // namespace kiln
