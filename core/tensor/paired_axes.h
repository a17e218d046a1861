#ifndef KILN_CORE_TENSOR_PAIRED_AXES_H_
#define KILN_CORE_TENSOR_PAIRED_AXES_H_

#include <array>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "kiln/core/tensor/layout.h"

namespace kiln {

// One axis of two tensors of the same shape that are walked in step.
struct PairedAxis {
  int64_t extent = 1;
  int64_t a_stride = 0;
  int64_t b_stride = 0;
};

// Outermost first.
using PairedAxes = absl::InlinedVector<PairedAxis, kMaxRank>;

inline PairedAxes PairAxes(const Layout& a, const Layout& b) {
  PairedAxes axes;
  for (int axis = 0; axis < a.rank; ++axis) {
    axes.push_back({a.extents[axis], a.strides[axis], b.strides[axis]});
  }
  return axes;
}

// The same walk with fewer axes: none of extent 1, and neighbours fused where, in both tensors,
// one step of the outer is a whole pass of the inner.
inline PairedAxes Merged(absl::Span<const PairedAxis> axes) {
  PairedAxes merged;
  for (PairedAxis axis : axes) {
    if (axis.extent == 1) continue;
    if (!merged.empty() && merged.back().a_stride == axis.a_stride * axis.extent &&
        merged.back().b_stride == axis.b_stride * axis.extent) {
      axis.extent *= merged.back().extent;
      merged.pop_back();
    }
    merged.push_back(axis);
  }
  return merged;
}

// Removes and returns the innermost axis, or one of extent 1 if there is none.
inline PairedAxis TakeInnermost(PairedAxes& axes) {
  if (axes.empty()) return {};
  const PairedAxis innermost = axes.back();
  axes.pop_back();
  return innermost;
}

// Calls visit(a_offset, b_offset) for each index, in row-major order. With no axes, that is once.
template <typename Visit>
void ForEachOffset(absl::Span<const PairedAxis> axes, Visit visit) {
  int64_t count = 1;
  for (const PairedAxis& axis : axes) count *= axis.extent;
  std::array<int64_t, kMaxRank> index{};
  for (int64_t a = 0, b = 0; count > 0; --count) {
    visit(a, b);
    for (size_t i = axes.size(); i-- > 0;) {
      a += axes[i].a_stride;
      b += axes[i].b_stride;
      if (++index[i] < axes[i].extent) break;
      index[i] = 0;
      a -= axes[i].extent * axes[i].a_stride;
      b -= axes[i].extent * axes[i].b_stride;
    }
  }
}

}  // namespace kiln

#endif  // KILN_CORE_TENSOR_PAIRED_AXES_H_
