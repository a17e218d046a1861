#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ACTIVATION_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ACTIVATION_H_

#include <optional>
#include <vector>

#include "kiln/kiln.h"
#include "kiln/ops/frontends/onnxruntime/layer.h"

namespace kiln::ort {

struct ClipBounds {
  double low;
  double high;
};

// Unless they are not constant.
std::optional<ClipBounds> BoundsOfClip(const Node& node);

struct SpeltActivation {
  Epilogue& (Epilogue::*append)();
  std::vector<const Node*> nodes;
  const Value* output;
};

// Finds an activation that is spelt out in several nodes, of which only those read `x`.
//
// Exporters spell GELU in a dozen ways. So this matches no pattern: it evaluates the nodes on a
// range of numbers, and compares the results with those of each activation that Kiln has.
std::optional<SpeltActivation> FindActivation(const Search& search, const Value& x);

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ACTIVATION_H_
