#include "kiln/core/portable/tile.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "kiln/core/portable/epilogue.h"
#include "kiln/core/portable/int8_dot.h"
#include "kiln/core/portable/panel_expansion.h"
#include "kiln/core/portable/quant_tile.h"
#include "kiln/core/portable/target.h"
#include "kiln/core/tensor/float16.h"

namespace kiln {
namespace {

template <typename T>
T LoadAs(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof(value));
  return value;
}

// The element of a word that holds two bf16.
float HalfOf(uint32_t word, int64_t half) { return std::bit_cast<float>(word >> 16 * half << 16); }

// A dot loads one step of a panel, and multiplies one row by it. Their loops have fixed lengths, so
// that the compiler turns them into vectors. Copying a whole array would go through the stack.
template <typename Stored>
struct FloatDot {
  using Sums = Columns<float>;
  static constexpr int kRows = 6;  // As many as have their sums in 16 registers.
  static Columns<float> Load(const std::byte* b, int64_t step) {
    Columns<float> values;
    for (size_t j = 0; j < kPanelWidth; ++j) {
      if constexpr (std::is_same_v<Stored, float>)
        values[j] = LoadAs<float>(b + 4 * j);
      else if constexpr (std::is_same_v<Stored, Float16>)
        values[j] = ToFloat(Float16{LoadAs<uint16_t>(b + 2 * j)});
      else  // A pair of bf16 steps is interleaved in the place of both.
        values[j] = HalfOf(LoadAs<uint32_t>(b - step % 2 * 32 + 4 * j), step % 2);
    }
    return values;
  }
  static void Step(Columns<float>& acc, const std::byte* a, const Columns<float>& b) {
    const auto value = LoadAs<float>(a);
    for (size_t j = 0; j < kPanelWidth; ++j) acc[j] = std::fma(value, b[j], acc[j]);
  }
};

struct BF16Dot {
  using Sums = Columns<float>;
  static constexpr int kRows = 6;
  static Columns<int32_t> Load(const std::byte* b, int64_t /*step*/) {
    Columns<int32_t> words;
    for (size_t j = 0; j < kPanelWidth; ++j) words[j] = LoadAs<int32_t>(b + 4 * j);
    return words;
  }
  static void Step(Columns<float>& acc, const std::byte* a, const Columns<int32_t>& b) {
    const auto pair = LoadAs<uint32_t>(a);
    for (size_t j = 0; j < kPanelWidth; ++j)
      acc[j] += HalfOf(pair, 0) * HalfOf(b[j], 0) + HalfOf(pair, 1) * HalfOf(b[j], 1);
  }
};

template <typename A, typename Target>
struct IntegerDot {
  using Sums = typename PanelQuads<Target>::Sums;
  static constexpr int kRows = 8 / PanelQuads<Target>::kVectors;
  static PanelQuads<Target> Load(const std::byte* b, int64_t /*step*/) {
    PanelQuads<Target> weights;
    weights.template Widen<int8_t>(b, /*zero=*/0);
    return weights;
  }
  static void Step(Sums& acc, const std::byte* a, const PanelQuads<Target>& b) {
    b.template AddDots<A>(a, acc);
  }
};

// One segment of BLayout::kDots, for one panel.
inline void SumDots(const std::byte* a, const std::byte* b, int cols, int64_t steps,
                    const TileArgs& args, Columns<float>& acc) {
  for (int64_t at = 0; at < 4 * steps; at += 4) {
    for (int j = 0; j < cols; ++j) {
      acc[j] = std::fma(LoadAs<float>(a + j * args.a_row_bytes + at),
                        LoadAs<float>(b + j * args.b_col_bytes + at), acc[j]);
    }
  }
}

// Walks the segments for up to kRows rows of one panel of a tile. The last stands in for any more.
template <typename Dot, int kRows>
void SumRows(const TileKey& key, const TileArgs& args, int64_t first_row, int64_t panel) {
  using Row = typename Dot::Sums;
  const int cols = std::min<int>(kPanelWidth, key.cols - static_cast<int>(panel) * kPanelWidth);
  const bool whole_panel = key.b_layout == TileKey::BLayout::kPanels ||
                           (key.b_layout == TileKey::BLayout::kRows && cols == kPanelWidth);
  const int64_t col_bytes = key.transposes() ? args.b_col_bytes : 4;
  const int64_t rows = std::min<int64_t>(kRows, key.rows - first_row);
  std::array<const std::byte*, kRows> a;
  for (int64_t i = 0; i < kRows; ++i) {
    const int64_t row = first_row + std::min(i, rows - 1);
    a[i] = args.a + (key.gathered ? args.gathered[row].a_offset : row * args.a_row_bytes);
  }
  const auto total = [&](int i) {
    return args.sums + (first_row + i) * key.sums_row_bytes() + panel * kPanelStepBytes;
  };

  std::array<Row, kRows> acc{};
  std::array<std::byte, kPanelStepBytes> tail{};
  for (const Segment* segment = args.segments;; ++segment) {
    const int64_t flags = segment->flags;
    for (int i = 0; i < rows && (flags & Segment::kResume) != 0; ++i)
      acc[i] = LoadAs<Row>(total(i) + args.open_run_bytes);
    const std::byte* b = args.b + panel * args.b_panel_bytes + segment->b_offset;
    const auto sum_steps = [&](auto locate) {
      const int64_t steps = segment->steps;
      for (int64_t step = 0, at = segment->a_offset; step < steps; ++step) {
        __builtin_prefetch(b + 16 * kPanelStepBytes);
        const auto values = Dot::Load(locate(), step);
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) Dot::Step(acc[i], a[i] + at, values);
        at += args.a_step_bytes;
        b += args.b_step_bytes;
      }
    };
    if (key.b_layout == TileKey::BLayout::kDots) {
      if constexpr (std::is_same_v<FloatDot<float>, Dot>)
        SumDots(a[0] + panel * kPanelWidth * args.a_row_bytes + segment->a_offset, b, cols,
                segment->steps, args, acc[0]);
    } else if (whole_panel) {
      sum_steps([&] { return b; });
    } else if constexpr (std::is_same_v<FloatDot<float>, Dot>) {  // No other is read in place.
      sum_steps([&] {
        for (int64_t j = 0; j < cols; ++j) std::memcpy(&tail[4 * j], b + j * col_bytes, 4);
        return tail.data();
      });
    }
    for (int i = 0; i < rows; ++i) {
      std::byte* const sums = total(i);
      for (size_t j = 0; j < acc[i].size() && (flags & Segment::kAddTotal) != 0; ++j) {
        typename Row::value_type earlier;
        std::memcpy(&earlier, sums + j * sizeof(earlier), sizeof(earlier));
        acc[i][j] += earlier;
      }
      if ((flags & (Segment::kFinish | Segment::kSaveTotal)) != 0) {
        std::memcpy(sums, &acc[i], sizeof(Row));
        acc[i] = {};
      }
      if ((flags & Segment::kSuspend) != 0)
        std::memcpy(sums + args.open_run_bytes, &acc[i], sizeof(Row));
    }
    if ((flags & Segment::kLast) != 0) return;
  }
}

template <typename Dot>
void SumOnePanel(const TileKey& key, const TileArgs& args, int panel) {
  int row = 0;
  for (; row + 2 <= key.rows; row += Dot::kRows) SumRows<Dot, Dot::kRows>(key, args, row, panel);
  for (; row < key.rows; ++row) SumRows<Dot, 1>(key, args, row, panel);
}

template <typename Dot>
void SumPanels(const TileKey& key, const TileArgs& args) {
  for (int panel = 0; panel < key.panels(); ++panel) SumOnePanel<Dot>(key, args, panel);
}

template <typename Dot>
void SumFloats(const TileKey& key, const TileArgs& args) {
  RunVectorized([&](auto /*target*/) { SumPanels<Dot>(key, args); });
}

template <typename A>
void SumIntegers(const TileKey& key, const TileArgs& args) {
  RunVectorized([&](auto target) { SumPanels<IntegerDot<A, decltype(target)>>(key, args); });
}

// Expands each run of each panel into L1, where it is a tile of f32 weights with one segment.
[[gnu::noinline]] void SumExpanded(const TileKey& key, const TileArgs& args) {
  alignas(kCacheLineBytes) std::array<std::byte, size_t{kRunDepth} * kPanelStepBytes> weights;
  TileKey run_key = key;
  run_key.b_layout = TileKey::BLayout::kPanels;
  Segment run{};
  TileArgs run_args = args;
  run_args.b = weights.data();
  run_args.b_panel_bytes = 0;
  run_args.b_step_bytes = kPanelStepBytes;
  run_args.segments = &run;
  for (int panel = 0; panel < key.panels(); ++panel) {
    for (const Segment* segment = args.segments;; ++segment) {
      const std::byte* b = args.b + panel * args.b_panel_bytes + segment->b_offset;
      const int64_t skipped = (segment->flags & Segment::kMidSpan) != 0 ? kRunDepth : 0;
      if (key.quant.empty())
        ExpandBytePanel(key.b_stored, b, segment->steps, weights.data());
      else
        ExpandQuantPanel(key.quant, b, skipped, segment->steps, weights.data());
      run = {segment->a_offset, 0, segment->steps, segment->flags | Segment::kLast};
      RunVectorized(
          [&](auto /*target*/) { SumOnePanel<FloatDot<float>>(run_key, run_args, panel); });
      if ((segment->flags & Segment::kLast) != 0) break;
    }
  }
}

void SumTile(const TileKey& key, const TileArgs& args) {
  const KernelFamily& family = key.kernel_family();
  if (key.quantized())
    SumQuantTile(key, args);
  else if (key.expands())
    SumExpanded(key, args);
  else if (key.b_stored == DType::kF16)
    SumFloats<FloatDot<Float16>>(key, args);
  else if (key.b_stored == DType::kBF16)
    SumFloats<FloatDot<BFloat16>>(key, args);
  else if (family.kind == ProductKind::kF32)
    SumFloats<FloatDot<float>>(key, args);
  else if (family.kind == ProductKind::kFastBF16)
    SumFloats<BF16Dot>(key, args);
  else if (family.a_type == DType::kU8)
    SumIntegers<uint8_t>(key, args);
  else if (family.a_type == DType::kI8)
    SumIntegers<int8_t>(key, args);
  else
    SumIntegers<int16_t>(key, args);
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
    if (key.across || !key.gathered) tile.a += args.a_tile_bytes;
    if (key.across) {
      tile.b += args.b_tile_bytes;
      tile.col += key.cols;
    } else {
      tile.gathered += key.gathered ? key.rows : 0;
      tile.row += key.rows;
    }
    tile.sums += args.sums_tile_bytes;
  }
}

}  // namespace kiln
