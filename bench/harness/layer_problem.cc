#include "kiln/bench/harness/layer_problem.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "absl/strings/str_format.h"
#include "kiln/bench/harness/memory.h"
#include "kiln/bench/harness/random_values.h"
#include "kiln/core/tensor/element.h"

namespace kiln::bench {
namespace {

// The largest error allowed in a sum, as a share of its usual size.
double RelativeTolerance(const ProductType& type) {
  if (!IsFloat(type.a)) return 0;
  if (type.arithmetic != Arithmetic::kF32) return 0.08;  // A is quantised to 8 bits.
  return type.w == DType::kF32 ? 1e-4 : 0.02;            // Peers round A to the weights' type.
}

}  // namespace

Finish RequantizedToS8(const std::function<float(int64_t col)>& scale_of) {
  const auto scaled = [scale_of](double sum, int64_t col) {
    return std::clamp<double>(sum * scale_of(col), INT8_MIN, INT8_MAX);
  };
  return {DType::kI8, scaled, 0.5001};
}

LayerProblem::LayerProblem(std::shared_ptr<LayerWeights> weights, int64_t m)
    : weights_(std::move(weights)),
      m_(m),
      a_(Allocate<std::byte>(m * weights_->k * BytesOf(weights_->type.a))),
      c_(Allocate<std::byte>(m * weights_->n * 4)) {
  if (IsFloat(weights_->type.a)) {
    std::ranges::copy(NormalFloats(m * weights_->k, 1), a<float>());
  } else {
    FillWithRandomBytes(absl::MakeSpan(a_.get(), m * weights_->k), 1);
  }
  ComputeSums();
}

TensorView LayerProblem::a_view() const {
  return {a_.get(), Layout::Strided(weights_->type.a, {m_, weights_->k}, {})};
}

MutableView LayerProblem::c_view(DType dtype) const {
  return {c_.get(), Layout::Strided(dtype, {m_, weights_->n}, {})};
}

float LayerProblem::RequantizationScale() const {
  constexpr double kRmsOfU8 = 147;
  return static_cast<float>(32 / (kRmsOfU8 * weights_->norms[0]));
}

void LayerProblem::ComputeSums() {
  const int64_t period = weights_->period();
  sums_.assign(m_ * period, 0);
  norms_.assign(m_, 0);
  for (int64_t row = 0; row < m_; ++row) {
    double* sums = &sums_[row * period];
    for (int64_t depth = 0; depth < weights_->k; ++depth) {
      const double factor = ReadElement(a_.get(), weights_->type.a, row * weights_->k + depth);
      const float* values = &weights_->values[depth * period];
      for (int64_t col = 0; col < period; ++col) sums[col] += factor * values[col];
      norms_[row] += factor * factor;
    }
    norms_[row] = std::sqrt(norms_[row]);
  }
}

absl::Status LayerProblem::Check(const Contender& contender, const std::optional<Finish>& finish) {
  const int64_t n = weights_->n;
  const int64_t period = weights_->period();
  std::memset(c_.get(), 0xFF, m_ * n * 4);  // NaN, for floats.
  KILN_RETURN_IF_ERROR(contender.call());

  const DType dtype = finish ? finish->dtype : weights_->type.c();
  const double relative = RelativeTolerance(weights_->type) / std::sqrt(weights_->k);
  absl::Status status;
  double error_squares = 0;
  double squares = 0;
  for (int64_t row = 0; row < m_; ++row) {
    for (int64_t col = 0, phase = 0; col < n; ++col, phase = phase + 1 == period ? 0 : phase + 1) {
      const double sum = sums_[row * period + phase];
      const double expected = finish ? finish->function(sum, col) : sum;
      const double actual = ReadElement(c_.get(), dtype, row * n + col);
      error_squares += (actual - expected) * (actual - expected);
      squares += expected * expected;
      const double tolerance =
          relative * norms_[row] * weights_->norms[phase] + (finish ? finish->tolerance : 0);
      if (std::abs(actual - expected) <= tolerance || !status.ok()) continue;
      status = absl::InternalError(
          absl::StrFormat("C[%d, %d] is %.9g, not %.9g", row, col, actual, expected));
    }
  }
  if (!finish) {
    const double error = std::sqrt(error_squares / squares);
    double& least = errors_.try_emplace(contender.name, error).first->second;
    least = std::min(least, error);
  }
  return status;
}

absl::Status LayerProblem::CheckOnSevenBits(const Contender& contender) {
  const absl::Span<uint8_t> values(a<uint8_t>(), m_ * weights_->k);
  const std::vector<uint8_t> full_range(values.begin(), values.end());
  const std::vector<double> sums = sums_;
  for (uint8_t& value : values) value &= 0x7F;
  ComputeSums();
  absl::Status status =
      Check(contender, Finish{DType::kI32, [](double sum, int64_t /*col*/) { return sum; }});
  std::ranges::copy(full_range, values.begin());
  sums_ = sums;
  return status;
}

Contest ContestOn(const std::shared_ptr<LayerProblem>& problem) {
  const LayerWeights& weights = problem->weights();
  return {.check = [problem](const Contender& one) { return problem->Check(one); },
          .operations =
              2.0 * static_cast<double>(problem->m() * weights.n) * static_cast<double>(weights.k),
          .bytes = static_cast<double>(weights.bytes()),
          .bytes_come_from_dram = weights.cold,
          .arithmetic = weights.type.arithmetic};
}

}  // namespace kiln::bench
