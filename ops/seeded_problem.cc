#include "kiln/ops/seeded_problem.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "absl/strings/str_format.h"
#include "kiln/core/element.h"
#include "kiln/core/status_macros.h"
#include "kiln/ops/matmul.h"
#include "kiln/ops/reference.h"

namespace kiln {
namespace {

// A copy of the memory that a matrix spans, gaps included, and the same matrix within it.
struct Shadow {
  explicit Shadow(const MutableView& original) : span(original.layout().Span()->bytes) {
    bytes.assign(original.data() + span.begin, original.data() + span.end);
    view = {bytes.data() - span.begin, original.layout()};
  }

  Range span;
  std::vector<std::byte> bytes;
  MutableView view;
};

SeededProblems::Outcome Compare(const MutableView& actual, Shadow& expected,
                                const absl::Status& status, const std::string& problem) {
  const auto failure = [&](absl::string_view what) {
    return SeededProblems::Outcome{absl::InternalError(absl::StrFormat("%s: %s", problem, what))};
  };
  if (!status.ok()) return failure(status.message());
  SeededProblems::Outcome outcome;
  for (int64_t i = 0; i < actual.rows(); ++i) {
    for (int64_t j = 0; j < actual.cols(); ++j) {
      const uint32_t got = outcome.output.emplace_back(CanonicalBits(actual, i, j));
      const uint32_t wanted = CanonicalBits(expected.view, i, j);
      if (got != wanted)
        return failure(absl::StrFormat("(%d, %d) has the bits %08x, not %08x", i, j, got, wanted));
      const int64_t offset =
          (i * actual.stride(0) + j * actual.stride(1)) * BytesOf(actual.dtype());
      std::memcpy(expected.view.data() + offset, actual.data() + offset, BytesOf(actual.dtype()));
    }
  }
  if (!std::equal(expected.bytes.begin(), expected.bytes.end(),
                  actual.data() + expected.span.begin)) {
    return failure("bytes between the output's elements were written");
  }
  return outcome;
}

}  // namespace

int64_t SeededProblems::Size(int64_t most) {
  return Between(
      1, std::max<int64_t>(1, most >> Between(0, std::bit_width(static_cast<uint64_t>(most)) - 1)));
}

MutableView SeededProblems::Matrix(DType dtype, int64_t rows, int64_t cols) {
  const bool column_major = OneIn(3);
  const int64_t inner = OneIn(10) ? Between(2, 3) : 1;
  const int64_t outer = inner * (column_major ? rows : cols) + (OneIn(3) ? Between(1, 20) : 0);
  Layout layout = {
      dtype, 2, {}, {rows, cols}, {column_major ? inner : outer, column_major ? outer : inner}};
  for (int axis = 0; axis < 2; ++axis) layout.strides[axis] *= OneIn(12) ? -1 : 1;
  const LayoutSpan span = *layout.Span();
  std::byte* data = allocate_(span.bytes.size()) - span.bytes.begin;
  for (int64_t i = span.elements.begin; i < span.elements.end; ++i) {
    WriteElement(data, dtype, i,
                 IsFloat(dtype) ? static_cast<double>(Between(-(1 << 23), 1 << 23)) * 0x1p-23
                                : static_cast<double>(Between(MinOf(dtype), MaxOf(dtype))));
  }
  return {data, layout};
}

DType SeededProblems::FloatType() {
  if (!OneIn(6)) return DType::kF32;
  return OneIn(2) ? DType::kF16 : DType::kBF16;
}

Operand SeededProblems::RandomOperand(DType dtype, int64_t rows, int64_t cols) {
  if (OneIn(4)) return static_cast<double>(Between(-99, 99)) / (IsFloat(dtype) ? 64 : 1);
  const int64_t own_rows = OneIn(2) ? 1 : rows;
  const int64_t own_cols = OneIn(4) ? 1 : cols;
  return Matrix(dtype, own_rows, own_cols);
}

void SeededProblems::AddFloatSteps(Epilogue& epilogue, int64_t rows, int64_t cols) {
  constexpr std::array kBinary = {&Epilogue::Add,      &Epilogue::Subtract, &Epilogue::SubtractFrom,
                                  &Epilogue::Multiply, &Epilogue::Min,      &Epilogue::Max,
                                  &Epilogue::LeakyRelu};
  constexpr std::array kUnary = {&Epilogue::Relu, &Epilogue::Sigmoid, &Epilogue::Tanh,
                                 &Epilogue::Silu, &Epilogue::Gelu,    &Epilogue::GeluTanh};
  while (epilogue.steps().size() < 8 && OneIn(2)) {
    const size_t choice = Between(0, kBinary.size() + kUnary.size());
    if (choice < kUnary.size()) {
      (epilogue.*kUnary[choice])();
      continue;
    }
    const Operand first = RandomOperand(FloatType(), rows, cols);
    if (choice - kUnary.size() < kBinary.size())
      (epilogue.*kBinary[choice - kUnary.size()])(first);
    else
      epilogue.AddProduct(first, RandomOperand(FloatType(), rows, cols));
  }
}

SeededProblems::Outcome SeededProblems::RunMatMul(const Context& context) {
  // Whichever size is drawn first can be the largest.
  std::array<int64_t, 3> sizes{};
  int64_t work = max_work_;
  for (int64_t i = 0, first = Between(0, 2); i < 3; ++i) {
    int64_t& size = sizes[(first + i) % 3];
    size = Size(std::min<int64_t>(work, 2500));
    work /= size;
  }
  const auto [m, n, k] = sizes;
  const MutableView a = Matrix(FloatType(), m, k);
  const MutableView w = Matrix(FloatType(), k, n);
  const MutableView c = Matrix(FloatType(), m, n);
  MatMulOptions options;
  if (OneIn(4)) options.alpha = static_cast<float>(Between(-9, 9)) / 7;
  if (OneIn(4)) options.beta = static_cast<float>(Between(-9, 9)) / 7;
  if (OneIn(2)) options.epilogue.Bias(Matrix(DType::kF32, 1, n));
  AddFloatSteps(options.epilogue, m, n);
  const bool prepacked = OneIn(2);

  Shadow expected(c);
  ReferenceMatMul(a, w, expected.view, options);
  const auto run = [&]() -> absl::Status {
    if (!prepacked) return MatMul(context, a, w, c, options);
    KILN_ASSIGN_OR_RETURN(const PackedWeights weights, PackWeights(context, w));
    KILN_ASSIGN_OR_RETURN(const MatMulPlan plan, PlanMatMul(context, weights, options));
    return plan.Run(a, c);
  };
  return Compare(c, expected, run(),
                 absl::StrFormat("%s x %s%s -> %s, %d epilogue steps", a.layout().ToString(),
                                 prepacked ? "packed " : "", w.layout().ToString(),
                                 c.layout().ToString(), options.epilogue.steps().size()));
}

SeededProblems::Outcome SeededProblems::RunNext(ProductKind /*kind*/, const Context& context) {
  return RunMatMul(context);
}

}  // namespace kiln
