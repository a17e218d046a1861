#ifndef KILN_BENCH_CLI_WORKLOAD_H_
#define KILN_BENCH_CLI_WORKLOAD_H_

#include <cstdint>
#include <string>
#include <variant>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kiln/bench/harness/conv_shape.h"
#include "kiln/bench/harness/matmul_shape.h"
#include "kiln/bench/harness/product_type.h"
#include "kiln/bench/harness/saved_run.h"

namespace kiln::cli {

using AnyShape = std::variant<bench::MatMulShape, bench::ConvShape>;

absl::StatusOr<AnyShape> ParseAnyShape(absl::string_view text);

// One thing for `kiln bench` to time.
struct Workload {
  std::string label;
  AnyShape shape;
  bench::ProductType type = bench::kProductTypes[0];
  bool cold = false;
  bool one_shot = false;  // W is packed in every call, as that of a batch always is.

  // Such as "gpt2/qkv 16x2304x768 q4_0 cold". Saved runs are matched by it.
  std::string Name() const;
  // Rotating over very small weights would time the misses on each copy's own bookkeeping.
  bool CanBeCold() const;
  // Whether Kiln has such a product, and this machine the memory for it.
  absl::Status Validate() const;
};

// Among the figures of an outcome, in microseconds.
inline constexpr const char* kPackingFigure = "packing_us";
inline constexpr const char* kFirstCallFigure = "first_call_us";

// Checks the result, and times warm calls, packing and a first call.
absl::StatusOr<bench::Result> Measure(const Workload& workload, const Context& context,
                                      const bench::Yardstick& yardstick, int rounds);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_WORKLOAD_H_
