#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_FUSION_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_FUSION_H_

#include <deque>
#include <optional>
#include <string_view>
#include <vector>

#include "kiln/kiln.h"
#include "kiln/ops/frontends/onnxruntime/layer.h"
#include "kiln/ops/frontends/onnxruntime/layers/fused_output.h"

namespace kiln::ort {

// Turns the elementwise nodes that follow a product or a convolution into its epilogue: biases,
// scales, residuals, gates and activations.
class Fusion {
 public:
  // The layer's first output is the result so far, which has this many channels. Both the layer and
  // this object must live until a plan has copied the epilogue.
  Fusion(const Search& search, Layer& layer, ResultKind kind, int64_t channels);

  // For the steps that the layer's own nodes call for. They come before Extend.
  Epilogue& epilogue() { return epilogue_; }
  // A number or a vector if the value is a constant that varies only by channel, and else a slot
  // that each run fills. It broadcasts against the result as in NumPy.
  Operand OperandFor(const Value& value);
  // A slot that the kernel fills itself. These come before any of OperandFor's.
  Operand OwnSlot() { return PerCall{own_slots_++}; }
  // One f32, or one for each channel.
  Operand PerChannel(const std::vector<double>& values);
  // The activation that one of Microsoft's fused operators names, with its alpha and beta.
  void AddNamedActivation(std::string_view name, float alpha, float beta);

  // Moves as many of the following nodes into the layer as it can, and its output past them. The
  // first may be named, and then need not be the only one that reads the result.
  void Extend(const Node* first = nullptr);
  // The same for one node, or one activation that is spelt out. It gives the most steps that this
  // has added to the epilogue, or zero if there is nothing to take.
  int ExtendOnce(const Node* first = nullptr);
  static constexpr int kMostStepsOfNode = 4;

  // Whether the operand leaves the result's shape as it is, as far as the model says.
  bool CanMeet(const Value& operand) const;

  const FusedOutput& output() const { return output_; }
  int64_t channels() const { return channels_; }
  // Whether the epilogue has a value of its own for each channel.
  bool HasVectors() const { return !vectors_.empty(); }

 private:
  const Value& result() const { return *layer_.outputs[0]; }
  bool VariesOnlyByChannel(const Value& value) const;
  bool AddArithmetic(const Node& node);
  bool AddActivation(const Node& node);
  bool AddBatchNormalization(const Node& node);
  bool AddReshape(const Node& node);

  const Search& search_;
  Layer& layer_;
  int64_t channels_;
  Epilogue epilogue_;
  FusedOutput output_;
  int own_slots_ = 0;
  std::deque<std::vector<float>> vectors_;
};

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_FUSION_H_
