#ifndef KILN_CORE_FORMAT_WEIGHT_TYPE_TABLE_H_
#define KILN_CORE_FORMAT_WEIGHT_TYPE_TABLE_H_

// The one table of weight types. Packing, the kernels, the quantisers, the front ends and the tests
// all go by it, and weight_type_checks.cc refuses to compile a row that they could not serve.

#include <array>
#include <cstddef>

#include "kiln/core/format/ggml_codec.h"
#include "kiln/core/format/quant_formats.h"

namespace kiln {

struct WeightTypeRow {
  WeightType type;
  const char* name;
  // Empty unless the type is block-quantised. A block-quantised type that ggml lacks is one of
  // MatMulNBits, whose WeightFormat completes the layout; this then has its deepest block.
  QuantLayout layout = {};
  GgmlCodec ggml = {};
};

// In the order of the enumeration.
inline constexpr auto kWeightTypes = [] {
  using enum WeightType;
  using enum SpanField;
  using Offset = QuantLayout::Offset;
  using BlockScales = QuantLayout::BlockScales;
  // clang-format off
  // A plane is {field, byte, bits, stride, bit of the element, bit of the byte, first, count}.
  const WeightTypeRow rows[] = {
    {kAuto, "auto"},
    {kF32, "f32", {}, {0, 4}},
    {kF16, "f16", {}, {1, 2}},
    {kBF16, "bf16", {}, {30, 2}},
    {kInt8, "int8"},
    {kQ4_0, "q4_0", {.bits = 4, .zero = 8},
     {2, 18, {{{kScale, 0, 8, 2}, {kCodes, 2, 4, 16}}}}},
    {kQ8_0, "q8_0", {.bits = 8, .zero = 128},
     {.id = 8, .block_bytes = 34, .planes = {{{kScale, 0, 8, 2}, {kCodes, 2, 8, 32}}},
      .code_bias = 128}},
    {kQ4_K, "q4_k",
     {.bits = 4, .span_blocks = 8, .offset = Offset::kMinimum, .block_scales = BlockScales::kBytes},
     {12, 144, {{{kScale, 0, 8, 2}, {kOffset, 2, 8, 2},
                 {kBlockScales, 4, 6, 4, 0, 0, 0, 4}, {kBlockMinimums, 8, 6, 4, 0, 0, 0, 4},
                 {kBlockScales, 12, 4, 4, 0, 0, 4, 4}, {kBlockMinimums, 12, 4, 4, 0, 4, 4, 4},
                 {kBlockScales, 4, 2, 4, 4, 6, 4, 4}, {kBlockMinimums, 8, 2, 4, 4, 6, 4, 4},
                 {kCodes, 16, 4, 32}}}}},
    {kQ6_K, "q6_k",
     {.bits = 6, .block_depth = 16, .span_blocks = 16, .zero = 32,
      .block_scales = BlockScales::kBytes},
     {14, 210, {{{kCodes, 0, 4, 64}, {kCodes, 128, 2, 32, 4}, {kBlockScales, 192, 8, 16},
                 {kScale, 208, 8, 2}}}}},
    {kNBits4, "nbits4", {.bits = 4, .zero = 8}},
    {kNBits8, "nbits8", {.bits = 8, .zero = 128}},
    {kQ4_1, "q4_1", {.bits = 4, .offset = Offset::kAdded},
     {3, 20, {{{kScale, 0, 8, 2}, {kOffset, 2, 8, 2}, {kCodes, 4, 4, 16}}}}},
    {kQ5_0, "q5_0", {.bits = 5, .zero = 16},
     {6, 22, {{{kScale, 0, 8, 2}, {kCodes, 6, 4, 16}, {kCodes, 2, 1, 1, 4}}}}},
    {kQ5_1, "q5_1", {.bits = 5, .zero = 16, .offset = Offset::kAdded},
     {7, 24, {{{kScale, 0, 8, 2}, {kOffset, 2, 8, 2}, {kCodes, 8, 4, 16}, {kCodes, 4, 1, 1, 4}}}}},
    {kQ2_K, "q2_k",
     {.bits = 2, .block_depth = 16, .span_blocks = 16, .offset = Offset::kMinimum,
      .block_scales = BlockScales::kNibbles},
     {10, 84, {{{kBlockScales, 0, 4, 16}, {kBlockMinimums, 0, 4, 16, 0, 4}, {kCodes, 16, 2, 32},
                {kScale, 80, 8, 2}, {kOffset, 82, 8, 2}}}}},
    {kQ3_K, "q3_k",
     {.bits = 3, .block_depth = 16, .span_blocks = 16, .zero = 4,
      .block_scales = BlockScales::kBytes},
     {.id = 11, .block_bytes = 110,
      .planes = {{{kCodes, 32, 2, 32}, {kCodes, 0, 1, 32, 2}, {kBlockScales, 96, 4, 8},
                  {kBlockScales, 104, 2, 4, 4}, {kScale, 108, 8, 2}}},
      .block_scale_bias = -32}},
    {kQ5_K, "q5_k",
     {.bits = 5, .span_blocks = 8, .zero = 16, .offset = Offset::kMinimum,
      .block_scales = BlockScales::kBytes},
     {13, 176, {{{kScale, 0, 8, 2}, {kOffset, 2, 8, 2},
                 {kBlockScales, 4, 6, 4, 0, 0, 0, 4}, {kBlockMinimums, 8, 6, 4, 0, 0, 0, 4},
                 {kBlockScales, 12, 4, 4, 0, 0, 4, 4}, {kBlockMinimums, 12, 4, 4, 0, 4, 4, 4},
                 {kBlockScales, 4, 2, 4, 4, 6, 4, 4}, {kBlockMinimums, 8, 2, 4, 4, 6, 4, 4},
                 {kCodes, 48, 4, 32}, {kCodes, 16, 1, 32, 4}}}}},
    {kIQ4_NL, "iq4_nl", {.bits = 4, .codebook = CodebookId::kNonLinear4, .zero = 127},
     {20, 18, {{{kScale, 0, 8, 2}, {kCodes, 2, 4, 16}}}}},
    {kIQ4_XS, "iq4_xs",
     {.bits = 4, .codebook = CodebookId::kNonLinear4, .span_blocks = 8, .zero = 127,
      .block_scales = BlockScales::kBytes},
     {.id = 23, .block_bytes = 136,
      .planes = {{{kScale, 0, 8, 2}, {kBlockScales, 4, 4, 1}, {kBlockScales, 2, 2, 1, 4},
                  {kCodes, 8, 4, 16}}},
      .block_scale_bias = -32}},
    {kMXFP4, "mxfp4",
     {.bits = 4, .codebook = CodebookId::kFloat4, .zero = 12, .scale_type = QuantLayout::kExponent},
     {39, 17, {{{kScale, 0, 8, 1}, {kCodes, 1, 4, 16}}}}},
    // Blocks without scales of their own are only a length of the loop, and 2-bit codes allow 64.
    {kTQ2_0, "tq2_0", {.bits = 2, .block_depth = 64, .span_blocks = 4, .zero = 1},
     {.id = 35, .block_bytes = 66, .planes = {{{kCodes, 0, 2, 32}, {kScale, 64, 8, 2}}},
      .largest_code = 2}},
    {kNBits2, "nbits2", {.bits = 2, .block_depth = 64, .zero = 2}},
  };
  // clang-format on
  return std::to_array(rows);
}();

constexpr bool IsKnown(WeightType type) { return static_cast<size_t>(type) < kWeightTypes.size(); }
// An unknown type has the row of kAuto, which can hold nothing.
constexpr const WeightTypeRow& RowOf(WeightType type) {
  return kWeightTypes[IsKnown(type) ? static_cast<size_t>(type) : 0];
}

}  // namespace kiln

#endif  // KILN_CORE_FORMAT_WEIGHT_TYPE_TABLE_H_
