#include "kiln/jit/emit/element_access.h"

#include <algorithm>
#include <vector>

#include "kiln/core/base/arithmetic.h"

namespace kiln {
namespace {

using enum LaneOp;

void GatherSlice(Emitter& e, Vec d, const Elements& source, Address stride, int count) {
  const int bytes = BytesOf(source.dtype);
  for (int i = 0; i < count; ++i) {
    if (i == 0)
      e.Load(d, source.address, bytes);
    else
      e.LoadPiece(d, i * bytes, source.address, bytes);
    e.Add(source.address.base, stride);
  }
}

// Brings each element to the top of its lane, then shifts it down, which extends its sign or not.
void LoadSubByte(Emitter& e, Vec d, const Elements& source) {
  const int bits = BitsOf(source.dtype);
  std::vector<uint8_t> bytes(e.vector_bytes(), 0x80);
  std::vector<uint8_t> shifts(e.vector_bytes(), 0);
  for (size_t lane = 0; lane < static_cast<size_t>(source.count); ++lane) {
    const size_t position = source.first_bit + lane * bits;
    bytes[4 * lane + 3] = position / 8;
    shifts[4 * lane] = 8 - bits - position % 8;
  }
  e.Load(d, source.address, static_cast<int>(CeilDiv(source.first_bit + source.count * bits, 8)));
  for (int slice = 1; slice * kSliceBytes < source.count * 4; ++slice) e.InsertSlice(d, slice, d);
  e.ShuffleBytes(d, e.NewTable(bytes));
  e.Lanewise(kShiftLeft, d, d, e.NewTable(shifts));
  e.Lanewise(IsSigned(source.dtype) ? kShiftRightSigned : kShiftRightLogical, d, d,
             VecSource::Splat(32 - bits));
}

// Leaves the bf16 bits in the low half of each lane.
void RoundToBFloat16(Emitter& e, Vec d) {
  const ScopedVec rounded = e.TakeVec();
  const ScopedVec is_number = e.TakeVec();
  // Adding 0x7FFF and the lowest kept bit rounds to nearest, ties to even.
  e.Lanewise(kShiftRightLogical, rounded, d, VecSource::Splat(16));
  e.Lanewise(kAnd, rounded, rounded, VecSource::Splat(1));
  e.Lanewise(kAddI32, rounded, rounded, VecSource::Splat(0x7FFF));
  e.Lanewise(kAddI32, rounded, rounded, d);
  // A NaN could round to infinity or zero, so it is only made quiet.
  e.Lanewise(kOrderedF32, is_number, d, d);
  e.Lanewise(kOr, d, d, VecSource::Splat(0x400000));
  e.Lanewise(kXor, rounded, rounded, d);
  e.Lanewise(kAnd, rounded, rounded, is_number);
  e.Lanewise(kXor, d, d, rounded);
  e.Lanewise(kShiftRightLogical, d, d, VecSource::Splat(16));
}

}  // namespace

void LoadRaw(Emitter& e, Vec d, const Elements& source) {
  const int bytes = BytesOf(source.dtype);
  if (!source.stride) {
    e.Load(d, source.address, source.count * bytes);
    return;
  }
  const int per_slice = kSliceBytes / bytes;
  GatherSlice(e, d, source, *source.stride, std::min(per_slice, source.count));
  for (int slice = 1; slice * per_slice < source.count; ++slice) {
    const ScopedVec part = e.TakeVec();
    GatherSlice(e, part, source, *source.stride,
                std::min(per_slice, source.count - slice * per_slice));
    e.InsertSlice(d, slice, part);
  }
}

void LoadLanes(Emitter& e, Vec d, const Elements& source, bool as_float) {
  const DType narrow = source.dtype == DType::kBF16 ? DType::kU16 : source.dtype;
  if (IsSubByte(narrow)) {
    LoadSubByte(e, d, source);
  } else if (BytesOf(narrow) < 4 && !source.stride && source.count == e.lanes()) {
    e.LoadWidened(d, source.address, narrow);
  } else {
    LoadRaw(e, d, source);
    if (BytesOf(narrow) < 4) e.Widen(d, narrow);
  }
  if (source.dtype == DType::kBF16) e.Lanewise(kShiftLeft, d, d, VecSource::Splat(16));
  if (as_float && !IsFloat(source.dtype)) e.Lanewise(kToF32, d, d, d);
}

void NarrowLanes(Emitter& e, Vec d, DType type) {
  if (type == DType::kBF16) RoundToBFloat16(e, d);
  if (BytesOf(type) < 4) e.Narrow(d, type == DType::kBF16 ? DType::kU16 : type);
}

void StoreLanes(Emitter& e, const Elements& d, Vec source) {
  const int bytes = BytesOf(d.dtype);
  NarrowLanes(e, source, d.dtype);
  if (!d.stride) {
    e.Store(d.address, source, 0, d.count * bytes);
    return;
  }
  for (int i = 0; i < d.count; ++i) {
    e.Store(d.address, source, i * bytes, bytes);
    e.Add(d.address.base, *d.stride);
  }
}

}  // namespace kiln
