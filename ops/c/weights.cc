#include "kiln/ops/c/boundary.h"

namespace kiln::c {
extern "C" {

kiln_status kiln_pack(const kiln_context* context, const kiln_view* w, kiln_weights** weights) {
  return Guard(__func__, {{"w", w}, {"weights", weights}}, [&] {
    KILN_ASSIGN_OR_RETURN(const PackedWeights packed, PackWeights(ToContext(context), ToView(*w)));
    *weights = new kiln_weights{packed};
    return absl::OkStatus();
  });
}

kiln_status kiln_weights_unpack(const kiln_weights* weights, const kiln_view* w) {
  return Guard(__func__, {{"weights", weights}, {"w", w}},
               [&] { return weights->weights.Unpack(ToView(*w)); });
}

void kiln_weights_destroy(kiln_weights* weights) { delete weights; }
}
}  // namespace kiln::c
