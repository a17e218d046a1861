#ifndef KILN_BENCH_HARNESS_PRODUCT_TYPE_H_
#define KILN_BENCH_HARNESS_PRODUCT_TYPE_H_

#include <algorithm>
#include <array>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kiln/bench/harness/contest.h"
#include "kiln/core/format/weight_type_table.h"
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

inline constexpr auto kPlainProductTypes = std::to_array<ProductType>({
    {"f32", DType::kF32, DType::kF32},
    {"u8i8", DType::kU8, DType::kI8, Arithmetic::kInt8},
    {"i8i8", DType::kI8, DType::kI8, Arithmetic::kInt8},
    {"u8u8", DType::kU8, DType::kU8, Arithmetic::kInt8},
    {"i8u8", DType::kI8, DType::kU8, Arithmetic::kInt8},
    {"f32i8", DType::kF32, DType::kI8, Arithmetic::kInt8},
    {"f16", DType::kF32, DType::kF16},
    {"bf16", DType::kF32, DType::kBF16},
});

// Those, and then each block-quantised type.
inline constexpr auto kProductTypes = [] {
  constexpr auto kIsBlocks = [](const WeightTypeRow& row) { return !row.layout.empty(); };
  std::array<ProductType,
             kPlainProductTypes.size() + std::ranges::count_if(kWeightTypes, kIsBlocks)>
      types = {};
  auto next = std::ranges::copy(kPlainProductTypes, types.begin()).out;
  for (const WeightTypeRow& row : kWeightTypes) {
    if (!kIsBlocks(row)) continue;
    *next++ = {row.name, DType::kF32, DType::kF32,
               SumsIn16Bits(row.layout) ? Arithmetic::kNarrowInt : Arithmetic::kInt8, row.type};
  }
  return types;
}();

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
