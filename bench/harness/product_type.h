#ifndef KILN_BENCH_HARNESS_PRODUCT_TYPE_H_
#define KILN_BENCH_HARNESS_PRODUCT_TYPE_H_

#include <array>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kiln/bench/harness/contest.h"
#include "kiln/ops/matmul/matmul.h"

namespace kiln::bench {

// What a command line means by the type of a product.
struct ProductType {
  const char* name;
  DType a;
  DType w;  // Before packing.
  Arithmetic arithmetic = Arithmetic::kF32;
  WeightType packed = WeightType::kAuto;  // Named only if it is block-quantised.

  DType c() const { return IsFloat(a) ? DType::kF32 : DType::kI32; }
  MatMulOptions options() const {
    if (!IsFloat(a) || IsFloat(w)) return {};
    return {.quantization = {.quantize_activations = true}};
  }
};

inline constexpr auto kProductTypes = std::to_array<ProductType>({
    {"f32", DType::kF32, DType::kF32},
    {"u8i8", DType::kU8, DType::kI8, Arithmetic::kInt8},
    {"i8i8", DType::kI8, DType::kI8, Arithmetic::kInt8},
    {"u8u8", DType::kU8, DType::kU8, Arithmetic::kInt8},
    {"i8u8", DType::kI8, DType::kU8, Arithmetic::kInt8},
    {"f32i8", DType::kF32, DType::kI8, Arithmetic::kInt8},
    {"f16", DType::kF32, DType::kF16},
    {"bf16", DType::kF32, DType::kBF16},
    {"q4_0", DType::kF32, DType::kF32, Arithmetic::kNarrowInt, WeightType::kQ4_0},
    {"q8_0", DType::kF32, DType::kF32, Arithmetic::kInt8, WeightType::kQ8_0},
    {"q4_k", DType::kF32, DType::kF32, Arithmetic::kNarrowInt, WeightType::kQ4_K},
    {"q6_k", DType::kF32, DType::kF32, Arithmetic::kNarrowInt, WeightType::kQ6_K},
    {"nbits4", DType::kF32, DType::kF32, Arithmetic::kNarrowInt, WeightType::kNBits4},
    {"nbits8", DType::kF32, DType::kF32, Arithmetic::kInt8, WeightType::kNBits8},
});

inline std::string ProductTypeNames() {
  std::string names;
  for (const ProductType& type : kProductTypes) {
    absl::StrAppend(&names, names.empty() ? "" : ", ", type.name);
  }
  return names;
}

inline absl::StatusOr<ProductType> ParseProductType(absl::string_view name) {
  for (const ProductType& type : kProductTypes) {
    if (absl::EqualsIgnoreCase(name, type.name)) return type;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("'", name, "' is not a type. Choose from ", ProductTypeNames(), "."));
}

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_PRODUCT_TYPE_H_
