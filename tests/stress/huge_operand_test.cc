// Operands of more than 2^31 elements, which are all read or written.

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <vector>

#include "kiln/kiln.h"
#include "kiln/tests/support/guarded_buffer.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {
namespace {

constexpr int64_t kShort = 4096;
constexpr int64_t kLong = (int64_t{1} << 31) / kShort + 16;

// Bytes that take little memory: those below 2^31 are one piece, mapped over and over. So an offset
// that wrapped would fault, or reach other values than those beyond.
class HugeOperandTest : public testing::Test {
 protected:
  void SetUp() override {
    constexpr int64_t kPiece = 4 << 20;
    const int file = memfd_create("piece", 0);
    ASSERT_EQ(ftruncate(file, kPiece), 0);
    for (int64_t at = 0; at < int64_t{1} << 31; at += kPiece) {
      ASSERT_NE(mmap(huge_ + at, kPiece, PROT_READ | PROT_WRITE,
                     MAP_SHARED | MAP_FIXED | MAP_POPULATE, file, 0),
                MAP_FAILED);
    }
    close(file);
    std::fill_n(last_line_, kShort, 3);
  }

  const Context context_{{.threads = 2}};
  const GuardedBuffer memory_{kLong * kShort, GuardedBuffer::Guard::kBefore};
  int8_t* const huge_ = reinterpret_cast<int8_t*>(memory_.data());
  int8_t* const last_line_ = huge_ + (kLong - 1) * kShort;
  const std::vector<int8_t> ones_ = std::vector<int8_t>(kLong, 1);
};

TEST_F(HugeOperandTest, AsAAsWAndAsAnImage) {
  std::vector<int32_t> c(kLong);
  const auto expect_only_the_last = [&](const absl::Status& status, int32_t value) {
    EXPECT_THAT(status, IsOk());
    EXPECT_EQ(c.back(), value);
    EXPECT_EQ(std::ranges::count(c, 0), kLong - 1);
    std::ranges::fill(c, -1);
  };
  const TensorView lines = View(huge_, kLong, kShort);
  const TensorView row = View(ones_.data(), 1, kShort);
  expect_only_the_last(MatMul(context_, lines, row.Transposed(), View(c.data(), kLong, 1)),
                       3 * kShort);
  expect_only_the_last(MatMul(context_, row, lines.Transposed(), View(c.data(), 1, kLong)),
                       3 * kShort);
  // The filter steps from the start of one line to the start of the next.
  const auto image = [](DType type, int64_t height, int64_t width, int64_t channels) {
    return Layout::Strided(type, {1, height, width, channels}, {});
  };
  expect_only_the_last(Conv(context_, {huge_, image(DType::kI8, kLong, kShort / 8, 8)},
                            {ones_.data(), image(DType::kI8, 1, 2, 8)},
                            {c.data(), image(DType::kI32, kLong, 1, 1)}, {.strides = {1, kShort}}),
                       3 * 16);
}

TEST_F(HugeOperandTest, AsTheImageOfEachOtherConvolutionAndAsACache) {
  // Only the first and the last line are read, as the two images of a batch or as two heads.
  constexpr int64_t kApart = (kLong - 1) * kShort / 4;
  std::fill_n(reinterpret_cast<float*>(last_line_), kShort / 4, 3);
  const TensorView images = {huge_,
                             Layout::Strided(DType::kF32, {2, 8, 8, 16}, {kApart, 128, 16, 1})};
  const std::vector<float> floats(4096, 1);
  const auto ones = [&](absl::Span<const int64_t> shape) { return ViewNd(floats.data(), shape); };
  const auto expect_in_the_second = [&](absl::Span<const int64_t> shape, float sum, auto run) {
    std::vector<float> y(*Layout::Strided(DType::kF32, shape, {}).ElementCount(), -1);
    ASSERT_THAT(run(ViewNd(y.data(), shape)), IsOk());
    for (size_t i = 0; i < y.size(); ++i) ASSERT_NEAR(y[i], i < y.size() / 2 ? 0 : sum, 0.01) << i;
  };
  expect_in_the_second({2, 6, 6, 16}, 3 * 144, [&](const MutableView& y) {
    return Conv(context_, images, ones({16, 3, 3, 16}), y, {.fast_math = true});
  });
  expect_in_the_second({2, 6, 6, 16}, 3 * 9, [&](const MutableView& y) {
    return Conv(context_, images, ones({16, 3, 3, 1}), y, {.groups = 16});
  });
  for (const int64_t groups : {1, 16}) {
    expect_in_the_second({2, 16, 16, 16}, groups == 1 ? 3 * 16 : 3, [&](const MutableView& y) {
      return ConvTranspose(context_, images, ones({16, 2, 2, 16 / groups}), y,
                           {.strides = {2, 2}, .groups = groups});
    });
  }
  expect_in_the_second({2, 8, 1, 16}, 3, [&](const MutableView& y) {
    return Attention(context_, {ones({2, 8, 1, 16}), images, images}, y);
  });
}

TEST_F(HugeOperandTest, AsPackedWeights) {
  const WeightFormat format = {WeightType::kQ4_0};
  constexpr int64_t kColumns = kLong * 32 / 18 / 16 * 16;  // As many as fit.
  const size_t bytes = ValueOf(PackedWeightsBytes(format, kColumns, kShort));
  ASSERT_GT(bytes, size_t{1} << 31);
  const absl::Span<std::byte> memory(memory_.data(), bytes);
  std::fill_n(last_line_, kShort, 0);
  const std::vector<float> floats(16 * kShort, 1);
  ASSERT_THAT(PackWeights(context_, View(floats.data(), kShort, 16), format,
                          {memory, kColumns - 16, kColumns}),
              IsOk());
  std::vector<float> c(kColumns, -1);
  ASSERT_THAT(MatMul(context_, View(floats.data(), 1, kShort),
                     ValueOf(PackedWeights::Wrap(format, kColumns, kShort, memory)),
                     View(c.data(), 1, kColumns)),
              IsOk());
  EXPECT_EQ(c.front(), 0);
  EXPECT_NEAR(c.back(), kShort, 1);
}

TEST_F(HugeOperandTest, AsTheOutput) {
  std::vector<int8_t> column(kLong, 1);
  column.back() = 7;
  ASSERT_THAT(MatMul(context_, View(column.data(), kLong, 1), View(ones_.data(), 1, kShort),
                     View(huge_, kLong, kShort)),
              IsOk());
  EXPECT_EQ(std::count(huge_, huge_ + kShort, 1), kShort);
  EXPECT_EQ(std::count(last_line_ - kShort, last_line_, 1), kShort);
  EXPECT_EQ(std::count(last_line_, last_line_ + kShort, 7), kShort);
}

}  // namespace
}  // namespace kiln
