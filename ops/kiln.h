#ifndef KILN_OPS_KILN_H_
#define KILN_OPS_KILN_H_

// Everything public in Kiln. Include this, and not the headers below, which may move. Nothing is
// public that is private, lies in kiln::internal, is marked Internal or is a type with no
// definition.
//
// These rules hold wherever a declaration does not say otherwise.
//
// Ownership. Views, spans and references are borrowed only for the call. What a call returns keeps
// alive all that it needs. A moved-from object may only be assigned to or destroyed.
//
// Threads. Any number of threads may call free functions and const methods at once, as long as none
// writes memory that another uses.
//
// Errors. A caller's mistake gives a status that names it, usually InvalidArgument or OutOfRange,
// and then nothing has been written. Nothing prints or aborts. When memory runs out, packing,
// planning, running and weight files give ResourceExhausted, and an output may be partly written;
// the rest throws std::bad_alloc. An exception from the caller's own code passes through.

// IWYU pragma: begin_exports
#include "kiln/core/tensor/float16.h"
#include "kiln/core/tensor/overlap.h"
#include "kiln/ops/attention/attention.h"
#include "kiln/ops/conv/conv.h"
#include "kiln/ops/conv/conv_transpose.h"
#include "kiln/ops/epilogue/epilogue.h"
#include "kiln/ops/matmul/expert_matmul.h"
#include "kiln/ops/matmul/grouped_matmul.h"
#include "kiln/ops/matmul/matmul.h"
#include "kiln/ops/matmul/quantized_activations.h"
#include "kiln/ops/pack/pack.h"
#include "kiln/ops/pack/pack_op.h"
#include "kiln/ops/pack/relayout.h"
#include "kiln/ops/runtime/context.h"
#include "kiln/ops/runtime/executor.h"
#include "kiln/ops/runtime/resources.h"
#include "kiln/ops/tuning/tuner.h"
#include "kiln/ops/version.h"
#include "kiln/ops/weights/block_weights.h"
#include "kiln/ops/weights/packed_weights.h"
#include "kiln/ops/weights/weight_columns.h"
#include "kiln/ops/weights/weight_file.h"
#include "kiln/storage/input/input.h"
#include "kiln/storage/input/offset_gather.h"
#include "kiln/storage/tensor/block_quantized_storage.h"
#include "kiln/storage/tensor/mapped_file_storage.h"
#include "kiln/storage/tensor/tensor.h"
#include "kiln/storage/tensor/view.h"
// IWYU pragma: end_exports

#endif  // KILN_OPS_KILN_H_
