#ifndef KILN_TESTS_FUZZ_TARGETS_H_
#define KILN_TESTS_FUZZ_TARGETS_H_

// Each target takes any bytes, and aborts if Kiln breaks a promise on them.

#include <cstdio>
#include <cstdlib>

#include "absl/strings/string_view.h"

namespace kiln::fuzz {

void Npy(absl::string_view bytes);
void Safetensors(absl::string_view bytes);
void CheckpointLayers(absl::string_view bytes);
void Gguf(absl::string_view bytes);
void ShardIndex(absl::string_view bytes);
void ModelConfig(absl::string_view bytes);
void PackedWeightFile(absl::string_view bytes);
void TuningFile(absl::string_view bytes);
void ShapeList(absl::string_view bytes);
void SavedRun(absl::string_view bytes);
void SerialisedFormat(absl::string_view bytes);
void CCalls(absl::string_view bytes);
void CConvMethods(absl::string_view bytes);
void CAttention(absl::string_view bytes);
void CExperts(absl::string_view bytes);

inline void Require(bool holds, absl::string_view otherwise) {
  if (holds) return;
  std::fprintf(stderr, "%.*s\n", static_cast<int>(otherwise.size()), otherwise.data());
  std::abort();
}

}  // namespace kiln::fuzz

#endif  // KILN_TESTS_FUZZ_TARGETS_H_
