#include "kiln/bench/harness/attention/attention_shape.h"

#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "kiln/bench/harness/matmul_shape.h"
#include "kiln/ops/attention/float_rows.h"

namespace kiln::bench {
namespace {

Layout HeadsLayout(DType dtype, int64_t heads, int64_t tokens, int64_t row, bool interleaved) {
  if (!interleaved) return Layout::Strided(dtype, {heads, tokens, row}, {});
  return Layout::Strided(dtype, {heads, tokens, row}, {row, heads * row, 1});
}

}  // namespace

Layout AttentionShape::QueryLayout() const {
  return HeadsLayout(DType::kF32, heads, queries, depth, interleaved);
}

absl::Status AttentionShape::Validate(const ProductType& type) const {
  const bool blocks = type.packed != WeightType::kAuto;
  if (!IsFloat(type.w) || (blocks && CacheBlockBytes(type.packed) == 0))
    return absl::InvalidArgumentError("attention takes f32, f16, bf16, q8_0 or q4_0");
  if (blocks && depth % kCacheBlockDepth != 0)
    return absl::InvalidArgumentError(
        absl::StrCat("the depth must be a multiple of ", kCacheBlockDepth));
  return absl::OkStatus();
}

Layout AttentionShape::CacheLayout(const ProductType& type) const {
  if (type.packed == WeightType::kAuto)
    return HeadsLayout(type.w, kv_heads, keys, depth, interleaved);
  return HeadsLayout(DType::kU8, kv_heads, keys,
                     depth / kCacheBlockDepth * CacheBlockBytes(type.packed), interleaved);
}

AttentionOptions AttentionShape::OptionsFor(const ProductType& type) {
  return {.causal = true, .k_type = type.packed, .v_type = type.packed};
}

std::string AttentionShape::ToString() const {
  return absl::StrCat(queries, "x", keys, "x", depth, "-h", heads,
                      kv_heads < heads ? absl::StrCat("kv", kv_heads) : "", interleaved ? "i" : "");
}

absl::StatusOr<AttentionShape> ParseAttentionShape(absl::string_view text) {
  const auto refuse = [&](absl::string_view why) {
    return absl::InvalidArgumentError(absl::StrCat("'", text, "' ", why));
  };
  const std::string lower = absl::AsciiStrToLower(text);
  absl::string_view rest = lower;
  AttentionShape shape = {.interleaved = absl::ConsumeSuffix(&rest, "i")};
  const std::pair<std::string, std::string> halves = absl::StrSplit(rest, absl::MaxSplits("-h", 1));
  const std::vector<absl::string_view> heads = absl::StrSplit(halves.second, "kv");
  const absl::StatusOr<MatMulShape> sides = ParseMatMulShape(halves.first);
  const auto read = [](absl::string_view number, int64_t& count) {
    return absl::SimpleAtoi(number, &count) && count >= 1 && count <= 1024;
  };
  if (!sides.ok() || sides->batch > 1 || heads.size() > 2 || !read(heads.front(), shape.heads) ||
      !read(heads.back(), shape.kv_heads)) {
    return refuse(
        "is not an attention. Write QUERIESxKEYSxDEPTH-hHEADS[kvHEADS][i], such as "
        "1x4096x64-h32kv8, with at most 1024 heads.");
  }
  shape.queries = sides->m;
  shape.keys = sides->n;
  shape.depth = sides->k;
  if (shape.heads % shape.kv_heads != 0)
    return refuse("has query heads that its key-value heads do not divide.");
  if (shape.queries > shape.keys) return refuse("has more queries than keys.");
  if (shape.keys > (int64_t{1} << 36) / shape.depth) return refuse("is too large.");
  return shape;
}

}  // namespace kiln::bench
