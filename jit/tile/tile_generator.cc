// Generates every microkernel, for every ISA and kind of product. The code has three loops:
//
//     for each tile of the call                zero the MR x NR accumulators
//       for each segment of depth              set the pointers
//         for each turn of `unroll` steps      the recipe's products, with prefetches between them
//         keep, add or put away the sums, as the segment's flags say
//       run the epilogue, and store
//
// A key that is not `segmented` has one segment of a constant depth, and no flags. Instructions
// come from the Emitter, the arithmetic of a step from a DotRecipe, and addresses from the
// TileFrame.

#include "kiln/jit/tile/tile_generator.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "kiln/jit/tile/dot_recipe.h"
#include "kiln/jit/tile/epilogue_generator.h"
#include "kiln/jit/tile/tile_frame.h"

namespace kiln {
namespace {

#define KILN_ARGUMENT(field) e_.Argument(offsetof(TileArgs, field))

// Only the depth loop's pointers stay in registers. What changes once a tile lives in locals.
class TileGenerator {
 public:
  TileGenerator(Emitter& e, const TileKey& key)
      : e_(e),
        key_(key),
        acc_(e, InMatrixUnit() ? 0 : key.rows, key.cols),
        work_(e.TakeGp()),
        prefetch_offset_(e.TakeGp()) {
    if (key.decoding != TileKey::Decoding::kEveryTile) decoded_ = e.TakeGp();
    if (key.listed_prefetches > 0) prefetch_list_ = e.TakeGp();
  }

  void Emit() {
    tiles_left_ = CopyToLocal(KILN_ARGUMENT(tiles));
    a_ = CopyToLocal(KILN_ARGUMENT(a));
    position_ = CopyToLocal(key_.gathered ? KILN_ARGUMENT(gathered) : KILN_ARGUMENT(row));
    b_ = key_.across ? CopyToLocal(KILN_ARGUMENT(b)) : KILN_ARGUMENT(b);
    col_ = key_.across ? CopyToLocal(KILN_ARGUMENT(col)) : KILN_ARGUMENT(col);
    if (UsesSums()) sums_ = CopyToLocal(KILN_ARGUMENT(sums));
    if (key_.prefetch_lines > 0 || prefetch_list_)
      e_.Load(prefetch_offset_, KILN_ARGUMENT(prefetch_offset));
    if (prefetch_list_) e_.Load(*prefetch_list_, KILN_ARGUMENT(prefetch_list));
    for (int i = 0; i < kMaxLookaheads; ++i) {
      if (key_.lookahead_lines[i] > 0) lookaheads_[i] = CopyToLocal(LookaheadArgument(i));
    }

    const Label tile = e_.NewLabel();
    const Label next_tile = e_.NewLabel();
    e_.Bind(tile);
    if (key_.prefetches_output) EmitEpiloguePrefetch(e_, key_, {position_, col_});
    if (InMatrixUnit())
      EmitTileInMatrixUnit(next_tile);
    else
      EmitTileInVectors(next_tile);
    e_.Bind(next_tile);
    EmitAdvance(tile);
  }

 private:
  bool InMatrixUnit() const {
    return key_.kernel_family().recipe == Recipe::kTileMatrix && !key_.quantized();
  }
  bool UsesSums() const { return key_.segmented || key_.epilogue.matrix_count == 0; }

  Address LookaheadArgument(int index) const {
    return KILN_ARGUMENT(lookaheads) + index * int64_t{sizeof(TileArgs::Lookahead)};
  }

  Address CopyToLocal(Address source) {
    const Address local = e_.NewLocal(8);
    e_.Load(work_, source);
    e_.Store(local, work_);
    return local;
  }

  template <typename Amount>
  void AddToLocal(Address local, Amount amount) {
    e_.Load(work_, local);
    e_.Add(work_, amount);
    e_.Store(local, work_);
  }

  void ForEachAccumulator(Gp sums, absl::FunctionRef<void(Vec, Address)> visit) {
    for (int row = 0; row < acc_.rows(); ++row) {
      for (int vector = 0; vector < acc_.vectors(); ++vector) {
        visit(acc_(row, vector), {sums, row * key_.sums_row_bytes() + vector * e_.vector_bytes()});
      }
    }
  }

  void ZeroAccumulators() {
    ForEachAccumulator(work_, [&](Vec acc, Address) { e_.Zero(acc); });
  }

  void LoadSums(Gp sums) {
    ForEachAccumulator(sums, [&](Vec acc, Address sum) { e_.Load(acc, sum, e_.vector_bytes()); });
  }

  void StoreSums(Gp sums) {
    ForEachAccumulator(sums,
                       [&](Vec acc, Address sum) { e_.Store(sum, acc, 0, e_.vector_bytes()); });
  }

  // Emits `body` under a test of the flags in work_, and gives it the address of the tile's totals.
  void IfFlag(int flag, absl::FunctionRef<void(Gp)> body) {
    const Label skip = e_.NewLabel();
    const ScopedGp sums = e_.TakeGp();
    e_.JumpIfBits(work_, flag, /*any_set=*/false, skip);
    e_.Load(sums, sums_);
    body(sums);
    e_.Bind(skip);
  }

  void LoadFlags() {
    e_.Load(work_, segment_);
    e_.Load(work_, {work_, offsetof(Segment, flags)});
  }

  void EmitTileInVectors(Label next_tile) {
    ZeroAccumulators();
    if (decoded_) e_.Load(*decoded_, KILN_ARGUMENT(decoded));
    if (key_.segmented)
      EmitSegments(next_tile);
    else
      EmitSegment();
    if (key_.epilogue.matrix_count > 0) {
      EmitEpilogue(e_, key_, acc_, {position_, col_});
    } else {
      e_.Load(work_, sums_);
      StoreSums(work_);
    }
  }

  // The sums come back through memory, and the epilogue takes them as many rows at a time as fit.
  void EmitTileInMatrixUnit(Label next_tile) {
    constexpr int kRowsAtOnce = 8;
    const ScopedGp sums = e_.TakeGp();
    e_.Load(work_, a_);
    e_.Load(sums, sums_);
    e_.NewMatrixUnit()->EmitSums(key_, work_, sums);
    if (key_.epilogue.matrix_count == 0) return;
    segment_ = KILN_ARGUMENT(segments);
    LoadFlags();
    e_.JumpIfBits(work_, Segment::kFinish, /*any_set=*/false, next_tile);
    const Address position = CopyToLocal(position_);
    e_.Load(sums, sums_);
    for (int row = 0; row < key_.rows; row += kRowsAtOnce) {
      acc_ = Accumulators(e_, 0, key_.cols);  // Frees the last rows' registers first.
      acc_ = Accumulators(e_, std::min(kRowsAtOnce, key_.rows - row), key_.cols);
      LoadSums(sums);
      EmitEpilogue(e_, key_, acc_, {position, col_});
      AddToLocal(position, int64_t{kRowsAtOnce});
      e_.Add(sums, int64_t{kRowsAtOnce} * key_.sums_row_bytes());
    }
  }

  // Falls through with the finished sums, or jumps to `next_tile` having put them away.
  void EmitSegments(Label next_tile) {
    const Label segment = e_.NewLabel();
    const Label next_segment = e_.NewLabel();
    const Label finish = e_.NewLabel();
    segment_ = CopyToLocal(KILN_ARGUMENT(segments));
    if (key_.suspends) {
      LoadFlags();
      IfFlag(Segment::kResume, [&](Gp sums) {
        e_.Add(sums, KILN_ARGUMENT(open_run_bytes));
        LoadSums(sums);
      });
    }
    e_.Bind(segment);
    EmitSegment();
    LoadFlags();
    e_.JumpIfBits(work_,
                  Segment::kAddTotal | Segment::kFinish | Segment::kSaveTotal | Segment::kSuspend,
                  false, next_segment);
    IfFlag(Segment::kAddTotal, [&](Gp sums) {
      const LaneOp add = key_.kernel_family().yields_floats() ? LaneOp::kAddF32 : LaneOp::kAddI32;
      ForEachAccumulator(sums, [&](Vec acc, Address sum) { e_.Lanewise(add, acc, acc, sum); });
    });
    e_.JumpIfBits(work_, Segment::kFinish, /*any_set=*/true, finish);
    IfFlag(Segment::kSaveTotal, [&](Gp sums) {
      StoreSums(sums);
      ZeroAccumulators();
    });
    if (key_.suspends) {
      IfFlag(Segment::kSuspend, [&](Gp sums) {
        e_.Add(sums, KILN_ARGUMENT(open_run_bytes));
        StoreSums(sums);
      });
    }
    e_.JumpIfBits(work_, Segment::kLast, /*any_set=*/true, next_tile);
    e_.Bind(next_segment);
    AddToLocal(segment_, int64_t{sizeof(Segment)});
    e_.Jump(segment);
    e_.Bind(finish);
  }

  void EmitSegment() {
    TileFrame frame(e_, key_, acc_, decoded_ ? Gp{*decoded_} : Gp{});
    const std::unique_ptr<DotRecipe> recipe =
        key_.quantized()
            ? NewQuantRecipe(frame)
            : (key_.expands() ? NewExpandingRecipe(frame, work_) : NewDotRecipe(frame));
    EmitPointers(frame);
    recipe->BeginSegment();
    if (key_.steps == TileKey::kAtRunTime) {
      e_.Load(work_, {work_, offsetof(Segment, steps)});
      if (key_.expands()) e_.Add(work_, key_.unroll - 1);  // The recipe leaves its last turn early.
      // Quantised depths come in whole blocks. Others may come in groups until the last.
      const int group = key_.transposes() ? 4 : (key_.b_stored == DType::kBF16 ? 2 : 1);
      const int least = key_.quantized() || key_.expands() ? key_.unroll : 1;
      for (int steps = key_.unroll;; steps = steps > group ? group : 1) {
        EmitLoopWhileStepsLeft(frame, *recipe, steps);
        if (steps == least) break;
        e_.Add(work_, steps);
      }
    } else {
      const int looped = key_.steps < 2 * key_.unroll ? 0 : key_.steps - key_.steps % key_.unroll;
      if (looped > 0) {
        e_.Set(work_, looped - key_.unroll);
        EmitLoop(frame, *recipe, key_.unroll);
      }
      EmitSteps(frame, *recipe, key_.steps - looped, /*prefetches=*/false);
    }
    recipe->EndSegment();
  }

  // Leaves the segment's address in work_.
  void EmitPointers(TileFrame& frame) {
    // Until it is set, B's pointer is free to hold the origin of the gathered rows.
    const Gp origin = key_.gathered ? frame.b.pointer(0) : frame.a.pointer(0);
    if (key_.segmented) e_.Load(work_, segment_);
    e_.Load(origin, a_);
    if (key_.segmented) e_.Add(origin, Address{work_, offsetof(Segment, a_offset)});
    if (key_.gathered) {
      const Gp table = frame.a.pointer(key_.rows - 1);
      e_.Load(table, position_);
      for (int row = 0; row < key_.rows; ++row) {
        e_.Load(frame.a.pointer(row),
                Address{table} + row * sizeof(GatheredRow) + offsetof(GatheredRow, a_offset));
        e_.Add(frame.a.pointer(row), origin);
      }
    } else {
      frame.a.SpreadFromFirst();
    }
    e_.Load(frame.b.pointer(0), b_);
    if (key_.segmented) e_.Add(frame.b.pointer(0), Address{work_, offsetof(Segment, b_offset)});
    frame.b.SpreadFromFirst();
  }

  // Leaves work_ `steps` below the number of steps that remain.
  void EmitLoopWhileStepsLeft(TileFrame& frame, DotRecipe& recipe, int steps) {
    const Label done = e_.NewLabel();
    e_.SubtractAndJump(work_, steps, /*negative=*/true, done);
    EmitLoop(frame, recipe, steps);
    e_.Bind(done);
  }

  void EmitLoop(TileFrame& frame, DotRecipe& recipe, int steps) {
    const Label turn = e_.NewLabel();
    e_.BindLoop(turn);
    const bool prefetches = steps == key_.unroll;
    EmitSteps(frame, recipe, steps, prefetches);
    frame.AfterTurn(steps);
    if (prefetches && key_.prefetch_lines > 0)
      e_.Add(prefetch_offset_, KILN_ARGUMENT(prefetch_turn_bytes));
    if (prefetches && prefetch_list_)
      e_.Add(*prefetch_list_, key_.listed_prefetches * int64_t{sizeof(int64_t)});
    e_.SubtractAndJump(work_, steps, /*negative=*/false, turn);
  }

  void EmitPrefetch(TileFrame& frame, int index) {
    if (prefetch_list_) {
      const ScopedGp offset = e_.TakeGp();
      e_.Load(offset, {*prefetch_list_, index * int64_t{sizeof(int64_t)}});
      e_.Prefetch({offset}, prefetch_offset_);
      return;
    }
    const int line = index % key_.prefetch_lines;
    if (line == 0 && index > 0) e_.Add(prefetch_offset_, KILN_ARGUMENT(prefetch_stream_bytes));
    for (int panel = 0; panel < key_.panels(); ++panel)
      e_.Prefetch(frame.b.At(panel, 0) + int64_t{line} * kCacheLineBytes, prefetch_offset_);
  }

  void EmitLookahead(int index) {
    if (key_.lookahead_lines[index] == 0) return;
    const Gp next = prefetch_offset_;  // The widest tiles have no other register free.
    e_.Load(next, lookaheads_[index]);
    for (int64_t line = 0; line < key_.lookahead_lines[index]; ++line)
      e_.Prefetch({next, line * kCacheLineBytes}, std::nullopt);
    e_.Add(next, LookaheadArgument(index) + offsetof(TileArgs::Lookahead, turn_bytes));
    e_.Store(lookaheads_[index], next);
  }

  void EmitSteps(TileFrame& frame, DotRecipe& recipe, int steps, bool prefetches) {
    const int lines =
        prefetches ? key_.prefetch_lines * key_.prefetch_streams + key_.listed_prefetches : 0;
    for (int step = 0, line = 0; step < steps; ++step) {
      while (line * steps < (step + 1) * lines && line < lines) EmitPrefetch(frame, line++);
      for (int i = 0; i < kMaxLookaheads && prefetches; ++i) {
        if (i * steps / kMaxLookaheads == step) EmitLookahead(i);
      }
      recipe.EmitStep(step, steps);
      frame.a.AfterStep();
      frame.b.AfterStep();
    }
  }

  void EmitAdvance(Label tile) {
    const Label done = e_.NewLabel();
    e_.Load(work_, tiles_left_);
    e_.SubtractAndJump(work_, 2, /*negative=*/true, done);
    AddToLocal(tiles_left_, int64_t{-1});
    if (key_.across) {
      AddToLocal(col_, int64_t{key_.cols});
      AddToLocal(b_, KILN_ARGUMENT(b_tile_bytes));
    } else {
      AddToLocal(position_, key_.rows * (key_.gathered ? int64_t{sizeof(GatheredRow)} : 1));
    }
    if (key_.across || !key_.gathered) AddToLocal(a_, KILN_ARGUMENT(a_tile_bytes));
    if (UsesSums()) AddToLocal(sums_, KILN_ARGUMENT(sums_tile_bytes));
    if (key_.prefetch_lines > 0) e_.Add(prefetch_offset_, KILN_ARGUMENT(prefetch_tile_bytes));
    e_.Jump(tile);
    e_.Bind(done);
  }

  Emitter& e_;
  const TileKey& key_;
  Accumulators acc_;
  ScopedGp work_;  // Counts steps in the depth loop, and is scratch outside it.
  ScopedGp prefetch_offset_;
  std::optional<ScopedGp> decoded_;  // It runs on from one segment to the next.
  std::optional<ScopedGp> prefetch_list_;
  Address tiles_left_;
  Address a_;
  Address b_;
  Address position_;
  Address col_;
  Address sums_;
  Address segment_;
  std::array<Address, kMaxLookaheads> lookaheads_;
};

#undef KILN_ARGUMENT

}  // namespace

absl::StatusOr<Code> GenerateTile(const TileKey& key, bool with_listing) {
  const std::unique_ptr<Emitter> emitter = Emitter::Create(key.kernel_family().isa, with_listing);
  TileGenerator(*emitter, key).Emit();
  return emitter->Finish();
}

}  // namespace kiln
