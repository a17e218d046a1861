// A kernel skips padding by itself along an axis that its window covers whole. Along any other, a
// window serves only where it has no padding for any of the tile's pixels. The rest of the filter,
// and any window in which a run of the sum would end, is done in single steps.

#include "kiln/ops/conv/sliding/sliding_passes.h"

#include <algorithm>
#include <utility>

namespace kiln {
namespace {

Range RealPositions(const Window& window, int64_t first, int64_t size) {
  const int64_t last = (size - 1) * window.stride + (window.taps - 1) * window.dilation;
  const int64_t begin = window.pad_before - first * window.stride;
  const int64_t end = begin + window.input;
  if (begin <= 0 && end > last) return {0, last + 1};
  Range real = {std::max<int64_t>(begin, 0), std::min(end, last + 1)};
  if (window.dilation > 1) {
    real = {last + 1, 0};
    for (int64_t output = 0; output < size; ++output) {
      const Range taps = window.TapsAt(first + output);
      if (taps.empty()) continue;
      const int64_t start = output * window.stride;
      real = {std::min(real.begin, start + taps.begin * window.dilation),
              std::max(real.end, start + (taps.end - 1) * window.dilation + 1)};
    }
  }
  return real.empty() ? Range{} : real;
}

// A bit for each of a tile's outputs at which this tap is not padding, `spacing` bits apart.
int64_t RealOutputs(const Window& window, const TileRun& run, int64_t tap, int64_t spacing) {
  int64_t bits = 0;
  for (int64_t output = 0; output < run.size; ++output) {
    if (run.real.Contains(output * window.stride + tap * window.dilation))
      bits |= int64_t{1} << output * spacing;
  }
  return bits;
}

// Whether a window that starts at this tap can serve. If it is the whole axis, it skips padding.
bool WindowFits(const Window& window, const TileRun& run, const SlidingKey::Axis& axis,
                int64_t tap) {
  if (axis.taps == window.taps) return tap == 0;
  return tap + axis.taps <= window.taps && run.real.Contains(axis.Position(0, tap)) &&
         run.real.Contains(axis.Position(run.size - 1, tap + axis.taps - 1));
}

void FitAxis(const Window& window, const TileRun& run, SlidingKey::Axis& axis) {
  const bool whole = axis.taps == window.taps;
  axis.outputs = static_cast<int32_t>(run.size);
  axis.first = static_cast<int32_t>(whole ? run.real.begin : 0);
  axis.end =
      static_cast<int32_t>(whole ? run.real.end : axis.Position(run.size - 1, axis.taps - 1) + 1);
}

}  // namespace

TileRun TileRun::First(const Window& window, Range outputs, int64_t most, int64_t most_tiles) {
  const int64_t tiles = CeilDiv(outputs.size(), most);
  const int64_t size = CeilDiv(outputs.size(), tiles);
  const int64_t of_this_size = std::min(most_tiles, outputs.size() - tiles * (size - 1));
  TileRun run = {outputs.begin, size, 1, RealPositions(window, outputs.begin, size)};
  const int64_t span = (size - 1) * window.stride + (window.taps - 1) * window.dilation + 1;
  if (run.real.size() == span) {
    const int64_t room = window.input + window.pad_before - run.first * window.stride - span;
    run.tiles = std::min(of_this_size, room / (size * window.stride) + 1);
    return run;
  }
  while (run.tiles < of_this_size && RealPositions(window, run.end(), size) == run.real)
    ++run.tiles;
  return run;
}

void ListPasses(const SlidingCall& call, const PixelMap& input, int64_t z, const TileRun& rows,
                const TileRun& columns, SlidingKey& key, SlidingPass* passes) {
  const auto& [z_window, y, x] = call.image.windows;
  FitAxis(y, rows, key.y);
  FitAxis(x, columns, key.x);
  key.has_steps = false;
  const int64_t channels = call.filter.group_inputs;
  const int64_t window_depth = channels * key.y.taps * key.x.taps;
  const auto tap_bytes = [&](int axis) {
    return input.tap_steps[axis] * input.position_bytes[axis];
  };

  SlidingPass* next = passes;
  int64_t run = 0;
  const auto add = [&](int64_t depth, SlidingPass pass) {
    if (std::exchange(run, depth / kRunDepth) != depth / kRunDepth && next != passes)
      *next++ = {SlidingPass::kCloseRun};
    pass.filter_offset = depth * call.filter.lanes * int64_t{sizeof(float)};
    *next++ = pass;
  };
  const Range kzs = z_window.TapsAt(z);
  for (int64_t kz = kzs.begin; kz < kzs.end; ++kz) {
    for (int64_t ky = 0; ky < y.taps; ky += key.y.taps) {
      const bool rows_fit = WindowFits(y, rows, key.y, ky);
      if (!rows_fit && RealOutputs(y, rows, ky, 1) == 0) continue;
      for (int64_t kx = 0; kx < x.taps;) {
        const int64_t depth = ((kz * y.taps + ky) * x.taps + kx) * channels;
        const int64_t offset = kz * tap_bytes(0) + ky * tap_bytes(1) + kx * tap_bytes(2);
        if (rows_fit && WindowFits(x, columns, key.x, kx) &&
            depth % kRunDepth + window_depth <= kRunDepth) {
          add(depth, {SlidingPass::kWindow, offset});
          kx += key.x.taps;
          continue;
        }
        const int64_t pixels =
            RealOutputs(y, rows, ky, columns.size) * RealOutputs(x, columns, kx++, 1);
        for (int64_t channel = 0; channel < channels && pixels != 0; ++channel) {
          add(depth + channel, {SlidingPass::kStep, offset, 0, channel, pixels});
          key.has_steps = true;
        }
      }
    }
  }
  *next = {SlidingPass::kEnd};
}

}  // namespace kiln
