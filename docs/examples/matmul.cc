// A product in one shot, and then a layer whose weights are packed once.

#include <kiln/kiln.h>

#include <array>
#include <iostream>

namespace {

absl::Status Run() {
  const std::array<float, 6> x = {1, 2, 3, 4, 5, 6};   // 2x3
  const std::array<float, 6> w = {1, 0, -1, 1, 1, 1};  // Stored NxK, as most checkpoints are.
  std::array<float, 4> y = {};
  const kiln::TensorView input = kiln::View(x.data(), 2, 3);
  const kiln::TensorView weights = kiln::View(w.data(), 2, 3).Transposed();
  const kiln::MutableView output = kiln::View(y.data(), 2, 2);

  if (absl::Status status = kiln::MatMul(input, weights, output); !status.ok()) return status;
  if (y != std::array<float, 4>{-2, 6, -2, 15}) return absl::InternalError("wrong product");

  const kiln::Context context({.threads = 2});
  const std::array<float, 2> bias = {1, 0.5};
  const absl::StatusOr<kiln::PackedWeights> packed = kiln::PackWeights(context, weights);
  if (!packed.ok()) return packed.status();
  const absl::StatusOr<kiln::MatMulPlan> layer = kiln::PlanMatMul(
      context, *packed, {.epilogue = kiln::Epilogue().Bias(kiln::View(bias.data(), 2)).Relu()});
  if (!layer.ok()) return layer.status();

  // A plan takes any number of rows, from any thread.
  if (absl::Status status = layer->Run(input, output); !status.ok()) return status;
  if (y != std::array<float, 4>{0, 6.5, 0, 15.5}) return absl::InternalError("wrong layer output");
  std::cout << layer->Describe(/*rows=*/2) << "\n";
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
