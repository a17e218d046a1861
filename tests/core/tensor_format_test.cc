#include "kiln/core/tensor/tensor_format.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <vector>

#include "absl/hash/hash.h"
#include "kiln/core/tensor/layout.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {
namespace {

using ::testing::ElementsAre;

constexpr ImageDevice kMaliDevice = {64, ImageDevice::Vendor::kMali};

TEST(TensorFormatTest, PrintsItsParameters) {
  EXPECT_EQ(TensorFormat().ToString(), "default{}");
  EXPECT_EQ(ValueOf(TensorFormat::Image2DPack4(2, {64})).ToString(), "I2D{2,64}");
  EXPECT_EQ(ValueOf(TensorFormat::LowBit(4)).ToString(), "LOWBITS{4,8}");
}

TEST(TensorFormatTest, IsEqualExactlyWhenKindAndParametersMatch) {
  const std::vector<TensorFormat> formats = {TensorFormat(),
                                             ValueOf(TensorFormat::LowBit(2)),
                                             ValueOf(TensorFormat::LowBit(4)),
                                             ValueOf(TensorFormat::Image2DPack4(1, {64})),
                                             ValueOf(TensorFormat::Image2DPack4(2, {64})),
                                             ValueOf(TensorFormat::Image2DPack4(1, {128})),
                                             ValueOf(TensorFormat::Image2DPack4(1, kMaliDevice))};
  for (const TensorFormat& a : formats) {
    for (const TensorFormat& b : formats) {
      EXPECT_EQ(a == b, &a == &b);
      EXPECT_EQ(absl::HashOf(a) == absl::HashOf(b), &a == &b);
    }
    EXPECT_EQ(ValueOf(TensorFormat::Deserialize(a.Serialize(), a.device())), a);
  }
  EXPECT_EQ(TensorFormat::For(DType::kI2), formats[1]);
  EXPECT_EQ(TensorFormat::For(DType::kU8), formats[0]);
}

TEST(TensorFormatTest, ChangeAxisKeepsTheDevice) {
  const TensorFormat image = ValueOf(TensorFormat::Image2DPack4(1, kMaliDevice));
  EXPECT_EQ(ValueOf(image.ChangeAxis(3)), ValueOf(TensorFormat::Image2DPack4(3, kMaliDevice)));
  EXPECT_THAT(image.ChangeAxis(0), FailsWith("not 0"));
  EXPECT_THAT(TensorFormat().ChangeAxis(1), FailsWith("no align axis"));
}

TEST(TensorFormatTest, RefusesBadParameters) {
  EXPECT_THAT(TensorFormat::Image2DPack4(256, {64}), FailsWith("not 256"));
  for (const int64_t alignment : {int64_t{0}, int64_t{48}, int64_t{-64}, INT64_MIN}) {
    EXPECT_THAT(TensorFormat::Image2DPack4(1, {alignment}), FailsWith("power of two"));
  }
  EXPECT_THAT(TensorFormat::LowBit(3), FailsWith("not 3"));
}

TEST(TensorFormatTest, SerialisesAsTagAndPayload) {
  EXPECT_THAT(TensorFormat().Serialize(), ElementsAre(0, 0, 0, 0));
  EXPECT_THAT(ValueOf(TensorFormat::Image2DPack4(2, {64})).Serialize(), ElementsAre(1, 0, 0, 0, 2));
  EXPECT_THAT(TensorFormat::For(DType::kU4).Serialize(), ElementsAre(2, 0, 0, 0, 4, 8));
}

TEST(TensorFormatTest, ALoadedImageTakesTheLoadersPitch) {
  const TensorFormat saved = ValueOf(TensorFormat::Image2DPack4(1, {64}));
  const TensorFormat loaded = ValueOf(TensorFormat::Deserialize(saved.Serialize(), {{256}}));
  EXPECT_EQ(ValueOf(Layout::Contiguous(DType::kF32, {2, 3, 4}, loaded)).ToString(),
            "f32[2,3,4]/(64,4,1) I2D{1,256}");
  EXPECT_THAT(Layout::Strided(DType::kF32, {2, 3, 4}, {16, 4, 1}, loaded).Validate(),
              FailsWith("multiple of 64"));
  EXPECT_THAT(TensorFormat::Deserialize(saved.Serialize()), FailsWith("image support"));
}

TEST(TensorFormatTest, NamesTheDamageInSerialisedBytes) {
  const auto load = [](const std::vector<uint8_t>& bytes) {
    return TensorFormat::Deserialize(bytes, ImageDevice{64});
  };
  EXPECT_THAT(load({}), FailsWith("4-byte tag"));
  EXPECT_THAT(load({0, 0, 0}), FailsWith("4-byte tag"));
  EXPECT_THAT(load({3, 0, 0, 0}), FailsWith("unknown tag 3"));
  EXPECT_THAT(load({0, 1, 0, 0}), FailsWith("unknown tag 256"));
  EXPECT_THAT(load({0, 0, 0, 0, 0}), FailsWith("payload"));
  EXPECT_THAT(load({1, 0, 0, 0}), FailsWith("payload"));
  EXPECT_THAT(load({2, 0, 0, 0, 4}), FailsWith("payload"));
  EXPECT_THAT(load({1, 0, 0, 0, 0}), FailsWith("align axis"));
  EXPECT_THAT(load({2, 0, 0, 0, 8, 8}), FailsWith("1, 2 or 4"));
  EXPECT_THAT(load({2, 0, 0, 0, 4, 16}), FailsWith("not 16"));
}

}  // namespace
}  // namespace kiln
