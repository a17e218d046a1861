#include "kiln/core/format/weight_format.h"

#include <algorithm>
#include <array>
#include <bit>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/core/format/weight_type_table.h"

namespace kiln {
namespace {

using Offset = QuantLayout::Offset;

// Far more than any memory holds, and far from overflowing.
constexpr double kMaxWeights = 0x1p52;

std::string FirstFault(const WeightFormat& f, int64_t n, int64_t k) {
  if (!IsKnown(f.type) || f.type == WeightType::kAuto) return "that is not a type of weights";
  if (n < 0 || k < 0 ||
      (static_cast<double>(n) + 16) * (static_cast<double>(k) + kLongestSpan) > kMaxWeights)
    return "the size is out of range";
  if (f.type == WeightType::kInt8 && !(IsKnown(f.dtype) && FitsInByte(f.dtype))) {
    return absl::StrCat("the values must be integers of at most 8 bits, not ", DTypeName(f.dtype),
                        ". To quantise floats to 8 bits, use q8_0");
  }
  if (const int span = RowOf(f.type).layout.span_depth(); HasGgmlBlocks(f.type) && k % span != 0) {
    return StringPrintf("K must be a multiple of %d, such as %d. The nbits types take any K", span,
                        RoundUp(k, span));
  }
  if (!IsNBits(f.type)) return "";
  if (f.block_size < 16 || f.block_size > kLongestSpan ||
      !std::has_single_bit(static_cast<unsigned>(f.block_size)))
    return "block_size must be 16, 32, 64, 128, 256 or 512";
  if (!IsKnown(f.dtype) || !IsFloat(f.dtype)) return "the scales must be f32, f16 or bf16";
  return f.zero_points > ZeroPoints::kFloat ? "that kind of zero point is unknown" : "";
}

}  // namespace

const char* WeightTypeName(WeightType type) { return IsKnown(type) ? RowOf(type).name : "unknown"; }

absl::StatusOr<WeightType> ParseWeightType(absl::string_view name) {
  for (const WeightTypeRow& row : kWeightTypes) {
    if (absl::EqualsIgnoreCase(name, row.name)) return row.type;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("unknown weight type \"", absl::CEscape(name), "\"; use one of auto, ",
                   WeightTypeNamesWhere([](WeightType) { return true; })));
}

absl::Span<const WeightType> WeightTypes() {
  static constexpr auto kAll = [] {
    std::array<WeightType, kWeightTypes.size()> types = {};
    std::ranges::transform(kWeightTypes, types.begin(), &WeightTypeRow::type);
    return types;
  }();
  return absl::MakeSpan(kAll).subspan(1);
}

std::optional<GgmlType> GgmlTypeOf(WeightType type) {
  const WeightTypeRow& row = RowOf(type);
  if (row.ggml.id < 0) return std::nullopt;
  return GgmlType{row.ggml.id, row.layout.empty() ? 1 : row.layout.span_depth(),
                  row.ggml.block_bytes};
}

std::optional<WeightType> WeightTypeOfGgml(int id) {
  for (const WeightTypeRow& row : kWeightTypes) {
    if (id >= 0 && row.ggml.id == id) return row.type;
  }
  return std::nullopt;
}

bool IsBlockQuantized(WeightType type) { return !RowOf(type).layout.empty(); }
bool IsNBits(WeightType type) { return IsBlockQuantized(type) && RowOf(type).ggml.id < 0; }
int GgmlBlockBytes(WeightType type) {
  return IsBlockQuantized(type) ? RowOf(type).ggml.block_bytes : 0;
}

std::vector<WeightType> WeightTypesWhere(absl::FunctionRef<bool(WeightType)> wanted) {
  std::vector<WeightType> types;
  for (const WeightType type : WeightTypes()) {
    if (wanted(type)) types.push_back(type);
  }
  return types;
}

std::string WeightTypeNamesWhere(absl::FunctionRef<bool(WeightType)> wanted) {
  return absl::StrJoin(WeightTypesWhere(wanted), ", ",
                       [](std::string* text, WeightType type) { *text += WeightTypeName(type); });
}

QuantLayout QuantLayoutOf(const WeightFormat& format) {
  QuantLayout layout = RowOf(format.type).layout;
  if (!IsNBits(format.type)) return layout;
  layout.block_depth = std::min<int>(format.block_size, layout.block_depth);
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
