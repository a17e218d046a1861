#include "kiln/jit/emit/emitter.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "kiln/core/base/arithmetic.h"
#include "kiln/core/platform/isa_set.h"
#include "kiln/jit/arm/arm_emitter.h"
#include "kiln/jit/x86/x86_emitter.h"

namespace kiln {

std::unique_ptr<Emitter> Emitter::Create(Isa isa, bool with_listing) {
  if (Includes(isa, Isa::kNeon)) return std::make_unique<ArmEmitter>(with_listing);
  return std::make_unique<X86Emitter>(Includes(isa, Isa::kAvx512), with_listing);
}

std::vector<ScopedVec> Emitter::TakeVecs(int count, bool highest) {
  std::vector<ScopedVec> taken;
  taken.reserve(count);
  for (int i = 0; i < count; ++i) taken.emplace_back(vecs_, highest);
  return taken;
}

void Emitter::LoadWidened(Vec d, Address source, DType type) {
  Load(d, source, lanes() * BytesOf(type));
  Widen(d, type);
}

void Emitter::ExtractBits(Vec d, Address source, int shift, uint8_t mask, std::optional<Vec> held,
                          bool merge) {
  std::optional<ScopedVec> spare;
  const Vec part = merge ? Vec{spare.emplace(TakeVec())} : d;
  Load(part, source, vector_bytes());
  if (shift != 0) Lanewise(LaneOp::kShiftRightLogical, part, part, VecSource::Splat(shift));
  Lanewise(LaneOp::kAnd, part, part, ByteMask(mask, held));
  if (merge) Lanewise(LaneOp::kOr, d, d, part);
}

Address Emitter::NewLocal(int bytes) {
  const int offset = static_cast<int>(RoundUp(local_bytes_, bytes));
  local_bytes_ = offset + bytes;
  return {traits_.stack, offset};
}

int Emitter::LargestPiece(int first, int bytes) {
  const int fits = static_cast<int>(std::bit_floor(static_cast<unsigned>(bytes)));
  return first == 0 ? fits : std::min(fits, first & -first);
}

}  // namespace kiln
