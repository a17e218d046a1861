#ifndef KILN_OPS_EPILOGUE_OPERAND_VALUES_H_
#define KILN_OPS_EPILOGUE_OPERAND_VALUES_H_

#include <cmath>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kiln/ops/epilogue/epilogue.h"

namespace kiln {

struct ValueRange {
  // With no values, low is above high. With a NaN among them, both are NaN.
  double low = INFINITY;
  double high = -INFINITY;
  bool integral = true;

  // "is 3" or "has values from 1 to 3", to follow a name in a message.
  std::string ToString() const;
};

// Reads a scalar or a view.
absl::StatusOr<ValueRange> RangeOfValues(const Operand& operand);

// Fails if a value is negative or not finite.
absl::Status CheckScale(const char* name, const Operand& scale);

}  // namespace kiln

#endif  // KILN_OPS_EPILOGUE_OPERAND_VALUES_H_
