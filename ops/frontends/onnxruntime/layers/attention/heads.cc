#include "kiln/ops/frontends/onnxruntime/layers/attention/heads.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace kiln::ort {

OperatorPorts::OperatorPorts(const Node& node, Layer& layer, size_t first_input)
    : type_(node.output().type), inputs_(node.inputs.size()), outputs_(node.outputs.size()) {
  layer.nodes.push_back(&node);
  for (size_t i = first_input; i < inputs_.size(); ++i) {
    if (node.inputs[i] != nullptr) inputs_[i] = layer.AddInput(*node.inputs[i]);
  }
  for (size_t i = 0; i < outputs_.size(); ++i) {
    if (node.outputs[i] != nullptr) outputs_[i] = layer.AddOutput(*node.outputs[i]);
  }
}

std::optional<Array> OperatorPorts::Input(const Call& call, size_t index) const {
  const std::optional<int> port = index < inputs_.size() ? inputs_[index] : std::nullopt;
  return port ? std::optional(call.Input(*port)) : std::nullopt;
}

Array OperatorPorts::RequiredInput(const Call& call, size_t index) const {
  if (const std::optional<Array> input = Input(call, index)) return *input;
  throw std::runtime_error(absl::StrCat("attention lacks its input ", index));
}

bool OperatorPorts::IsRead(const Call& call, size_t output) const {
  const std::optional<int> port = output < outputs_.size() ? outputs_[output] : std::nullopt;
  return port && call.IsRead(*port);
}

Array OperatorPorts::Output(Call& call, size_t index, const Shape& shape) const {
  const std::optional<int> port = index < outputs_.size() ? outputs_[index] : std::nullopt;
  return port ? call.Output(*port, shape) : call.Temporary(type_, shape);
}

void RequireShape(const char* name, const TensorView& view, absl::Span<const int64_t> shape) {
  if (view.layout().shape() == shape) return;
  throw std::runtime_error(absl::StrCat(name, " is ", ShapeText(view.layout().shape()), ", where ",
                                        ShapeText(shape), " is due"));
}

void RequireMaskShape(const TensorView& mask, const TensorView& q, int64_t keys) {
  const Shape scores = {q.extent(0), q.extent(1), q.extent(2), keys};
  const absl::Span<const int64_t> shape = mask.layout().shape();
  if (shape.back() == keys && Broadcast(shape, scores) == scores) return;
  throw std::runtime_error(
      absl::StrCat("a mask is ", ShapeText(shape), ", but the scores are ", ShapeText(scores)));
}

MutableView SplitHeads(const MutableView& tokens, int64_t heads) {
  if (tokens.rank() == 4) return tokens;
  if (tokens.rank() != 3 || heads <= 0 || tokens.cols() % heads != 0) {
    throw std::runtime_error(absl::StrCat("cannot split ", ShapeText(tokens.layout().shape()),
                                          " into ", heads, " heads"));
  }
  const int64_t depth = tokens.cols() / heads;
  return {tokens.data(),
          {.dtype = tokens.dtype(),
           .rank = 4,
           .extents = {tokens.extent(0), heads, tokens.rows(), depth},
           .strides = {tokens.stride(0), depth * tokens.stride(2), tokens.stride(1),
                       tokens.stride(2)}}};
}

void ForEachHead(Call& call, const TensorView& view, int64_t bytes,
                 absl::FunctionRef<void(int64_t, int64_t)> task) {
  if (view.layout().HasZeroExtent()) return;
  const int64_t heads = view.extent(1);
  call.ForRanges(view.extent(0) * heads, bytes * kWorkPerByte, [&](Range range) {
    for (int64_t i = range.begin; i < range.end; ++i) task(i / heads, i % heads);
  });
}

void ExtendCache(Call& call, const TensorView& past, const TensorView& fresh,
                 const MutableView& present, absl::FunctionRef<int64_t(int64_t)> kept) {
  const int64_t past_tokens = past.rank() == 4 ? past.rows() : 0;
  Shape shape = {present.extent(0), present.extent(1), fresh.rows(), present.cols()};
  RequireShape("the new part of a cache", fresh, shape);
  shape[2] = past_tokens;
  if (past.rank() != 0) RequireShape("a past cache", past, shape);
  Require(fresh.dtype() == present.dtype() && (past.rank() == 0 || past.dtype() == fresh.dtype()),
          "a cache has another type than its keys");
  for (int64_t entry = 0; entry < present.extent(0); ++entry) {
    Require(kept(entry) >= 0 && kept(entry) <= past_tokens &&
                kept(entry) + fresh.rows() <= present.rows(),
            "a sequence's length does not fit its cache");
  }
  const bool is_shared = past_tokens > 0 && past.data() == present.data();
  Require(!is_shared || past_tokens == present.rows(), "a shared cache cannot grow");

  const int64_t element_bytes = BytesOf(present.dtype());
  const int64_t token_bytes = present.cols() * element_bytes;
  const int64_t bytes =
      ElementsIn((is_shared ? fresh.layout() : present.layout()).shape()) * 2 * element_bytes;
  const int64_t run_bytes = fresh.stride(3) == 1 ? token_bytes : element_bytes;
  ForEachHead(call, present, bytes, [&](int64_t entry, int64_t head) {
    std::byte* const first = TokenOf(present, entry, head, 0);
    std::byte* to = first + kept(entry) * token_bytes;
    if (!is_shared && to > first) std::copy_n(TokenOf(past, entry, head, 0), to - first, first);
    for (int64_t token = 0; token < fresh.rows(); ++token) {
      const std::byte* const from = TokenOf(fresh, entry, head, token);
      for (int64_t done = 0; done < token_bytes; done += run_bytes)
        to = std::copy_n(from + done * fresh.stride(3), run_bytes, to);
    }
    if (!is_shared) std::fill(to, first + present.rows() * token_bytes, std::byte{0});
  });
}

TensorView GrowCache(Call& call, const OperatorPorts& ports, size_t past_input,
                     const TensorView& fresh, size_t present_output) {
  const std::optional<Array> past = ports.Input(call, past_input);
  if (!past && !ports.IsRead(call, present_output)) return fresh;
  const int64_t kept = past && past->rank() == 4 ? past->shape[2] : 0;
  const Shape shape = {fresh.extent(0), fresh.extent(1), kept + fresh.rows(), fresh.cols()};
  const MutableView present = ports.Output(call, present_output, shape).view();
  ExtendCache(call, past ? past->view() : MutableView(), fresh, present,
              [&](int64_t) { return kept; });
  return present;
}

}  // namespace kiln::ort
