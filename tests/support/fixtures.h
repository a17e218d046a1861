#ifndef KILN_TESTS_SUPPORT_FIXTURES_H_
#define KILN_TESTS_SUPPORT_FIXTURES_H_

// Tensors that tests write and read as doubles, and the fixtures that own them.

#include <gmock/gmock.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <random>
#include <string>
#include <vector>

#include "kiln/core/tensor/element.h"
#include "kiln/kiln.h"
#include "kiln/tests/support/isas.h"
#include "kiln/tests/support/random_layout.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {

using Values = std::vector<double>;
using Extents = absl::Span<const int64_t>;

inline Values Elements(const TensorView& view) {
  Values values;
  for (const int64_t offset : ElementOffsets(view.layout()))
    values.push_back(ReadElement(view.data(), view.dtype(), offset));
  return values;
}

inline double At(const TensorView& matrix, int64_t row, int64_t col) {
  return ReadElement(matrix.data(), matrix.dtype(),
                     row * matrix.stride(0) + col * matrix.stride(1));
}

// `values` repeat if they are too few.
inline MutableView Assign(const MutableView& view, const Values& values) {
  size_t next = 0;
  for (const int64_t offset : ElementOffsets(view.layout()))
    WriteElement(view.data(), view.dtype(), offset, values[next++ % values.size()]);
  return view;
}

// Exact equality, with NaN equal to NaN. `expected` repeats if it is too short.
inline testing::AssertionResult Holds(const TensorView& view, const Values& expected) {
  const Values actual = Elements(view);
  if (expected.empty() ? !actual.empty() : actual.empty() || actual.size() % expected.size() != 0)
    return testing::AssertionFailure() << actual.size() << " elements, not " << expected.size();
  for (size_t i = 0; i < actual.size(); ++i) {
    const double wanted = expected[i % expected.size()];
    if (actual[i] != wanted && !(std::isnan(actual[i]) && std::isnan(wanted))) {
      return testing::AssertionFailure() << "element " << i << " of " << view.layout().ToString()
                                         << " is " << actual[i] << ", not " << wanted;
    }
  }
  return testing::AssertionSuccess();
}

// Makes tensors, which live as long as it does.
class Tensors {
 public:
  // Padding holds 0xFF bytes, which as floats are NaN.
  MutableView Make(const Layout& layout, const Values& values) {
    Blob& blob =
        memory_.emplace_back(ValueOf(Blob::Allocate(ValueOf(layout.Span()).bytes.end + 1)));
    std::memset(blob.data(), 0xFF, blob.bytes().size());
    return Assign({blob.data(), layout}, values);
  }
  MutableView Make(DType dtype, Extents extents, const Values& values = {77}) {
    return Make(ValueOf(Layout::Contiguous(dtype, extents)), values);
  }
  // Floats in -1..1, or integers of the type's whole range.
  MutableView Random(const Layout& layout) {
    Values values(ValueOf(layout.ElementCount()));
    for (double& value : values) {
      value = IsFloat(layout.dtype)
                  ? std::ldexp(static_cast<double>(Between(-(1 << 23), 1 << 23)), -23)
                  : static_cast<double>(Between(MinOf(layout.dtype), MaxOf(layout.dtype)));
    }
    return Make(layout, values);
  }
  MutableView Random(DType dtype, Extents extents) {
    return Random(ValueOf(Layout::Contiguous(dtype, extents)));
  }
  int64_t Between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % static_cast<uint64_t>(high - low + 1));
  }

 private:
  std::deque<Blob> memory_;
  std::mt19937_64 random_;
};

// The type that products of this A are summed in.
inline DType SumType(DType a) { return IsFloat(a) ? DType::kF32 : DType::kI32; }

// Through PackWeights and a plan, or in one shot.
inline absl::Status Multiply(const Context& context, bool prepacked, const Input& a,
                             const TensorView& w, const MutableView& c,
                             const MatMulOptions& options = {}) {
  if (!prepacked) return MatMul(context, a, w, c, options);
  const absl::StatusOr<PackedWeights> weights = PackWeights(context, w);
  if (!weights.ok()) return weights.status();
  const absl::StatusOr<MatMulPlan> plan = PlanMatMul(context, *weights, options);
  return plan.ok() ? plan->Run(a, c) : plan.status();
}

// Every ISA here that has a kernel family of its own, which each int8 family's has.
inline std::vector<Isa> RunnableIsas() {
  std::vector<Isa> isas;
  for (const KernelFamily* family : RunnableFamilies()) {
    if (family->kind == ProductKind::kInt8) isas.push_back(family->isa);
  }
  return isas;
}

class TensorsTest : public testing::Test, public Tensors {};
class IsaTest : public BackEndTest, public Tensors {};

#define KILN_ON_EACH_ISA(suite)                                            \
  INSTANTIATE_TEST_SUITE_P(Isas, suite, testing::ValuesIn(RunnableIsas()), \
                           [](const auto& row) { return std::string(IsaName(row.param)); })

}  // namespace kiln

#endif  // KILN_TESTS_SUPPORT_FIXTURES_H_
