// FLASH_ATTN_EXT. The sources are Q, K and V as [sequences, heads, tokens, depth], and three that
// may be null: a mask, the sinks, and the rows of a shared cache that each sequence attends to.

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

#include "absl/container/inlined_vector.h"
#include "kiln/ops/frontends/llama/operation.h"
#include "kiln/ops/frontends/llama/tensor_views.h"

namespace kiln::llama {
namespace {

constexpr int64_t kBlockDepth = 32;  // Of Q8_0 and of Q4_0.

struct AttentionSources {
  explicit AttentionSources(const ggml_tensor& node)
      : q(*node.src[0]),
        k(*node.src[1]),
        v(*node.src[2]),
        mask(node.src[3]),
        sinks(node.src[4]),
        rows(node.src[5]) {}

  const ggml_tensor& q;
  const ggml_tensor& k;
  const ggml_tensor& v;
  const ggml_tensor* mask;
  const ggml_tensor* sinks;
  const ggml_tensor* rows;
};

// kAuto for floats, and unset for a type that attention cannot read.
std::optional<WeightType> CacheTypeOf(const ggml_tensor& cache) {
  if (cache.type == GGML_TYPE_Q8_0) return WeightType::kQ8_0;
  if (cache.type == GGML_TYPE_Q4_0) return WeightType::kQ4_0;
  return FloatTypeOf(cache.type) ? std::optional(WeightType::kAuto) : std::nullopt;
}

TensorView CacheOf(const ggml_tensor& cache) {
  if (FloatTypeOf(cache.type)) return AxesOf(cache, 4);
  const auto bytes = [&](int axis) { return static_cast<int64_t>(cache.nb[axis]); };
  const int64_t row_bytes = cache.ne[0] / kBlockDepth * bytes(0);
  return {cache.data,
          Layout::Strided(DType::kU8, {cache.ne[3], cache.ne[2], cache.ne[1], row_bytes},
                          {bytes(3), bytes(2), bytes(1), 1})};
}

// ggml can also repeat a shorter axis, which no model asks for.
bool TakesFlashAttention(const ggml_tensor& node) {
  const AttentionSources in(node);
  const auto broadcasts = [&](const ggml_tensor* tensor, int axis) {
    return tensor == nullptr || tensor->ne[axis] == 1 || tensor->ne[axis] == in.q.ne[axis];
  };
  return in.q.type == GGML_TYPE_F32 && CacheTypeOf(in.k) && CacheTypeOf(in.v) &&
         in.k.ne[2] == in.v.ne[2] && broadcasts(&in.k, 3) && broadcasts(&in.v, 3) &&
         broadcasts(in.mask, 2) && broadcasts(in.mask, 3) &&
         std::all_of(node.src + 6, std::end(node.src), std::logical_not<>());
}

// As in the ALiBi paper: powers of one ratio for a power of two of heads, and for any more heads
// every other power of its square root.
absl::InlinedVector<float, 128> AlibiSlopes(int64_t heads, float max_bias) {
  absl::InlinedVector<float, 128> slopes(max_bias > 0 ? heads : 0);
  const auto first = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(heads)));
  for (int64_t head = 0; head < std::ssize(slopes); ++head) {
    const double power =
        head < first ? static_cast<double>(head + 1) : static_cast<double>(head - first) + 0.5;
    slopes[head] = static_cast<float>(std::exp2(-max_bias * power / static_cast<double>(first)));
  }
  return slopes;
}

absl::Status RunFlashAttention(const ggml_tensor& node, const Worker& worker) {
  const AttentionSources in(node);
  const auto parameter = [&](int index) { return std::bit_cast<float>(node.op_params[index]); };
  AttentionInputs inputs = {AxesOf(in.q, 4), CacheOf(in.k), CacheOf(in.v)};
  AttentionOptions options = {.scale = parameter(0),
                              .soft_cap = std::abs(parameter(2)),
                              .k_type = CacheTypeOf(in.k).value_or(WeightType::kAuto),
                              .v_type = CacheTypeOf(in.v).value_or(WeightType::kAuto)};
  if (in.rows != nullptr) inputs.key_rows = AxesOf(*in.rows, 2);
  if (in.sinks != nullptr) options.sinks = AxesOf(*in.sinks, 1);
  // The slopes multiply the mask, which holds the distances.
  const auto slopes = AlibiSlopes(in.q.ne[2], in.mask != nullptr ? parameter(1) : 0);
  if (!slopes.empty()) options.alibi_slopes = View(slopes.data(), std::ssize(slopes));
  if (in.mask != nullptr) {
    Layout unpadded = AxesOf(*in.mask, 4).layout();
    unpadded.extents[2] = in.q.ne[1];
    unpadded.extents[3] = in.rows != nullptr ? in.rows->ne[0] : in.k.ne[1];
    inputs.mask = {in.mask->data, unpadded};
  }
  // The result has a token's heads side by side.
  Layout output = AxesOf(node, 4).layout();
  std::swap(output.extents[1], output.extents[2]);
  std::swap(output.strides[1], output.strides[2]);
  return Attention(SerialContext(), inputs, {node.data, output}, options, worker.share());
}

// Kiln keeps scratch for each thread.
int64_t NoWorkBytes(const ggml_tensor& /*node*/, int /*threads*/) { return 0; }

}  // namespace

const Operation kFlashAttention = {GGML_OP_FLASH_ATTN_EXT, TakesFlashAttention, NoWorkBytes,
                                   RunFlashAttention};

}  // namespace kiln::llama
