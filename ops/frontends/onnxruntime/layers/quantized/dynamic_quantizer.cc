#include "kiln/ops/frontends/onnxruntime/layers/quantized/dynamic_quantizer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <mutex>

namespace kiln::ort {
namespace {

struct Extremes {
  void Include(float value) {
    least = std::min(least, value);
    most = std::max(most, value);
  }

  float least = 0;
  float most = 0;
};

Extremes ExtremesOf(const float* values, int64_t count) {
  using Quad [[gnu::vector_size(16)]] = float;
  std::array<Quad, 4> least = {};
  std::array<Quad, 4> most = {};
  int64_t done = 0;
  for (; done + 16 <= count; done += 16) {
    for (int i = 0; i < 4; ++i) {
      Quad quad;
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

void Encode(const float* __restrict values, int64_t count, Coding coding,
            uint8_t* __restrict codes) {
  // The sum has the rounded quotient in its low bits.
  constexpr float kRounder = 0x1.8p23F;
  const int32_t offset = std::bit_cast<int32_t>(kRounder) - coding.zero_point;
  for (int64_t i = 0; i < count; ++i) {
    const auto code =
        static_cast<int16_t>(std::bit_cast<uint32_t>(values[i] / coding.scale + kRounder) - offset);
    codes[i] = static_cast<uint8_t>(std::clamp<int16_t>(code, 0, 255));
  }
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
    Encode(values.as<float>() + range.begin, range.size(), coding,
           codes.as<uint8_t>() + range.begin);
  });
  return coding;
}

}  // namespace kiln::ort
