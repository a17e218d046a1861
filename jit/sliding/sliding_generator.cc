// Generates every sliding kernel, for every ISA. The code has three loops:
//
//     for each tile along x
//       for each block of channels       zero the accumulators
//         for each pass                  a window, a step or the end of a run
//         run the epilogue, and store
//
// The blocks are inside, so that an image with channels last is used up as it lies in memory.

#include "kiln/jit/sliding/sliding_generator.h"

#include <cstddef>
#include <memory>
#include <vector>

#include "kiln/jit/sliding/transpose_generator.h"
#include "kiln/jit/sliding/window_generator.h"
#include "kiln/jit/tile/epilogue_generator.h"
#include "kiln/jit/tile/tile_frame.h"

namespace kiln {
namespace {

#define KILN_ARGUMENT(field) e_.Argument(offsetof(SlidingArgs, field))

class SlidingGenerator {
 public:
  SlidingGenerator(Emitter& e, const SlidingKey& key)
      : e_(e), key_(key), acc_(e, key.pixels(), key.cols) {
    for (int i = 0; i < key.pixels() && key.has_runs; ++i)
      totals_.push_back(e.NewLocal(e.vector_bytes()));
  }

  void Emit() {
    const Address tiles_left = e_.NewLocal(8);
    const Address tile_image = e_.NewLocal(8);
    Assign(tiles_left, KILN_ARGUMENT(tiles), int64_t{-1});
    Assign(tile_image, KILN_ARGUMENT(image), int64_t{0});
    e_.Set(blocks_left_, int64_t{0});
    e_.Store(place_.row, blocks_left_);

    const Label tile = e_.NewLabel();
    const Label block = e_.NewLabel();
    e_.Bind(tile);
    e_.Set(blocks_left_, int64_t{0});
    e_.Store(place_.col, blocks_left_);
    e_.Load(block_image_, tile_image);
    e_.Load(block_filter_, KILN_ARGUMENT(filter));
    e_.Load(blocks_left_, KILN_ARGUMENT(blocks));
    e_.Add(blocks_left_, int64_t{-1});

    e_.BindLoop(block);
    EmitSums();
    EmitEpilogue(e_, key_.EpilogueTile(key_.pixels()), acc_, place_);
    Assign(place_.col, place_.col, int64_t{key_.cols});
    e_.Add(block_image_, KILN_ARGUMENT(image_block_bytes));
    e_.Add(block_filter_, KILN_ARGUMENT(filter_block_bytes));
    e_.SubtractAndJump(blocks_left_, 1, /*negative=*/false, block);

    Assign(place_.row, place_.row, int64_t{key_.x.outputs});
    Assign(tile_image, tile_image, KILN_ARGUMENT(image_tile_bytes));
    e_.Load(blocks_left_, tiles_left);
    Assign(tiles_left, tiles_left, int64_t{-1});
    e_.SubtractAndJump(blocks_left_, 1, /*negative=*/false, tile);
  }

 private:
  template <typename Amount>
  void Assign(Address d, Address source, Amount plus) {
    const ScopedGp value = e_.TakeGp();
    e_.Load(value, source);
    e_.Add(value, plus);
    e_.Store(d, value);
  }

  void ZeroSums() {
    for (int i = 0; i < acc_.rows(); ++i) e_.Zero(acc_(i, 0));
  }

  void StoreTotals() {
    for (int i = 0; i < acc_.rows(); ++i) e_.Store(totals_[i], acc_(i, 0), 0, e_.vector_bytes());
  }

  // One run of products of bytes is exact in f32. Their total is kept in i32.
  void FinishRun() {
    for (int i = 0; i < acc_.rows(); ++i) {
      const Vec acc = acc_(i, 0);
      if (key_.integer) e_.Lanewise(LaneOp::kRoundToI32, acc, acc, acc);
      if (key_.has_runs)
        e_.Lanewise(key_.integer ? LaneOp::kAddI32 : LaneOp::kAddF32, acc, acc, totals_[i]);
    }
  }

  void EmitSums() {
    const ScopedGp pass = e_.TakeGp();
    const ScopedGp image = e_.TakeGp();
    const ScopedGp filter = e_.TakeGp();
    const PassFrame frame = {e_, key_, acc_, image, filter};
    const auto locate = [&] {
      e_.Load(image, {pass, offsetof(SlidingPass, image_offset)});
      e_.Add(image, block_image_);
      e_.Load(filter, {pass, offsetof(SlidingPass, filter_offset)});
      e_.Add(filter, block_filter_);
    };
    const Label window = e_.NewLabel();
    const Label step = e_.NewLabel();
    const Label close_run = e_.NewLabel();
    const Label done = e_.NewLabel();
    // Falls through at the list's end.
    const auto dispatch = [&] {
      e_.Load(image, {pass, offsetof(SlidingPass, kind)});
      e_.JumpIfBits(image, SlidingPass::kWindow, /*any_set=*/true, window);
      if (key_.has_steps) e_.JumpIfBits(image, SlidingPass::kStep, /*any_set=*/true, step);
      if (key_.has_runs) e_.JumpIfBits(image, SlidingPass::kCloseRun, /*any_set=*/true, close_run);
    };
    const auto next = [&] {
      e_.Add(pass, int64_t{sizeof(SlidingPass)});
      dispatch();
    };

    ZeroSums();
    if (key_.has_runs) StoreTotals();
    e_.Load(pass, KILN_ARGUMENT(passes));
    dispatch();
    e_.Jump(done);
    if (key_.has_steps) {
      e_.Bind(step);
      locate();
      EmitStepPass(frame, pass);
      next();
      e_.Jump(done);
    }
    if (key_.has_runs) {
      e_.Bind(close_run);
      FinishRun();
      StoreTotals();
      ZeroSums();
      next();
      e_.Jump(done);
    }
    e_.BindLoop(window);
    locate();
    EmitWindowPass(frame);
    next();
    e_.Bind(done);
    FinishRun();
  }

  Emitter& e_;
  const SlidingKey& key_;
  Accumulators acc_;
  std::vector<Address> totals_;  // Of the runs so far.
  const TilePlace place_ = {e_.NewLocal(8), e_.NewLocal(8), key_.x.outputs,
                            KILN_ARGUMENT(wrap_bytes)};
  const ScopedGp block_image_ = e_.TakeGp();
  const ScopedGp block_filter_ = e_.TakeGp();
  const ScopedGp blocks_left_ = e_.TakeGp();
};

#undef KILN_ARGUMENT

}  // namespace

absl::StatusOr<Code> GenerateSliding(const SlidingKey& key, bool with_listing) {
  const std::unique_ptr<Emitter> emitter = Emitter::Create(key.kernel_family().isa, with_listing);
  if (key.job == SlidingKey::Job::kTranspose)
    EmitTransposingEpilogue(*emitter, key);
  else
    SlidingGenerator(*emitter, key).Emit();
  return emitter->Finish();
}

}  // namespace kiln
