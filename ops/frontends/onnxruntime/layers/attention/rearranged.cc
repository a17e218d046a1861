#include "kiln/ops/frontends/onnxruntime/layers/attention/rearranged.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "kiln/ops/frontends/onnxruntime/errors.h"

namespace kiln::ort {

Rearranged::Rearranged(const Array& array)
    : type_(array.type), data_(array.data), shape_(array.shape) {
  if (array.size() > 1) loops_.push_back({array.size(), 1});
}

int Rearranged::Axis(int64_t axis) const {
  if (axis >= -rank() && axis < rank()) return static_cast<int>(axis < 0 ? axis + rank() : axis);
  throw std::runtime_error(absl::StrCat(ShapeText(shape_), " has no axis ", axis));
}

void Rearranged::Reshape(const Shape& shape) {
  if (ElementsIn(shape) != ElementsIn(shape_)) {
    throw std::runtime_error(
        absl::StrCat("cannot reshape ", ShapeText(shape_), " to ", ShapeText(shape)));
  }
  shape_ = shape;
}

void Rearranged::Permute(Call& call, absl::Span<const int64_t> axes) {
  if (!std::ranges::is_permutation(axes, std::views::iota(int64_t{0}, int64_t{rank()}))) {
    throw std::runtime_error(
        absl::StrCat("cannot transpose ", ShapeText(shape_), " by ", ShapeText(axes)));
  }
  const Axes old = LoopsByAxis(call, /*one_each=*/false);
  Axes permuted;
  for (const int64_t axis : axes) permuted.push_back(old[axis]);
  SetAxes(permuted);
}

void Rearranged::Expand(Call& call, const Shape& shape) {
  const Shape whole = Broadcast(shape_, shape);
  shape_ = Padded(shape_, static_cast<int>(whole.size()));
  if (shape_ == whole) return;
  Require(std::ranges::min(whole) >= 0, "cannot expand to a negative extent");
  Axes axes = LoopsByAxis(call, /*one_each=*/false);
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape_[axis] == 1) axes[axis] = {{whole[axis], 0}};
  }
  SetAxes(axes);
}

void Rearranged::Slice(Call& call, int axis, Range range) {
  Require(range.begin >= 0 && range.begin <= range.end && range.end <= shape_[axis],
          "an index is out of range");
  Axes axes = LoopsByAxis(call, /*one_each=*/true);
  Loop& loop = axes[axis][0];
  loop.extent = range.size();
  data_ += Array{type_, {range.begin * loop.stride}}.bytes();
  SetAxes(axes);
}

Shape Rearranged::Seams() const {
  Shape seams;
  int64_t size = 1;
  for (const Loop& loop : std::views::reverse(loops_)) seams.push_back(size *= loop.extent);
  return seams;
}

MutableView Rearranged::View(Call& call) {
  Require(rank() <= kMaxRank, "a tensor has too many axes");
  const Axes axes = LoopsByAxis(call, /*one_each=*/true);
  Layout layout = {.dtype = DTypeFor(type_), .rank = rank()};
  for (int axis = 0; axis < rank(); ++axis) {
    layout.extents[axis] = axes[axis][0].extent;
    layout.strides[axis] = axes[axis][0].stride;
  }
  return {data_, layout};
}

Array Rearranged::Contiguous(Call& call) {
  if (loops_.empty() || (loops_.size() == 1 && loops_[0].stride == 1))
    return {type_, shape_, data_};
  const Array copy = call.Temporary(type_, shape_);
  const int64_t element_bytes = copy.bytes() / copy.size();
  const Loop inner = loops_.back();
  const int64_t run = inner.stride == 1 ? inner.extent : 1;
  call.ForRanges(copy.size() / inner.extent, 2 * copy.bytes() * kWorkPerByte, [&](Range rows) {
    std::byte* to = copy.data + rows.begin * inner.extent * element_bytes;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      int64_t first = 0;
      for (int64_t i = std::ssize(loops_) - 2, rest = row; i >= 0; rest /= loops_[i--].extent)
        first += rest % loops_[i].extent * loops_[i].stride;
      for (int64_t i = 0; i < inner.extent; i += run) {
        to = std::copy_n(data_ + (first + i * inner.stride) * element_bytes, run * element_bytes,
                         to);
      }
    }
  });
  *this = Rearranged(copy);
  return copy;
}

Rearranged::Axes Rearranged::LoopsByAxis(Call& call, bool one_each) {
  Axes axes(rank());
  Loops rest = loops_;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    Loops& loops = axes[axis];
    int64_t missing = shape_[axis];
    while (missing > 1 && !rest.empty()) {
      const Loop loop = rest.back();
      const int64_t taken = std::min(missing, loop.extent);
      if (std::max(missing, loop.extent) % taken != 0 || (one_each && !loops.empty())) {
        Contiguous(call);
        return LoopsByAxis(call, one_each);
      }
      loops.insert(loops.begin(), {taken, loop.stride});
      missing /= taken;
      rest.back() = {loop.extent / taken, loop.stride * taken};
      if (taken == loop.extent) rest.pop_back();
    }
    // The axis has one element, or the array has none.
    if (loops.empty()) loops.push_back({shape_[axis], 0});
  }
  return axes;
}

void Rearranged::SetAxes(const Axes& axes) {
  shape_.assign(axes.size(), 1);
  loops_.clear();
  for (int axis = 0; axis < rank(); ++axis) {
    for (const Loop& loop : axes[axis]) {
      shape_[axis] *= loop.extent;
      if (!loops_.empty() && loops_.back().stride == loop.extent * loop.stride)
        loops_.back() = {loops_.back().extent * loop.extent, loop.stride};
      else if (loop.extent > 1)
        loops_.push_back(loop);
    }
  }
  if (ElementsIn(shape_) == 0) loops_.clear();
}

}  // namespace kiln::ort
