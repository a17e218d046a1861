#include "kiln/ops/frontends/onnxruntime/layers/quantized/coding.h"

#include <algorithm>
#include <cmath>

namespace kiln::ort {

float Coding::ValueOf(std::byte code) const {
  const int bits = std::to_integer<int>(code);
  return static_cast<float>((bits > highest() ? bits - 256 : bits) - zero_point) * scale;
}

std::byte Coding::CodeOf(float steps) const {
  const double code = std::nearbyint(steps) + static_cast<double>(zero_point);
  return static_cast<std::byte>(static_cast<int>(std::fmax(lowest(), std::fmin(code, highest()))));
}

Coded Coded::Input(const Node& node, size_t first) {
  return {&node.input(first), node.optional_input(first + 1), node.optional_input(first + 2)};
}

Coded Coded::Output(const Node& node, size_t first) {
  return {&node.output(), node.optional_input(first), node.optional_input(first + 1)};
}

std::optional<Coding> Coded::coding() const {
  if (!IsBytes(*codes) || (scale != nullptr && scale->type != kFloat)) return std::nullopt;
  const std::optional<double> step = scale != nullptr ? scale->scalar() : 1;
  const std::optional<double> zero = zero_point != nullptr ? zero_point->scalar() : 0;
  if (!step || !zero || *step < 0 || !std::isnormal(static_cast<float>(*step))) return std::nullopt;
  return Coding{codes->type, static_cast<float>(*step), static_cast<int>(*zero)};
}

Coding Coded::RequireCoding() const {
  if (const std::optional<Coding> found = coding()) return *found;
  throw std::runtime_error("its activations are not bytes with one constant scale of f32");
}

const Node* DequantizerOf(const Search& search, const Value& value) {
  const Node* node = search.ExclusiveProducer(value, "DequantizeLinear");
  return node != nullptr && value.type == kFloat && node->Int("block_size") == 0 ? node : nullptr;
}

const Node* QuantizerOf(const Search& search, const Value& value) {
  const Node* node = search.SoleConsumer(value, "QuantizeLinear");
  if (node == nullptr || value.type != kFloat || node->Int("block_size") != 0) return nullptr;
  const int64_t precision = node->Int("precision");
  return (precision == 0 || precision == kFloat) && Coded::Output(*node, 1).coding() ? node
                                                                                     : nullptr;
}

std::vector<double> ChannelValues(const Value* value, int64_t channels, double otherwise) {
  if (value == nullptr) return {otherwise};
  std::vector<double> values = value->constant().Numbers();
  Require(values.size() == 1 ||
              (channels > 0 && std::ssize(values) == channels && value->extent(-1) == channels),
          "a scale, a zero point or a bias varies by more than the channel");
  if (std::ranges::count(values, values[0]) == std::ssize(values)) values.resize(1);
  return values;
}

}  // namespace kiln::ort
