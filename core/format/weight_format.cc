#include "kiln/core/format/weight_format.h"

#include <algorithm>
#include <array>
#include <bit>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/format/quant_formats.h"

namespace kiln {
namespace {

using Offset = QuantLayout::Offset;

struct TypeRow {
  const char* name;
  int ggml_block_bytes = 0;
  QuantLayout layout = {};
};

// In the order of the enumeration.
// clang-format off
constexpr auto kTypes = std::to_array<TypeRow>({
  {"auto"}, {"f32"}, {"f16"}, {"bf16"}, {"int8"},
  {"q4_0",  18, {.bits = 4, .zero = 8}},
  {"q8_0",  34, {.bits = 8, .zero = 128}},
  {"q4_k", 144, {.bits = 4, .span_blocks = 8, .offset = Offset::kMinimum, .block_scales = true}},
  {"q6_k", 210, {.bits = 6, .block_depth = 16, .span_blocks = 16, .zero = 32, .block_scales = true}},
  {"nbits4", 0, {.bits = 4, .zero = 8}},
  {"nbits8", 0, {.bits = 8, .zero = 128}},
});
// clang-format on

// Far more than any memory holds, and far from overflowing.
constexpr double kMaxWeights = 0x1p52;

bool IsKnown(WeightType type) { return static_cast<size_t>(type) < kTypes.size(); }
const TypeRow& RowOf(WeightType type) {
  return kTypes[IsKnown(type) ? static_cast<size_t>(type) : 0];
}

std::string FirstFault(const WeightFormat& f, int64_t n, int64_t k) {
  if (!IsKnown(f.type) || f.type == WeightType::kAuto) return "that is not a type of weights";
  if (n < 0 || k < 0 ||
      (static_cast<double>(n) + 16) * (static_cast<double>(k) + 256) > kMaxWeights)
    return "the size is out of range";
  if (f.type == WeightType::kInt8 && !(IsKnown(f.dtype) && FitsInByte(f.dtype))) {
    return absl::StrCat("the values must be integers of at most 8 bits, not ", DTypeName(f.dtype),
                        ". To quantise floats to 8 bits, use q8_0");
  }
  if (const int span = RowOf(f.type).layout.span_depth();
      GgmlBlockBytes(f.type) != 0 && k % span != 0) {
    return StringPrintf("K must be a multiple of %d, such as %d. nbits4 and nbits8 take any K",
                        span, RoundUp(k, span));
  }
  if (!IsNBits(f.type)) return "";
  if (f.block_size < 16 || f.block_size > kMaxSpanDepth ||
      !std::has_single_bit(static_cast<unsigned>(f.block_size)))
    return "block_size must be 16, 32, 64, 128 or 256";
  if (!IsKnown(f.dtype) || !IsFloat(f.dtype)) return "the scales must be f32, f16 or bf16";
  return f.zero_points > ZeroPoints::kFloat ? "that kind of zero point is unknown" : "";
}

}  // namespace

const char* WeightTypeName(WeightType type) { return IsKnown(type) ? RowOf(type).name : "unknown"; }

absl::StatusOr<WeightType> ParseWeightType(absl::string_view name) {
  std::string names;
  for (size_t i = 0; i < kTypes.size(); ++i) {
    if (absl::EqualsIgnoreCase(name, kTypes[i].name)) return static_cast<WeightType>(i);
    absl::StrAppend(&names, i == 0 ? "" : ", ", kTypes[i].name);
  }
  return absl::InvalidArgumentError(
      absl::StrCat("unknown weight type \"", absl::CEscape(name), "\"; use one of ", names));
}

int GgmlBlockBytes(WeightType type) { return RowOf(type).ggml_block_bytes; }

QuantLayout QuantLayoutOf(const WeightFormat& format) {
  QuantLayout layout = RowOf(format.type).layout;
  if (!IsNBits(format.type)) return layout;
  layout.block_depth = std::min(format.block_size, kMaxBlockDepth);
  layout.span_blocks = format.block_size / layout.block_depth;
  layout.scale_type = format.dtype;
  if (format.zero_points == ZeroPoints::kNone) return layout;
  layout.zero = 0;
  layout.offset = Offset::kZeroPoint;
  layout.offset_type = format.zero_points == ZeroPoints::kFloat ? format.dtype : DType::kU8;
  return layout;
}

absl::Status WeightFormat::Validate(int64_t n, int64_t k) const {
  const std::string fault = FirstFault(*this, n, k);
  if (fault.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(StringPrintf(
      "Weights with N = %d and K = %d cannot be held as %s: %s.", n, k, ToString(), fault));
}

WeightFormat Normalized(const WeightFormat& format) {
  if (IsNBits(format.type)) return format;
  return {format.type, format.type == WeightType::kInt8 ? format.dtype : DType::kF32};
}

WeightFormat ResolveWeightFormat(const WeightFormat& format, DType source) {
  WeightFormat resolved = format;
  if (format.type == WeightType::kAuto) {
    resolved.type = IsKnown(source) && FitsInByte(source) ? WeightType::kInt8 : WeightType::kF32;
    if (source == DType::kF16) resolved.type = WeightType::kF16;
    if (source == DType::kBF16) resolved.type = WeightType::kBF16;
  }
  if (resolved.type == WeightType::kInt8) resolved.dtype = source;
  return Normalized(resolved);
}

std::string WeightFormat::ToString() const {
  if (!IsNBits(type)) return WeightTypeName(type);
  const char* kind = zero_points == ZeroPoints::kInteger ? "integer" : "float";
  return StringPrintf("%s (blocks of %d, %s scales, %s zero points)", WeightTypeName(type),
                      block_size, DTypeName(dtype), zero_points == ZeroPoints::kNone ? "no" : kind);
}

}  // namespace kiln
