#ifndef KILN_OPS_WEIGHTS_WEIGHT_FILE_CHECKSUM_H_
#define KILN_OPS_WEIGHTS_WEIGHT_FILE_CHECKSUM_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "kiln/core/platform/mappable_file.h"
#include "kiln/ops/weights/packed_weights.h"

namespace kiln::weight_file {

// One matrix's data in a file, with the checksum that they were written with.
struct StoredData {
  // Gives DataLoss unless they match. They pass through a small buffer and not through a mapping,
  // so they add nothing to the resident memory of a process that uses only some columns.
  absl::Status Verify() const;

  MappableFile file;
  std::string name;
  int64_t offset;
  int64_t bytes;
  uint32_t checksum;
};

// Weights that were mapped unchecked remember their data, so that saving them cannot give damaged
// bytes a fresh checksum. This gives the owner for such weights, which keeps `mapping` alive.
std::shared_ptr<const void> UncheckedOwner(std::shared_ptr<const void> mapping, StoredData data);
// Verifies the data of weights that have such an owner. Any others pass.
absl::Status VerifyIfUnchecked(const PackedWeights& weights);

}  // namespace kiln::weight_file

#endif  // KILN_OPS_WEIGHTS_WEIGHT_FILE_CHECKSUM_H_
