// ONNX's own Attention, from operator set 23.

#include <algorithm>
#include <numeric>

#include "kiln/ops/frontends/onnxruntime/layers/attention/attend.h"
#include "kiln/ops/frontends/onnxruntime/layers/attention/heads.h"
#include "kiln/ops/frontends/onnxruntime/layers/attention/rearrangements.h"
#include "kiln/ops/frontends/onnxruntime/layers/matchers.h"

namespace kiln::ort {
namespace {

// How many heads in a row are the same memory. Exporters repeat K and V for the heads of Q.
int64_t RepeatsOfHeads(Call& call, const Rearranged& heads) {
  if (heads.rank() != 4) return 1;
  const Shape& shape = heads.shape();
  for (const int64_t seam : heads.Seams()) {
    const int64_t repeats = seam / (shape[2] * shape[3]);
    if (repeats <= 1 || seam % (shape[2] * shape[3]) != 0 || shape[1] % repeats != 0) continue;
    Rearranged split = heads;
    split.Reshape({shape[0], shape[1] / repeats, repeats, shape[2], shape[3]});
    return split.View(call).stride(2) == 0 ? repeats : 1;
  }
  return 1;
}

void DropRepeatedHeads(Call& call, Rearranged& k, Rearranged& v) {
  const int64_t repeats = std::gcd(RepeatsOfHeads(call, k), RepeatsOfHeads(call, v));
  if (repeats == 1) return;
  for (Rearranged* heads : {&k, &v}) {
    const Shape shape = heads->shape();
    heads->Reshape({shape[0], shape[1] / repeats, repeats, shape[2], shape[3]});
    heads->Slice(call, 2, {0, 1});
    heads->Reshape({shape[0], shape[1] / repeats, shape[2], shape[3]});
  }
}

class StandardAttentionKernel {
 public:
  enum Input : uint8_t { kMask = 3, kPastKey, kPastValue, kLengths, kInputs };

  StandardAttentionKernel(const Search& search, const Node& node, Layer& layer)
      : context_(search.session().context()),
        ports_(node, layer, kMask),
        qkv_(search, layer, {&node.input(0), &node.input(1), &node.input(2)}),
        heads_(node.Int("q_num_heads")),
        kv_heads_(node.Int("kv_num_heads")),
        keys_before_(node.Int("left_window_size", -1)),
        keys_after_(node.Int("is_causal") != 0 ? 0 : node.Int("right_window_size", -1)) {
    if (node.attributes.contains("scale")) options_.scale = node.Float("scale");
    options_.soft_cap = std::max(node.Float("softcap"), 0.0F);
    Check(PlanAttention(context_, options_).status());
  }

  void operator()(Call& call) const {
    Rearrangements::Operands qkv = qkv_.Run(call);
    if (!ports_.Input(call, kPastKey) && !ports_.IsRead(call, 1) && !ports_.IsRead(call, 2))
      DropRepeatedHeads(call, qkv[1], qkv[2]);
    const TensorView fresh_keys = SplitHeads(qkv[1].View(call), kv_heads_);
    AttentionJob job = {
        .q = SplitHeads(qkv[0].View(call), heads_),
        .k = GrowCache(call, ports_, kPastKey, fresh_keys, 1),
        .v = GrowCache(call, ports_, kPastValue, SplitHeads(qkv[2].View(call), kv_heads_), 2),
        .options = options_,
        .keys_before = keys_before_,
        .keys_after = keys_after_};
    const int64_t batch = job.q.extent(0);
    const int64_t heads = job.q.extent(1);
    const int64_t queries = job.q.rows();
    RequireShape("K", job.k, {batch, job.k.extent(1), job.k.rows(), job.q.cols()});
    RequireShape("V", job.v, {batch, job.k.extent(1), job.k.rows(), job.v.cols()});
    const Shape shape = qkv[0].rank() == 3 ? Shape{batch, queries, heads * job.v.cols()}
                                           : Shape{batch, heads, queries, job.v.cols()};
    job.y = SplitHeads(ports_.Output(call, 0, shape).view(), heads);

    job.sequences = {{job.k.rows(), job.k.rows() - fresh_keys.rows()}};
    if (const std::optional<Array> lengths = ports_.Input(call, kLengths)) {
      Require(lengths->size() == batch, "nonpad_kv_seqlen must have a number for each sequence");
      job.sequences.clear();
      for (const int64_t keys : absl::MakeSpan(lengths->as<int64_t>(), batch)) {
        Require(keys >= 0 && keys <= job.k.rows(), "nonpad_kv_seqlen does not fit the keys");
        job.sequences.push_back({keys, keys - queries});
      }
    }
    if (const std::optional<Array> mask = ports_.Input(call, kMask)) {
      // The keys that a short mask lacks are masked.
      const int64_t keys = std::min(mask->view().layout().shape().back(), job.k.rows());
      RequireMaskShape(mask->view(), job.q, keys);
      job.masks.push_back({mask->view()});
      job.k = Check(job.k.Sliced(2, {0, keys}));
      job.v = Check(job.v.Sliced(2, {0, keys}));
      for (Sequence& sequence : job.sequences) sequence.keys = std::min(sequence.keys, keys);
    }
    Attend(call, context_, std::move(job));
  }

 private:
  Context context_;
  OperatorPorts ports_;
  Rearrangements qkv_;
  AttentionOptions options_;
  int64_t heads_;
  int64_t kv_heads_;
  int64_t keys_before_;
  int64_t keys_after_;
};

}  // namespace

Layer MatchStandardAttention(const Search& search, const Node& node) {
  node.RequireOnly(
      StandardAttentionKernel::kInputs,
      {"q_num_heads", "kv_num_heads", "scale", "softcap", "is_causal", "left_window_size",
       "right_window_size", "softmax_precision", "qk_matmul_output_mode"});
  const Value* mask = node.optional_input(StandardAttentionKernel::kMask);
  RequireF32OrKeptF16(node);
  Require(node.input(2).type == node.input(0).type, "its values are of another type");
  Require(mask == nullptr || mask->is_float() || mask->type == kBool, "its mask holds integers");
  Require(node.optional_output(3) == nullptr, "its scores are an output");
  Require(node.optional_input(StandardAttentionKernel::kLengths) == nullptr ||
              node.optional_input(StandardAttentionKernel::kPastKey) == nullptr,
          "it has both a past and lengths");
  Layer layer;
  layer.kernel = StandardAttentionKernel(search, node, layer);
  return layer;
}

}  // namespace kiln::ort
