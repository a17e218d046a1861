#ifndef KILN_OPS_FRONTENDS_C_OPTIONS_H_
#define KILN_OPS_FRONTENDS_C_OPTIONS_H_

#include "absl/status/statusor.h"
#include "kiln/kiln_c.h"
#include "kiln/ops/conv/conv.h"
#include "kiln/ops/conv/conv_transpose.h"
#include "kiln/ops/matmul/matmul.h"

namespace kiln::c {

// How many of its operands a kiln_step with this op takes.
int OperandCountOf(int32_t op);

// The results borrow the views' elements.
absl::StatusOr<MatMulOptions> ToOptions(const kiln_matmul_options* tagged);
absl::StatusOr<ConvOptions> ToOptions(const kiln_conv_options* tagged);
absl::StatusOr<ConvTransposeOptions> ToTransposeOptions(const kiln_conv_options* tagged);

}  // namespace kiln::c

#endif  // KILN_OPS_FRONTENDS_C_OPTIONS_H_
