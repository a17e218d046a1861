#include "kiln/core/portable/softmax.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "kiln/core/portable/epilogue.h"
#include "kiln/core/portable/target.h"

namespace kiln {
namespace {

void RaiseMaxima(const SoftmaxArgs* args) {
  RunVectorized([&](auto /*target*/) {
    for (int64_t row = 0; row < args->rows; ++row) {
      Columns<float> maxima = args->states[row].maxima;
      for (int first = 0; first < kBlockKeys; first += kPanelWidth) {
        for (int j = 0; j < kPanelWidth; ++j)
          maxima[j] = std::max(maxima[j], args->scores[row * kBlockKeys + first + j]);
      }
      args->states[row].maxima = maxima;
    }
  });
}

void MakeWeights(const SoftmaxArgs* args) {
  LaneSlots slots = {};
  const auto slot = [&](LaneSlot name) { return slots[static_cast<size_t>(name)].data(); };
  for (int64_t row = 0; row < args->rows; ++row) {
    SoftmaxRow& state = args->states[row];
    std::memcpy(slot(LaneSlot::kX), args->scores + row * kBlockKeys, kBlockKeys * sizeof(float));
    std::fill_n(slot(LaneSlot::kP), kBlockKeys, std::bit_cast<uint32_t>(state.maxima[0]));
    Interpret(SoftmaxWeightProgram(), slots, kBlockKeys);
    std::memcpy(args->weights + row * kBlockKeys, slot(LaneSlot::kX), kBlockKeys * sizeof(float));
    const auto add = [&](Columns<int32_t>& sums, LaneSlot rounded, float rounder) {
      for (int key = 0; key < kBlockKeys; ++key) {
        int32_t& sum = sums[key % kPanelWidth];
        sum = static_cast<int32_t>(sum + slot(rounded)[key] - std::bit_cast<uint32_t>(rounder));
      }
    };
    add(state.high, LaneSlot::kT0, kHighRounder);
    add(state.low, LaneSlot::kT1, kLowRounder);
  }
}

}  // namespace

SoftmaxFunction PortableSoftmax(SoftmaxKey key) {
  return key.stage == SoftmaxKey::Stage::kMaxima ? RaiseMaxima : MakeWeights;
}

}  // namespace kiln
