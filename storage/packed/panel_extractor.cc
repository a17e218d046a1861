#include "kiln/storage/packed/panel_extractor.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "kiln/core/tensor/element.h"
#include "kiln/storage/quant/expansion.h"

namespace kiln {
namespace {

// Calls visit(line, k, byte offset in the packed data), walking each line along the depth.
template <typename Visit>
void ForEachElement(const PackedView& packed, Range lines, Range depth, Visit visit) {
  const PanelFormat& format = packed.format;
  const int64_t bytes = BytesOf(format.dtype);
  const int64_t group_bytes = bytes * format.width * format.depth_group;
  const int64_t padded = format.PaddedDepth(packed.depth);
  const int64_t slab_depth = format.slab_depth != 0 ? format.slab_depth : padded;
  for (int64_t begin = depth.begin, end = 0; begin < depth.end; begin = end) {
    end = std::min(depth.end, (begin / slab_depth + 1) * slab_depth);
    for (int64_t x = lines.begin; x < lines.end; ++x) {
      // Depths that are a whole group apart are evenly spaced.
      for (int64_t first = begin; first < std::min(end, begin + format.depth_group); ++first) {
        int64_t offset =
            format.slab_depth != 0
                ? bytes * format.Offset(x, first, packed.depth, packed.lines)
                : x / format.width * packed.panel_bytes +
                      bytes * format.OffsetInRun(static_cast<int>(x % format.width), first);
        for (int64_t k = first; k < end; k += format.depth_group, offset += group_bytes)
          visit(x - lines.begin, k - depth.begin, offset);
      }
    }
  }
}

// Where the unpacked values go.
struct Destination {
  std::byte* data;
  int64_t line_bytes;
  int64_t depth_bytes;
};

template <typename Bits, typename Unshift>
void MoveElements(const PackedView& packed, Range lines, Range depth, Destination to,
                  Unshift unshift) {
  const std::byte* from = packed.data;
  ForEachElement(packed, lines, depth, [=](int64_t x, int64_t k, int64_t offset) {
    Bits value;
    std::memcpy(&value, from + offset, sizeof(value));
    value = static_cast<Bits>(unshift(value));
    std::memcpy(to.data + x * to.line_bytes + k * to.depth_bytes, &value, sizeof(value));
  });
}

// Whether a panel holds the values of each depth side by side, and enough of them to copy at once.
bool HasPlainRecords(const PanelFormat& format) {
  return format.depth_group == 1 && format.shift == 0 && format.width >= 4 &&
         format.width * BytesOf(format.dtype) >= 8;
}

void CopyRecords(const PackedView& packed, Range lines, Range depth, Destination to) {
  for (int64_t x = lines.begin, end = 0; x < lines.end; x = end) {
    end = std::min(lines.end, RoundUp(x + 1, packed.format.width));
    const std::byte* from = packed.data;
    std::byte* first = to.data + (x - lines.begin) * to.line_bytes;
    const int64_t bytes = (end - x) * to.line_bytes;
    ForEachElement(packed, {x, x + 1}, depth, [=](int64_t, int64_t k, int64_t offset) {
      std::memcpy(first + k * to.depth_bytes, from + offset, bytes);
    });
  }
}

// Whether each group of a line is one word, as the formats for dot products have it.
bool HasWordGroups(const PanelFormat& format) {
  const int bytes = BytesOf(format.dtype);
  return format.depth_group * bytes == 4 && format.order == CellOrder::kWidthMajor &&
         format.slab_depth == 0 &&
         (format.shift == 0 || (bytes == 1 && std::abs(format.shift) == 128));
}

// Moves the whole groups of a depth that starts at one, as words. Returns the depth that is left.
Range MoveWordGroups(const PackedView& packed, Range lines, Range depth, Destination to) {
  const int group = packed.format.depth_group;
  const PackedView words = {{.dtype = DType::kI32, .width = packed.format.width},
                            DType::kI32,
                            packed.lines,
                            packed.depth / group,
                            packed.panel_bytes,
                            packed.data};
  const uint32_t signs = packed.format.shift != 0 ? 0x80808080 : 0;
  MoveElements<uint32_t>(words, lines, {depth.begin / group, depth.end / group},
                         {to.data, to.line_bytes, 4}, [=](uint32_t word) { return word ^ signs; });
  return {depth.end - depth.end % group, depth.end};
}

// For values of the stored width, which need only the shift added. That is zero for floats.
void UnpackBits(const PackedView& packed, Range lines, Range depth, const MutableView& values) {
  const PanelFormat& format = packed.format;
  const int64_t bytes = BytesOf(format.dtype);
  Destination to = {values.data(), values.stride(0) * bytes, values.stride(1) * bytes};
  if (HasPlainRecords(format) && to.line_bytes == bytes)
    return CopyRecords(packed, lines, depth, to);
  if (HasWordGroups(format) && to.depth_bytes == bytes && depth.begin % format.depth_group == 0) {
    const Range rest = MoveWordGroups(packed, lines, depth, to);
    to.data += (rest.begin - depth.begin) * bytes;
    depth = rest;
  }
  const auto unshift = [shift = format.shift](uint32_t value) { return value + shift; };
  if (bytes == 1) MoveElements<uint8_t>(packed, lines, depth, to, unshift);
  if (bytes == 2) MoveElements<uint16_t>(packed, lines, depth, to, unshift);
  if (bytes == 4) MoveElements<uint32_t>(packed, lines, depth, to, unshift);
}

void UnpackPlain(const PackedView& packed, Range lines, Range depth, const MutableView& values) {
  const DType stored = packed.format.dtype;
  // A shift within one width may have wrapped, and then only the source's type can undo it.
  const bool wraps = !IsFloat(stored) && BitsOf(stored) == BitsOf(packed.source_dtype);
  const DType unshifted = wraps ? packed.source_dtype : stored;
  if (values.dtype() == unshifted && (wraps || packed.format.shift == 0))
    return UnpackBits(packed, lines, depth, values);
  ForEachElement(packed, lines, depth, [&](int64_t x, int64_t k, int64_t offset) {
    double value = ReadElement(packed.data + offset, stored, 0) + packed.format.shift;
    if (wraps) {
      const auto bits = static_cast<int64_t>(value);
      value = ReadElement(reinterpret_cast<const std::byte*>(&bits), unshifted, 0);
    }
    WriteElement(values.data(), values.dtype(), x * values.stride(0) + k * values.stride(1), value);
  });
}

}  // namespace

DType ExtractedType(const PackedView& packed) {
  if (IsFloat(packed.format.dtype)) return packed.format.dtype;
  return IsSubByte(packed.source_dtype) ? DType::kI8 : packed.source_dtype;
}

absl::Status PanelExtractor::Read(Range lines, Range depth, const MutableView& block) const {
  if (lines.empty() || depth.empty()) return absl::OkStatus();
  (packed_.quant.empty() ? UnpackPlain : UnpackQuantized)(packed_, lines, depth, block);
  return absl::OkStatus();
}

bool PanelExtractor::prefers_depth_major() const {
  return packed_.quant.empty() && HasPlainRecords(packed_.format);
}

}  // namespace kiln
