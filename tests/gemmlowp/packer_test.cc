// Compares packed bytes and sums with those of gemmlowp's own packer.

#define GEMMLOWP_ALLOW_SLOW_SCALAR_FALLBACK
#include <gemmlowp/public/gemmlowp.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <type_traits>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kiln/ops/pack/pack_op.h"
#include "kiln/tests/support/random_layout.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {
namespace {

using ::testing::ElementsAreArray;
using TheirOrder = gemmlowp::CellOrder;

struct Packed {
  std::vector<uint8_t> bytes;
  std::vector<int32_t> sums;
};

// The rows of `source` are its lines. Either they or its columns are contiguous.
template <typename SideFormat>
Packed PackWithGemmlowp(const TensorView& source, int slab_depth) {
  const auto lines = static_cast<int>(source.rows());
  const auto depth = static_cast<int>(source.cols());
  gemmlowp::BlockParams blocks = {};
  blocks.l1_rows = 2 * SideFormat::kWidth;
  blocks.l2_rows = gemmlowp::RoundUp<SideFormat::kWidth>(lines);
  blocks.l2_depth = gemmlowp::RoundUp<gemmlowp::kRegisterSize>(depth);
  blocks.l1_depth = slab_depth != 0 ? slab_depth : blocks.l2_depth;

  gemmlowp::Allocator allocator;
  gemmlowp::PackedSideBlock<SideFormat> block(gemmlowp::Side::Lhs, &allocator, blocks);
  allocator.Commit();
  const auto* data = reinterpret_cast<const uint8_t*>(source.data());
  if (source.stride(1) == 1) {
    gemmlowp::PackLhs(&block, gemmlowp::MatrixMap<const uint8_t, gemmlowp::MapOrder::RowMajor>(
                                  data, lines, depth, static_cast<int>(source.stride(0))));
  } else {
    gemmlowp::PackLhs(&block, gemmlowp::MatrixMap<const uint8_t, gemmlowp::MapOrder::ColMajor>(
                                  data, lines, depth, static_cast<int>(source.stride(1))));
  }
  block.seek_run(0, 0);
  Packed packed = {{block.current_data(), block.current_data() + blocks.l2_rows * blocks.l2_depth},
                   {block.sums_of_each_slice(), block.sums_of_each_slice() + blocks.l2_rows}};
  allocator.Decommit();
  return packed;
}

struct Case {
  PanelFormat format;
  Packed (*pack_with_gemmlowp)(const TensorView&, int slab_depth);
};

template <int kCells, int kCellWidth, int kCellDepth, TheirOrder kOrder, bool kShifted = false>
Case CaseOf() {
  using Cell = gemmlowp::CellFormat<kCellWidth, kCellDepth, kOrder>;
  using SideFormat = std::conditional_t<kShifted, gemmlowp::KernelSideFormatInt8<Cell, kCells>,
                                        gemmlowp::KernelSideFormat<Cell, kCells>>;
  CellOrder order = CellOrder::kDiagonal;
  if (kOrder == TheirOrder::WidthMajor) order = CellOrder::kWidthMajor;
  if (kOrder == TheirOrder::DepthMajor) order = CellOrder::kDepthMajor;
  return {{.dtype = kShifted ? DType::kI8 : DType::kU8,
           .width = kCells * kCellWidth,
           .depth_group = kCellDepth,
           .cell_width = kCellWidth,
           .order = order,
           .depth_multiple = gemmlowp::kRegisterSize,
           .shift = kShifted ? 128 : 0,
           .sums = true},
          PackWithGemmlowp<SideFormat>};
}

TEST(GemmlowpTest, BytesAndSumsAreTheSame) {
  const std::array cases = {
      CaseOf<3, 4, 2, TheirOrder::DepthMajor>(), CaseOf<2, 4, 2, TheirOrder::DepthMajor, true>(),
      CaseOf<3, 4, 4, TheirOrder::WidthMajor>(), CaseOf<1, 4, 2, TheirOrder::WidthMajor>(),
      CaseOf<3, 8, 2, TheirOrder::WidthMajor>(), CaseOf<1, 4, 16, TheirOrder::WidthMajor, true>(),
      CaseOf<2, 4, 4, TheirOrder::Diagonal>(),   CaseOf<3, 2, 2, TheirOrder::Diagonal, true>()};
  const std::array contexts = {Context(), Context({.isa = Isa::kPortable})};
  std::mt19937 random(12);
  std::vector<uint8_t> values(size_t{160} * 160);
  std::ranges::generate(values, [&] { return static_cast<uint8_t>(random()); });
  for (const Case& test : cases) {
    for (int trial = 0; trial < 60; ++trial) {
      const int64_t lines = RandomBetween(random, 1, 150);
      const int64_t depth = RandomBetween(random, 1, 150);
      const TensorView source = trial % 2 == 0 ? View(values.data(), lines, depth, depth + 3)
                                               : View(values.data(), lines, depth, 1, lines + 3);
      PackOp op = {test.format};
      op.format.slab_depth = trial % 3 * gemmlowp::kRegisterSize;
      SCOPED_TRACE(absl::StrCat(source.layout().ToString(), " as ", op.format.ToString()));
      const Packed theirs = test.pack_with_gemmlowp(source, op.format.slab_depth);
      for (const Context& context : contexts) {
        const PackedMatrix ours = ValueOf(op.Run(context, source)).matrices()[0];
        ASSERT_TRUE(std::ranges::equal(ours.bytes(), theirs.bytes, {}, std::to_integer<uint8_t>));
        ASSERT_THAT(ours.sums(), ElementsAreArray(theirs.sums));
      }
    }
  }
  if (contexts[0].info().isa != Isa::kPortable) {
    EXPECT_GT(contexts[0].cache_stats().kernels, 0) << "the generated packers were not used";
  }
}

}  // namespace
}  // namespace kiln
