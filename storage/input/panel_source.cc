#include "kiln/storage/input/panel_source.h"

#include <algorithm>
#include <cstring>

#include "absl/container/fixed_array.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/storage/packed/packer.h"

namespace kiln {
namespace {

// The size of a staged block, which must stay in L1 between being written and being packed.
constexpr int64_t kStagingBytes = 16 << 10;
// How long a staged block is in its contiguous direction.
constexpr int64_t kStagedRunBytes = 1 << 10;

MutableView BlockAt(std::byte* data, DType dtype, Range lines, Range depth, int64_t line_stride,
                    int64_t depth_stride) {
  return {data, {dtype, 2, {}, {lines.size(), depth.size()}, {line_stride, depth_stride}}};
}

int64_t MultipleUpTo(int64_t unit, int64_t limit) { return std::max(unit, limit - limit % unit); }

}  // namespace

absl::Status BlockSource::Fill(const PanelRequest& request) const {
  const PanelFormat& format = request.format;
  const PanelTarget& target = request.target;
  const Range real = {request.lines.begin,
                      std::max(request.lines.begin, std::min(request.lines.end, lines()))};
  const Range depth = request.depth;
  const DType type = dtype();
  const int64_t bytes = BytesOf(type);
  const bool depth_major = prefers_depth_major();
  Packer::ZeroPadding(format, real.size(), depth.size(), request.panels(), target);
  if (real.empty() || depth.empty()) return absl::OkStatus();

  // Panels one line wide are the plain rows themselves.
  if (format.width == 1 && format.dtype == type && format.shift == 0 && target.sums == nullptr &&
      !depth_major && format.order != CellOrder::kEvenThenOdd) {
    const int64_t tail_bytes = (RoundUp(depth.size(), format.depth_group) - depth.size()) * bytes;
    for (int64_t line = 0; line < real.size() && tail_bytes > 0; ++line)
      std::memset(target.data + line * target.panel_bytes + depth.size() * bytes, 0, tail_bytes);
    return Read(real, depth,
                BlockAt(target.data, type, real, depth, target.panel_bytes / bytes, 1));
  }

  const int64_t run = kStagedRunBytes / bytes;
  const int64_t room = kStagingBytes / bytes;
  int64_t block_lines =
      MultipleUpTo(format.width, std::min(run, RoundUp(real.size(), format.width)));
  int64_t block_depth =
      MultipleUpTo(format.depth_group, std::min(run, RoundUp(depth.size(), format.depth_group)));
  if (depth_major)
    block_depth = MultipleUpTo(format.depth_group, room / block_lines);
  else
    block_lines = MultipleUpTo(format.width, room / block_depth);
  absl::FixedArray<std::byte, kStagingBytes> staging(block_lines * block_depth * bytes);
  for (int64_t x = 0; x < real.size(); x += block_lines) {
    for (int64_t k = 0; k < depth.size(); k += block_depth) {
      const Range some_lines = {real.begin + x, std::min(real.end, real.begin + x + block_lines)};
      const Range some_depth = {depth.begin + k,
                                std::min(depth.end, depth.begin + k + block_depth)};
      const MutableView block =
          BlockAt(staging.data(), type, some_lines, some_depth, depth_major ? 1 : block_depth,
                  depth_major ? block_lines : 1);
      KILN_RETURN_IF_ERROR(Read(some_lines, some_depth, block));
      request.packer.PackBlock(StridedLines::OfRows(block), format, target.From(format, x, k));
    }
  }
  return absl::OkStatus();
}

}  // namespace kiln
