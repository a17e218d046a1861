#include "kiln/bench/harness/layer_weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kiln/bench/harness/memory.h"
#include "kiln/bench/harness/random_values.h"
#include "kiln/core/tensor/element.h"

namespace kiln::bench {
namespace {

float LargestMagnitude(absl::Span<const float> values) {
  return std::abs(std::ranges::max(values, {}, [](float value) { return std::abs(value); }));
}

// Repeats what belongs to `period` columns until it belongs to `n`.
template <typename T>
void Repeat(std::vector<T>& items, int64_t period, int64_t n) {
  const size_t size = items.size();
  items.resize(size / period * n);
  for (size_t at = size; at < items.size(); at += size) {
    std::copy_n(items.begin(), std::min(size, items.size() - at), &items[at]);
  }
}

}  // namespace

Encoder PlainEncoder(DType dtype) {
  return [dtype](absl::Span<float> values, int64_t k) {
    EncodedColumns encoded = {std::vector<std::byte>(values.size() * BytesOf(dtype))};
    for (int64_t start = 0; start < std::ssize(values); start += k) {
      const float scale = 127 / LargestMagnitude(values.subspan(start, k));
      for (int64_t i = start; i < start + k; ++i) {
        const double offset = IsSigned(dtype) ? 0 : 128;
        WriteElement(encoded.codes.data(), dtype, i,
                     IsFloat(dtype) ? values[i] : std::round(values[i] * scale) + offset);
        values[i] = static_cast<float>(ReadElement(encoded.codes.data(), dtype, i));
      }
    }
    return encoded;
  };
}

Encoder UniformInt8Encoder() {
  return [](absl::Span<float> values, int64_t /*k*/) {
    EncodedColumns encoded = {std::vector<std::byte>(values.size())};
    FillWithRandomBytes(absl::MakeSpan(encoded.codes), 2);
    std::ranges::transform(encoded.codes, values.begin(), std::to_integer<int8_t>);
    return encoded;
  };
}

Encoder NBitsEncoder(int bits) {
  return [bits](absl::Span<float> values, int64_t k) {
    const float zero = static_cast<float>(1 << (bits - 1));
    EncodedColumns encoded;
    for (int64_t column = 0; column < std::ssize(values); column += k) {
      for (int64_t start = 0; start < k; start += kNBitsBlock) {
        const absl::Span<float> block = values.subspan(column, k).subspan(start, kNBitsBlock);
        const float scale = encoded.scales.emplace_back(LargestMagnitude(block) / (zero - 1));
        const size_t first_byte = encoded.codes.size();
        encoded.codes.resize(first_byte + kNBitsBlock * bits / 8);
        for (size_t i = 0; i < block.size(); ++i) {
          const float steps = std::round(block[i] / scale);
          encoded.codes[first_byte + i * bits / 8] |=
              static_cast<std::byte>(static_cast<int>(steps + zero) << i * bits % 8);
          block[i] = steps * scale;
        }
      }
    }
    return encoded;
  };
}

absl::StatusOr<std::shared_ptr<LayerWeights>> LayerWeights::Make(const ProductType& type, int64_t n,
                                                                 int64_t k, bool cold,
                                                                 const Encoder& encode) {
  auto weights = std::make_shared<LayerWeights>();
  weights->type = type;
  weights->n = n;
  weights->k = k;
  weights->cold = cold;
  const int64_t period = weights->period();
  // Of such a size that the outputs are near 1, where activation functions bend.
  std::vector<float> columns = NormalFloats(period * k, 2, 1 / std::sqrt(static_cast<float>(k)));
  KILN_ASSIGN_OR_RETURN(weights->source, encode(absl::MakeSpan(columns), k));
  Repeat(weights->source.codes, period, n);
  Repeat(weights->source.scales, period, n);
  if (cold) weights->copies = ColdCopies(weights->bytes());
  weights->values.resize(columns.size());
  for (int64_t col = 0; col < period; ++col) {
    double squares = 0;
    for (int64_t depth = 0; depth < k; ++depth) {
      const double value = weights->values[depth * period + col] = columns[col * k + depth];
      squares += value * value;
    }
    weights->norms.push_back(std::sqrt(squares));
  }
  return weights;
}

}  // namespace kiln::bench
