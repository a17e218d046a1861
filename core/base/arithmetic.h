#ifndef KILN_CORE_BASE_ARITHMETIC_H_
#define KILN_CORE_BASE_ARITHMETIC_H_

#include <cstdint>

namespace kiln {

// Both take value >= 0 and unit > 0.
constexpr int64_t CeilDiv(int64_t value, int64_t unit) {
  return value / unit + (value % unit != 0 ? 1 : 0);
}
constexpr int64_t RoundUp(int64_t value, int64_t unit) { return CeilDiv(value, unit) * unit; }

// The indices begin, begin + 1, ..., end - 1.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
  constexpr bool empty() const { return end <= begin; }
  constexpr bool Contains(int64_t index) const { return index >= begin && index < end; }
  friend bool operator==(const Range&, const Range&) = default;
};

}  // namespace kiln

#endif  // KILN_CORE_BASE_ARITHMETIC_H_
