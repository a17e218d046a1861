#include "kiln/ops/frontends/onnxruntime/layers/attention/rotary.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kiln/ops/frontends/onnxruntime/layers/attention/heads.h"

namespace kiln::ort {
namespace {

float Widened(float value) { return value; }
float Widened(Float16 value) { return ToFloat(value); }
void StoreTurned(float value, float& to) { to = value; }
void StoreTurned(float value, Float16& to) { to = ToFloat16(value); }

// Pair i is elements i * kStep of each input. Loops of a fixed length become vectors.
template <int kStep, typename T, typename Result>
void TurnPairs(const T* __restrict x, const T* __restrict y, const T* __restrict cosines,
               const T* __restrict sines, int64_t pairs, Result* __restrict new_x,
               Result* __restrict new_y) {
  const auto turn = [=](int64_t i) __attribute__((always_inline)) {
    const int64_t at = i * kStep;
    const float cosine = Widened(cosines[i]);
    const float sine = Widened(sines[i]);
    const float first = Widened(x[at]);
    const float second = Widened(y[at]);
    StoreTurned(first * cosine - second * sine, new_x[at]);
    StoreTurned(second * cosine + first * sine, new_y[at]);
  };
  constexpr int kRun = 8;
  int64_t pair = 0;
  for (; pair + kRun <= pairs; pair += kRun) {
    for (int i = 0; i < kRun; ++i) turn(pair + i);
  }
  for (; pair < pairs; ++pair) turn(pair);
}

template <typename T, typename Result>
void TurnToken(const Rotary& rotary, int64_t position, const T* from, int64_t depth, Result* to) {
  const int64_t pairs = rotary.cosines.shape[1];
  const T* const cosines = rotary.cosines.as<T>() + position * pairs;
  const T* const sines = rotary.sines.as<T>() + position * pairs;
  if (rotary.is_interleaved)
    TurnPairs<2>(from, from + 1, cosines, sines, pairs, to, to + 1);
  else
    TurnPairs<1>(from, from + pairs, cosines, sines, pairs, to, to + pairs);
  for (int64_t i = 2 * pairs; i < depth; ++i) StoreTurned(Widened(from[i]), to[i]);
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
      const auto turn = [&]<typename T, typename Result>(T /*from*/, Result /*to*/) {
        TurnToken(*this, at, TokenOf<T>(from, entry, head, token), from.cols(),
                  TokenOf<Result>(to, entry, head, first + token));
      };
      if (cosines.type == kFloat)
        turn(0.0F, 0.0F);
      else if (to.dtype() == DType::kF32)
        turn(Float16(), 0.0F);
      else
        turn(Float16(), Float16());
    }
  });
}

}  // namespace kiln::ort
