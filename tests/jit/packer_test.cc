#include <array>
#include <cstring>
#include <deque>
#include <vector>

#include "kiln/bench/check/seeded_values.h"
#include "kiln/core/tensor/element.h"
#include "kiln/ops/pack/pack.h"
#include "kiln/tests/support/fixtures.h"
#include "kiln/tests/support/guarded_buffer.h"
#include "kiln/tests/support/isas.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {
namespace {

using ::testing::ElementsAre;
using ::testing::ElementsAreArray;

// Walks the packed data from start to end, where PanelFormat computes offsets.
std::vector<std::byte> ScalarPack(const TensorView& matrix, const PanelFormat& format,
                                  int64_t lines, std::vector<int32_t>& sums) {
  const PanelFormat f = format.Normalized();
  const int64_t bytes = BytesOf(f.dtype);
  const int64_t padded = RoundUp(matrix.cols(), f.depth_multiple);
  const int64_t slab = f.slab_depth != 0 ? f.slab_depth : std::max<int64_t>(padded, 1);
  std::vector<std::byte> packed;
  sums.assign(f.sums ? RoundUp(lines, f.width) : 0, 0);
  const auto put = [&](int64_t x, int64_t k) {
    std::byte* d = &*packed.insert(packed.end(), bytes, std::byte{0});
    if (x >= matrix.rows() || k >= matrix.cols()) return;
    const int64_t shifted = static_cast<int64_t>(At(matrix, x, k)) - f.shift;
    if (IsFloat(f.dtype))
      WriteElement(d, f.dtype, 0, static_cast<float>(At(matrix, x, k)));
    else
      std::memcpy(d, &shifted, bytes);
    if (f.sums) sums[x] = static_cast<int32_t>(sums[x] + shifted);
  };
  const auto put_cell = [&](int64_t x, int64_t k) {
    const int cw = f.cell_width;
    const int kr = f.depth_group;
    for (int i = 0; i < cw * kr; ++i) {
      if (f.order == CellOrder::kWidthMajor) put(x + i / kr, k + i % kr);
      if (f.order == CellOrder::kDepthMajor) put(x + i % cw, k + i / cw);
      if (f.order == CellOrder::kDiagonal) put(x + (i / cw + i % cw) % cw, k + i % cw);
      if (f.order == CellOrder::kEvenThenOdd)
        put(x + i / kr, k + 2 * (i % kr) - (2 * (i % kr) < kr ? 0 : (kr - 1) | 1));
    }
  };
  for (int64_t first = 0; first < std::max<int64_t>(padded, 1); first += slab) {
    const int64_t depth = std::min(slab, padded - first);
    for (int64_t panel = 0; panel < lines; panel += f.width) {
      const size_t start = packed.size();
      for (int64_t k = first; k < first + depth; k += f.depth_group) {
        for (int64_t x = panel; x < panel + f.width; x += f.cell_width) put_cell(x, k);
      }
      packed.resize(start + bytes * RoundUp((depth + f.end_padding) * f.width, f.length_multiple));
    }
  }
  return packed;
}

class PackerTest : public BackEndTest {
 protected:
  template <typename T, size_t kCount>
  T Pick(const std::array<T, kCount>& choices) {
    return choices[random_.Between(0, kCount - 1)];
  }
  int Between(int low, int high) { return static_cast<int>(random_.Between(low, high)); }

  PanelFormat RandomFormat(DType source) {
    using enum DType;
    PanelFormat f;
    do {
      f = {.dtype = random_.OneIn(2) && !IsSubByte(source)
                        ? source
                        : Pick(std::array{kF32, kF16, kBF16, kI32, kI16, kU16, kI8, kU8}),
           .depth_group = Pick(std::array{1, 1, 1, 2, 2, 3, 4, 4, 8, 16, 64}),
           .order = static_cast<CellOrder>(random_.OneIn(2) ? 0 : Between(1, 3))};
      f.cell_width = f.order == CellOrder::kDiagonal ? f.depth_group
                                                     : Pick(std::array{1, 2, 3, 4, 4, 8, 16, 16});
      f.width = f.cell_width * Pick(std::array{1, 1, 2, 3, 6});
      f.depth_multiple = f.depth_group * Pick(std::array{0, 0, 1, 4});
      f.slab_depth =
          random_.OneIn(4) ? std::max(f.depth_multiple, f.depth_group) * Between(1, 9) : 0;
      f.end_padding = Pick(std::array{0, 0, 1, 3});
      f.length_multiple = Pick(std::array{0, 1, 7, 16});
      f.shift = IsFloat(f.dtype) ? 0 : Pick(std::array{0, 0, 0, 128, -128, 5});
      f.sums = !IsFloat(f.dtype) && random_.OneIn(2);
    } while (!f.ValidateSource(source).ok() || f.width * f.depth_group > 1024);
    return f;
  }

  TensorView RandomSource(DType dtype, int64_t lines, int64_t depth) {
    if (!IsSubByte(dtype)) return random_.Matrix(dtype, lines, depth);
    const bool transposed = random_.OneIn(2);
    const Layout layout = ValueOf(
        Layout::Contiguous(dtype, {transposed ? depth : lines, transposed ? lines : depth}));
    const GuardedBuffer& buffer = memory_.emplace_back(ValueOf(layout.Span()).bytes.size());
    for (int64_t i = 0; i < buffer.size(); ++i)
      buffer.data()[i] = static_cast<std::byte>(Between(0, 255));
    return transposed ? TensorView(buffer.data(), layout).Transposed()
                      : TensorView(buffer.data(), layout);
  }

  void CheckRandomPacks(int count, int64_t most) {
    for (int i = 0; i < count && !HasFailure(); ++i) {
      memory_.clear();
      const auto dtype = static_cast<DType>(Between(0, internal::kDTypes.size() - 1));
      const PanelFormat format = RandomFormat(dtype);
      const int64_t total_lines = random_.Size(most);
      const TensorView matrix =
          RandomSource(dtype, total_lines, random_.Size(most) + Between(0, 70));
      Range lines = {0, matrix.rows()};
      Range depth = {0, matrix.cols()};
      if (random_.OneIn(3)) {
        lines = {random_.Between(0, lines.end - 1), lines.end + Between(0, 20)};
        depth.begin = random_.Between(0, depth.end);
        depth.end = random_.Between(depth.begin, depth.end);
      }
      SCOPED_TRACE(absl::StrFormat("%d: %s as %s, lines %d..%d, depth %d..%d", i,
                                   matrix.layout().ToString(), format.ToString(), lines.begin,
                                   lines.end, depth.begin, depth.end));
      CheckSegment(matrix, format, lines, depth);
    }
  }

  void CheckSegment(const TensorView& matrix, const PanelFormat& format, Range lines, Range depth) {
    // i32 holds every integer type, and f32 every float one.
    const DType wide = IsFloat(matrix.dtype()) ? DType::kF32 : DType::kI32;
    const int64_t real_lines = matrix.rows() - lines.begin;
    std::vector<int32_t> storage(real_lines * depth.size());
    const MutableView segment(storage.data(),
                              {wide, 2, {}, {real_lines, depth.size()}, {depth.size(), 1}});
    for (int64_t i = 0; i < std::ssize(storage); ++i) {
      WriteElement(segment.data(), wide, i,
                   At(matrix, lines.begin + i / depth.size(), depth.begin + i % depth.size()));
    }
    std::vector<int32_t> sums;
    const std::vector<std::byte> expected = ScalarPack(segment, format, lines.size(), sums);

    const int64_t bytes =
        ValueOf(PackedView::At(nullptr, format, matrix.dtype(), lines.size(), depth.size()))
            .total_bytes();
    const GuardedBuffer out(bytes);
    std::memset(out.data(), 0xA5, bytes);
    const PackedMatrix packed = ValueOf(PackSegmentInto(context_, matrix, format, lines, depth,
                                                        {out.data(), static_cast<size_t>(bytes)}));
    ASSERT_EQ(packed.bytes().size(), expected.size());
    ASSERT_EQ(std::ranges::mismatch(expected, packed.bytes()).in1 - expected.begin(),
              expected.size());
    ASSERT_THAT(packed.sums(), ElementsAreArray(sums));

    if (IsFloat(format.dtype) && format.dtype != matrix.dtype()) return;  // It may have rounded.
    std::vector<int32_t> unpacked(lines.size() * depth.size());
    ASSERT_THAT(
        packed.UnpackLines(
            {unpacked.data(), {wide, 2, {}, {lines.size(), depth.size()}, {depth.size(), 1}}}),
        IsOk());
    unpacked.resize(storage.size());
    ASSERT_TRUE(unpacked == storage);
  }

  // v(x, k) = 10x + k + 1, for three lines.
  PackedMatrix PackExample(int64_t depth, PanelFormat format) {
    std::vector<uint8_t> values(3 * depth);
    for (int64_t i = 0; i < 3 * depth; ++i) values[i] = 10 * (i / depth) + i % depth + 1;
    format.dtype = DType::kU8;
    return ValueOf(PackMatrix(context_, View(values.data(), 3, depth), format));
  }

  std::deque<GuardedBuffer> memory_;
  SeededValues random_{3, [this](int64_t bytes) {
                         return memory_
                             .emplace_back(bytes, random_.OneIn(3) ? GuardedBuffer::Guard::kBefore
                                                                   : GuardedBuffer::Guard::kAfter)
                             .data();
                       }};
};
KILN_ON_EACH_BACK_END(PackerTest);

std::vector<int> Bytes(const PackedMatrix& packed) {
  std::vector<int> bytes;
  for (const std::byte byte : packed.bytes()) bytes.push_back(static_cast<int>(byte));
  return bytes;
}

std::vector<int> PaddedTo(size_t size, std::vector<int> bytes) {
  bytes.resize(size);
  return bytes;
}

TEST_P(PackerTest, PlainPanelsHaveEndPadding) {
  EXPECT_THAT(Bytes(PackExample(3, {.width = 2, .end_padding = 1})),
              ElementsAre(1, 11, 2, 12, 3, 13, 0, 0, 21, 0, 22, 0, 23, 0, 0, 0));
  EXPECT_EQ(Bytes(PackExample(3, {.width = 2, .end_padding = 1, .length_multiple = 16})),
            PaddedTo(32, {1, 11, 2, 12, 3, 13, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 21, 0, 22, 0, 23}));
}

TEST_P(PackerTest, DepthGroupsKeepNeighboursTogether) {
  EXPECT_EQ(Bytes(PackExample(5, {.width = 2, .depth_group = 4})),
            PaddedTo(32, {1, 2, 3, 4,  11, 12, 13, 14, 5, 0, 0, 0, 15,
                          0, 0, 0, 21, 22, 23, 24, 0,  0, 0, 0, 25}));
}

TEST_P(PackerTest, CellOrdersShiftAndSums) {
  const auto pack = [&](CellOrder order, int shift) {
    return PackExample(3, {.width = 4,
                           .depth_group = 2,
                           .cell_width = 2,
                           .order = order,
                           .depth_multiple = 16,
                           .shift = shift,
                           .sums = true});
  };
  EXPECT_EQ(Bytes(pack(CellOrder::kDepthMajor, 0)),
            PaddedTo(64, {1, 11, 2, 12, 21, 0, 22, 0, 3, 13, 0, 0, 23}));
  EXPECT_EQ(Bytes(pack(CellOrder::kWidthMajor, 0)),
            PaddedTo(64, {1, 2, 11, 12, 21, 22, 0, 0, 3, 0, 13, 0, 23}));
  EXPECT_EQ(Bytes(pack(CellOrder::kDiagonal, 0)),
            PaddedTo(64, {1, 12, 11, 2, 21, 0, 0, 22, 3, 0, 13, 0, 23}));
  EXPECT_EQ(Bytes(pack(CellOrder::kWidthMajor, 128)),
            PaddedTo(64, {129, 130, 139, 140, 149, 150, 0, 0, 131, 0, 141, 0, 151}));
  EXPECT_THAT(pack(CellOrder::kDiagonal, 0).sums(), ElementsAre(6, 36, 66, 0));
  EXPECT_THAT(pack(CellOrder::kWidthMajor, 128).sums(), ElementsAre(-378, -348, -318, 0));
}

TEST_P(PackerTest, NarrowingToBFloat16RoundsToEvenAndKeepsNaN) {
  const std::array<uint32_t, 5> bits = {0x3F808000, 0x3F818000, 0x3F808001, 0x7F800001, 0x7F7FFFFF};
  const PackedMatrix packed = ValueOf(PackMatrix(
      context_, {bits.data(), {DType::kF32, 2, {}, {1, 5}, {5, 1}}}, {.dtype = DType::kBF16}));
  EXPECT_THAT(Bytes(packed),
              ElementsAre(0x80, 0x3F, 0x82, 0x3F, 0x81, 0x3F, 0xC0, 0x7F, 0x80, 0x7F));
}

TEST_P(PackerTest, MatchesAScalarPackerAndStaysInBounds) {
  CheckRandomPacks(100, 40);
  EXPECT_EQ(context_.cache_stats().kernels > 0, GetParam() != Isa::kPortable);
}

using PackerNativeTest = PackerTest;
KILN_ON_EACH_BACK_END(PackerNativeTest);

TEST_P(PackerNativeTest, ManyFormatsMatchAScalarPacker) { CheckRandomPacks(600, 400); }

TEST_P(PackerNativeTest, AMatrixLargeEnoughToStreamMatchesInBothOrders) {
  const TensorView matrix = random_.Matrix(DType::kF32, 1, 1601 * 1503);
  for (const TensorView& source :
       {TensorView(matrix.data(),
                   {DType::kF32, 2, {}, {1601, 1503}, {1503 * matrix.stride(1), matrix.stride(1)}}),
        TensorView(
            matrix.data(),
            {DType::kF32, 2, {}, {1601, 1503}, {matrix.stride(1), 1601 * matrix.stride(1)}})}) {
    CheckSegment(source, {.width = 16, .alignment = 64}, {0, 1601}, {0, 1503});
  }
}

}  // namespace
}  // namespace kiln
