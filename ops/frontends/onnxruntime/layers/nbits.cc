// Products with block-quantised weights: MatMulNBits, and the DequantizeLinear and MatMul that ONNX
// Runtime would turn into one.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kiln/ops/frontends/onnxruntime/layers/fusion.h"
#include "kiln/ops/frontends/onnxruntime/layers/matchers.h"
#include "kiln/ops/frontends/onnxruntime/layers/product.h"

namespace kiln::ort {
namespace {

// At this accuracy level alone, MatMulNBits may round its activations to 8 bits.
constexpr int64_t kInt8Level = 4;
// ONNX Runtime cuts weights that have a scale for each column, or only one, into blocks of this.
constexpr int64_t kBlockOfColumn = 32;

WeightFormat NBitsFormat(int64_t bits, int64_t block_size, const Value& scales,
                         const Value* zero_points) {
  Require(bits == 2 || bits == 4 || bits == 8, "its codes are not of 2, 4 or 8 bits");
  return {.type = bits == 2   ? WeightType::kNBits2
                  : bits == 4 ? WeightType::kNBits4
                              : WeightType::kNBits8,
          .dtype = DTypeFor(scales.type),
          .zero_points = zero_points == nullptr    ? ZeroPoints::kNone
                         : zero_points->is_float() ? ZeroPoints::kFloat
                                                   : ZeroPoints::kInteger,
          .block_size = static_cast<int>(std::clamp<int64_t>(block_size, 0, 1 << 20))};
}

absl::Span<const std::byte> BytesOfConstant(const Value* value) {
  if (value == nullptr) return {};
  const Array array = value->constant();
  return {array.data, static_cast<size_t>(array.bytes())};
}

// Each column of a matrix of codes as a row of `row_bytes`, the first code in the lowest bits.
// Signed codes are shifted to start from zero. A vector or a scalar is broadcast to the matrix.
std::vector<std::byte> ColumnsAsRows(const Array& codes, const Shape& matrix, int64_t row_bytes) {
  const int bits = BitsOf(DTypeFor(codes.type));
  const int shift = IsSigned(DTypeFor(codes.type)) ? 1 << (bits - 1) : 0;
  const int64_t rows = matrix[0];
  const int64_t cols = matrix[1];
  const int64_t row_step = codes.rank() == 2 ? cols : 0;
  const int64_t col_step = codes.size() > 1 ? 1 : 0;
  std::vector<std::byte> result(cols * row_bytes);
  // This many rows fill a cache line of each column.
  constexpr int64_t kRowsAtOnce = 128;
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    for (int64_t col = 0; col < cols; ++col) {
      for (int64_t row = first; row < std::min(rows, first + kRowsAtOnce); ++row) {
        const int64_t from = (row * row_step + col * col_step) * bits;
        const int code = (codes.as<uint8_t>()[from / 8] >> (from % 8) ^ shift) & ((1 << bits) - 1);
        result[col * row_bytes + row * bits / 8] |=
            static_cast<std::byte>(code << (row * bits % 8));
      }
    }
  }
  return result;
}

// Adds the rest to a layer that has its nodes.
Layer FinishNBitsLayer(const Search& search, Layer layer, const PackedWeights& weights,
                       const Value* bias, bool quantizes) {
  Fusion fusion(search, layer, ResultKind::kRows, weights.n());
  if (bias != nullptr) fusion.epilogue().Bias(fusion.OperandFor(*bias));
  fusion.Extend();
  const MatMulPlan plan = Check(PlanMatMul(
      search.session().context(), weights,
      {.epilogue = fusion.epilogue(), .quantization = {.quantize_activations = quantizes}}));
  layer.kernel = [plan, output = fusion.output()](Call& call) {
    RunProduct(call, plan, output, call.Input(0));
  };
  return layer;
}

}  // namespace

Layer MatchMatMulNBits(const Search& search, const Node& node) {
  node.RequireOnly(6, {"K", "N", "bits", "block_size", "accuracy_level", "weight_prepacked"});
  RequireF32OrKeptF16(node);
  Require(node.optional_input(4) == nullptr, "it has g_idx");
  Require(node.Int("weight_prepacked") == 0, "its weights are packed for a GPU");
  const Value* codes = &node.input(1);
  const Value* scales = &node.input(2);
  const Value* zero_points = node.optional_input(3);
  const NBitsWeights source = {
      NBitsFormat(node.Int("bits", 4), node.Int("block_size"), *scales, zero_points),
      node.Int("N"),
      node.Int("K"),
      {BytesOfConstant(codes), BytesOfConstant(scales), BytesOfConstant(zero_points)}};
  Session& session = search.session();
  const PackedWeights weights = session.PackOnce(
      {codes, scales, zero_points}, absl::StrCat(source.format.ToString(), source.n, "x", source.k),
      [&] { return PackNBits(session.context(), source); });
  return FinishNBitsLayer(search, {{&node}, {&node.input(0)}, {&node.output()}}, weights,
                          node.optional_input(5), node.Int("accuracy_level") == kInt8Level);
}

Layer MatchDequantizedBlocks(const Search& search, const Node& node) {
  const Node* dequantize = search.ExclusiveProducer(node.input(1), "DequantizeLinear");
  Require(dequantize != nullptr, "its weights are not quantised");
  Require(node.Int("transA") == 0 && node.Int("transB") == 0 && node.Float("alpha", 1) == 1 &&
              node.Float("beta", 1) == 1 && (node.op == "MatMul" || node.input(0).rank() == 2),
          "it is no plain product");
  Require(search.ExclusiveProducer(node.input(0), "DequantizeLinear") == nullptr ||
              dequantize->Int("block_size") > 0,
          "ONNX Runtime may multiply both operands' codes");
  const int64_t block_size = dequantize->Int("block_size");
  const Value& codes = dequantize->input(0);
  const Value& scales = dequantize->input(1);
  const Value* zero_points = dequantize->optional_input(2);
  const int64_t axis = dequantize->Int("axis", 1);
  Require(codes.rank() == 2 && (block_size > 0 ? axis == 0 || axis == -2
                                               : axis == 1 || axis == -1 || scales.scalar()),
          "its blocks do not run along K");
  RequireF32(node.input(0));
  RequireF32(scales);
  const DType code_type = DTypeFor(codes.type);
  // Without zero points ONNX subtracts nothing, and MatMulNBits half the range.
  const bool needs_zero_points = zero_points != nullptr || !IsSigned(code_type);
  NBitsWeights source = {
      NBitsFormat(BitsOf(code_type), block_size > 0 ? block_size : kBlockOfColumn, scales,
                  needs_zero_points ? &codes : nullptr),
      codes.extent(1), codes.extent(0)};
  const NBitsBuffers<int64_t> sizes = Check(NBitsBytes(source.format, source.n, source.k));
  const Shape blocks = {CeilDiv(source.k, source.format.block_size), source.n};
  const auto fits = [&](const Value& value) {
    if (block_size > 0) return value.shape == blocks;
    return value.shape == Shape() || value.shape == Shape{1} || value.shape == Shape{source.n};
  };
  Require(sizes.codes > 0 && fits(scales) && (zero_points == nullptr || fits(*zero_points)),
          "it does not have a scale for each block");

  Session& session = search.session();
  const auto pack = [&] {
    const auto code_rows =
        ColumnsAsRows(codes.constant(), {source.k, source.n}, sizes.codes / source.n);
    const auto zero_rows = zero_points == nullptr ? std::vector<std::byte>(sizes.zero_points)
                                                  : ColumnsAsRows(zero_points->constant(), blocks,
                                                                  sizes.zero_points / source.n);
    std::vector<std::byte> scale_rows(sizes.scales);
    Check(Relayout(Check(scales.constant().view().BroadcastTo(blocks)).Transposed(),
                   Array{scales.type, {blocks[1], blocks[0]}, scale_rows.data()}.view()));
    source.data = {code_rows, scale_rows, zero_rows};
    return PackNBits(session.context(), source);
  };
  const PackedWeights weights = session.PackOnce(
      {&codes, &scales, zero_points}, absl::StrCat("KxN ", source.format.ToString()), pack);
  const std::string level = absl::StrCat(kInt8Level);
  return FinishNBitsLayer(
      search, {{dequantize, &node}, {&node.input(0)}, {&node.output()}}, weights,
      node.optional_input(2),
      session.Setting("session.qdq_matmulnbits_accuracy_level", level) == level);
}

}  // namespace kiln::ort
