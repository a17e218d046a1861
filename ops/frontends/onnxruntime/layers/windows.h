#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_WINDOWS_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_WINDOWS_H_

#include <cstdint>

#include "kiln/ops/frontends/onnxruntime/graph.h"

namespace kiln::ort {

enum class AutoPad : uint8_t { kNone, kSameUpper, kSameLower };

struct Padding {
  int64_t before = 0;
  int64_t after = 0;
};

// How a convolution or a pooling slides along one spatial axis.
struct AxisWindow {
  // From the first tap to the last.
  int64_t span() const { return (taps - 1) * dilation + 1; }
  // "Same" padding depends on the image's size, if there is a stride.
  Padding PaddingFor(int64_t size) const;
  // Divides the padding of both ends as `auto_pad` asks.
  Padding Divided(int64_t total) const;

  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  Padding explicit_padding;
  AutoPad auto_pad = AutoPad::kNone;
};

using Windows = absl::InlinedVector<AxisWindow, 3>;

// One for each of `taps`. Throws if the node's attributes are wrong.
Windows ReadWindows(const Node& node, absl::Span<const int64_t> taps);

// An attribute that has `size` integers, or is left out.
Shape ReadInts(const Node& node, const char* attribute, int size, int64_t otherwise);

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_WINDOWS_H_
