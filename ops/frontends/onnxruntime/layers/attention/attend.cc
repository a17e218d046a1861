#include "kiln/ops/frontends/onnxruntime/layers/attention/attend.h"

#include <algorithm>

#include "kiln/ops/frontends/onnxruntime/errors.h"

namespace kiln::ort {
namespace {

// Kiln's causal rule gives the last query the position of the last key, so the keys can be cut to
// suit it unless a query lies past them all.
bool FitsCausalRule(const AttentionJob& job) {
  return job.keys_after == 0 && std::ranges::all_of(job.sequences, [&](const Sequence& sequence) {
           return sequence.first_query + job.q.rows() <= sequence.keys;
         });
}

// Leaves the job with no limits but the sequences' numbers of keys.
void ApplyPositions(Call& call, AttentionJob& job) {
  if (job.keys_before < 0 && job.keys_after < 0) return;
  if (FitsCausalRule(job)) {
    job.options.causal = true;
    job.options.window = std::min(job.keys_before, job.k.rows()) + 1;
    for (Sequence& sequence : job.sequences)
      sequence.keys = std::max<int64_t>(0, sequence.first_query + job.q.rows());
    return;
  }
  const auto bias = [&](int64_t entry, int64_t query, int64_t key) {
    const int64_t ahead = key - job.sequences[entry].first_query - query;
    const int64_t reach = ahead < 0 ? job.keys_before : job.keys_after;
    return reach < 0 || std::abs(ahead) <= reach ? 0 : kMinusInfinity;
  };
  job.masks.push_back(
      TabulateMask(call, std::ssize(job.sequences), job.q.rows(), job.k.rows(), bias));
}

int64_t WorkOfAttention(const AttentionJob& job) {
  const int64_t keys = job.sequences.empty()
                           ? job.k.rows()
                           : std::ranges::max(job.sequences, {}, &Sequence::keys).keys;
  const int64_t rows = ElementsIn(job.y.layout().shape()) / job.y.cols();
  const int64_t kv_heads = ElementsIn(job.k.layout().shape().first(job.k.rank() - 2));
  return (rows + kv_heads * kWorkPerByte * BytesOf(job.k.dtype())) * keys *
         (job.k.cols() + job.v.cols());
}

absl::Status AttendInSequence(const Context& context, const AttentionJob& job,
                              const TensorView& mask, int64_t index, const Resources& share) {
  const auto entry = [&](const auto& view) {
    const bool is_shared = job.sequences.size() == 1 || view.rank() < 4 || view.extent(0) == 1;
    return is_shared ? view : Check(view.Sliced(0, {index, index + 1}));
  };
  const auto first_keys = [&](const TensorView& view, int axis) {
    Layout layout = view.layout();
    layout.extents[axis] = std::min(layout.extents[axis], job.sequences[index].keys);
    return entry(TensorView(view.data(), layout));
  };
  return Attention(context,
                   {entry(job.q), first_keys(job.k, 2), first_keys(job.v, 2),
                    mask.rank() == 0 ? mask : first_keys(mask, mask.rank() - 1)},
                   entry(job.y), job.options, share);
}

}  // namespace

void Attend(Call& call, const Context& context, AttentionJob job) {
  if (job.y.layout().HasZeroExtent()) return;
  if (!job.sequences.empty() &&
      std::ranges::count(job.sequences, job.sequences[0]) == std::ssize(job.sequences))
    job.sequences.resize(1);
  ApplyPositions(call, job);
  const TensorView mask = CombineMasks(call, std::move(job.masks), job.masked_rows);
  call.Share(WorkOfAttention(job), [&](const Resources& share) {
    if (job.sequences.empty())
      return Attention(context, {job.q, job.k, job.v, mask}, job.y, job.options, share);
    absl::Status status;
    for (int64_t index = 0; index < std::ssize(job.sequences) && status.ok(); ++index)
      status = AttendInSequence(context, job, mask, index, share);
    return status;
  });
}

}  // namespace kiln::ort
