#include "kiln/jit/tile_frame.h"

#include <cstddef>

namespace kiln {

DepthCursor::DepthCursor(Emitter& e, int lines, Distance line, Distance step)
    : e_(e), line_(line), step_(step) {
  const int count = line.baked == TileKey::kAtRunTime ? lines : 1;
  pointers_.reserve(count);
  for (int i = 0; i < count; ++i) pointers_.push_back(e.TakeGp());
}

void DepthCursor::SpreadFromFirst() {
  for (size_t i = 1; i < pointers_.size(); ++i) {
    e_.Set(pointers_[i], pointers_[i - 1]);
    e_.Add(pointers_[i], line_.argument);
  }
}

Address DepthCursor::At(int line, int step) const {
  return {pointers_[line_.baked == TileKey::kAtRunTime ? line : 0],
          line * line_.baked + step * step_.baked};
}

void DepthCursor::AfterStep() {
  if (step_.baked != TileKey::kAtRunTime) return;
  for (const ScopedGp& pointer : pointers_) e_.Add(pointer, step_.argument);
}

void DepthCursor::AfterTurn(int steps) {
  if (step_.baked == TileKey::kAtRunTime) return;
  for (const ScopedGp& pointer : pointers_) e_.Add(pointer, int64_t{steps} * step_.baked);
}

TileFrame::TileFrame(Emitter& emitter, const TileKey& tile_key, const Accumulators& accumulators)
    : e(emitter),
      key(tile_key),
      acc(accumulators),
      a(e, key.rows, {key.a_row_bytes, e.Argument(offsetof(TileArgs, a_row_bytes))},
        {key.a_step_bytes, e.Argument(offsetof(TileArgs, a_step_bytes))}),
      b(e, key.panels(), {key.b_panel_bytes, e.Argument(offsetof(TileArgs, b_panel_bytes))},
        {key.b_step_bytes, e.Argument(offsetof(TileArgs, b_step_bytes))}) {}

void TileFrame::LoadB(Vec d, int vector, int step) {
  const int byte = vector * e.vector_bytes();
  e.Load(d, b.At(byte / kPanelStepBytes, step) + byte % kPanelStepBytes,
         key.b_padded ? e.vector_bytes() : 4 * acc.ColumnsIn(vector));
}

}  // namespace kiln
