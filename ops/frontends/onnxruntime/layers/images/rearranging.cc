// The nodes that only move an image's elements: Concat, Split, Slice, DepthToSpace and Transpose.

#include <algorithm>
#include <numeric>

#include "kiln/ops/frontends/onnxruntime/layers/images/between.h"
#include "kiln/ops/frontends/onnxruntime/layers/images/copying.h"

namespace kiln::ort {
namespace {

using ImageCopies = absl::InlinedVector<ImageCopy, 4>;

void WriteCopy(Call& call, const TensorView& from) {
  const absl::Span<const int64_t> shape = from.layout().shape();
  CopyImages(call, {{from, call.Output(0, {shape.begin(), shape.end()}).view()}});
}

// The indices that ONNX's Slice walks over, in either direction.
Range RangeOfSlice(int64_t start, int64_t end, int64_t step, int64_t size) {
  // To ONNX Runtime, the greatest i32 or i64 means "to the end" when it walks backwards too.
  if (step < 0 && (end == INT32_MAX || end >= kGreatestArgument)) end = -kGreatestArgument;
  const auto bound = [&](int64_t index, int64_t offset, int64_t least) {
    return std::min(std::max((index < 0 ? index + size : index) + offset, least), size);
  };
  const Range range = step > 0 ? Range{bound(start, 0, 0), bound(end, 0, 0)}
                               : Range{bound(end, 1, 0), bound(start, 1, 1)};
  return range.begin < range.end ? range : Range{0, 0};
}

}  // namespace

void PlaceConcatenated(Call& call, int64_t count, int64_t given_axis,
                       absl::FunctionRef<void(int, const ImageCopy&)> place) {
  absl::InlinedVector<Array, 4> parts;
  for (int index = 0; index < count; ++index) parts.push_back(call.Input(index));
  // An empty part may have any shape.
  Shape shape = std::ranges::max(parts, {}, &Array::size).shape;
  const int axis = CheckedAxis(given_axis, static_cast<int>(shape.size()));
  shape[axis] = 0;
  for (const Array& part : parts) {
    Require(part.shape.size() == shape.size(), "Concat's inputs differ in rank");
    shape[axis] += part.shape[axis];
  }
  const MutableView y = call.Output(0, shape).view();
  Range range = {0, 0};
  for (int index = 0; index < count; ++index) {
    range = {range.end, range.end + parts[index].shape[axis]};
    if (range.empty()) continue;
    const ImageCopy copy = {parts[index].view(), Check(y.Sliced(axis, range))};
    Require(copy.to.layout().shape() == copy.from.layout().shape(),
            "Concat's inputs differ on another axis than its own");
    if (parts[index].size() > 0) place(index, copy);
  }
}

Layer MatchConcat(const Search&, const Node& node) {
  Layer layer = LayerOfOneNode(node);
  for (size_t index = 1; index < node.inputs.size(); ++index) layer.AddInput(node.input(index));
  layer.kernel = [count = std::ssize(layer.inputs), axis = node.Int("axis", 1)](Call& call) {
    ImageCopies copies;
    PlaceConcatenated(call, count, axis,
                      [&](int, const ImageCopy& copy) { copies.push_back(copy); });
    CopyImages(call, copies);
  };
  return layer;
}

Layer MatchSplit(const Search&, const Node& node) {
  Layer layer = LayerOfOneNode(node);
  const ListArgument given_sizes(layer, 1, "split");
  layer.kernel = [given_sizes, count = std::ssize(layer.outputs),
                  given_axis = node.Int("axis")](Call& call) {
    const Array x = call.Input(0);
    const int axis = CheckedAxis(given_axis, x.rank());
    const int64_t extent = x.shape[axis];
    Shape sizes = given_sizes.Integers(call);
    if (sizes.empty()) {
      sizes.assign(count, (extent + count - 1) / count);
      sizes.back() = extent - (count - 1) * sizes.front();
    }
    Require(std::ssize(sizes) == count && std::ranges::min(sizes) >= 0 &&
                std::accumulate(sizes.begin(), sizes.end(), int64_t{0}) == extent,
            "Split's sizes do not fit its input and its outputs");
    ImageCopies copies;
    Range range = {0, 0};
    for (int index = 0; index < count; ++index) {
      range = {range.end, range.end + sizes[index]};
      if (!call.IsRead(index)) continue;
      Shape shape = x.shape;
      shape[axis] = range.size();
      copies.push_back({Check(x.view().Sliced(axis, range)), call.Output(index, shape).view()});
    }
    CopyImages(call, copies);
  };
  return layer;
}

Layer MatchSlice(const Search&, const Node& node) {
  Layer layer = LayerOfOneNode(node);
  const ListArgument given_starts(layer, 1, "starts");
  const ListArgument given_ends(layer, 2, "ends");
  const ListArgument given_axes(layer, 3, "axes");
  const ListArgument given_steps(layer, 4);
  layer.kernel = [=](Call& call) {
    TensorView x = call.Input(0).view();
    const Shape starts = given_starts.Integers(call);
    const Shape ends = given_ends.Integers(call);
    const Shape axes = CheckedAxes(given_axes.Integers(call), x.rank(), starts.size());
    Shape steps = given_steps.Integers(call);
    if (steps.empty()) steps.assign(axes.size(), 1);
    Require(
        starts.size() == axes.size() && ends.size() == axes.size() && steps.size() == axes.size(),
        "Slice needs a start, an end and a step for each axis");
    for (size_t i = 0; i < axes.size(); ++i) {
      const int axis = static_cast<int>(axes[i]);
      x = Check(
          x.Sliced(axis, RangeOfSlice(starts[i], ends[i], steps[i], x.extent(axis)), steps[i]));
    }
    WriteCopy(call, x);
  };
  return layer;
}

Layer MatchDepthToSpace(const Search&, const Node& node) {
  const int64_t block = node.Int("blocksize");
  Require(block > 0 && block < (1 << 16), "its blocksize is out of range");
  Layer layer = LayerOfOneNode(node, Images::kReducing);
  layer.kernel = [block, is_crd = node.Text("mode") == "CRD"](Call& call) {
    const TensorView x = call.Input(0).view();
    Require(x.rank() == 4 && x.extent(1) % (block * block) == 0,
            "DepthToSpace needs an image whose channels fill whole blocks");
    const int64_t channels = x.extent(1) / (block * block);
    const MutableView y =
        call.Output(0, {x.extent(0), channels, x.extent(2) * block, x.extent(3) * block}).view();
    const Shape shape = {x.extent(0), channels, x.extent(2), block, x.extent(3), block};
    const int64_t channel = x.stride(1) * (is_crd ? block * block : 1);
    const int64_t column = x.stride(1) * (is_crd ? 1 : channels);
    const Shape from = {x.stride(0), channel, x.stride(2), block * column, x.stride(3), column};
    const Shape to = {y.stride(0), y.stride(1),         block * y.stride(2),
                      y.stride(2), block * y.stride(3), y.stride(3)};
    CopyImages(call, {{{x.data(), Layout::Strided(x.dtype(), shape, from)},
                       {y.data(), Layout::Strided(y.dtype(), shape, to)}}});
  };
  return layer;
}

// Models that keep channels last themselves transpose around each convolution. Between such a
// tensor and an image that is secretly channels last, that is a plain copy.
Layer MatchImageTranspose(const Search& search, const Node& node) {
  const Shape perm = node.Ints("perm");
  Require(perm.size() >= 3 && perm.size() <= 5, "it does not transpose an image");
  std::vector<int> to_last(perm.size());
  std::iota(to_last.begin(), to_last.end(), 0);
  std::vector<int> to_first = to_last;
  std::ranges::rotate(to_last.begin() + 1, to_last.begin() + 2, to_last.end());
  std::ranges::rotate(to_first.begin() + 1, to_first.end() - 1, to_first.end());
  const bool is_from_image = search.IsImage(&node.input(0));
  const std::vector<int>& axes = is_from_image ? to_last : to_first;
  Require(std::ranges::equal(perm, axes), "it does not move an image's channels");

  Layer layer = LayerOfOneNode(node, is_from_image ? Images::kLeaving : Images::kEntering);
  layer.kernel = [axes](Call& call) {
    WriteCopy(call, Check(call.Input(0).view().Permuted(axes)));
  };
  return layer;
}

}  // namespace kiln::ort
