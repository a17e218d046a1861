#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_QUANTIZED_CODING_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_QUANTIZED_CODING_H_

// A quantised tensor holds codes, each of which stands for (code - zero point) * scale. A QLinear
// operator has the three as neighbouring inputs. In a QDQ model, the operator is one of floats,
// between DequantizeLinear and QuantizeLinear nodes that have them.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "kiln/ops/frontends/onnxruntime/layer.h"

namespace kiln::ort {

// Of 8-bit codes that share one scale and one zero point.
struct Coding {
  int lowest() const { return type == kInt8 ? -128 : 0; }
  int highest() const { return lowest() + 255; }
  float ValueOf(std::byte code) const;
  // For a value that has been divided by the scale.
  std::byte CodeOf(float steps) const;
  friend bool operator==(const Coding&, const Coding&) = default;

  ElementType type;
  float scale;
  int zero_point;
};

struct Coded {
  // The inputs of `node` from `first` on.
  static Coded Input(const Node& node, size_t first);
  // Its output, whose scale and zero point are its inputs from `first` on.
  static Coded Output(const Node& node, size_t first);

  // Nothing unless the codes are bytes, and the other two are single constants.
  std::optional<Coding> coding() const;
  // The same, but it throws.
  Coding RequireCoding() const;

  const Value* codes = nullptr;
  const Value* scale = nullptr;       // Null for one.
  const Value* zero_point = nullptr;  // Null for zero.
};

inline bool IsBytes(const Value& value) { return value.type == kUint8 || value.type == kInt8; }

// The free node that makes these f32 values from codes, for one use, if it has no blocks.
const Node* DequantizerOf(const Search& search, const Value& value);
// The free node that alone reads them, and gives codes with a Coding.
const Node* QuantizerOf(const Search& search, const Value& value);

// A constant's one value or, if they differ, its value for each channel. Null gives `otherwise`.
std::vector<double> ChannelValues(const Value* value, int64_t channels, double otherwise);

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_QUANTIZED_CODING_H_
