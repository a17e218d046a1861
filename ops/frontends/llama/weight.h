#ifndef KILN_OPS_FRONTENDS_LLAMA_WEIGHT_H_
#define KILN_OPS_FRONTENDS_LLAMA_WEIGHT_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

#include "ggml.h"
#include "kiln/kiln.h"
#include "kiln/ops/frontends/llama/pages.h"

namespace kiln::llama {

// A tensor in Kiln's buffer, which its `extra` points to.
//
// Usually only its packed form is in memory, and the tensor's own data are mere addresses. But the
// loader names just one use of each weight, and some models have others: a view, a cast, a step of
// training. So ggml's layout can be restored at those addresses, for ggml to read.
class Weight {
 public:
  // Whether Kiln has the tensor's type, and it holds matrices.
  static bool CanPack(const ggml_tensor& tensor);

  // The tensor's data are reserved addresses. It may die before this does.
  explicit Weight(ggml_tensor& tensor);

  const ggml_tensor& tensor() const { return tensor_; }
  // A multiple of 64. These two need CanPack.
  int64_t packed_bytes() const;
  WeightFormat format() const;
  // In ggml's order. None, unless it is packed.
  absl::Span<const PackedWeights* const> matrices() const { return matrix_list_; }

  // These two take the whole tensor in ggml's layout. The first packs it into `memory`. The second
  // leaves it to ggml, in its file if it is in one.
  absl::Status Pack(const Context& context, const std::byte* source, absl::Span<std::byte> memory);
  absl::Status Keep(const std::byte* source);

  // Bytes in ggml's layout.
  absl::Status Read(size_t offset, absl::Span<std::byte> bytes);
  absl::Status Write(size_t offset, absl::Span<const std::byte> bytes);

  // Lets ggml read the tensor's data from now on.
  absl::Status Restore();
  // Lets ggml write them too. The packed form then needs a Refresh before each use.
  absl::Status MakeWritable();
  bool writable() const { return writable_; }
  absl::Status Refresh(const Context& context);

 private:
  int64_t matrix_count() const { return tensor_.ne[2] * tensor_.ne[3]; }
  absl::Span<const std::byte> RowsAt(const std::byte* data, int64_t rows) const;
  absl::Status PackMatrices(const Context& context, const std::byte* source, bool release_source);
  absl::Status Export(size_t offset, absl::Span<std::byte> bytes) const;

  ggml_tensor& tensor_;
  absl::Span<std::byte> reserved_;
  Mapping in_file_;  // If set, the tensor's data point here instead.

  absl::Span<std::byte> packed_memory_;
  std::vector<PackedWeights> matrices_;
  std::vector<const PackedWeights*> matrix_list_;

  // Contexts that share a model plan their graphs at once.
  std::mutex restoring_;
  std::atomic<bool> has_data_ = false;
  std::atomic<bool> writable_ = false;
};

}  // namespace kiln::llama

#endif  // KILN_OPS_FRONTENDS_LLAMA_WEIGHT_H_
