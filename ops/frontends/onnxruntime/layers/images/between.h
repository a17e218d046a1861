#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_IMAGES_BETWEEN_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_IMAGES_BETWEEN_H_

// The layers that lie between convolutions. ONNX Runtime runs their nodes well enough, but would
// need the images channels first.

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "kiln/ops/frontends/onnxruntime/layer.h"
#include "kiln/ops/frontends/onnxruntime/layers/images/copying.h"
#include "kiln/ops/frontends/onnxruntime/layers/images/resampling.h"

namespace kiln::ort {

// For a node that Matchers() have left free. Null if it has nothing to do with images.
Matcher MatcherBetweenConvolutions(const Search& search, const Node& node);
// Among those below, for a node that reads an image.
Matcher MatcherOfImageOp(std::string_view op);

Layer MatchPool(const Search& search, const Node& node);
Layer MatchReduction(const Search& search, const Node& node);
Layer MatchResize(const Search& search, const Node& node);
Layer MatchPad(const Search& search, const Node& node);
Layer MatchConcat(const Search& search, const Node& node);
Layer MatchSplit(const Search& search, const Node& node);
Layer MatchSlice(const Search& search, const Node& node);
Layer MatchImageTranspose(const Search& search, const Node& node);
Layer MatchDepthToSpace(const Search& search, const Node& node);
Layer MatchIndifferent(const Search& search, const Node& node);
Layer MatchElementwise(const Search& search, const Node& node);

// Gives the taps of a pooling node's windows, for each image.
using Pooling = std::function<Resampling(const Array& x)>;
Pooling ReadPooling(const Node& node, Combination combination);

// Allocates the output of a Concat of the call's first inputs, and tells where each belongs in it.
void PlaceConcatenated(Call& call, int64_t count, int64_t given_axis,
                       absl::FunctionRef<void(int input, const ImageCopy&)> place);

// A layer of one node, which has that node's first input and all its outputs.
Layer LayerOfOneNode(const Node& node, Images images = Images::kBetween);

inline constexpr int64_t kGreatestArgument = int64_t{1} << 52;

// Numbers that a node has as an attribute in old operator sets, and as an optional input since.
class ListArgument {
 public:
  ListArgument(Layer& layer, size_t input, const char* attribute = "");

  // Empty if they are left out.
  std::vector<double> Numbers(const Call& call) const;
  // They are clamped to kGreatestArgument of either sign, so that they can be added.
  Shape Integers(const Call& call) const;

 private:
  std::optional<int> input_;
  std::vector<double> attribute_;
};

// A negative axis counts from the last. Throws if there is no such axis.
int CheckedAxis(int64_t axis, int rank);
// The same for a list, where an empty one stands for the first `count` axes.
Shape CheckedAxes(Shape axes, int rank, size_t count);

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_IMAGES_BETWEEN_H_
