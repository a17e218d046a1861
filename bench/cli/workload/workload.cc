#include "kiln/bench/cli/workload/workload.h"

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "kiln/bench/harness/memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/ops/weights/weight_packing.h"

namespace kiln::cli {
namespace {

using bench::AttentionShape;
using bench::ConvShape;
using bench::MatMulShape;
using bench::ProductOf;
using bench::ProductType;

struct Elements {
  int64_t a, w, c;
};

Elements ElementsOf(const AnyShape& shape) {
  if (const auto* conv = std::get_if<ConvShape>(&shape)) {
    return {ProductOf(conv->ImageExtents()), ProductOf(conv->FilterExtents()),
            ProductOf(conv->OutputExtents())};
  }
  if (const auto* attention = std::get_if<AttentionShape>(&shape)) {
    const int64_t queries = attention->heads * attention->queries * attention->depth;
    return {queries, 2 * attention->kv_heads * attention->keys * attention->depth, queries};
  }
  const auto [m, n, k, batch] = std::get<MatMulShape>(shape);
  return {batch * m * k, batch * k * n, batch * m * n};
}

std::string NameWith(const Workload& workload, const std::string& shape) {
  return absl::StrCat(workload.label, workload.label.empty() ? "" : " ", shape, " ",
                      workload.type.name, workload.cold ? " cold" : " hot",
                      workload.IsOneShot() ? " one-shot" : "",
                      workload.fast_math ? " fast-math" : "");
}

}  // namespace

absl::StatusOr<AnyShape> ParseAnyShape(absl::string_view text) {
  if (text.find_first_of("hH") != text.npos && absl::StrContains(text, '-'))
    return bench::ParseAttentionShape(text);
  if (text.find_first_of("kK") != text.npos && absl::StrContains(text, '-')) {
    return bench::ParseConvShape(text);
  }
  return bench::ParseMatMulShape(text);
}

bool Workload::AllowFastMath() {
  if (auto* conv = std::get_if<ConvShape>(&shape)) {
    conv->fast_math = true;
    return true;
  }
  fast_math = std::holds_alternative<MatMulShape>(shape) && type.w == DType::kBF16;
  return fast_math;
}

MatMulOptions Workload::ProductOptions() const {
  MatMulOptions options = type.options();
  options.fast_math = fast_math;
  return options;
}

std::string Workload::Name() const {
  return NameWith(*this, std::visit([](const auto& one) { return one.ToString(); }, shape));
}

std::string Workload::SeriesName() const {
  const auto* product = std::get_if<MatMulShape>(&shape);
  if (product == nullptr) return "";
  const std::string batch = product->batch > 1 ? absl::StrCat(product->batch, "x") : "";
  return NameWith(*this, absl::StrCat(batch, "Mx", product->n, "x", product->k));
}

bool Workload::IsOneShot() const {
  const auto* product = std::get_if<MatMulShape>(&shape);
  return product != nullptr && (one_shot || product->batch > 1);
}

bool Workload::CanBeCold() const { return ElementsOf(shape).w >= bench::kFewestColdWeights; }

absl::Status Workload::Validate() const {
  const auto* product = std::get_if<MatMulShape>(&shape);
  const bool f32 = absl::string_view(type.name) == "f32";
  if (const auto* attention = std::get_if<AttentionShape>(&shape)) {
    KILN_RETURN_IF_ERROR(attention->Validate(type));
  }
  if (std::holds_alternative<ConvShape>(shape) && !f32 && IsFloat(type.a)) {
    return absl::InvalidArgumentError("a convolution takes f32, u8i8, i8i8, u8u8 or i8u8");
  }
  if (IsOneShot() && !f32) {
    return absl::InvalidArgumentError("batches and one-shot products are timed in f32 only");
  }
  if (product != nullptr && type.packed != WeightType::kAuto) {
    KILN_RETURN_IF_ERROR(WeightFormat{.type = type.packed}.Validate(product->n, product->k));
  }
  // With the packed copies, and the doubles of the check.
  const auto [a, w, c] = ElementsOf(shape);
  const int64_t w_bytes = product == nullptr ? 8 : type.packed == WeightType::kAuto ? 4 : 1;
  const int64_t needed = 12 * a + 3 * w_bytes * w + 20 * c + 2 * bench::kColdBytes;
  const int64_t memory = bench::PhysicalMemoryBytes();
  if (needed <= memory) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("timing it takes about %d GiB of memory, and this machine has %d",
                      needed >> 30, memory >> 30));
}

absl::StatusOr<NullOperands> NullOperandsOf(const Workload& product, bool transpose_w) {
  const auto [m, n, k, batch] = std::get<MatMulShape>(product.shape);
  const ProductType& type = product.type;
  const auto matrices = [batch = batch](DType dtype, int64_t rows, int64_t cols) {
    return MutableView(nullptr, batch == 1 ? Layout::Strided(dtype, {rows, cols}, {})
                                           : Layout::Strided(dtype, {batch, rows, cols}, {}));
  };
  NullOperands operands = {
      matrices(type.a, m, k),
      transpose_w ? matrices(type.w, n, k).Transposed() : matrices(type.w, k, n),
      matrices(type.c(), m, n)};
  if (!product.IsOneShot()) {
    KILN_ASSIGN_OR_RETURN(const PackedView packed,
                          PackedViewOf(ResolveWeightFormat({type.packed}, type.w), n, k, nullptr));
    operands.w = Input(packed);
  } else if (type.packed != WeightType::kAuto) {
    return absl::InvalidArgumentError(absl::StrCat(
        type.name,
        " weights are always packed beforehand, so there is no batch or one-shot product of them"));
  }
  return operands;
}

}  // namespace kiln::cli
