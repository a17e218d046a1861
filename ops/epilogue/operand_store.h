#ifndef KILN_OPS_EPILOGUE_OPERAND_STORE_H_
#define KILN_OPS_EPILOGUE_OPERAND_STORE_H_

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kiln/ops/epilogue/epilogue.h"
#include "kiln/ops/epilogue/quantization.h"
#include "kiln/storage/tensor/blob.h"

namespace kiln {

// Holds copies of the values that a plan's operands view, so that the caller need not keep them.
class OperandStore {
 public:
  // Makes the arguments view the copies instead. It refuses a vector that does not have one value,
  // or one for each of the output's `columns`; `call` starts the message.
  absl::Status Adopt(const char* call, int64_t columns, Epilogue& epilogue,
                     Quantization& quantization);

  // Lets `visit` replace each operand, of the zero points and then of the steps.
  static void ForEachOperand(Epilogue& epilogue, Quantization& quantization,
                             absl::FunctionRef<void(Operand&)> visit);

 private:
  absl::Status Adopt(Operand& operand);
  std::vector<Blob> copies_;
};

}  // namespace kiln

#endif  // KILN_OPS_EPILOGUE_OPERAND_STORE_H_
