#ifndef KILN_OPS_FRONTENDS_LLAMA_PAGES_H_
#define KILN_OPS_FRONTENDS_LLAMA_PAGES_H_

// What the plug-in does with mappings, so that no weight is in memory twice.

#include <cstddef>
#include <memory>

#include "absl/types/span.h"

namespace kiln::llama {

struct Unmap {
  void operator()(std::byte* data) const;
  size_t bytes = 0;
};
// The pages around some bytes, which need not start at the first.
using Mapping = std::unique_ptr<std::byte, Unmap>;

// Addresses with no memory behind them, which fault until MakeAccessible. Null on failure.
Mapping ReserveAddresses(size_t bytes);
bool MakeAccessible(absl::Span<std::byte> bytes);

// Whether these lie in one shared, read-only mapping of a file, as a mapped model's weights do.
// The other two need that.
bool IsMappedFile(absl::Span<const std::byte> bytes);
// Takes them out of the process's resident memory. They can still be read.
void ReleaseFilePages(absl::Span<const std::byte> bytes);
// A second mapping of the same part of the file, which outlives the first. Null on failure.
Mapping MapFileAgain(absl::Span<const std::byte> bytes);

}  // namespace kiln::llama

#endif  // KILN_OPS_FRONTENDS_LLAMA_PAGES_H_
