#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_QUANTIZED_INTEGER_FUSION_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_QUANTIZED_INTEGER_FUSION_H_

// The epilogue of an integer product. Beside what Fusion takes, it takes the nodes that convert
// between sums, floats and codes, and the addition of codes. So this is one layer:
//
//     Conv -> Quantize -> Dequantize -> Add -> Quantize
//                         Dequantize ----^
//
// Where the model has codes in the midst of a layer, the epilogue rounds and clamps as they would,
// but keeps the value in f32.

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "kiln/ops/frontends/onnxruntime/layers/fusion.h"
#include "kiln/ops/frontends/onnxruntime/layers/quantized/coding.h"

namespace kiln::ort {

class IntegerFusion {
 public:
  // The layer's first output starts as the sums. What is said of lifetimes for Fusion holds here
  // too.
  IntegerFusion(const Search& search, Layer& layer, ResultKind kind, int64_t channels)
      : search_(search), layer_(layer), fusion_(search, layer, kind, channels) {}

  // These say what the layer's own nodes do, in this order. Each may be left out.
  void CentreWeights(ElementType type, const std::vector<double>& zero_points);
  void SubtractZeroPoint(const Operand& zero_point);  // From the activations.
  void AddToSums(const std::vector<double>& integers);
  // By a number, or one for each channel. It shares a step with a rounding that follows.
  void Scale(std::vector<double> factors);
  void Multiply(const Operand& factor);
  void Add(const Operand& term);
  void Quantize(const Coding& coding) { state_.coding = coding; }

  // In place of those, where the sums are the codes that `reader` takes by this coding. It gives
  // whether any arithmetic of that node, or of the one after it, has been fused.
  bool StartAt(const Node& reader, const Coding& coding);

  // Moves as many of the following nodes into the layer as it can, and completes the epilogue.
  void Finish();

  Fusion& floats() { return fusion_; }
  const Quantization& quantization() const { return quantization_; }

 private:
  // What the result is, beyond the epilogue's steps so far.
  struct State {
    bool is_float = false;
    std::vector<double> factors = {};   // Empty for none.
    std::optional<Coding> coding = {};  // It follows the factors.
    int steps = 0;
  };

  const Value& result() const { return *layer_.outputs[0]; }
  Operand Integers(const std::vector<double>& values);
  void Pass(const Node& node);
  void ApplyFactors();
  void Decode(const Coding& read_as);
  bool HasRoom(int steps) const;
  bool FuseConversion();
  bool FuseReader(const Node* reader);
  bool FuseFloatStep();
  bool FuseQLinear(const Node& node);
  bool CombineWithCodes(bool multiplies, const Coded& other);

  const Search& search_;
  Layer& layer_;
  Fusion fusion_;
  Quantization quantization_;
  State state_;
  std::deque<std::vector<int32_t>> vectors_;
};

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_QUANTIZED_INTEGER_FUSION_H_
