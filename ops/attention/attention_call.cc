#include "kiln/ops/attention/attention_call.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/platform/fp_mode.h"
#include "kiln/core/tensor/element.h"
#include "kiln/core/tensor/overlap.h"
#include "kiln/ops/attention/float_rows.h"
#include "kiln/storage/input/gemm_operand.h"

namespace kiln {
namespace {

// Far beyond any model's, and it bounds the scratch.
constexpr int64_t kMostHeadDepth = 1 << 16;

template <typename... Arguments>
absl::Status BadAttention(const absl::FormatSpec<Arguments...>& format,
                          const Arguments&... arguments) {
  return absl::InvalidArgumentError(
      absl::StrCat("Attention: ", StringPrintf(format, arguments...)));
}

// Counted from the last axis, as 1. An axis that the layout lacks has one entry.
int64_t ExtentFromEnd(const Layout& layout, int axis) {
  return axis <= layout.rank ? layout.extents[layout.rank - axis] : 1;
}

HeadTensor HeadTensorOf(const TensorView& view, WeightType blocks = WeightType::kAuto) {
  const Layout& layout = view.layout();
  const auto bytes = [&](int axis) {
    return ExtentFromEnd(layout, axis) > 1
               ? layout.strides[layout.rank - axis] * BytesOf(layout.dtype)
               : 0;
  };
  HeadTensor tensor = {
      OrNowhere(view.data()),  layout.dtype, blocks, {}, bytes(3), bytes(2), bytes(1),
      ExtentFromEnd(layout, 1)};
  for (int i = 0; i < kMaxAttentionBatchAxes; ++i) tensor.batch_bytes[i] = bytes(4 + i);
  return tensor;
}

// Returns the depth of a row.
absl::StatusOr<int64_t> CheckHeadTensor(const char* name, const Layout& layout, WeightType blocks) {
  if (const absl::Status status = layout.Validate(); !status.ok())
    return BadAttention("%s: %s", name, status.message());
  if (layout.rank < 2)
    return BadAttention("%s is %s, but must be [..., heads, tokens, depth].", name,
                        layout.ToString());
  int64_t depth = ExtentFromEnd(layout, 1);
  if (blocks != WeightType::kAuto) {
    const int block_bytes = CacheBlockBytes(blocks);
    if (layout.dtype != DType::kU8 || depth % block_bytes != 0 ||
        (depth > 0 && layout.strides[layout.rank - 1] != 1)) {
      return BadAttention(
          "%s is %s, but as %s it must be u8, with rows of whole blocks of %d adjacent bytes.",
          name, layout.ToString(), WeightTypeName(blocks), block_bytes);
    }
    depth = depth / block_bytes * kCacheBlockDepth;
  } else if (!IsFloat(layout.dtype)) {
    return BadAttention(
        "%s is %s, but must be f32, f16 or bf16. For K and V in blocks, give their type.", name,
        layout.ToString());
  }
  if (depth <= kMostHeadDepth || layout.HasZeroExtent()) return depth;
  return BadAttention("%s has a depth of %d, past the limit of %d.", name, depth, kMostHeadDepth);
}

absl::Status CheckBatchAxes(const char* name, const Layout& layout, const Layout& output) {
  for (int axis = 4; axis <= layout.rank; ++axis) {
    const int64_t extent = ExtentFromEnd(layout, axis);
    if (extent != 1 && extent != ExtentFromEnd(output, axis)) {
      return BadAttention("the batch axes of %s, %s, do not broadcast to those of the output, %s.",
                          name, layout.ToString(), output.ToString());
    }
  }
  return absl::OkStatus();
}

absl::Status CheckHeadShapes(const AttentionInputs& inputs, const Layout& output,
                             const AttentionCall& call, int64_t k_depth) {
  const auto q = [&] { return inputs.q.layout().ToString(); };
  const auto k = [&] { return inputs.k.layout().ToString(); };
  const Layout& v = inputs.v.layout();
  if (k_depth != call.depth)
    return BadAttention("Q, %s, has a depth of %d, but K, %s, has %d.", q(), call.depth, k(),
                        k_depth);
  if (ExtentFromEnd(v, 3) != call.kv_heads || ExtentFromEnd(v, 2) != call.cache_rows) {
    return BadAttention("K, %s, has %d heads of %d keys, so V must too, but it is %s.", k(),
                        call.kv_heads, call.cache_rows, v.ToString());
  }
  if (call.kv_heads == 0 ? call.heads != 0 : call.heads % call.kv_heads != 0) {
    return BadAttention("Q, %s, has %d heads, which is no multiple of the %d of K, %s.", q(),
                        call.heads, call.kv_heads, k());
  }
  if (ExtentFromEnd(output, 3) != call.heads || ExtentFromEnd(output, 2) != call.queries ||
      ExtentFromEnd(output, 1) != call.value_depth) {
    return BadAttention("the output is %s, but Q, %s, and V, %s, need it to be [..., %d, %d, %d].",
                        output.ToString(), q(), v.ToString(), call.heads, call.queries,
                        call.value_depth);
  }
  KILN_RETURN_IF_ERROR(CheckBatchAxes("Q", inputs.q.layout(), output));
  KILN_RETURN_IF_ERROR(CheckBatchAxes("K", inputs.k.layout(), output));
  return CheckBatchAxes("V", v, output);
}

absl::Status CheckMask(const Layout& mask, const Layout& output, const AttentionCall& call) {
  if (const absl::Status status = mask.Validate(); !status.ok())
    return BadAttention("the mask: %s", status.message());
  if (!IsFloat(mask.dtype) && BitsOf(mask.dtype) != 8)
    return BadAttention("the mask is %s, but must hold floats or 8-bit integers.", mask.ToString());
  const std::array wanted = {call.keys, call.queries, call.heads};
  for (int axis = 1; axis <= 3; ++axis) {
    if (ExtentFromEnd(mask, axis) == 1 || ExtentFromEnd(mask, axis) == wanted[axis - 1]) continue;
    return BadAttention(
        "the mask, %s, does not broadcast to [..., %d, %d, %d]: heads, queries and keys.",
        mask.ToString(), call.heads, call.queries, call.keys);
  }
  return CheckBatchAxes("the mask", mask, output);
}

// Gives it the axes of heads and queries, so that it broadcasts as a mask does.
absl::StatusOr<HeadTensor> KeyRowsOf(const TensorView& key_rows, const Layout& output) {
  Layout layout = key_rows.layout();
  if (const absl::Status status = layout.Validate(); !status.ok())
    return BadAttention("key_rows: %s", status.message());
  if (layout.dtype != DType::kI32 || layout.rank > kMaxAttentionBatchAxes + 1)
    return BadAttention("key_rows is %s, but must be i32, [..., keys].", layout.ToString());
  const int last = layout.rank - 1;
  layout.rank += 2;
  layout.extents[last + 2] = std::exchange(layout.extents[last], 1);
  layout.strides[last + 2] = layout.strides[last];
  layout.extents[last + 1] = 1;
  KILN_RETURN_IF_ERROR(CheckBatchAxes("key_rows", layout, output));
  return HeadTensorOf({key_rows.data(), layout});
}

absl::Status CheckKeyRows(const AttentionCall& call) {
  for (int64_t index = 0; index < call.batch && call.has_key_rows && !call.empty(); ++index) {
    const AttentionCall one = call.InBatch(index);
    int32_t highest = -1;
    for (int64_t key = 0; key < call.keys; ++key) highest = std::max(highest, one.RowOfKey(key));
    if (highest >= call.cache_rows)
      return BadAttention("key_rows holds %d, but K and V have %d rows.", highest, call.cache_rows);
  }
  return absl::OkStatus();
}

absl::Status CheckMemory(const AttentionInputs& inputs, const AttentionOptions& options,
                         const MutableView& output) {
  if (output.data() == nullptr && !output.layout().HasZeroExtent())
    return BadAttention("the output is null.");
  if (FindSelfOverlap(output.layout()) != Overlap::kNo) {
    return BadAttention("the strides of the output, %s, put several results in one place.",
                        output.layout().ToString());
  }
  for (const auto& [name, view] : {std::pair{"Q", &inputs.q},
                                   {"K", &inputs.k},
                                   {"V", &inputs.v},
                                   {"the mask", &inputs.mask},
                                   {"key_rows", &inputs.key_rows},
                                   {"alibi_slopes", &options.alibi_slopes},
                                   {"sinks", &options.sinks}}) {
    if (view->rank() == 0 || view->layout().HasZeroExtent()) continue;
    if (view->data() == nullptr) return BadAttention("%s is null.", name);
    if (FindOverlap(output.data(), output.layout(), view->data(), view->layout()) != Overlap::kNo)
      return BadAttention("the output shares elements with %s. Write it to separate memory.", name);
  }
  return absl::OkStatus();
}

absl::Status CheckValuesByHead(const char* name, const TensorView& values, bool must_be_finite) {
  if (values.rank() == 0) return absl::OkStatus();
  KILN_RETURN_IF_ERROR(values.layout().Validate());
  if (values.rank() != 1 || !IsFloat(values.dtype()))
    return BadAttention("%s is %s, but must be a float for each head.", name,
                        values.layout().ToString());
  if (values.data() == nullptr && values.extent(0) > 0) return BadAttention("%s is null.", name);
  const int64_t distinct =
      values.stride(0) == 0 ? std::min<int64_t>(1, values.extent(0)) : values.extent(0);
  for (int64_t head = 0; head < distinct && must_be_finite; ++head) {
    const double value = ReadElement(values.data(), values.dtype(), head * values.stride(0));
    if (!std::isfinite(value))
      return BadAttention("%s[%d] is %g, but must be finite.", name, head, value);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckAttentionOptions(const AttentionOptions& options) {
  if (!std::isfinite(options.scale.value_or(1)))
    return BadAttention("scale is %g, but must be finite.", *options.scale);
  if (options.window < 0)
    return BadAttention("window is %d, but cannot be negative.", options.window);
  if (options.soft_cap != 0 && !(std::isnormal(options.soft_cap) && options.soft_cap > 0))
    return BadAttention("soft_cap is %g, but must be positive, or zero for none.",
                        options.soft_cap);
  for (const WeightType type : {options.k_type, options.v_type}) {
    if (type != WeightType::kAuto && CacheBlockBytes(type) == 0)
      return BadAttention("K and V may be floats, q8_0 or q4_0, but not blocks of %s.",
                          WeightTypeName(type));
  }
  KILN_RETURN_IF_ERROR(CheckValuesByHead("alibi_slopes", options.alibi_slopes, true));
  return CheckValuesByHead("sinks", options.sinks, /*must_be_finite=*/false);
}

absl::StatusOr<AttentionCall> AttentionCall::Of(const AttentionInputs& inputs,
                                                const MutableView& output,
                                                const AttentionOptions& options, bool query_only) {
  const FpModeGuard guard(/*flush_denormals=*/false);  // The scale is rounded here.
  KILN_RETURN_IF_ERROR(CheckAttentionOptions(options));
  AttentionCall call = {.options = &options};
  KILN_ASSIGN_OR_RETURN(call.depth, CheckHeadTensor("Q", inputs.q.layout(), WeightType::kAuto));
  KILN_ASSIGN_OR_RETURN(const int64_t k_depth,
                        CheckHeadTensor("K", inputs.k.layout(), options.k_type));
  KILN_ASSIGN_OR_RETURN(call.value_depth, CheckHeadTensor("V", inputs.v.layout(), options.v_type));
  KILN_RETURN_IF_ERROR(CheckHeadTensor("the output", output.layout(), WeightType::kAuto).status());
  call.heads = ExtentFromEnd(inputs.q.layout(), 3);
  call.queries = ExtentFromEnd(inputs.q.layout(), 2);
  call.kv_heads = ExtentFromEnd(inputs.k.layout(), 3);
  call.keys = call.cache_rows = ExtentFromEnd(inputs.k.layout(), 2);
  call.has_key_rows = inputs.key_rows.rank() != 0;
  if (call.has_key_rows) {
    KILN_ASSIGN_OR_RETURN(call.key_rows, KeyRowsOf(inputs.key_rows, output.layout()));
    call.keys = call.key_rows.elements;
  }
  KILN_RETURN_IF_ERROR(CheckHeadShapes(inputs, output.layout(), call, k_depth));
  call.has_mask = inputs.mask.rank() != 0;
  if (call.has_mask) KILN_RETURN_IF_ERROR(CheckMask(inputs.mask.layout(), output.layout(), call));
  for (const auto& [name, values] :
       {std::pair{"alibi_slopes", &options.alibi_slopes}, {"sinks", &options.sinks}}) {
    if (values->rank() != 0 && values->extent(0) != call.heads)
      return BadAttention("%s has %d values, but Q has %d heads.", name, values->extent(0),
                          call.heads);
  }
  if (!query_only) KILN_RETURN_IF_ERROR(CheckMemory(inputs, options, output));

  call.q = HeadTensorOf(inputs.q);
  call.k = HeadTensorOf(inputs.k, options.k_type);
  call.v = HeadTensorOf(inputs.v, options.v_type);
  call.mask = HeadTensorOf(inputs.mask);
  call.output = HeadTensorOf(output);
  for (int i = 0; i < kMaxAttentionBatchAxes; ++i) {
    call.batch_extents[i] = ExtentFromEnd(output.layout(), 4 + i);
    call.batch *= call.batch_extents[i];
  }
  const float scale =
      options.scale.value_or(1 / std::sqrt(static_cast<float>(std::max<int64_t>(call.depth, 1))));
  call.query_factor = options.soft_cap > 0 ? scale / options.soft_cap : scale;
  if (!query_only) KILN_RETURN_IF_ERROR(CheckKeyRows(call));
  return call;
}

AttentionCall AttentionCall::InBatch(int64_t index) const {
  AttentionCall one = *this;
  for (int i = 0; i < kMaxAttentionBatchAxes && index > 0; index /= batch_extents[i++]) {
    for (HeadTensor* tensor : {&one.q, &one.k, &one.v, &one.mask, &one.key_rows, &one.output})
      tensor->data += index % batch_extents[i] * tensor->batch_bytes[i];
  }
  return one;
}

}  // namespace kiln
