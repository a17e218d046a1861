#ifndef KILN_JIT_EMIT_TRACKED_VEC_H_
#define KILN_JIT_EMIT_TRACKED_VEC_H_

#include <array>
#include <cstdint>
#include <vector>

#include "kiln/jit/emit/emitter.h"

namespace kiln {

// A register, and which element of the source each of its places holds. The pack generator needs no
// case for each format because it shuffles this knowledge along with the data, and then stores
// whatever has come to lie side by side.
struct TrackedVec {
  struct Place {
    int16_t line = 0;
    int16_t k = 0;
  };

  ScopedVec vec;
  std::array<Place, 64> places{};
};

// Within each slice, interleaves the registers, a power of two of them, in units of `unit`
// elements.
void Interleave(Emitter& e, std::vector<TrackedVec>& group, int unit, int element_bytes);

// Per-line sums of the integers that pass through a packer. They are kept lane by lane in locals,
// one for each arrangement of lines that occurs, and folded once a panel.
class LineSums {
 public:
  // `lane_type` is the type of the registers' elements.
  LineSums(Emitter& e, DType lane_type) : e_(e), lane_type_(lane_type) {}

  void Add(absl::Span<const TrackedVec> sources);  // At most 64.
  // These two come after every Add has been emitted.
  void Clear();
  void FoldInto(Gp sums, int lines);

 private:
  using LineOfEachLane = std::array<int16_t, 16>;
  struct Total {
    LineOfEachLane lines;
    Address local;
  };

  static bool HaveSameLines(const TrackedVec& a, const TrackedVec& b);
  bool HoldsPairsOfBytes(const TrackedVec& source) const;
  void AddOne(const TrackedVec& source, DType type);
  Address TotalFor(const LineOfEachLane& lines);

  Emitter& e_;
  DType lane_type_;
  std::vector<Total> totals_;
};

}  // namespace kiln

#endif  // KILN_JIT_EMIT_TRACKED_VEC_H_
