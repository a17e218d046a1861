// In every PairedAxis here, `a` is the source and `b` the destination.

#include "kiln/ops/pack/relayout.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>

#include "kiln/core/base/out_of_memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/platform/fp_mode.h"
#include "kiln/core/tensor/element.h"
#include "kiln/core/tensor/overlap.h"
#include "kiln/core/tensor/paired_axes.h"

namespace kiln {
namespace {

// What SSE2 and NEON both have, so that no ISA needs code of its own.
constexpr int kVectorBytes = 16;
using Vector [[gnu::vector_size(kVectorBytes)]] = uint8_t;

// The side of a tile of a transpose, in elements. Its cache lines are used up before they leave.
constexpr int64_t kTileSide = 128;

// Alternates the kSize-byte elements of one half of `a` with those of the same half of `b`.
template <int kSize, int kHalf, int... kByte>
Vector Interleave(Vector a, Vector b, std::integer_sequence<int, kByte...> /*bytes*/) {
  return __builtin_shufflevector(a, b,
                                 (kByte / kSize % 2 * kVectorBytes + kHalf * kVectorBytes / 2 +
                                  kByte / kSize / 2 * kSize + kByte % kSize)...);
}

// Transposes a square whose side is one vector. Strides are in bytes.
template <int kSize>
void TransposeSquare(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride) {
  constexpr int kSide = kVectorBytes / kSize;
  constexpr auto kBytes = std::make_integer_sequence<int, kVectorBytes>();
  std::array<Vector, kSide> rows;
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) std::memcpy(&rows[i], from + i * from_stride, kVectorBytes);
  if constexpr (kSide > 1) {
    constexpr int kRounds = std::countr_zero(unsigned{kSide});
#pragma GCC unroll 4
    for (int round = 0; round < kRounds; ++round) {
      const std::array<Vector, kSide> old = rows;
#pragma GCC unroll 8
      for (size_t i = 0; i < kSide / 2; ++i) {
        rows[2 * i] = Interleave<kSize, 0>(old[i], old[i + kSide / 2], kBytes);
        rows[2 * i + 1] = Interleave<kSize, 1>(old[i], old[i + kSide / 2], kBytes);
      }
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) std::memcpy(to + i * to_stride, &rows[i], kVectorBytes);
}

template <int kSize>
void CopyOneByOne(const std::byte* from, std::byte* to, PairedAxis outer, PairedAxis inner) {
  if (inner.extent < std::min<int64_t>(outer.extent, 8)) std::swap(outer, inner);
  for (int64_t i = 0; i < outer.extent; ++i) {
    const std::byte* const source = from + i * outer.a_stride;
    std::byte* const target = to + i * outer.b_stride;
#pragma GCC unroll 4
    for (int64_t j = 0; j < inner.extent; ++j) {
      std::memcpy(target + j * inner.b_stride, source + j * inner.a_stride, kSize);
    }
  }
}

[[gnu::always_inline]] inline void PrefetchRow(const std::byte* row, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += 64) __builtin_prefetch(row + offset);
}

template <int kSize>
void CopyTile(const std::byte* from, std::byte* to, PairedAxis outer, PairedAxis inner) {
  constexpr int kSide = kVectorBytes / kSize;
  const bool is_transpose = outer.a_stride == kSize && inner.b_stride == kSize;
  const int64_t rows = is_transpose ? outer.extent - outer.extent % kSide : 0;
  const int64_t cols = inner.extent - inner.extent % kSide;
  // A tile's rows are too many and too short for the hardware to prefetch.
  for (int64_t j = 0; j < cols && rows > 0; ++j)
    PrefetchRow(from + j * inner.a_stride, rows * kSize);
  for (int64_t i = 0; i < rows; ++i) PrefetchRow(to + i * outer.b_stride, cols * kSize);
  const auto transpose = [&](int64_t i, int64_t j) {
    TransposeSquare<kSize>(from + i * kSize + j * inner.a_stride, inner.a_stride,
                           to + i * outer.b_stride + j * kSize, outer.b_stride);
  };
  // Rows that are a large power of two apart compete for a few cache sets, so the inner loop goes
  // along them, and uses up each line at once.
  if (std::countr_zero(static_cast<uint64_t>(inner.a_stride)) >
      std::countr_zero(static_cast<uint64_t>(outer.b_stride))) {
    for (int64_t j = 0; j < cols; j += kSide) {
      for (int64_t i = 0; i < rows; i += kSide) transpose(i, j);
    }
  } else {
    for (int64_t i = 0; i < rows; i += kSide) {
      for (int64_t j = 0; j < cols; j += kSide) transpose(i, j);
    }
  }
  const auto copy_edge = [&](Range i, Range j) {
    if (i.empty() || j.empty()) return;
    CopyOneByOne<kSize>(from + i.begin * outer.a_stride + j.begin * inner.a_stride,
                        to + i.begin * outer.b_stride + j.begin * inner.b_stride,
                        {i.size(), outer.a_stride, outer.b_stride},
                        {j.size(), inner.a_stride, inner.b_stride});
  };
  copy_edge({0, rows}, {cols, inner.extent});
  copy_edge({rows, outer.extent}, {0, inner.extent});
}

// Tiles the destination's innermost axis with the source's, so that both use whole cache lines.
template <int kSize>
void CopyTiles(const std::byte* from, std::byte* to, PairedAxes axes) {
  const PairedAxis inner = TakeInnermost(axes);
  auto* const nearest = std::min_element(
      axes.begin(), axes.end(),
      [](const auto& x, const auto& y) { return std::abs(x.a_stride) < std::abs(y.a_stride); });
  if (nearest != axes.end()) std::rotate(nearest, nearest + 1, axes.end());
  const PairedAxis outer = TakeInnermost(axes);
  // Where the two agree on the innermost axis, whole rows are best.
  const bool agree = outer.extent == 1 || std::abs(inner.a_stride) <= std::abs(outer.a_stride);
  const int64_t cols = agree ? inner.extent : kTileSide;
  ForEachOffset(axes, [&](int64_t from_offset, int64_t to_offset) {
    for (int64_t i = 0; i < outer.extent; i += kTileSide) {
      for (int64_t j = 0; j < inner.extent; j += cols) {
        CopyTile<kSize>(from + from_offset + i * outer.a_stride + j * inner.a_stride,
                        to + to_offset + i * outer.b_stride + j * inner.b_stride,
                        {std::min(kTileSide, outer.extent - i), outer.a_stride, outer.b_stride},
                        {std::min(cols, inner.extent - j), inner.a_stride, inner.b_stride});
      }
    }
  });
}

// For one type of whole bytes. A run that is contiguous on both sides moves as one large element.
void CopyBytes(const std::byte* from, std::byte* to, PairedAxes axes, int64_t size) {
  const bool has_runs = !axes.empty() && axes.back().a_stride == 1 && axes.back().b_stride == 1;
  const int64_t run_bytes = size * (has_runs ? TakeInnermost(axes).extent : 1);
  for (PairedAxis& axis : axes) axis = {axis.extent, axis.a_stride * size, axis.b_stride * size};
  if (run_bytes <= kVectorBytes && std::has_single_bit(static_cast<uint64_t>(run_bytes))) {
    constexpr std::array kByLog2Size = {CopyTiles<1>, CopyTiles<2>, CopyTiles<4>, CopyTiles<8>,
                                        CopyTiles<16>};
    kByLog2Size[std::countr_zero(static_cast<uint64_t>(run_bytes))](from, to, axes);
    return;
  }
  ForEachOffset(axes, [&](int64_t from_offset, int64_t to_offset) {
    std::memcpy(to + to_offset, from + from_offset, run_bytes);
  });
}

// For a change of type, and for types narrower than a byte.
void CopyValues(const TensorView& from, const MutableView& to, PairedAxes axes) {
  const PairedAxis run = TakeInnermost(axes);
  const bool same_bits = from.dtype() == to.dtype() && run.a_stride == 1 && run.b_stride == 1;
  const int bits = BitsOf(to.dtype());
  ForEachOffset(axes, [&](int64_t from_offset, int64_t to_offset) {
    int64_t done = 0;
    if (same_bits && from_offset * bits % 8 == 0 && to_offset * bits % 8 == 0) {
      const int64_t whole_bytes = run.extent * bits / 8;
      std::memcpy(to.data() + to_offset * bits / 8, from.data() + from_offset * bits / 8,
                  whole_bytes);
      done = whole_bytes * 8 / bits;
    }
    std::array<double, 256> buffer;
    for (; done < run.extent; done += std::ssize(buffer)) {
      const absl::Span<double> values = absl::MakeSpan(buffer).subspan(0, run.extent - done);
      ReadElements(from.data(), from.dtype(), from_offset + done * run.a_stride, run.a_stride,
                   values);
      WriteElements(to.data(), to.dtype(), to_offset + done * run.b_stride, run.b_stride, values);
    }
  });
}

}  // namespace

absl::Status Relayout(const TensorView& from, const MutableView& to) try {
  KILN_ASSIGN_OR_RETURN(const int64_t count, from.layout().ElementCount());
  KILN_RETURN_IF_ERROR(to.layout().Validate());
  const auto refuse = [&](const char* reason) {
    return absl::InvalidArgumentError(StringPrintf(
        "Relayout from %s to %s: %s.", from.layout().ToString(), to.layout().ToString(), reason));
  };
  if (from.layout().shape() != to.layout().shape()) {
    return refuse("the shapes differ; permute or broadcast the source first");
  }
  if (count == 0) return absl::OkStatus();
  if (from.data() == nullptr || to.data() == nullptr) return refuse("a view's data is null");
  if (FindSelfOverlap(to.layout()) != Overlap::kNo) {
    return refuse("elements of the destination may coincide; give it strides that keep them apart");
  }
  if (FindOverlap(from.data(), from.layout(), to.data(), to.layout()) != Overlap::kNo) {
    return refuse("the two may overlap; copy into a new tensor instead");
  }

  // Walk in the destination's order.
  PairedAxes axes = PairAxes(from.layout(), to.layout());
  std::ranges::sort(axes, std::greater(),
                    [](const PairedAxis& axis) { return std::abs(axis.b_stride); });
  if (from.dtype() == to.dtype() && !IsSubByte(to.dtype())) {
    CopyBytes(from.data(), to.data(), Merged(axes), BytesOf(to.dtype()));
  } else {
    const FpModeGuard guard(/*flush_denormals=*/false);
    CopyValues(from, to, Merged(axes));
  }
  return absl::OkStatus();
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::StatusOr<Tensor> Relayout(const TensorView& from, TensorFormat format,
                                std::optional<DType> dtype) try {
  KILN_ASSIGN_OR_RETURN(const int64_t count, from.layout().ElementCount());
  KILN_ASSIGN_OR_RETURN(const Layout layout, Layout::Contiguous(dtype.value_or(from.dtype()),
                                                                from.layout().shape(), format));
  KILN_ASSIGN_OR_RETURN(const LayoutSpan span, layout.Span());
  const bool has_padding = IsSubByte(layout.dtype) || span.elements.size() != count;
  const int64_t alignment = std::max(Blob::kDefaultAlignment, format.device().pitch_alignment);
  KILN_ASSIGN_OR_RETURN(Blob blob, has_padding ? Blob::Zeros(span.bytes.size(), alignment)
                                               : Blob::Allocate(span.bytes.size(), alignment));
  KILN_RETURN_IF_ERROR(Relayout(from, MutableView(blob.data(), layout)));
  return Tensor::FromStorage(layout, std::move(blob));
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

}  // namespace kiln
