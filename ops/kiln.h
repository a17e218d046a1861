#ifndef KILN_OPS_KILN_H_
#define KILN_OPS_KILN_H_

// Everything public in Kiln.

// IWYU pragma: begin_exports
#include "kiln/core/element.h"
#include "kiln/core/float16.h"
#include "kiln/core/overlap.h"
#include "kiln/ops/block_weights.h"
#include "kiln/ops/context.h"
#include "kiln/ops/conv.h"
#include "kiln/ops/epilogue.h"
#include "kiln/ops/executor.h"
#include "kiln/ops/grouped_matmul.h"
#include "kiln/ops/matmul.h"
#include "kiln/ops/pack.h"
#include "kiln/ops/pack_op.h"
#include "kiln/ops/packed_weights.h"
#include "kiln/ops/relayout.h"
#include "kiln/ops/resources.h"
#include "kiln/ops/tuner.h"
#include "kiln/ops/weight_file.h"
#include "kiln/storage/block_quantized_storage.h"
#include "kiln/storage/input.h"
#include "kiln/storage/mapped_file_storage.h"
#include "kiln/storage/offset_gather.h"
#include "kiln/storage/tensor.h"
#include "kiln/storage/view.h"
// IWYU pragma: end_exports

#endif  // KILN_OPS_KILN_H_
