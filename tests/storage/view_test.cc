#include "kiln/storage/tensor/view.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <numeric>
#include <vector>

#include "kiln/core/tensor/element.h"
#include "kiln/tests/support/random_layout.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

std::vector<double> Values(const TensorView& view) {
  EXPECT_THAT(view.layout().Validate(), IsOk());
  std::vector<double> values;
  for (const int64_t offset : ElementOffsets(view.layout())) {
    values.push_back(ReadElement(view.data(), view.dtype(), offset));
  }
  return values;
}

class ViewTest : public testing::Test {
 protected:
  ViewTest() { std::iota(data_.begin(), data_.end(), 0.0F); }

  std::array<float, 24> data_{};
  MutableView matrix_ = View(data_.data(), 2, 3);
};

TEST_F(ViewTest, TransposesAndPermutes) {
  EXPECT_THAT(Values(matrix_.Transposed()), ElementsAre(0, 3, 1, 4, 2, 5));
  EXPECT_THAT(Values(View(data_.data(), 2).Transposed()), ElementsAre(0, 1));
  const MutableView cube = ViewNd(data_.data(), {2, 3, 4});
  EXPECT_EQ(cube.Transposed().layout().ToString(), "f32[2,4,3]/(12,1,4)");
  EXPECT_EQ(ValueOf(cube.Permuted({2, 0, 1})).layout().ToString(), "f32[4,2,3]/(1,12,4)");
  EXPECT_THAT(cube.Permuted({0, 1, 1}), FailsWith("each axis"));
  EXPECT_THAT(cube.Permuted({0, 1}), FailsWith("each axis"));
}

TEST_F(ViewTest, Slices) {
  const MutableView vector = View(data_.data(), 10);
  EXPECT_THAT(Values(ValueOf(matrix_.Sliced(1, {1, 3}))), ElementsAre(1, 2, 4, 5));
  EXPECT_THAT(Values(ValueOf(vector.Sliced(0, {1, 9}, 3))), ElementsAre(1, 4, 7));
  EXPECT_THAT(Values(ValueOf(vector.Sliced(0, {1, 9}, -3))), ElementsAre(8, 5, 2));
  EXPECT_THAT(Values(ValueOf(vector.Sliced(0, {1, 9}, INT64_MIN))), ElementsAre(8));
  EXPECT_THAT(Values(ValueOf(vector.Sliced(0, {10, 10}))), IsEmpty());
  EXPECT_THAT(Values(ValueOf(matrix_.Indexed(1, 2))), ElementsAre(2, 5));
  EXPECT_THAT(vector.Sliced(0, {0, 11}), FailsWith("within 0..10"));
  EXPECT_THAT(vector.Sliced(0, {0, 1}, 0), FailsWith("step 0"));
  EXPECT_THAT(vector.Sliced(1, {0, 1}), FailsWith("no axis 1"));
  EXPECT_THAT(matrix_.Indexed(0, 2), FailsWith("index 2"));
  EXPECT_THAT(vector.Indexed(0, 2), FailsWith("another axis"));
}

TEST_F(ViewTest, Broadcasts) {
  const MutableView column = View(data_.data(), 2, 1, 5);
  EXPECT_THAT(Values(ValueOf(column.BroadcastTo({2, 2, 2}))), ElementsAre(0, 0, 5, 5, 0, 0, 5, 5));
  EXPECT_THAT(column.BroadcastTo({3, 2}), FailsWith("[3,2]"));
  EXPECT_THAT(column.BroadcastTo({2}), FailsWith("[2]"));
  EXPECT_THAT(column.BroadcastTo({2, -1}), FailsWith("negative"));
}

TEST_F(ViewTest, AnImageKeepsItsPitchAndItsMistakes) {
  const TensorFormat format = ValueOf(TensorFormat::Image2DPack4(1, {64}));
  const TensorView image(data_.data(), Layout::Strided(DType::kF32, {2, 4}, {}, format));
  EXPECT_THAT(Values(image.Transposed()), ElementsAre(0, 16, 1, 17, 2, 18, 3, 19));
  EXPECT_THAT(Values(ValueOf(image.Sliced(1, {1, 2}))), ElementsAre(1, 17));
  const TensorView invalid(data_.data(), Layout::Strided(DType::kF32, {2, 4}, {5, 1}, format));
  EXPECT_THAT(invalid.Transposed().layout().Validate(), FailsWith("row stride 5"));
}

TEST_F(ViewTest, LowBitPartsStartOnAByte) {
  const std::array<uint8_t, 4> bytes = {0x21, 0x03, 0x54, 0x06};
  const TensorView view(bytes.data(), Layout::Strided(DType::kU4, {2, 3}, {}));
  EXPECT_THAT(Values(view.Transposed()), ElementsAre(1, 4, 2, 5, 3, 6));
  EXPECT_THAT(Values(ValueOf(view.Sliced(1, {2, 3}))), ElementsAre(3, 6));
  EXPECT_THAT(view.Sliced(1, {1, 3}), FailsWith("inside a byte"));
  EXPECT_THAT(view.Sliced(0, {0, 2}, -1), FailsWith("non-negative"));
}

}  // namespace
}  // namespace kiln
