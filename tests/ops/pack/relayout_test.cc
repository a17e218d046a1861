#include "kiln/ops/pack/relayout.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <vector>

#include "kiln/core/tensor/element.h"
#include "kiln/tests/support/guarded_buffer.h"
#include "kiln/tests/support/random_layout.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {
namespace {

using ::testing::ElementsAre;

// Also checks that nothing between the destination's elements changes.
void ExpectMatchesElementwiseCopy(std::mt19937& random, const Layout& from, const Layout& to) {
  SCOPED_TRACE(from.ToString() + " to " + to.ToString());
  const Range from_bytes = ValueOf(from.Span()).bytes;
  const Range to_bytes = ValueOf(to.Span()).bytes;
  const auto guard = static_cast<GuardedBuffer::Guard>(random() % 2);
  const GuardedBuffer source(from_bytes.size(), guard);
  const GuardedBuffer target(to_bytes.size(), guard);
  // Without the bit that would make a NaN, whose payload the plain copy below would not keep.
  std::generate_n(source.data(), source.size(),
                  [&] { return static_cast<std::byte>(random() & 0xBF); });
  std::vector<std::byte> expected(target.size(), std::byte{0xA5});
  std::ranges::copy(expected, target.data());

  const TensorView from_view(source.data() - from_bytes.begin, from);
  const std::vector<int64_t> from_offsets = ElementOffsets(from);
  const std::vector<int64_t> to_offsets = ElementOffsets(to);
  for (size_t i = 0; i < to_offsets.size(); ++i) {
    WriteElement(expected.data() - to_bytes.begin, to.dtype, to_offsets[i],
                 ReadElement(from_view.data(), from.dtype, from_offsets[i]));
  }
  ASSERT_THAT(Relayout(from_view, MutableView(target.data() - to_bytes.begin, to)), IsOk());
  EXPECT_TRUE(std::equal(expected.begin(), expected.end(), target.data()));
}

TEST(RelayoutTest, CopiesBetweenAnyFormatsStridesAndTypes) {
  std::mt19937 random(6);
  for (int trial = 0; trial < 700 && !HasFailure(); ++trial) {
    std::vector<int64_t> extents(RandomBetween(random, 1, 4));
    for (int64_t& extent : extents)
      extent = RandomBetween(random, 1, extents.size() == 1 ? 600 : 5);
    if (trial % 3 == 0) extents.back() = RoundUp(extents.back(), 4);
    const auto from_type = static_cast<DType>(trial % internal::kDTypes.size());
    const auto to_type =
        trial % 5 == 0 ? static_cast<DType>(random() % internal::kDTypes.size()) : from_type;
    Layout from = RandomLayout(random, from_type, extents);
    if (trial % 11 == 0 && from.format == TensorFormat()) from.strides[random() % from.rank] = 0;
    ExpectMatchesElementwiseCopy(random, from, RandomLayout(random, to_type, extents));
  }
}

TEST(RelayoutTest, TransposesAcrossTileEdges) {
  std::mt19937 random(7);
  for (const int64_t run : {1, 2, 3, 4, 8, 16}) {
    for (const int64_t rows : {19, 147}) {
      const std::vector<int64_t> shape = {rows, 166 - rows, run};
      ExpectMatchesElementwiseCopy(random, Layout::Strided(DType::kU8, shape, {run, rows * run, 1}),
                                   Layout::Strided(DType::kU8, shape, {}));
    }
  }
}

TEST(RelayoutTest, ANewTensorHasZeroPadding) {
  const std::array<int8_t, 8> data = {1, -2, 3, 100, 5, 6, 7, 8};
  const auto bytes_of = [](const Tensor& tensor) {
    const auto* first = reinterpret_cast<const uint8_t*>(ValueOf(tensor.View()).data());
    return std::vector<uint8_t>(first, first + tensor.storage()->byte_size());
  };
  const TensorFormat image = ValueOf(TensorFormat::Image2DPack4(1, {8}));
  EXPECT_THAT(bytes_of(ValueOf(Relayout(View(data.data(), 2, 4), image))),
              ElementsAre(1, 254, 3, 100, 0, 0, 0, 0, 5, 6, 7, 8, 0, 0, 0, 0));
  EXPECT_THAT(bytes_of(ValueOf(
                  Relayout(View(data.data(), 2, 3), TensorFormat::For(DType::kI4), DType::kI4))),
              ElementsAre(0xE1, 0x03, 0x57, 0x06));
  EXPECT_THAT(ValueOf(Relayout(View(data.data(), 0, 3), TensorFormat())).shape(),
              ElementsAre(0, 3));
  EXPECT_THAT(Relayout(View(data.data(), 2, 3), image), FailsWith("multiple of 4"));
}

TEST(RelayoutTest, RefusesMistakesAndWritesNothing) {
  std::array<float, 4> data = {1, 2, 3, 4};
  float* const p = data.data();
  EXPECT_THAT(Relayout(View(p, 1, 2), View(p + 2, 2, 1)), FailsWith("shapes differ"));
  EXPECT_THAT(Relayout(View(p, 2, 2).Transposed(), View(p, 2, 2)), FailsWith("overlap"));
  EXPECT_THAT(Relayout(View(p, 2, 1), View(p + 2, 2, 1, 0)), FailsWith("coincide"));
  EXPECT_THAT(Relayout(View<float>(nullptr, 2), View(p, 2)), FailsWith("null"));
  EXPECT_THAT(Relayout(View(p, 1), View(p + 1, -1)), FailsWith("negative"));
  EXPECT_THAT(data, ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(Relayout(View(p, 2, 1, 2), View(p + 1, 2, 1, 2)), IsOk());
  EXPECT_THAT(data, ElementsAre(1, 1, 3, 3));
}

}  // namespace
}  // namespace kiln
