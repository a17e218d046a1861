// Serves the im2col matrix in two ways. Fill copies patches into panels. As a RowLocator it copies
// nothing: output positions are sorted into patterns, by which of their taps fall on the padding,
// and within a pattern every patch has its values at the same offsets from its start. So a
// microkernel needs only a pointer for each row and one list of segments, which skips the padding.

#include "kiln/storage/image/image_patches.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <tuple>

namespace kiln {
namespace {

// The i in 0..count for which 0 <= first + i * step < extent.
Range Inside(int64_t first, int64_t step, int64_t count, int64_t extent) {
  const int64_t begin = first >= 0 ? 0 : std::min(count, CeilDiv(-first, step));
  if (first + (count - 1) * step < extent) return {begin, count};
  return {begin, std::max(begin, first < extent ? CeilDiv(extent - first, step) : 0)};
}

template <size_t kBytes>
void CopyStrided(std::byte* to, const std::byte* from, int64_t step_bytes, int64_t count) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * kBytes, from + i * step_bytes, kBytes);
}

template <size_t kBytes>
void CopyBothEnds(std::byte* to, const std::byte* from, int64_t bytes) {
  std::memcpy(to, from, kBytes);
  std::memcpy(to + bytes - kBytes, from + bytes - kBytes, kBytes);
}

// A network's first layer has rows of a few bytes, for which a call of memcpy is slow.
void CopyAdjacent(std::byte* to, const std::byte* from, int64_t bytes) {
  if (bytes < 8 || bytes > 32)
    std::memcpy(to, from, bytes);
  else if (bytes < 16)
    CopyBothEnds<8>(to, from, bytes);
  else
    CopyBothEnds<16>(to, from, bytes);
}

void Copy(std::byte* to, const std::byte* from, int64_t step_bytes, int64_t count, int64_t bytes) {
  if (step_bytes == bytes)
    CopyAdjacent(to, from, count * bytes);
  else if (bytes == 4)
    CopyStrided<4>(to, from, step_bytes, count);
  else if (bytes == 2)
    CopyStrided<2>(to, from, step_bytes, count);
  else
    CopyStrided<1>(to, from, step_bytes, count);
}

void Pad(std::byte* from, std::byte* to, uint8_t padding) {
  if (from < to) std::memset(from, padding, to - from);
}

}  // namespace

Range Window::TapsAt(int64_t position) const {
  return Inside(position * stride - pad_before, dilation, taps, input);
}

Range Window::PositionsFor(int64_t tap) const {
  return Inside(tap * dilation - pad_before, stride, output, input);
}

ImagePatches::ImagePatches(const Geometry& geometry)
    : g_(geometry), bytes_(BytesOf(g_.dtype)), positions_(1) {
  for (int axis = 0; axis < 3; ++axis) {
    const Window& window = g_.windows[axis];
    positions_ *= window.output;
    tap_bytes_[axis] = window.dilation * window.element_stride * bytes_;
    interior_[axis] = {window.PositionsFor(0).begin, window.PositionsFor(window.taps - 1).end};
  }
  const Window& x = g_.windows[2];
  line_bytes_ = x.stride * x.element_stride * bytes_;
  step_bytes_ = g_.channels == 1 ? tap_bytes_[2] : g_.channel_stride * bytes_;
  row_is_one_stretch_ = tap_bytes_[2] == g_.channels * step_bytes_ && g_.panels.channels == 0;
  depth_major_ = x.output > 1 &&
                 (g_.channels == 1 || std::abs(x.element_stride) < std::abs(g_.channel_stride));
}

bool ImagePatches::serves_bytes() const {
  bool has_padding = false;
  for (int axis = 0; axis < 3; ++axis)
    has_padding |= interior_[axis] != Range{0, g_.windows[axis].output};
  return step_bytes_ == 1 && g_.channels % 4 == 0 && (g_.padding == 0 || !has_padding);
}

Range ImagePatches::PositionsLike(int axis, int64_t position) const {
  if (interior_[axis].Contains(position)) return interior_[axis];
  const Window& window = g_.windows[axis];
  if (window.dilation <= window.stride) return {position, position + 1};
  const Range taps = window.TapsAt(position);
  // The pattern changes wherever a tap enters or leaves the image.
  const auto of = [&](int64_t tap) {
    if (tap < 0) return Range{window.output, window.output};
    return tap < window.taps ? window.PositionsFor(tap) : Range{};
  };
  return {std::max(of(taps.begin).begin, of(taps.end).end),
          std::min(of(taps.begin - 1).begin, of(taps.end - 1).end)};
}

template <typename Visit>
void ImagePatches::ForEachRun(Range lines, Visit visit) const {
  const auto& [z, y, x] = g_.windows;
  for (int64_t line = lines.begin; line < lines.end;) {
    const int64_t image = line / positions_;
    const int64_t row = line % positions_ / x.output;
    Run run = {.line = line, .position = {row / y.output, row % y.output, line % x.output}};
    run.count = std::min(lines.end - line, x.output - run.position[2]);
    run.offset =
        image % g_.images * g_.image_stride + image / g_.images * g_.channels * g_.channel_stride;
    for (int axis = 0; axis < 3; ++axis) {
      const Window& window = g_.windows[axis];
      run.offset +=
          (run.position[axis] * window.stride - window.pad_before) * window.element_stride;
    }
    run.offset *= bytes_;
    visit(run);
    line += run.count;
  }
}

// The same, cut further so that the lines of a run all have the same padding taps.
template <typename Visit>
void ImagePatches::ForEachEvenRun(Range lines, Visit visit) const {
  ForEachRun(lines, [&](Run run) {
    for (const int64_t end = run.line + run.count; run.line < end;) {
      int64_t& x = run.position[2];
      run.count = std::min(end - run.line, PositionsLike(2, x).end - x);
      visit(run);
      x += run.count;
      run.line += run.count;
      run.offset += run.count * line_bytes_;
    }
  });
}

template <typename Visit>
void ImagePatches::ForEachStretchAt(const std::array<int64_t, 3>& position, Range depth,
                                    Visit visit) const {
  const auto& [z, y, x] = g_.windows;
  const Range zs = z.TapsAt(position[0]);
  const Range ys = y.TapsAt(position[1]);
  const Range xs = x.TapsAt(position[2]);
  const int64_t taps_at_once = row_is_one_stretch_ ? xs.size() : 1;
  for (int64_t kz = zs.begin; kz < zs.end; ++kz) {
    for (int64_t ky = ys.begin; ky < ys.end; ++ky) {
      for (int64_t kx = xs.begin; kx < xs.end; kx += taps_at_once) {
        const int64_t first = ((kz * y.taps + ky) * x.taps + kx) * g_.channels;
        if (first >= depth.end) return;
        const Range stretch = {std::max(first, depth.begin),
                               std::min(first + taps_at_once * g_.channels, depth.end)};
        if (stretch.empty()) continue;
        visit(stretch, kz * tap_bytes_[0] + ky * tap_bytes_[1] + kx * tap_bytes_[2] +
                           (stretch.begin - first) * step_bytes_);
      }
    }
  }
}

Range ImagePatches::StartsOf(Range lines) const {
  Range starts = {INT64_MAX, INT64_MIN};
  ForEachRun(lines, [&](const Run& run) {
    const int64_t last = run.offset + (run.count - 1) * line_bytes_;
    starts = {std::min({starts.begin, run.offset, last}), std::max({starts.end, run.offset, last})};
  });
  return starts;
}

// A pattern is named by the first output position that has it.
int64_t ImagePatches::SortLines(Range lines, int64_t row_origin, GatheredRow* table,
                                Group* groups) const {
  // Each run is first noted as a group of its own.
  int64_t runs = 0;
  ForEachEvenRun(lines, [&](const Run& run) {
    int64_t pattern = 0;
    for (int axis = 0; axis < 3; ++axis)
      pattern = pattern * g_.windows[axis].output + PositionsLike(axis, run.position[axis]).begin;
    groups[runs++] = {pattern, run.line, run.count, run.offset};
  });
  std::sort(groups, groups + runs, [](const Group& a, const Group& b) {
    return std::tie(a.pattern, a.first) < std::tie(b.pattern, b.first);
  });
  int64_t count = 0;
  int64_t listed = 0;
  for (int64_t i = 0; i < runs; ++i) {
    const Group run = groups[i];
    if (count == 0 || groups[count - 1].pattern != run.pattern)
      groups[count++] = {run.pattern, listed, 0};
    groups[count - 1].count += run.count;
    for (int64_t j = 0; j < run.count; ++j)
      table[listed++] = {run.spare + j * line_bytes_, run.first + j - row_origin};
  }
  return count;
}

void ImagePatches::ForEachStretch(int64_t pattern, Range depth,
                                  absl::FunctionRef<void(Range, int64_t)> visit) const {
  const int64_t row = pattern / g_.windows[2].output;
  const std::array position = {row / g_.windows[1].output, row % g_.windows[1].output,
                               pattern % g_.windows[2].output};
  const int64_t width = g_.panels.channels;
  if (width == 0) return ForEachStretchAt(position, depth, visit);
  ForEachStretchAt(position, depth, [&](Range tap, int64_t offset) {
    const int64_t first_channel = tap.begin % g_.channels;
    const int64_t jump_bytes = g_.panels.bytes - width * step_bytes_;
    offset += first_channel / width * jump_bytes;
    for (int64_t k = tap.begin, count = width - first_channel % width; k < tap.end; count = width) {
      visit({k, std::min(tap.end, k + count)}, offset);
      k += count;
      offset += count * step_bytes_ + jump_bytes;
    }
  });
}

absl::Status ImagePatches::Read(Range lines, Range depth, const MutableView& block) const {
  if (depth_major_)
    ReadColumns(lines, depth, block);
  else
    ReadRows(lines, depth, block);
  return absl::OkStatus();
}

void ImagePatches::ReadRows(Range lines, Range depth, const MutableView& block) const {
  const int64_t row_bytes = block.stride(0) * bytes_;
  ForEachEvenRun(lines, [&](const Run& run) {
    int64_t done = depth.begin;
    const auto pad_then_copy = [&](Range stretch, int64_t offset) {
      std::byte* row = block.data() + (run.line - lines.begin) * row_bytes - depth.begin * bytes_;
      for (int64_t i = 0; i < run.count; ++i, row += row_bytes) {
        Pad(row + done * bytes_, row + stretch.begin * bytes_, g_.padding);
        if (!stretch.empty())
          Copy(row + stretch.begin * bytes_, g_.data + (run.offset + offset + i * line_bytes_),
               step_bytes_, stretch.size(), bytes_);
      }
      done = stretch.end;
    };
    ForEachStretchAt(run.position, depth, pad_then_copy);
    if (done < depth.end) pad_then_copy({depth.end, depth.end}, 0);
  });
}

void ImagePatches::ReadColumns(Range lines, Range depth, const MutableView& block) const {
  const int64_t column_bytes = block.stride(1) * bytes_;
  // Finding a tap's place takes divisions, so that is done once for many runs.
  std::array<Run, 32> runs;
  size_t count = 0;
  const auto copy_runs = [&] {
    for (int64_t tap = depth.begin / g_.channels; tap * g_.channels < depth.end; ++tap) {
      std::array<Range, 3> inside;
      int64_t tap_offset = 0;
      for (int64_t axis = 2, rest = tap; axis >= 0; rest /= g_.windows[axis--].taps) {
        inside[axis] = g_.windows[axis].PositionsFor(rest % g_.windows[axis].taps);
        tap_offset += rest % g_.windows[axis].taps * tap_bytes_[axis];
      }
      const int64_t first = tap * g_.channels;
      for (const Run& run : absl::MakeSpan(runs.data(), count)) {
        const auto [z, y, x] = run.position;
        Range real = {std::clamp<int64_t>(inside[2].begin - x, 0, run.count),
                      std::clamp<int64_t>(inside[2].end - x, 0, run.count)};
        if (!inside[0].Contains(z) || !inside[1].Contains(y)) real = {};
        const int64_t offset = run.offset + tap_offset + real.begin * line_bytes_;
        for (int64_t k = std::max(first, depth.begin); k < std::min(first + g_.channels, depth.end);
             ++k) {
          std::byte* column =
              block.data() + (k - depth.begin) * column_bytes + (run.line - lines.begin) * bytes_;
          Pad(column, column + real.begin * bytes_, g_.padding);
          if (!real.empty())
            Copy(column + real.begin * bytes_, g_.data + (offset + (k - first) * step_bytes_),
                 line_bytes_, real.size(), bytes_);
          Pad(column + real.end * bytes_, column + run.count * bytes_, g_.padding);
        }
      }
    }
    count = 0;
  };
  ForEachRun(lines, [&](const Run& run) {
    runs[count++] = run;
    if (count == runs.size()) copy_runs();
  });
  if (count > 0) copy_runs();
}

}  // namespace kiln
