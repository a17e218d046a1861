#ifndef KILN_OPS_MATMUL_MATMUL_H_
#define KILN_OPS_MATMUL_MATMUL_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/ops/epilogue/epilogue.h"
#include "kiln/ops/epilogue/quantization.h"
#include "kiln/ops/gemm/description.h"
#include "kiln/ops/runtime/context.h"
#include "kiln/ops/runtime/resources.h"
#include "kiln/ops/weights/packed_weights.h"
#include "kiln/storage/input/input.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

struct MatMulOptions {
  // These two are for float products. On integers, use the epilogue.
  float alpha = 1;  // Zero never reads A or W.
  float beta = 0;   // Zero never reads C.
  Epilogue epilogue = {};
  Quantization quantization = {};
  // Lets bf16 weights use the CPU's bf16 instructions, where it has some. A is then rounded to
  // bf16, and the bits of the result may vary with the CPU, the batch size and the threads.
  bool fast_math = false;
};

// C[..., M, N] = epilogue(alpha * A[..., M, K] x W[..., K, N] + beta * C).
//
// Any strides will do, and the batch axes of A and W broadcast against those of C. C may share no
// element with A or W. After a wrong argument nothing has been written.
KILN_API absl::Status MatMul(const Context& context, const Input& a, const Input& w,
                             const MutableView& c, const MatMulOptions& options,
                             const Resources& resources = {});
// With the default options, which take as long to make as a tiny product does.
KILN_API absl::Status MatMul(const Context& context, const Input& a, const Input& w,
                             const MutableView& c);
// These two run on Context::Default().
KILN_API absl::Status MatMul(const Input& a, const Input& w, const MutableView& c,
                             const MatMulOptions& options);
KILN_API absl::Status MatMul(const Input& a, const Input& w, const MutableView& c);

// The least Resources::scratch for that call or, with `shares`, for any one of its shares. The
// data of A, W and C may be null.
KILN_API absl::StatusOr<int64_t> MatMulScratchBytes(const Context& context, const Input& a,
                                                    const Input& w, const MutableView& c,
                                                    const MatMulOptions& options = {},
                                                    int shares = 0);

// How a call would run, without running it. The data of A, W and C may be null.
KILN_API absl::StatusOr<Description> DescribeMatMul(const Context& context, const Input& a,
                                                    const Input& w, const MutableView& c,
                                                    const MatMulOptions& options = {});

struct MatMulGroup;

// Packed weights with their epilogue, ready for any number of rows. Immutable, cheap to copy, and
// safe to run from many threads at once.
class MatMulPlan {
 public:
  // `operands` are the views that the epilogue's PerCall slots stand for. Once a thread has run a
  // shape, running it again takes no lock, allocates nothing and compiles nothing.
  KILN_API absl::Status Run(const Input& a, const MutableView& c,
                            absl::Span<const TensorView> operands = {},
                            const Resources& resources = {}) const;

  // These two live as long as the plan.
  KILN_API const Context& context() const;
  KILN_API const PackedWeights& weights() const;

  // In these three, the data of any view may be null.

  // The least Resources::scratch for that Run or, with `shares`, for any one of its shares.
  KILN_API absl::StatusOr<int64_t> ScratchBytes(const Input& a, const MutableView& c,
                                                absl::Span<const TensorView> operands = {},
                                                int shares = 0) const;
  // Makes that Run warm on the calling thread, without writing to C. It takes as long as a first
  // run.
  KILN_API absl::Status WarmUp(const Input& a, const MutableView& c,
                               absl::Span<const TensorView> operands = {},
                               const Resources& resources = {}) const;
  // How that Run would go.
  KILN_API absl::StatusOr<Description> Describe(const Input& a, const MutableView& c,
                                                absl::Span<const TensorView> operands = {}) const;

  // For a log: the summary for this many row-major rows, of u8 for an integer product. If they
  // could not run, it is the message of that error.
  KILN_API std::string Describe(int64_t rows) const;

 private:
  struct State;
  friend absl::StatusOr<MatMulPlan> PlanMatMul(const Context&, const PackedWeights&,
                                               const MatMulOptions&);
  friend absl::Status MatMulGroups(absl::Span<const MatMulGroup>, const Resources&);
  explicit MatMulPlan(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  // The error that Run would give for these arguments, if any.
  absl::Status Check(const Input& a, const MutableView& c,
                     absl::Span<const TensorView> operands) const;

  std::shared_ptr<const State> state_;
};

// The plan shares the context and the weights, and copies the values of the options' views, so none
// of these has to outlive it. It refuses a vector of the wrong length; what depends on A and C is
// checked by each run.
KILN_API absl::StatusOr<MatMulPlan> PlanMatMul(const Context& context, const PackedWeights& weights,
                                               const MatMulOptions& options = {});

}  // namespace kiln

#endif  // KILN_OPS_MATMUL_MATMUL_H_
