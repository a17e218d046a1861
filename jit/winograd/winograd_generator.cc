// Generates Winograd's transforms, for every ISA:
//
//     for each tile
//       for each vector of channels
//         for each column of the source    load it, and run the program
//         for each row that this made      run the program again, and store, or run the epilogue
//
// The last two loops are unrolled. Registers go first to one run of the program, then to its
// factors, and then to what lies between the two passes. The rest of that waits on the stack.

#include "kiln/jit/winograd/winograd_generator.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "kiln/jit/tile/epilogue_generator.h"

namespace kiln {
namespace {

#define KILN_ARGUMENT(field) e_.Argument(offsetof(WinogradArgs, field))

class WinogradGenerator {
 public:
  WinogradGenerator(Emitter& e, const WinogradKey& key)
      : e_(e),
        key_(key),
        program_(key.program()),
        from_(key.source_part()),
        to_(key.target_part()),
        bytes_(key.channels * int{sizeof(float)}) {}

  void Emit() {
    HoldFactors();
    const Address tiles_left = e_.NewLocal(8);
    const Address vectors_left = e_.NewLocal(8);
    const Label tile = e_.NewLabel();
    const Label vector = e_.NewLabel();
    Assign(tile_source_, KILN_ARGUMENT(source.data), 0);
    Assign(tile_target_, fused() ? KILN_ARGUMENT(output.row) : KILN_ARGUMENT(target.data), 0);
    Assign(tiles_left, KILN_ARGUMENT(tiles), -1);
    e_.Bind(tile);
    e_.Load(source_, tile_source_);
    Assign(vector_target_, fused() ? KILN_ARGUMENT(output.col) : tile_target_, 0);
    Assign(vectors_left, KILN_ARGUMENT(vectors), -1);
    e_.BindLoop(vector);
    EmitGrid();
    e_.Add(source_, int64_t{bytes_});
    Assign(vector_target_, vector_target_, int64_t{fused() ? key_.channels : bytes_});
    CountDown(vectors_left, vector);
    Assign(tile_source_, tile_source_, KILN_ARGUMENT(source.tile_bytes));
    if (fused())
      Assign(tile_target_, tile_target_, int64_t{key_.tile});
    else
      Assign(tile_target_, tile_target_, KILN_ARGUMENT(target.tile_bytes));
    CountDown(tiles_left, tile);
  }

 private:
  using Values = std::array<std::optional<ScopedVec>, WinogradProgram::kMaxValues>;
  // An element between the passes. With neither a register nor a place, it is zero.
  struct Waiting {
    std::optional<ScopedVec> held;
    std::optional<Address> place;
  };

  bool fused() const { return key_.epilogue.matrix_count > 0; }
  // What a run of the program takes, and one for the emitter.
  int WorkingVecs() const { return program_.inputs + std::max(4, key_.tile - 1); }
  // Beside the row of pixels, an epilogue's step may take so many.
  int VecsForLastPass() const {
    constexpr int kEpilogueVecs = 8;
    return std::max(fused() ? key_.tile + kEpilogueVecs : 0, WorkingVecs());
  }

  void Assign(Address local, Address source, int amount) { Assign(local, source, int64_t{amount}); }
  template <typename Amount>
  void Assign(Address local, Address source, Amount amount) {
    const ScopedGp work = e_.TakeGp();
    e_.Load(work, source);
    e_.Add(work, amount);
    e_.Store(local, work);
  }

  void CountDown(Address left, Label again) {
    const Label done = e_.NewLabel();
    const ScopedGp work = e_.TakeGp();
    e_.Load(work, left);
    e_.SubtractAndJump(work, 1, /*negative=*/true, done);
    e_.Store(left, work);
    e_.Jump(again);
    e_.Bind(done);
  }

  static bool IsSumOrDifference(const WinogradProgram::Step& step) {
    return step.added != WinogradProgram::kNone && std::abs(step.factor) == 1;
  }

  void HoldFactors() {
    for (int i = 0; i < program_.step_count && e_.free_vecs() > VecsForLastPass(); ++i) {
      const auto bits = std::bit_cast<uint32_t>(program_.steps[i].factor);
      if (IsSumOrDifference(program_.steps[i]) || factors_.contains(bits)) continue;
      const Vec held = factors_.emplace(bits, e_.TakeVec()).first->second;
      e_.Lanewise(LaneOp::kCopy, held, held, VecSource::Splat(bits));
    }
  }

  VecSource Factor(float factor) const {
    const auto held = factors_.find(std::bit_cast<uint32_t>(factor));
    if (held != factors_.end()) return Vec{held->second};
    return VecSource::Splat(std::bit_cast<uint32_t>(factor));
  }

  // Runs the program on the first of `values`, as far as its first `wanted` outputs need it, and
  // hands each of those to `take`.
  template <typename Take>
  void EmitProgram(Values& values, int wanted, Take take) {
    // The last step that reads each value.
    std::array<int, WinogradProgram::kMaxValues> last_use;
    last_use.fill(-1);
    const auto is_needed = [&](int i) {
      const int output = program_.steps[i].output;
      return output != WinogradProgram::kNone ? output < wanted
                                              : last_use[program_.inputs + i] >= 0;
    };
    for (int i = program_.step_count - 1; i >= 0; --i) {
      for (const int value : {program_.steps[i].scaled, program_.steps[i].added}) {
        if (value != WinogradProgram::kNone && is_needed(i))
          last_use[value] = std::max(last_use[value], i);
      }
    }
    for (int i = 0; i < program_.step_count; ++i) {
      if (!is_needed(i)) continue;
      const WinogradProgram::Step& step = program_.steps[i];
      const bool adds = step.added != WinogradProgram::kNone;
      const Vec scaled = *values[step.scaled];
      const Vec added = adds ? Vec{*values[step.added]} : Vec{};
      const bool accumulates = adds && !IsSumOrDifference(step);
      // The result takes over the register of an operand that nothing else reads.
      const bool frees_added = adds && last_use[step.added] == i;
      const bool reuses = frees_added || (!accumulates && last_use[step.scaled] == i);
      std::optional<ScopedVec>& source = values[frees_added ? step.added : step.scaled];
      ScopedVec taken = reuses ? std::move(*source) : e_.TakeVec();
      if (reuses) source.reset();
      const Vec d = taken;
      std::optional<ScopedVec>& result = values[program_.inputs + i];
      result.emplace(std::move(taken));
      if (accumulates) {
        if (d != added) e_.Lanewise(LaneOp::kCopy, d, d, added);
        e_.Lanewise(LaneOp::kAddProductF32, d, scaled, Factor(step.factor));
      } else if (adds) {
        e_.Lanewise(step.factor > 0 ? LaneOp::kAddF32 : LaneOp::kSubF32, d, added, scaled);
      } else {
        e_.Lanewise(LaneOp::kMulF32, d, scaled, Factor(step.factor));
      }
      if (last_use[step.scaled] == i) values[step.scaled].reset();
      if (step.output != WinogradProgram::kNone)
        take(step.output, *std::exchange(result, std::nullopt));
    }
  }

  void EmitGrid() {
    std::array<std::array<Waiting, kMaxWinogradSide>, kMaxWinogradSide> between;
    EmitColumns(between);
    const ScopedGp row_start = e_.TakeGp();
    const ScopedGp row_step = e_.TakeGp();
    e_.Load(row_start, fused() ? tile_target_ : vector_target_);
    e_.Load(row_step, fused() ? KILN_ARGUMENT(line_rows) : KILN_ARGUMENT(target.row_bytes));
    for (int row = 0; row < to_.end_row; ++row) {
      Values values;
      for (int col = 0; col < program_.inputs; ++col) {
        Waiting& element = between[row][col];
        values[col].swap(element.held);
        if (values[col]) continue;
        const Vec d = values[col].emplace(e_.TakeVec());
        if (element.place)
          e_.Load(d, *element.place, e_.vector_bytes());
        else
          e_.Zero(d);
      }
      if (row > 0) e_.Add(row_start, Gp{row_step});
      if (fused())
        EmitRowWithEpilogue(values, row_start);
      else
        EmitRow(values, row_start);
    }
  }

  template <typename Grid>
  void EmitColumns(Grid& between) {
    const ScopedGp col_start = e_.TakeGp();
    const ScopedGp walker = e_.TakeGp();
    const ScopedGp row_bytes = e_.TakeGp();
    e_.Set(col_start, source_);
    e_.Load(row_bytes, KILN_ARGUMENT(source.row_bytes));
    // The first rows stay in registers, since the second pass frees those first.
    const int cols = from_.end_col - from_.first_col;
    const int held = e_.free_vecs() - VecsForLastPass();
    for (int col = from_.first_col; col < from_.end_col; ++col) {
      if (col > from_.first_col) e_.Add(col_start, KILN_ARGUMENT(source.col_bytes));
      e_.Set(walker, Gp{col_start});
      Values values;
      for (int row = 0; row < program_.inputs; ++row) {
        const Vec d = values[row].emplace(e_.TakeVec());
        if (row < from_.first_row || row >= from_.end_row) {
          e_.Zero(d);
          continue;
        }
        if (row > from_.first_row) e_.Add(walker, Gp{row_bytes});
        e_.Load(d, {walker}, bytes_);
      }
      EmitProgram(values, to_.end_row, [&](int row, ScopedVec result) {
        Waiting& element = between[row][col];
        if (row * cols + (from_.end_col - 1 - col) < held)
          element.held = std::move(result);
        else
          e_.Store(element.place.emplace(e_.NewLocal(e_.vector_bytes())), result, 0,
                   e_.vector_bytes());
      });
    }
  }

  void EmitRow(Values& values, Gp row_start) {
    // Outputs come in order, but for the last of the input transform, which comes second.
    const ScopedGp walker = e_.TakeGp();
    const ScopedGp col_bytes = e_.TakeGp();
    e_.Set(walker, row_start);
    e_.Load(col_bytes, KILN_ARGUMENT(target.col_bytes));
    int next = 0;
    std::array<std::optional<ScopedVec>, kMaxWinogradSide> ready;
    EmitProgram(values, to_.end_col, [&](int col, ScopedVec result) {
      ready[col] = std::move(result);
      for (; next < to_.end_col && ready[next]; ready[next++].reset()) {
        if (next > 0) e_.Add(walker, Gp{col_bytes});
        e_.Store({walker}, *ready[next], 0, bytes_);
      }
    });
  }

  // The row's pixels are the rows of a tile one vector wide.
  void EmitRowWithEpilogue(Values& values, Gp row) {
    std::vector<ScopedVec> pixels;
    EmitProgram(values, to_.end_col,
                [&](int /*col*/, ScopedVec result) { pixels.push_back(std::move(result)); });
    values = {};
    e_.Store(output_row_, row);
    EmitEpilogue(e_, {.family = key_.family, .epilogue = key_.epilogue},
                 Accumulators(e_, std::move(pixels), key_.channels), {output_row_, vector_target_});
  }

  Emitter& e_;
  const WinogradKey& key_;
  const WinogradProgram& program_;
  const WinogradKey::Part from_;
  const WinogradKey::Part to_;
  const int bytes_;  // Of a vector's channels.
  const ScopedGp source_ = e_.TakeGp();
  const Address tile_source_ = e_.NewLocal(8);
  // These two are addresses or, with an epilogue, the tile's first row and the vector's column.
  const Address tile_target_ = e_.NewLocal(8);
  const Address vector_target_ = e_.NewLocal(8);
  const Address output_row_ = e_.NewLocal(8);
  std::map<uint32_t, ScopedVec> factors_;
};

#undef KILN_ARGUMENT

}  // namespace

absl::StatusOr<Code> GenerateWinograd(const WinogradKey& key, bool with_listing) {
  const std::unique_ptr<Emitter> emitter = Emitter::Create(key.kernel_family().isa, with_listing);
  WinogradGenerator(*emitter, key).Emit();
  return emitter->Finish();
}

}  // namespace kiln
