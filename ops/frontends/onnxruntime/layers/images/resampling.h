#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_IMAGES_RESAMPLING_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_IMAGES_RESAMPLING_H_

// Pooling, resizing and padding are one operation. Along each axis, an output position combines a
// few input positions, its taps, and the axes are independent of each other. With channels last, a
// tap is a whole pixel of adjacent elements, which fill vectors.

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "kiln/ops/frontends/onnxruntime/call.h"

namespace kiln::ort {

struct Tap {
  int64_t position;
  float weight = 1;
};

// The taps of each output position along one axis.
class AxisTaps {
 public:
  void Add(Tap tap) { taps_.push_back(tap); }
  // Gives the next output position the taps that were added since the last call.
  void EndOutput() { bounds_.push_back(taps_.size()); }

  int64_t total_taps() const { return std::ssize(taps_); }
  int64_t outputs() const { return std::ssize(bounds_) - 1; }
  absl::Span<const Tap> operator[](int64_t output) const {
    return {taps_.data() + bounds_[output], bounds_[output + 1] - bounds_[output]};
  }

 private:
  std::vector<Tap> taps_;
  std::vector<size_t> bounds_ = {0};
};

enum class Combination : uint8_t {
  kWeightedSum,  // Of f32.
  kMaximum,      // Of f32, u8 or i8. With single taps it copies.
};

// Whether images of the type can be resampled so.
bool CanCombine(Combination combination, ElementType type);

struct Resampling {
  Resampling(Combination how, int rank) : combination(how), axes(rank) {}

  Shape OutputShape(Shape input) const;
  // Either array may be in either order. Every tap must lie within `x`.
  void Run(Call& call, const Array& x, const Array& y) const;
  // Writes the layer's first output.
  void Run(Call& call, const Array& x) const { Run(call, x, call.Output(0, OutputShape(x.shape))); }

  Combination combination;
  // In ONNX's order. An axis without taps stays as it is.
  std::vector<std::optional<AxisTaps>> axes;
  double fill = 0;  // For outputs that have no tap on some axis.
};

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_IMAGES_RESAMPLING_H_
