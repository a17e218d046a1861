#ifndef KILN_CORE_KERNEL_SOFTMAX_ABI_H_
#define KILN_CORE_KERNEL_SOFTMAX_ABI_H_

// The contract of the two kernels that turn attention's scores into weights, a block of keys at a
// time. Neither result depends on the order of the keys, or on which lane a key falls in: a maximum
// has no order, and the weights are summed as integers.

#include <array>
#include <cstdint>
#include <string>

#include "kiln/core/format/quant_formats.h"

namespace kiln {

inline constexpr int kBlockKeys = 64;

// A weight in [0, 1] is summed as high * 2^-20 + low * 2^-42. Adding one of these to a small float
// rounds it to that unit, and leaves the count in the low bits.
inline constexpr float kHighRounder = 0x1.8p3F;
inline constexpr float kLowRounder = 0x1.8p-19F;
// The sums of this many blocks fit their 32-bit lanes.
inline constexpr int kMostBlocksSummed = 32;

// What one query has gathered so far. A kernel uses as many of the lanes as its vectors have.
struct SoftmaxRow {
  std::array<float, kPanelWidth> maxima;
  std::array<int32_t, kPanelWidth> high;
  std::array<int32_t, kPanelWidth> low;
};

struct SoftmaxKey {
  enum class Stage : uint8_t {
    kMaxima,   // Raises `maxima` to the scores. A NaN may or may not be kept.
    kWeights,  // weight = exp(score - maxima[0]), which is added to `high` and `low`.
  };

  Stage stage;
  // The rest of each row is masked, so its weights may be left unwritten.
  uint8_t keys = kBlockKeys;

  std::string ToString() const {
    if (stage == Stage::kMaxima) return "row maxima";
    return "softmax weights of " + std::to_string(keys) + " keys";
  }
};

struct SoftmaxArgs {
  const float* scores;  // kBlockKeys for each row.
  float* weights;       // Likewise.
  SoftmaxRow* states;
  int64_t rows;  // At least one.
};

using SoftmaxFunction = void (*)(const SoftmaxArgs*);

}  // namespace kiln

#endif  // KILN_CORE_KERNEL_SOFTMAX_ABI_H_
