#ifndef KILN_OPS_FRONTENDS_LLAMA_MODEL_BUFFER_H_
#define KILN_OPS_FRONTENDS_LLAMA_MODEL_BUFFER_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <utility>

#include "ggml.h"
#include "kiln/kiln.h"
#include "kiln/ops/frontends/llama/pages.h"
#include "kiln/ops/frontends/llama/weight.h"

namespace kiln::llama {

// What llama.cpp calls the table of token embeddings. A model with no head of its own multiplies by
// it too.
inline constexpr absl::string_view kEmbeddingsName = "token_embd.weight";

// The weights of one model. The loader offers them one at a time, with no word of how many follow,
// so all are accepted. Which of them to pack is decided when the first data arrive, by when the
// buffer knows them all.
class ModelBuffer {
 public:
  explicit ModelBuffer(Mapping addresses) : addresses_(std::move(addresses)) {}

  std::byte* base() const { return addresses_.get(); }
  Weight& Add(ggml_tensor& tensor) { return weights_.emplace_back(tensor); }

  // Takes the whole of a weight, in ggml's layout.
  absl::Status Load(Weight& weight, const std::byte* source);
  absl::Status Fill(std::byte value);

 private:
  // Allocates the packed memory, and tells the log.
  void Place();

  Mapping addresses_;
  std::deque<Weight> weights_;

  bool placed_ = false;
  Blob packed_;
  std::map<const Weight*, absl::Span<std::byte>> places_;
  // ggml has no threads while it loads. These last only until each place has been filled.
  std::optional<Context> packing_context_;
  int64_t loads_left_ = 0;
};

}  // namespace kiln::llama

#endif  // KILN_OPS_FRONTENDS_LLAMA_MODEL_BUFFER_H_
