#ifndef KILN_BENCH_CHECK_SEEDED_VALUES_H_
#define KILN_BENCH_CHECK_SEEDED_VALUES_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>
#include <utility>

#include "absl/types/span.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

// Random numbers and tensors that are the same on every machine, which those of the standard
// distributions are not.
class SeededValues {
 public:
  // Gives memory for one tensor.
  using Allocator = std::function<std::byte*(int64_t bytes)>;

  SeededValues(uint64_t seed, Allocator allocate) : random_(seed), allocate_(std::move(allocate)) {}

  int64_t Between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % static_cast<uint64_t>(high - low + 1));
  }
  bool OneIn(int64_t n) { return Between(1, n) == 1; }
  // Mostly small, with every order of magnitude up to `most`.
  int64_t Size(int64_t most);

  // Floats in -1..1, or integers of the type's whole range. Sometimes the axes are in another
  // order, or the strides padded, stepped or reversed; never the last axis's if `last_adjacent`.
  MutableView Tensor(DType dtype, absl::Span<const int64_t> extents, bool last_adjacent = false);
  MutableView Matrix(DType dtype, int64_t rows, int64_t cols) {
    return Tensor(dtype, {rows, cols});
  }
  absl::Span<std::byte> Bytes(int64_t count);
  // Sets every element, and what lies between them, to low..high times `unit`.
  MutableView Refill(const MutableView& view, int64_t low, int64_t high, double unit = 1);

 private:
  std::mt19937_64 random_;
  Allocator allocate_;
};

}  // namespace kiln

#endif  // KILN_BENCH_CHECK_SEEDED_VALUES_H_
