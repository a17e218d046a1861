#include "kiln/bench/check/seeded_values.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "kiln/core/tensor/element.h"

namespace kiln {

int64_t SeededValues::Size(int64_t most) {
  const auto limit = static_cast<uint64_t>(std::max<int64_t>(most, 1));
  return Between(1, static_cast<int64_t>(
                        limit >> Between(0, static_cast<int64_t>(std::bit_width(limit)) - 1)));
}

MutableView SeededValues::Tensor(DType dtype, absl::Span<const int64_t> extents,
                                 bool last_adjacent) {
  const int rank = static_cast<int>(extents.size());
  std::array<int, kMaxRank> order{};
  std::iota(order.begin(), order.end(), 0);
  if (!last_adjacent && rank > 1 && OneIn(3))
    std::swap(order[Between(0, rank - 2)], order[rank - 1]);
  Layout layout = {dtype, rank};
  int64_t stride = !last_adjacent && OneIn(10) ? Between(2, 3) : 1;
  for (int i = rank - 1; i >= 0; --i) {
    layout.extents[order[i]] = extents[order[i]];
    layout.strides[order[i]] =
        OneIn(6 * int64_t{rank}) && !(last_adjacent && i == rank - 1) ? -stride : stride;
    stride = stride * extents[order[i]] + (OneIn(int64_t{rank} + 1) ? Between(1, 20) : 0);
  }
  const Range bytes = layout.Span()->bytes;
  const MutableView view(allocate_(bytes.size()) - bytes.begin, layout);
  return IsFloat(dtype) ? Refill(view, -(1 << 23), 1 << 23, 0x1p-23)
                        : Refill(view, MinOf(dtype), MaxOf(dtype));
}

absl::Span<std::byte> SeededValues::Bytes(int64_t count) {
  const absl::Span<std::byte> bytes(allocate_(count), count);
  uint64_t word = 0;
  for (int64_t i = 0; i < count; ++i) {
    word = i % 8 == 0 ? random_() : word >> 8;
    bytes[i] = static_cast<std::byte>(word);
  }
  return bytes;
}

MutableView SeededValues::Refill(const MutableView& view, int64_t low, int64_t high, double unit) {
  const Range elements = view.layout().Span()->elements;
  for (int64_t i = elements.begin; i < elements.end; ++i)
    WriteElement(view.data(), view.dtype(), i, static_cast<double>(Between(low, high)) * unit);
  return view;
}

}  // namespace kiln
