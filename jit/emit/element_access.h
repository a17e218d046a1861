#ifndef KILN_JIT_EMIT_ELEMENT_ACCESS_H_
#define KILN_JIT_EMIT_ELEMENT_ACCESS_H_

#include <optional>

#include "kiln/core/tensor/dtype.h"
#include "kiln/jit/emit/emitter.h"

namespace kiln {

// Up to a vector's worth of elements in memory.
struct Elements {
  DType dtype;
  Address address;
  int count;
  // Where the byte distance between neighbours is found, if they are not adjacent. An access then
  // advances the address's register past the last of them.
  std::optional<Address> stride = std::nullopt;
  int first_bit = 0;  // For types narrower than a byte.
};

// Loads the elements as they are, side by side. The rest of d becomes zero.
void LoadRaw(Emitter& e, Vec d, const Elements& source);
// Loads one element into each 32-bit lane: as f32 if `as_float`, and otherwise as i32.
void LoadLanes(Emitter& e, Vec d, const Elements& source, bool as_float);
// Converts 32-bit lanes, f32 for a float type and i32 for an integer one, to elements side by side.
void NarrowLanes(Emitter& e, Vec d, DType type);
// Stores a lane to each element, and leaves `source` undefined.
void StoreLanes(Emitter& e, const Elements& d, Vec source);

}  // namespace kiln

#endif  // KILN_JIT_EMIT_ELEMENT_ACCESS_H_
