#ifndef KILN_OPS_WEIGHTS_WEIGHT_FILE_H_
#define KILN_OPS_WEIGHTS_WEIGHT_FILE_H_

// Named packed weights in one file, which runs straight from a read-only mapping on any ISA.
// Beside them it may hold attachments: named bytes, such as a model's other tensors.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/ops/weights/packed_weights.h"

namespace kiln {

struct WeightFileOptions {
  // Whether Get checks weights against their checksum, which reads them once. Without it, damaged
  // weights give wrong results.
  bool verify = true;
};

// Immutable, cheap to copy, and safe to use from many threads at once. The weights that it gives
// keep their mapping alive. Replacing the file does them no harm, but changing it in place does.
class WeightFile {
 public:
  struct Entry {
    std::string name;
    WeightFormat format;
    int64_t n = 0;
    int64_t k = 0;
    int64_t bytes = 0;
  };

  struct Attachment {
    std::string name;
    int64_t bytes = 0;
  };
  // Aligned to 64 bytes, and alive for as long as `owner` is.
  struct MappedBytes {
    absl::Span<std::byte> bytes;
    std::shared_ptr<const void> owner;
  };

  // Checks every size and offset, and reads no weights. A truncated or damaged file gives DataLoss,
  // a newer one Unimplemented, and one of another kind InvalidArgument.
  KILN_API static absl::StatusOr<WeightFile> Open(const std::string& path);
  KILN_API static absl::StatusOr<WeightFile> Open(const std::string& path,
                                                  const WeightFileOptions& options);

  // In the order in which they were added. They live as long as the file.
  KILN_API absl::Span<const Entry> entries() const;
  KILN_API absl::Span<const Attachment> attachments() const;

  // These three give NotFound for a name that the file lacks, and DataLoss for weights that fail
  // their checksum. Get checks all of a matrix's columns, the first time that it is asked for any.
  KILN_API absl::StatusOr<PackedWeights> Get(absl::string_view name) const;
  // Columns as for PackedWeights::Columns, in a mapping of their own that holds no others. Only
  // int8 weights, whose sums follow their last column, are mapped whole.
  KILN_API absl::StatusOr<PackedWeights> Get(absl::string_view name, Range columns) const;
  // Reads and checks the weights or the attachment now, whatever the options.
  KILN_API absl::Status Verify(absl::string_view name) const;

  // Each call gives a mapping of its own, which may be written: that changes no other, nor the
  // file. It checks and fails as Get does.
  KILN_API absl::StatusOr<MappedBytes> MapAttachment(absl::string_view name) const;

 private:
  struct State;
  explicit WeightFile(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

// Writes weights as they come, so that they need not all be in memory. The file appears whole, at
// Commit, or not at all; until then any file of that name stays as it was. That file's owner and
// permissions are kept, and a read-only one is refused. A descriptor such as /dev/stdout, a pipe or
// a device gets the bytes at Commit. For one thread at a time.
class WeightFileWriter {
 public:
  KILN_API static absl::StatusOr<WeightFileWriter> Create(const std::string& path);
  KILN_API WeightFileWriter(WeightFileWriter&&) noexcept;
  KILN_API WeightFileWriter& operator=(WeightFileWriter&&) noexcept;
  KILN_API ~WeightFileWriter();

  // A name is unique, and has 1 to 4096 bytes, none of them zero. The weights are written
  // at once, and cannot be of type kAuto. Any that were mapped without `verify` are checked first.
  KILN_API absl::Status Add(absl::string_view name, const PackedWeights& weights);
  // Attachments and weights share one set of names.
  KILN_API absl::Status Attach(absl::string_view name, absl::Span<const std::byte> bytes);
  // Spends the writer, as moving from it does. A spent one gives FailedPrecondition.
  KILN_API absl::Status Commit() &&;

 private:
  struct State;
  explicit WeightFileWriter(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace kiln

#endif  // KILN_OPS_WEIGHTS_WEIGHT_FILE_H_
