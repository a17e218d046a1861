#include "kiln/tests/support/random_layout.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace kiln {

int64_t RandomBetween(std::mt19937& random, int64_t low, int64_t high) {
  return std::uniform_int_distribution<int64_t>(low, high)(random);
}

Layout RandomLayout(std::mt19937& random, DType dtype, const std::vector<int64_t>& extents) {
  const auto one_in = [&](int count) { return RandomBetween(random, 1, count) == 1; };
  Layout layout = Layout::Strided(dtype, extents, {});
  if (layout.rank > 1 && one_in(2)) {
    const ImageDevice device = {int64_t{1} << RandomBetween(random, 0, 6),
                                static_cast<ImageDevice::Vendor>(RandomBetween(random, 0, 1))};
    const auto axis = static_cast<int>(RandomBetween(random, 1, layout.rank - 1));
    const auto image =
        Layout::Contiguous(dtype, extents, *TensorFormat::Image2DPack4(axis, device));
    if (image.ok()) return *image;
  }
  std::vector<int> inner_first(layout.rank);
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  if (one_in(2)) std::shuffle(inner_first.begin(), inner_first.end(), random);
  const int per_byte = std::max(1, 8 / BitsOf(dtype));
  int64_t stride = one_in(6) ? std::max(2, per_byte) : 1;
  for (const int axis : inner_first) {
    layout.strides[axis] = !IsSubByte(dtype) && one_in(6) ? -stride : stride;
    stride = RoundUp(stride * std::max<int64_t>(extents[axis], 1) + (one_in(3) ? 3 : 0), per_byte);
  }
  return layout;
}

std::vector<int64_t> ElementOffsets(const Layout& layout) {
  std::vector<int64_t> offsets = {0};
  for (int axis = 0; axis < layout.rank; ++axis) {
    std::vector<int64_t> longer;
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < layout.extents[axis]; ++i) {
        longer.push_back(offset + i * layout.strides[axis]);
      }
    }
    offsets = std::move(longer);
  }
  return offsets;
}

}  // namespace kiln
