#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_REARRANGED_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_REARRANGED_H_

#include <cstddef>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "kiln/kiln.h"
#include "kiln/ops/frontends/onnxruntime/call.h"

namespace kiln::ort {

// An array that has been reshaped, transposed, expanded and sliced without moving its elements.
//
// Their order is kept apart from the shape, as nested loops with an extent and a stride each. So
// any reshape is free, and one axis may span several loops, as repeated heads do. If a step needs
// an axis to end in the midst of a loop that it does not divide, the elements are copied first.
class Rearranged {
 public:
  explicit Rearranged(const Array& array);

  ElementType type() const { return type_; }
  const Shape& shape() const { return shape_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  // Counts a negative axis from the last. Throws if there is no such axis.
  int Axis(int64_t axis) const;

  // These throw where ONNX's operators would.
  void Reshape(const Shape& shape);
  void Permute(Call& call, absl::Span<const int64_t> axes);
  void Expand(Call& call, const Shape& shape);
  void Slice(Call& call, int axis, Range range);

  // The sizes of the runs of elements after which a stride changes, from the least.
  Shape Seams() const;
  // These two copy the elements if they must.
  MutableView View(Call& call);
  Array Contiguous(Call& call);

 private:
  struct Loop {
    int64_t extent = 1;
    int64_t stride = 0;  // In elements.
  };
  using Loops = absl::InlinedVector<Loop, kMaxRank>;  // From the outermost.
  using Axes = absl::InlinedVector<Loops, kMaxRank>;

  // With `one_each`, an axis has exactly one loop.
  Axes LoopsByAxis(Call& call, bool one_each);
  void SetAxes(const Axes& axes);

  ElementType type_;
  std::byte* data_;
  Shape shape_;
  Loops loops_;  // As few as will do.
};

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_REARRANGED_H_
