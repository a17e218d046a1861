#include "kiln/ops/frontends/c/boundary.h"
#include "kiln/ops/weights/block_weights.h"
#include "kiln/ops/weights/weight_columns.h"

namespace kiln::c {
extern "C" {

KILN_API kiln_status kiln_weights_unpack_columns(const kiln_weights* weights,
                                                 const int32_t* columns, size_t count,
                                                 const kiln_view* rows) {
  return Guard(__func__, {{"weights", weights}, {"rows", rows}},
               [&] { return UnpackColumns(weights->weights, {columns, count}, ToView(*rows)); });
}

KILN_API kiln_status kiln_block_bytes(const char* type, int64_t n, int64_t k, size_t* bytes) {
  return Guard(__func__, {{"type", type}, {"bytes", bytes}}, [&]() -> absl::Status {
    KILN_ASSIGN_OR_RETURN(const WeightType parsed, ParseWeightType(type));
    return StoreSize(BlockBytes(parsed, n, k), bytes);
  });
}

KILN_API kiln_status kiln_weights_export_blocks(const kiln_weights* weights, void* blocks,
                                                size_t bytes) {
  return Guard(__func__, {{"weights", weights}}, [&] {
    return ExportBlocks(weights->weights, {static_cast<std::byte*>(blocks), bytes});
  });
}
}
}  // namespace kiln::c
