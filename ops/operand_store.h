#ifndef KILN_OPS_OPERAND_STORE_H_
#define KILN_OPS_OPERAND_STORE_H_

#include <vector>

#include "absl/status/status.h"
#include "kiln/ops/epilogue.h"
#include "kiln/storage/blob.h"

namespace kiln {

// Holds copies of the values that a plan's operands view, so that the caller need not keep them.
class OperandStore {
 public:
  // Each makes its argument view the copies instead.
  absl::Status Adopt(Operand& operand);
  absl::Status Adopt(Epilogue& epilogue);

 private:
  std::vector<Blob> copies_;
};

}  // namespace kiln

#endif  // KILN_OPS_OPERAND_STORE_H_
