#ifndef KILN_OPS_DRIVER_H_
#define KILN_OPS_DRIVER_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kiln/ops/engine.h"
#include "kiln/ops/explanation.h"
#include "kiln/ops/product.h"

namespace kiln {

// Plans a finished product, or recalls its plan, and shares its blocks among the engine's threads.
absl::Status RunProduct(Engine& engine, Product& product);

// What RunProduct would do. It touches no operand.
absl::StatusOr<Explanation> ExplainProduct(Engine& engine, Product& product, bool with_listing);

}  // namespace kiln

#endif  // KILN_OPS_DRIVER_H_
