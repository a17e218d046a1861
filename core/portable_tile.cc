#include "kiln/core/portable_tile.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "kiln/core/portable_epilogue.h"
#include "kiln/core/portable_target.h"

namespace kiln {
namespace {

template <typename T>
T LoadAs(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof(value));
  return value;
}

// A dot is one step of one row against one panel. Their loops have fixed lengths, so that the
// compiler turns them into vectors.
struct FloatDot {
  using Sum = float;
  static void Step(std::array<float, kPanelWidth>& acc, const std::byte* a, const std::byte* b,
                   int /*cols*/) {
    const auto value = LoadAs<float>(a);
#pragma GCC unroll 1
    for (size_t j = 0; j < kPanelWidth; ++j)
      acc[j] = std::fma(value, LoadAs<float>(b + 4 * j), acc[j]);
  }
};

struct LanewiseDot {
  using Sum = float;
  static void Step(std::array<float, kPanelWidth>& acc, const std::byte* a, const std::byte* b,
                   int cols) {
    for (size_t j = 0; j < static_cast<size_t>(cols); ++j)
      acc[j] = std::fma(LoadAs<float>(a + 4 * j), LoadAs<float>(b + 4 * j), acc[j]);
  }
};

// A 16-bit A has its even depths first.
template <typename A>
struct IntegerDot {
  using Sum = uint32_t;
  static void Step(std::array<uint32_t, kPanelWidth>& acc, const std::byte* a, const std::byte* b,
                   int /*cols*/) {
    auto values = LoadAs<std::array<A, 4>>(a);
    if (sizeof(A) == 2) std::swap(values[1], values[2]);
#pragma GCC unroll 1
    for (size_t j = 0; j < kPanelWidth; ++j) {
      const auto word = LoadAs<int32_t>(b + 4 * j);
      acc[j] += values[0] * (word << 24 >> 24) + values[1] * (word << 16 >> 24) +
                values[2] * (word << 8 >> 24) + values[3] * (word >> 24);
    }
  }
};

// Walks the segments for kRows rows of one panel of a tile.
template <typename Dot, int kRows>
void SumRows(const TileKey& key, const TileArgs& args, int64_t first_row, int64_t panel) {
  using Row = std::array<typename Dot::Sum, kPanelWidth>;
  const int cols = std::min<int>(kPanelWidth, key.cols - static_cast<int>(panel) * kPanelWidth);
  const bool whole_panel = key.b_padded || cols == kPanelWidth;
  std::array<const std::byte*, kRows> a;
  for (int i = 0; i < kRows; ++i) {
    a[i] = args.a + (key.gathered ? args.gathered[first_row + i].a_offset
                                  : (first_row + i) * args.a_row_bytes);
    if (std::is_same_v<Dot, LanewiseDot>) a[i] += panel * kPanelStepBytes;
  }
  const auto total = [&](int i) {
    return args.sums + (first_row + i) * key.sums_row_bytes() + panel * kPanelStepBytes;
  };

  std::array<Row, kRows> acc{};
  std::array<std::byte, kPanelStepBytes> tail{};
  for (const Segment* segment = args.segments;; ++segment) {
    const int64_t flags = segment->flags;
    for (int i = 0; i < kRows && (flags & Segment::kResume) != 0; ++i)
      acc[i] = LoadAs<Row>(total(i) + args.open_run_bytes);
    const std::byte* b = args.b + panel * args.b_panel_bytes + segment->b_offset;
    for (int64_t step = 0; step < segment->steps; ++step, b += args.b_step_bytes) {
      if (!whole_panel) std::memcpy(tail.data(), b, sizeof(float) * cols);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        Dot::Step(acc[i], a[i] + segment->a_offset + step * args.a_step_bytes,
                  whole_panel ? b : tail.data(), cols);
      }
    }
    for (int i = 0; i < kRows; ++i) {
      if ((flags & Segment::kAddTotal) != 0) {
        const auto earlier = LoadAs<Row>(total(i));
        for (int j = 0; j < kPanelWidth; ++j) acc[i][j] += earlier[j];
      }
      if ((flags & (Segment::kFinish | Segment::kSaveTotal)) != 0) {
        std::memcpy(total(i), &acc[i], sizeof(Row));
        acc[i] = {};
      }
      if ((flags & Segment::kSuspend) != 0)
        std::memcpy(total(i) + args.open_run_bytes, &acc[i], sizeof(Row));
    }
    if ((flags & Segment::kLast) != 0) return;
  }
}

template <typename Dot>
void SumTile(const TileKey& key, const TileArgs& args) {
  constexpr int kRowsAtOnce = 6;
  RunVectorized([&] {
    for (int panel = 0; panel < key.panels(); ++panel) {
      int row = 0;
      for (; row + kRowsAtOnce <= key.rows; row += kRowsAtOnce)
        SumRows<Dot, kRowsAtOnce>(key, args, row, panel);
      for (; row < key.rows; ++row) SumRows<Dot, 1>(key, args, row, panel);
    }
  });
}

void SumTile(const TileKey& key, const TileArgs& args) {
  const KernelFamily& family = key.kernel_family();
  if (family.kind == ProductKind::kF32)
    SumTile<FloatDot>(key, args);
  else if (family.kind == ProductKind::kDepthwiseF32)
    SumTile<LanewiseDot>(key, args);
  else if (family.a_type == DType::kU8)
    SumTile<IntegerDot<uint8_t>>(key, args);
  else if (family.a_type == DType::kI8)
    SumTile<IntegerDot<int8_t>>(key, args);
  else
    SumTile<IntegerDot<int16_t>>(key, args);
}

}  // namespace

void RunTilesWithPortableHelp(const TileKernel& kernel, const TileKey& key, const TileArgs& args) {
  const Segment* last = args.segments;
  while ((last->flags & Segment::kLast) == 0) ++last;
  TileArgs tile = args;
  tile.tiles = 1;
  for (int64_t i = 0; i < args.tiles; ++i) {
    if (kernel.function != nullptr)
      kernel.function(&tile);
    else
      SumTile(key, tile);
    if ((last->flags & Segment::kFinish) != 0) RunPortableEpilogue(key, tile);
    if (key.gathered)
      tile.gathered += key.rows;
    else
      tile.a += args.a_tile_bytes;
    tile.row += key.rows;
    tile.sums += args.sums_tile_bytes;
  }
}

}  // namespace kiln
