#ifndef KILN_BENCH_CLI_WORKLOAD_WORKLOAD_H_
#define KILN_BENCH_CLI_WORKLOAD_WORKLOAD_H_

#include <cstdint>
#include <string>
#include <variant>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kiln/bench/harness/attention/attention_shape.h"
#include "kiln/bench/harness/conv_shape.h"
#include "kiln/bench/harness/matmul_shape.h"
#include "kiln/bench/harness/product_type.h"

namespace kiln::cli {

using AnyShape = std::variant<bench::MatMulShape, bench::ConvShape, bench::AttentionShape>;

absl::StatusOr<AnyShape> ParseAnyShape(absl::string_view text);

// One product, convolution or attention to time, tune or list. Messages and the manual call it a
// case.
struct Workload {
  std::string label;
  AnyShape shape;
  bench::ProductType type = bench::kProductTypes[0];
  bool cold = false;
  bool one_shot = false;
  bool fast_math = false;  // Of a product. A convolution's is part of its shape.

  // Sets fast_math, if it can matter to a case of this kind, and returns whether it can.
  bool AllowFastMath();
  MatMulOptions ProductOptions() const;

  // Such as "gpt2/qkv 16x2304x768 q4_0 cold". Saved runs are matched by it.
  std::string Name() const;
  // The same with M for the rows. It is empty unless this is a product.
  std::string SeriesName() const;
  // Whether W is packed in every call, as that of a batch always is, and a filter never.
  bool IsOneShot() const;
  bool CanBeCold() const;
  // Whether it is of a kind that can be timed, and this machine has the memory for that.
  absl::Status Validate() const;
};

inline constexpr const char* kFastMathNote =
    "--fast-math applies only to convolutions and to products with bf16 weights";

// The operands of a product without their elements, which is enough to plan or tune it.
struct NullOperands {
  Input a;
  Input w;
  MutableView c;
};
// The shape must be a product's. `transpose_w` says that a one-shot W is stored NxK.
absl::StatusOr<NullOperands> NullOperandsOf(const Workload& product, bool transpose_w = false);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_WORKLOAD_WORKLOAD_H_
