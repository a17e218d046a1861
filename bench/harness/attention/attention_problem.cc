#include "kiln/bench/harness/attention/attention_problem.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/str_format.h"
#include "kiln/bench/check/attention_reference.h"
#include "kiln/bench/harness/memory.h"
#include "kiln/bench/harness/random_values.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/tensor/element.h"
#include "kiln/ops/attention/float_rows.h"

namespace kiln::bench {
namespace {

void FillCache(absl::Span<std::byte> cache, const ProductType& type) {
  if (const size_t block_bytes = CacheBlockBytes(type.packed); block_bytes > 0) {
    FillWithRandomBytes(cache, /*seed=*/2);
    for (size_t block = 0; block < cache.size(); block += block_bytes)
      WriteElement(&cache[block], DType::kF16, 0, 1.0 / 64);
    return;
  }
  const int64_t count = std::ssize(cache) / BytesOf(type.w);
  const std::vector<float> values = NormalFloats(count, /*seed=*/2);
  for (int64_t i = 0; i < count; ++i) WriteElement(cache.data(), type.w, i, values[i]);
}

}  // namespace

AttentionProblem::AttentionProblem(const AttentionShape& shape, const ProductType& type, bool cold)
    : shape_(shape),
      options_(AttentionShape::OptionsFor(type)),
      cache_layout_(shape.CacheLayout(type)),
      cache_bytes_(shape.kv_heads * shape.keys * cache_layout_.extents[2] *
                   BytesOf(cache_layout_.dtype)),
      copies_(cold ? ColdCopies(2 * cache_bytes_) : 1),
      q_(RandomFloats(shape.heads * shape.queries * shape.depth, /*seed=*/1)),
      output_(Allocate<float>(shape.heads * shape.queries * shape.depth)),
      caches_(Allocate<std::byte>(2 * cache_bytes_ * static_cast<int64_t>(copies_))) {
  FillCache(absl::MakeSpan(caches_.get(), 2 * cache_bytes_), type);
  for (size_t copy = 1; copy < copies_; ++copy)
    std::memcpy(caches_.get() + copy * 2 * cache_bytes_, caches_.get(), 2 * cache_bytes_);
}

AttentionInputs AttentionProblem::Inputs(size_t copy) const {
  const std::byte* const k = caches_.get() + copy * 2 * cache_bytes_;
  return {{q_.get(), shape_.QueryLayout()}, {k, cache_layout_}, {k + cache_bytes_, cache_layout_}};
}

Contender AttentionProblem::Kiln(const Context& context) {
  return {.name = "kiln", .call = [this, context] {
            copy_ = (copy_ + 1) % copies_;
            return Attention(context, Inputs(copy_), {output_.get(), shape_.QueryLayout()},
                             options_);
          }};
}

absl::Status AttentionProblem::Check(const Contender& contender) {
  std::fill_n(output_.get(), shape_.heads * shape_.queries * shape_.depth, NAN);
  KILN_RETURN_IF_ERROR(contender.call());
  const Layout layout = shape_.QueryLayout();
  std::vector<float> expected(shape_.heads * shape_.depth);
  for (const int64_t query : {int64_t{0}, shape_.queries / 2, shape_.queries - 1}) {
    AttentionInputs one = Inputs(0);
    const Range seen = {0, shape_.keys - shape_.queries + query + 1};
    KILN_ASSIGN_OR_RETURN(one.q, one.q.Sliced(1, {query, query + 1}));
    KILN_ASSIGN_OR_RETURN(one.k, one.k.Sliced(1, seen));
    KILN_ASSIGN_OR_RETURN(one.v, one.v.Sliced(1, seen));
    ReferenceAttention(
        one, {expected.data(), Layout::Strided(DType::kF32, {shape_.heads, 1, shape_.depth}, {})},
        options_);
    for (int64_t head = 0; head < shape_.heads; ++head) {
      const float* const actual =
          output_.get() + head * layout.strides[0] + query * layout.strides[1];
      if (!std::equal(actual, actual + shape_.depth, &expected[head * shape_.depth]))
        return absl::InternalError(absl::StrFormat("query %d of head %d is wrong", query, head));
    }
  }
  return absl::OkStatus();
}

Contest ContestOn(const std::shared_ptr<AttentionProblem>& problem) {
  const AttentionShape& shape = problem->shape_;
  const double mean_keys = static_cast<double>(2 * shape.keys - shape.queries + 1) / 2;
  return {
      .check = [problem](const Contender& one) { return problem->Check(one); },
      .operations = 4 * static_cast<double>(shape.heads * shape.queries * shape.depth) * mean_keys,
      .bytes = 2 * static_cast<double>(problem->cache_bytes_),
      .bytes_come_from_dram = problem->copies_ > 1};
}

}  // namespace kiln::bench
