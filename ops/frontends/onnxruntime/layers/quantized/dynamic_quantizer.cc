#include "kiln/ops/frontends/onnxruntime/layers/quantized/dynamic_quantizer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <mutex>

namespace kiln::ort {
namespace {

using FloatQuad [[gnu::vector_size(16)]] = float;

struct Extremes {
  void Include(float value) {
    least = std::min(least, value);
    most = std::max(most, value);
  }

  float least = 0;
  float most = 0;
};

Extremes ExtremesOf(const float* values, int64_t count) {
  std::array<FloatQuad, 4> least = {};
  std::array<FloatQuad, 4> most = {};
  int64_t done = 0;
  for (; done + 16 <= count; done += 16) {
    for (int i = 0; i < 4; ++i) {
      FloatQuad quad;
      std::memcpy(&quad, values + done + 4 * i, sizeof(quad));
      least[i] = least[i] < quad ? least[i] : quad;
      most[i] = most[i] > quad ? most[i] : quad;
    }
  }
  Extremes extremes;
  for (int i = 0; i < 16; ++i) {
    extremes.Include(least[i / 4][i % 4]);
    extremes.Include(most[i / 4][i % 4]);
  }
  for (; done < count; ++done) extremes.Include(values[done]);
  return extremes;
}

void Encode(const float* values, int64_t count, const Coding& coding, std::byte* codes) {
  using Halves [[gnu::vector_size(16)]] = int16_t;
  using Bytes [[gnu::vector_size(16)]] = uint8_t;
  // Adding it to a small quotient leaves the nearest integer in the low 16 bits.
  constexpr float kRounder = 0x1.8p23F;
  const float scale = coding.scale;
  const auto zero_point = static_cast<int16_t>(coding.zero_point);
  const auto round_four = [&](int64_t first) {
    FloatQuad quad;
    std::memcpy(&quad, values + first, sizeof(quad));
    return std::bit_cast<Halves>(quad / scale + kRounder);
  };
  const auto encode_eight = [&](int64_t first) {
    Halves eight = zero_point + __builtin_shufflevector(round_four(first), round_four(first + 4), 0,
                                                        2, 4, 6, 8, 10, 12, 14);
    eight = eight < 0 ? 0 : eight;
    return std::bit_cast<Bytes>(eight > 255 ? 255 : eight);
  };
  int64_t done = 0;
  for (; done + 16 <= count; done += 16) {
    const Bytes bytes = __builtin_shufflevector(encode_eight(done), encode_eight(done + 8), 0, 2, 4,
                                                6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    std::memcpy(codes + done, &bytes, sizeof(bytes));
  }
  for (; done < count; ++done) codes[done] = coding.CodeOf(values[done] / scale);
}

}  // namespace

Coding QuantizeDynamically(Call& call, const Array& values, const Array& codes) {
  const int64_t work = kWorkPerByte * values.bytes();
  std::mutex mutex;
  Extremes all;
  call.ForRanges(values.size(), work, [&](Range range) {
    const Extremes part = ExtremesOf(values.as<float>() + range.begin, range.size());
    const std::scoped_lock lock(mutex);
    all.Include(part.least);
    all.Include(part.most);
  });
  const float scale = all.most == all.least ? 1 : (all.most - all.least) / 255;
  const float zero_point = std::nearbyint(std::fmin(-all.least / scale, 255.0F));
  const Coding coding = {kUint8, scale, static_cast<int>(zero_point)};
  call.ForRanges(values.size(), work, [&](Range range) {
    Encode(values.as<float>() + range.begin, range.size(), coding, codes.data + range.begin);
  });
  return coding;
}

}  // namespace kiln::ort
