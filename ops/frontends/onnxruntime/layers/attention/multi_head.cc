// com.microsoft.MultiHeadAttention, and com.microsoft.Attention, which is the same after a
// projection. onnxruntime.transformers' optimizer makes both.

#include <algorithm>
#include <array>

#include "kiln/ops/frontends/onnxruntime/layers/attention/attend.h"
#include "kiln/ops/frontends/onnxruntime/layers/attention/heads.h"
#include "kiln/ops/frontends/onnxruntime/layers/matchers.h"
#include "kiln/ops/frontends/onnxruntime/layers/product.h"

namespace kiln::ort {
namespace {

// What a mask of integers says of each key.
class PaddingMask {
 public:
  PaddingMask(const Array& mask, int64_t batch, int64_t queries, int64_t keys)
      : values_(mask.as<int32_t>()), batch_(batch), holds_lengths_(mask.rank() == 1) {
    if (holds_lengths_) {
      // The lengths may be followed by the starts, or by numbers that only a GPU uses.
      has_starts_ = mask.size() == 2 * batch;
      Require(mask.size() == batch || has_starts_ || mask.size() == 3 * batch + 2,
              "the mask does not have a length for each sequence");
    } else if (mask.rank() == 3) {
      RequireShape("the mask", mask.view(), {batch, queries, keys});
      entry_stride_ = queries * keys;
      query_stride_ = keys;
    } else if (mask.shape == Shape{batch, 1} || mask.shape == Shape{1, 1}) {
      is_ignored_ = keys != 1 || mask.size() != batch;  // It would mask all keys alike.
      entry_stride_ = 1;
    } else {
      RequireShape("the mask", mask.view(), {batch, keys});
      entry_stride_ = keys;
    }
  }

  bool varies_by_query() const { return query_stride_ != 0; }
  bool Keeps(int64_t entry, int64_t query, int64_t key) const {
    if (holds_lengths_)
      return key < values_[entry] && (!has_starts_ || key >= values_[batch_ + entry]);
    return is_ignored_ || values_[entry * entry_stride_ + query * query_stride_ + key] > 0;
  }

 private:
  const int32_t* values_;
  int64_t batch_;
  bool holds_lengths_;
  bool has_starts_ = false;
  bool is_ignored_ = false;
  int64_t entry_stride_ = 0;
  int64_t query_stride_ = 0;
};

// All that follows the making of Q, K and V.
class MultiHeadCore {
 public:
  MultiHeadCore(const Context& context, const Node& node, size_t mask_input)
      : context_(context),
        mask_input_(mask_input),
        heads_(node.Int("num_heads")),
        padding_bias_(node.Float("mask_filter_value", -10000)),
        is_causal_(node.Int("unidirectional") == 1) {
    RequireF32(node.input(0));
    Require(heads_ > 0, "it has no heads");
    if (node.Float("scale") != 0) options_.scale = node.Float("scale");
    Check(PlanAttention(context, options_).status());
  }

  int64_t heads() const { return heads_; }

  // `job` has Q, K and V. The first `past` of those keys come before the first query.
  void Run(Call& call, const OperatorPorts& ports, AttentionJob job, int64_t past) const {
    constexpr size_t kBiasInput = 5;
    const int64_t batch = job.q.extent(0);
    const int64_t queries = job.q.rows();
    const int64_t keys = job.k.rows();
    RequireShape("key", job.k, {batch, heads_, keys, job.q.cols()});
    RequireShape("value", job.v, {batch, heads_, keys, job.v.cols()});
    job.y =
        SplitHeads(ports.Output(call, 0, {batch, queries, heads_ * job.v.cols()}).view(), heads_);
    job.options = options_;
    job.masked_rows = MaskedRows::kAsSoftmax;

    std::optional<PaddingMask> padding;
    if (const std::optional<Array> mask = ports.Input(call, mask_input_))
      padding.emplace(*mask, batch, queries, keys);
    const std::optional<Array> bias = ports.Input(call, kBiasInput);
    const bool hides_future = is_causal_ && queries > 1;
    if (hides_future && !padding && !bias && past + queries == keys) {
      job.sequences = {{keys, past}};
      job.keys_after = 0;
    } else if (hides_future || padding) {
      // In ONNX Runtime, the future is one more bias, which the last query is spared.
      const bool by_query = hides_future || padding->varies_by_query();
      job.masks.push_back(
          TabulateMask(call, padding ? batch : 1, by_query ? queries : 1, keys,
                       [&](int64_t entry, int64_t query, int64_t key) {
                         if (hides_future && key > past + query && query + 1 < queries)
                           return kLowestFloat;
                         return !padding || padding->Keeps(entry, query, key) ? 0 : padding_bias_;
                       }));
    }
    if (bias) {
      RequireMaskShape(bias->view(), job.q, keys);
      job.masks.push_back({bias->view()});
    }
    Attend(call, context_, std::move(job));
  }

 private:
  Context context_;
  AttentionOptions options_;
  size_t mask_input_;
  int64_t heads_;
  float padding_bias_;
  bool is_causal_;
};

void AddBiasToRow(const float* __restrict from, const float* __restrict bias, int64_t width,
                  float* __restrict to) {
  constexpr int kRun = 16;  // Loops of a fixed length become vectors.
  int64_t col = 0;
  for (; col + kRun <= width; col += kRun) {
    for (int i = 0; i < kRun; ++i) to[col + i] = from[col + i] + bias[col + i];
  }
  for (; col < width; ++col) to[col] = from[col] + bias[col];
}

// `first` is where the tokens' part of the bias starts.
Array WithHeadBias(Call& call, const Array& tokens, const Array& bias, int64_t first) {
  const int64_t width = tokens.shape.back();
  Require(first + width <= bias.size(), "the bias is too short for query, key and value");
  const Array sum = call.Temporary(kFloat, tokens.shape);
  if (sum.size() == 0) return sum;
  call.ForRanges(sum.size() / width, 2 * sum.bytes() * kWorkPerByte, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      AddBiasToRow(tokens.as<float>() + row * width, bias.as<float>() + first, width,
                   sum.as<float>() + row * width);
    }
  });
  return sum;
}

}  // namespace

Layer MatchMultiHeadAttention(const Search& search, const Node& node) {
  enum : uint8_t { kBias = 3, kMask = 4, kPastKey = 6, kPastValue = 7, kInputs = 8 };
  node.RequireOnly(kInputs, {"num_heads", "scale", "mask_filter_value", "unidirectional"});
  Require(node.optional_input(1) != nullptr && node.optional_input(2) != nullptr,
          "its keys and values are packed");
  Require(node.optional_output(3) == nullptr, "its scores are an output");
  Require(node.input(0).type == kFloat || node.optional_input(kBias) == nullptr,
          "its bias is not of f32");
  Layer layer;
  layer.kernel = [core = MultiHeadCore(search.session().context(), node, kMask),
                  ports = OperatorPorts(node, layer)](Call& call) {
    const std::optional<Array> bias = ports.Input(call, kBias);
    std::array<TensorView, 3> qkv;
    for (int64_t i = 0, first = 0; i < 3; ++i) {
      Array tokens = ports.RequiredInput(call, i);
      // Keys and values that come as heads were projected earlier, and have had their bias.
      if (bias && tokens.rank() == 3) tokens = WithHeadBias(call, tokens, *bias, first);
      qkv[i] = SplitHeads(tokens.view(), core.heads());
      first += core.heads() * qkv[i].cols();
    }
    const AttentionJob job = {qkv[0], GrowCache(call, ports, kPastKey, qkv[1], 1),
                              GrowCache(call, ports, kPastValue, qkv[2], 2)};
    core.Run(call, ports, job, job.k.rows() - qkv[1].rows());
  };
  return layer;
}

Layer MatchProjectedAttention(const Search& search, const Node& node) {
  enum : uint8_t { kWeights = 1, kBias = 2, kMask = 3, kPast = 4, kInputs = 6 };
  node.RequireOnly(kInputs, {"num_heads", "scale", "mask_filter_value", "unidirectional",
                             "qkv_hidden_sizes", "do_rotary", "past_present_share_buffer"});
  Require(node.Int("do_rotary") == 0 && node.Int("past_present_share_buffer") == 0,
          "it is in a form for GPUs");
  Session& session = search.session();
  const MultiHeadCore core(session.context(), node, kMask);
  const Value& w = node.input(kWeights);
  Require(w.is_constant && w.rank() == 2, "its weights are not a constant matrix");
  Shape widths = node.Ints("qkv_hidden_sizes");
  if (widths.empty()) widths.assign(3, w.extent(1) / 3);
  Require(widths.size() == 3 && std::ranges::min(widths) > 0 &&
              widths[0] + widths[1] + widths[2] == w.extent(1),
          "its weights are not those of Q, K and V");
  Epilogue epilogue;
  if (const Value* bias = node.optional_input(kBias)) epilogue.Bias(bias->constant().view());
  const PackedWeights weights = session.PackOnce(
      {&w}, "KxN", [&] { return PackWeights(session.context(), w.constant().view()); });
  const MatMulPlan plan = Check(PlanMatMul(session.context(), weights, {.epilogue = epilogue}));

  Layer layer = {.inputs = {&node.input(0)}};
  layer.kernel = [core, plan, widths, ports = OperatorPorts(node, layer, kMask)](Call& call) {
    const Array x = call.Input(0);
    Require(x.rank() == 3, "attention's input must be [batch, tokens, width]");
    const Array projected = call.Temporary(x.type, {x.shape[0], x.shape[1], plan.weights().n()});
    call.Share(WorkOfProduct(x.shape[0] * x.shape[1], plan.weights()), [&](const Resources& share) {
      return plan.Run(x.view(), projected.view(), {}, share);
    });
    std::array<TensorView, 3> qkv;
    for (int64_t i = 0, first = 0; i < 3; first += widths[i++]) {
      qkv[i] =
          SplitHeads(Check(projected.view().Sliced(2, {first, first + widths[i]})), core.heads());
    }
    // One tensor holds both caches.
    const std::optional<Array> past = ports.Input(call, kPast);
    Require(!past || past->rank() == 5, "past must be [2, batch, heads, tokens, depth]");
    const int64_t kept = past ? past->shape[3] : 0;
    if (past || ports.IsRead(call, 1)) {
      const Array present =
          ports.Output(call, 1, {2, x.shape[0], core.heads(), kept + x.shape[1], qkv[1].cols()});
      for (const int i : {0, 1}) {
        const MutableView cache = Check(present.view().Indexed(0, i));
        ExtendCache(call, past ? Check(past->view().Indexed(0, i)) : MutableView(), qkv[1 + i],
                    cache, [&](int64_t) { return kept; });
        qkv[1 + i] = cache;
      }
    }
    core.Run(call, ports, {qkv[0], qkv[1], qkv[2]}, kept);
  };
  return layer;
}

}  // namespace kiln::ort
