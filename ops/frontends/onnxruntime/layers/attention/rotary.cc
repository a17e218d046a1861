#include "kiln/ops/frontends/onnxruntime/layers/attention/rotary.h"

#include <algorithm>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "kiln/ops/frontends/onnxruntime/layers/attention/heads.h"

namespace kiln::ort {
namespace {

// Pair i is elements i * kStep of each input. Loops of a fixed length become vectors.
template <int kStep, typename T>
void TurnPairs(const T* __restrict x, const T* __restrict y, const T* __restrict cosines,
               const T* __restrict sines, int64_t pairs, T* __restrict new_x, T* __restrict new_y) {
  const auto turn = [=](int64_t i) {
    const int64_t at = i * kStep;
    if constexpr (std::is_same_v<T, float>) {
      new_x[at] = x[at] * cosines[i] - y[at] * sines[i];
      new_y[at] = y[at] * cosines[i] + x[at] * sines[i];
    } else {
      const float cosine = ToFloat(cosines[i]);
      const float sine = ToFloat(sines[i]);
      new_x[at] = ToFloat16(ToFloat(x[at]) * cosine - ToFloat(y[at]) * sine);
      new_y[at] = ToFloat16(ToFloat(y[at]) * cosine + ToFloat(x[at]) * sine);
    }
  };
  constexpr int kRun = 8;
  int64_t pair = 0;
  for (; pair + kRun <= pairs; pair += kRun) {
    for (int i = 0; i < kRun; ++i) turn(pair + i);
  }
  for (; pair < pairs; ++pair) turn(pair);
}

template <typename T>
void TurnToken(const Rotary& rotary, int64_t position, const T* from, int64_t depth, T* to) {
  const int64_t pairs = rotary.cosines.shape[1];
  const T* const cosines = rotary.cosines.as<T>() + position * pairs;
  const T* const sines = rotary.sines.as<T>() + position * pairs;
  if (rotary.is_interleaved)
    TurnPairs<2>(from, from + 1, cosines, sines, pairs, to, to + 1);
  else
    TurnPairs<1>(from, from + pairs, cosines, sines, pairs, to, to + pairs);
  std::copy(from + 2 * pairs, from + depth, to + 2 * pairs);
}

}  // namespace

void Rotary::Apply(Call& call, const TensorView& from, const MutableView& to,
                   absl::FunctionRef<int64_t(int64_t)> first_token) const {
  Require(cosines.rank() == 2 && sines.rank() == 2 && sines.shape[1] == cosines.shape[1] &&
              2 * cosines.shape[1] <= from.cols(),
          "cos_cache and sin_cache must both be [positions, at most half a head]");
  const int64_t positions = std::min(cosines.shape[0], sines.shape[0]);
  const int64_t bytes = 2 * ElementsIn(from.layout().shape()) * BytesOf(from.dtype());
  ForEachHead(call, from, bytes, [&](int64_t entry, int64_t head) {
    const int64_t first = first_token(entry);
    for (int64_t token = 0; token < from.rows(); ++token) {
      const int64_t at = position(entry, token);
      if (at < 0 || at >= positions) {
        throw std::runtime_error(
            absl::StrCat("a token has position ", at, ", but the rotary caches hold ", positions));
      }
      const auto turn = [&]<typename T>(T /*type*/) {
        TurnToken(*this, at, TokenOf<T>(from, entry, head, token), from.cols(),
                  TokenOf<T>(to, entry, head, first + token));
      };
      cosines.type == kFloat ? turn(0.0F) : turn(Float16());
    }
  });
}

}  // namespace kiln::ort
