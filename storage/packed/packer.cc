// Turns a request to pack into calls of generated packers. A packer is specialised for the number
// of real lines in a panel and for the remainder of the depth, so whole panels and a partial last
// one go apart. Where the source's layout has no generated packer, or the cache gives none, a
// scalar loop writes the same bytes.

#include "kiln/storage/packed/packer.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "kiln/core/tensor/element.h"

namespace kiln {
namespace {

// A depth-major source is read this many rows at a time, across all the panels, while the next as
// many are prefetched.
constexpr int kRowsAtOnce = 8;
// Output this large would only push other data out of the cache.
constexpr int64_t kStreamingBytes = int64_t{8} << 20;

bool IsDepthMajor(const StridedLines& source) {
  if (source.depth_stride == 1)
    return source.line_stride == 1 && source.depth == 1 && source.lines > 1;
  return source.line_stride == 1 ||
         (source.lines > 1 && std::abs(source.line_stride) < std::abs(source.depth_stride));
}

// Calls move(source element offset, packed element offset, line) for each real element of a panel.
template <typename Move>
void ForEachElement(const StridedLines& source, const PanelFormat& format, Move move) {
  const int64_t group = format.depth_group;
  const int64_t source_step = group * source.depth_stride;
  const int64_t packed_step = group * format.width;
  for (int x = 0; x < source.lines; ++x) {
    for (int64_t first = 0; first < std::min(group, source.depth); ++first) {
      int64_t from = source.origin + x * source.line_stride + first * source.depth_stride;
      int64_t to = format.OffsetInRun(x, first);
      for (int64_t k = first; k < source.depth; k += group, from += source_step, to += packed_step)
        move(from, to, x);
    }
  }
}

// One panel, in compiled-in code. Like a generated packer, it sums the values before the shift.
// kBytes is the size of a packed element.
template <int kBytes>
void PackPortably(const StridedLines& source, const PanelFormat& format,
                  const PanelTarget& target) {
  std::byte* panel = target.data;
  const std::byte* data = source.data;
  if (source.lines < format.width || source.depth % format.depth_group != 0) {
    std::memset(panel, 0, RoundUp(source.depth, format.depth_group) * format.width * kBytes);
  }
  if (IsFloat(format.dtype) && source.dtype == format.dtype) {
    ForEachElement(source, format, [=](int64_t from, int64_t to, int) {
      std::memcpy(panel + kBytes * to, data + kBytes * from, kBytes);
    });
  } else if (IsFloat(format.dtype)) {
    ForEachElement(source, format, [&](int64_t from, int64_t to, int) {
      WriteElement(panel, format.dtype, to,
                   static_cast<float>(ReadElement(data, source.dtype, from)));
    });
  } else {
    const auto store = [panel, shift = format.shift, sums = target.sums](int64_t value, int64_t to,
                                                                         int x) {
      const int64_t shifted = value - shift;
      std::memcpy(panel + kBytes * to, &shifted, kBytes);
      if (sums != nullptr) sums[x] = static_cast<int32_t>(sums[x] + value);
    };
    if (source.dtype == DType::kU8 || source.dtype == DType::kI8) {
      const int sign = source.dtype == DType::kI8 ? 128 : 0;
      ForEachElement(source, format, [=](int64_t from, int64_t to, int x) {
        store((std::to_integer<int>(data[from]) ^ sign) - sign, to, x);
      });
      return;
    }
    ForEachElement(source, format, [&](int64_t from, int64_t to, int x) {
      double element = ReadElement(data, source.dtype, from);
      if (target.multipliers != nullptr)
        element = std::nearbyint(static_cast<float>(element) * *target.multipliers);
      store(std::isnan(element) ? 0 : static_cast<int64_t>(element), to, x);
    });
  }
}

}  // namespace

StridedLines StridedLines::Segment(Range line_range, Range depth_range) const {
  StridedLines part = *this;
  part.origin += line_range.begin * line_stride + depth_range.begin * depth_stride;
  part.lines = std::max<int64_t>(0, std::min(line_range.end, lines) - line_range.begin);
  part.depth = depth_range.size();
  return part;
}

bool Packer::IsGeneratedFor(const StridedLines& source) {
  if (!IsSubByte(source.dtype)) return true;
  const bool depth_major = IsDepthMajor(source);
  const int64_t outer = depth_major ? source.depth_stride : source.line_stride;
  return (depth_major ? source.line_stride : source.depth_stride) == 1 &&
         outer * BitsOf(source.dtype) % 8 == 0;
}

void Packer::PackPanels(const StridedLines& source, const PanelFormat& format, int64_t total_lines,
                        Range panels, std::byte* packed, int32_t* sums) const {
  const int64_t bytes = BytesOf(format.dtype);
  const int64_t total_panels = CeilDiv(total_lines, format.width);
  const int64_t padded = format.PaddedDepth(source.depth);
  const int64_t slab_depth = format.slab_depth != 0 ? format.slab_depth : padded;
  const Range lines = {panels.begin * format.width, panels.end * format.width};
  const bool streaming = total_panels * padded * format.width * bytes >= kStreamingBytes;
  sums = format.sums ? sums + lines.begin : nullptr;
  if (sums != nullptr) std::fill_n(sums, lines.size(), 0);
  int64_t k = 0;
  do {
    const int64_t run_bytes = format.RunLength(std::min(slab_depth, padded - k)) * bytes;
    const PanelTarget target = {packed + panels.begin * run_bytes, run_bytes, sums};
    const StridedLines slab = source.Segment(lines, {k, std::min(source.depth, k + slab_depth)});
    PackBlock(slab, format, target, streaming);
    ZeroPadding(format, slab.lines, slab.depth, panels.size(), target);
    packed += total_panels * run_bytes;
    k += slab_depth;
  } while (k < padded);
}

void Packer::ZeroPadding(const PanelFormat& format, int64_t lines, int64_t depth, int64_t panels,
                         PanelTarget target) {
  const int64_t written = RoundUp(depth, format.depth_group) * format.width * BytesOf(format.dtype);
  for (int64_t panel = 0; panel < panels; ++panel) {
    const int64_t first = panel * format.width < lines ? written : 0;
    if (first < target.panel_bytes)
      std::memset(target.data + panel * target.panel_bytes + first, 0, target.panel_bytes - first);
  }
}

void Packer::PackBlock(const StridedLines& source, const PanelFormat& format, PanelTarget target,
                       bool streaming) const {
  const int64_t width = format.width;
  const int64_t record_bytes = width * BytesOf(format.dtype);
  const bool depth_major = IsDepthMajor(source);
  // A generated packer starts every panel at the same bit of a byte.
  const bool panels_alike = width * source.line_stride * BitsOf(source.dtype) % 8 == 0;
  const int64_t lines_at_once =
      panels_alike ? std::max(width, source.lines - source.lines % width) : width;
  const int64_t depth_at_once =
      depth_major && source.lines > width ? RoundUp(kRowsAtOnce, format.depth_group) : source.depth;
  // Streaming stores must be aligned, and pay only when they fill whole cache lines.
  streaming = streaming && record_bytes * format.depth_group == 64 &&
              format.order == CellOrder::kWidthMajor &&
              (reinterpret_cast<uintptr_t>(target.data) | target.panel_bytes) % 64 == 0;
  for (int64_t k = 0; k < source.depth; k += depth_at_once) {
    for (int64_t x = 0; x < source.lines; x += lines_at_once) {
      PackEqualPanels(
          source.Segment({x, x + lines_at_once}, {k, std::min(source.depth, k + depth_at_once)}),
          format, target.From(format, x, k), streaming);
    }
  }
  for (int64_t x = 0; x < source.lines && target.sums != nullptr; ++x) {
    target.sums[x] = static_cast<int32_t>(target.sums[x] - format.shift * source.depth);
  }
}

PackCall Packer::CallFor(const StridedLines& source, const PanelFormat& format, PanelTarget target,
                         bool streaming) const {
  const int64_t bits = BitsOf(source.dtype);
  const int64_t panels = CeilDiv(source.lines, format.width);
  const bool depth_major = IsDepthMajor(source);
  const int64_t inner = depth_major ? source.line_stride : source.depth_stride;
  const int64_t outer = depth_major ? source.depth_stride : source.line_stride;
  PackKey key = {
      .shift = format.shift,
      .width = static_cast<int16_t>(format.width),
      .depth_group = static_cast<int16_t>(format.depth_group),
      .cell_width = static_cast<int16_t>(format.cell_width != 0 ? format.cell_width : format.width),
      .lines = static_cast<int16_t>(std::min<int64_t>(source.lines, format.width)),
      .stored = format.dtype,
      .order = format.order,
      .source = source.dtype,
      .depth_major = depth_major,
      .strided = inner != 1,
      .first_bit = static_cast<uint8_t>(source.origin * bits & 7),
      .sums = target.sums != nullptr,
      .streaming = streaming,
      .quantizes = target.multipliers != nullptr};
  key.depth_tail = static_cast<int16_t>(source.depth % key.BlockDepth());
  return {IsGeneratedFor(source) ? provider_->FindPacker(key) : nullptr,
          {.source = source.data + (source.origin * bits >> 3),
           .outer_bytes = outer * bits / 8,
           .inner_bytes = inner * bits / 8,
           .source_panel_bytes = format.width * source.line_stride * bits / 8,
           .prefetch_bytes = kRowsAtOnce * outer * bits / 8,
           .packed = target.data,
           .packed_panel_bytes = target.panel_bytes,
           .panels = panels,
           .depth = source.depth,
           .sums = target.sums,
           .multipliers = target.multipliers},
          key.depth_tail};
}

void Packer::PackEqualPanels(const StridedLines& source, const PanelFormat& format,
                             PanelTarget target, bool streaming) const {
  const PackCall call = CallFor(source, format, target, streaming);
  if (call.function != nullptr) return call.function(&call.args);
  // A full kernel cache still gives packers whose depth has no remainder.
  const int64_t blocks = call.depth_tail > 0 ? source.depth - call.depth_tail : 0;
  if (blocks > 0)
    PackEqualPanels(source.Segment({0, source.lines}, {0, blocks}), format, target, streaming);
  const int64_t bytes = BytesOf(format.dtype);
  const auto pack = bytes == 1 ? PackPortably<1> : (bytes == 2 ? PackPortably<2> : PackPortably<4>);
  for (int64_t x = 0; x < source.lines; x += format.width) {
    pack(source.Segment({x, x + format.width}, {blocks, source.depth}), format,
         target.From(format, x, blocks));
  }
}

}  // namespace kiln
