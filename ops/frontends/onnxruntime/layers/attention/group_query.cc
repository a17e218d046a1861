// com.microsoft.GroupQueryAttention, which onnxruntime-genai's decoders use.

#include <algorithm>

#include "kiln/ops/frontends/onnxruntime/layers/attention/attend.h"
#include "kiln/ops/frontends/onnxruntime/layers/attention/heads.h"
#include "kiln/ops/frontends/onnxruntime/layers/attention/rotary.h"
#include "kiln/ops/frontends/onnxruntime/layers/matchers.h"

namespace kiln::ort {
namespace {

class GroupQueryKernel {
 public:
  enum Input : uint8_t {
    kQuery,
    kKey,
    kValue,
    kPastKey,
    kPastValue,
    kLastPositions,  // seqlens_k
    kTotalLength,
    kCosines,
    kSines,
    kPositions,
    kBias,
    kSinks,
    kInputs,
  };

  GroupQueryKernel(const Context& context, const Node& node, Layer& layer)
      : context_(context),
        ports_(node, layer),
        heads_(node.Int("num_heads")),
        kv_heads_(node.Int("kv_num_heads")),
        window_(node.Int("local_window_size", -1)),
        is_causal_(node.Int("causal", 1) == 1),
        rotates_(node.Int("do_rotary") == 1),
        is_interleaved_(node.Int("rotary_interleaved") == 1) {
    Require(heads_ > 0 && kv_heads_ > 0 && heads_ % kv_heads_ == 0, "its heads form no groups");
    Require(window_ == -1 || (window_ > 0 && is_causal_), "it has an unusual window");
    if (node.Float("scale") != 0) options_.scale = node.Float("scale");
    options_.soft_cap = std::max(node.Float("softcap"), 0.0F);
    static constexpr float kZero = 0;
    if (node.Int("smooth_softmax") == 1) options_.sinks = ViewNd(&kZero, {heads_}, {0});
    Check(PlanAttention(context, options_).status());
  }

  void operator()(Call& call) const {
    AttentionJob job = {.options = options_,
                        .keys_before = window_ > 0 ? window_ - 1 : -1,
                        .keys_after = is_causal_ ? 0 : -1};
    SplitInputs(call, job);
    const int64_t batch = job.q.extent(0);
    const int64_t depth = job.q.cols();
    const int64_t total = TotalLength(call);
    const bool is_prompt = total == job.q.rows();
    ListSequences(call, total, job);

    // A layer that has no new keys reads another's cache.
    const TensorView fresh_keys = job.k;
    const auto kept = [&](int64_t entry) {
      const Sequence& sequence = job.sequences[entry];
      return fresh_keys.rows() == 0 ? sequence.keys : sequence.first_query;
    };
    const auto extend = [&](Input input, const TensorView& fresh, int output) {
      const std::optional<Array> past = ports_.Input(call, input);
      const int64_t capacity = std::max(total, past && past->rank() == 4 ? past->shape[2] : 0);
      const MutableView present =
          ports_.Output(call, output, {batch, kv_heads_, capacity, depth}).view();
      ExtendCache(call, past ? past->view() : MutableView(), fresh, present, kept);
      return present;
    };
    const MutableView keys = extend(kPastKey, fresh_keys, 1);
    job.k = keys;
    job.v = extend(kPastValue, job.v, 2);

    if (rotates_) {
      const std::optional<Array> given = ports_.Input(call, kPositions);
      Require(!given || (given->rank() == 2 && given->shape[0] == batch &&
                         given->shape[1] >= job.q.rows()),
              "position_ids must be [batch, tokens]");
      const auto position = [&](int64_t entry, int64_t token) {
        if (!given) return job.sequences[entry].first_query + token;
        const int64_t* const ids = given->as<int64_t>();
        return is_prompt ? ids[0] + token : ids[entry * job.q.rows() + token];
      };
      const Rotary rotary = {ports_.RequiredInput(call, kCosines),
                             ports_.RequiredInput(call, kSines), is_interleaved_, position};
      const MutableView turned =
          call.Temporary(kFloat, {batch, heads_, job.q.rows(), depth}).view();
      rotary.Apply(call, job.q, turned, [](int64_t) { return int64_t{0}; });
      rotary.Apply(call, fresh_keys, keys, kept);
      job.q = turned;
    }
    if (const std::optional<Array> bias = ports_.Input(call, kBias)) {
      RequireMaskShape(bias->view(), job.q, total);
      job.masks.push_back({bias->view()});
    }
    if (const std::optional<Array> sinks = ports_.Input(call, kSinks))
      job.options.sinks = sinks->view();
    job.y =
        SplitHeads(ports_.Output(call, 0, {batch, job.q.rows(), heads_ * depth}).view(), heads_);
    job.k = Check(job.k.Sliced(2, {0, total}));
    job.v = Check(job.v.Sliced(2, {0, total}));
    Attend(call, context_, std::move(job));
  }

 private:
  void SplitInputs(const Call& call, AttentionJob& job) const {
    const auto split = [&](Input input, int64_t heads) {
      const Array array = ports_.RequiredInput(call, input);
      Require(array.rank() == 3, "query, key and value must be [batch, tokens, width]");
      return SplitHeads(array.view(), heads);
    };
    if (!ports_.Input(call, kKey)) {
      const TensorView packed = split(kQuery, heads_ + 2 * kv_heads_);
      job.q = Check(packed.Sliced(1, {0, heads_}));
      job.k = Check(packed.Sliced(1, {heads_, heads_ + kv_heads_}));
      job.v = Check(packed.Sliced(1, {heads_ + kv_heads_, packed.extent(1)}));
      return;
    }
    job.q = split(kQuery, heads_);
    job.k = split(kKey, kv_heads_);
    job.v = split(kValue, kv_heads_);
    RequireShape("value", job.v, job.k.layout().shape());
  }

  int64_t TotalLength(const Call& call) const {
    const Array total = ports_.RequiredInput(call, kTotalLength);
    Require(total.size() == 1 && *total.as<int32_t>() > 0,
            "total_sequence_length must be one positive number");
    return *total.as<int32_t>();
  }

  // A first prompt may be padded at its end. Later tokens are the last of their sequences.
  void ListSequences(const Call& call, int64_t total, AttentionJob& job) const {
    const Array last = ports_.RequiredInput(call, kLastPositions);
    Require(last.size() == job.q.extent(0), "seqlens_k must have a number for each sequence");
    const bool is_prompt = total == job.q.rows();
    for (const int64_t position : absl::MakeSpan(last.as<int32_t>(), last.size())) {
      const int64_t keys = position + 1;
      Require(keys <= total && keys >= (is_prompt ? 1 : job.q.rows()),
              "seqlens_k does not fit the query and total_sequence_length");
      job.sequences.push_back({keys, is_prompt ? 0 : keys - job.q.rows()});
    }
  }

  Context context_;
  OperatorPorts ports_;
  AttentionOptions options_;
  int64_t heads_;
  int64_t kv_heads_;
  int64_t window_;
  bool is_causal_;
  bool rotates_;
  bool is_interleaved_;
};

}  // namespace

Layer MatchGroupQueryAttention(const Search& search, const Node& node) {
  node.RequireOnly(
      GroupQueryKernel::kInputs,
      {"num_heads", "kv_num_heads", "scale", "softcap", "causal", "local_window_size", "do_rotary",
       "rotary_interleaved", "smooth_softmax", "qk_output", "qk_norm_epsilon", "k_quant_type",
       "v_quant_type", "kv_cache_bit_width", "sliding_window_cache"});
  const Value& query = node.input(0);
  const Value* past = node.optional_input(GroupQueryKernel::kPastKey);
  RequireF32OrKeptF16(node);
  Require((past == nullptr || past->type == query.type) && node.Int("kv_cache_bit_width") == 0 &&
              node.Text("k_quant_type", "NONE") == "NONE" &&
              node.Text("v_quant_type", "NONE") == "NONE",
          "its cache is quantised");
  Require(node.Int("sliding_window_cache") == 0, "its cache slides");
  Require(node.optional_output(3) == nullptr, "its scores are an output");
  Layer layer;
  layer.kernel = GroupQueryKernel(search.session().context(), node, layer);
  return layer;
}

}  // namespace kiln::ort
