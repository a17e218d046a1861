// For the interface of February 2022, which is Debian 12's.

#include <cpuinfo.h>
#include <xnnpack.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kiln/bench/harness/memory.h"
#include "kiln/bench/harness/threads.h"
#include "kiln/bench/peers/peers.h"
#include "kiln/core/platform/isa_set.h"

namespace kiln::bench {
namespace {

constexpr const char* kXnnpack = "xnnpack";

using Operators = std::vector<std::shared_ptr<xnn_operator>>;

absl::Status ToStatus(xnn_status status) {
  if (status == xnn_status_success) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("XNNPACK failed with status ", static_cast<int>(status)));
}

pthreadpool_t Pool() {
  static auto* const kPool =
      AllowedCpus().size() > 1 ? pthreadpool_create(AllowedCpus().size()) : nullptr;
  return kPool;
}

absl::StatusOr<Operators> Pack(const LayerWeights& weights, float scale) {
  KILN_RETURN_IF_ERROR(ToStatus(xnn_initialize(nullptr)));
  Operators copies;
  while (copies.size() < weights.copies) {
    xnn_operator_t created = nullptr;
    KILN_RETURN_IF_ERROR(ToStatus(xnn_create_fully_connected_nc_qs8(
        weights.k, weights.n, weights.k, weights.n, /*input_zero_point=*/-128, /*input_scale=*/1,
        scale, reinterpret_cast<const int8_t*>(weights.source.codes.data()), /*bias=*/nullptr,
        /*output_zero_point=*/0, /*output_scale=*/1, INT8_MIN, INT8_MAX, /*flags=*/0, &created)));
    copies.emplace_back(created, xnn_delete_operator);
  }
  return copies;
}

// It takes i8 activations, which it is given ready-made, and always requantises.
Contenders XnnpackInt8Layer(LayerProblem& problem) {
  LayerWeights& weights = problem.weights();
  const float scale = problem.RequantizationScale();
  KILN_ASSIGN_OR_RETURN(const auto copies, weights.Prepared<Operators>(
                                               kXnnpack, [&] { return Pack(weights, scale); }));
  const int64_t count = problem.m() * weights.k;
  const auto a = Allocate<int8_t>(count + XNN_EXTRA_BYTES);
  std::transform(problem.a<uint8_t>(), problem.a<uint8_t>() + count, a.get(),
                 [](uint8_t value) { return static_cast<int8_t>(value - 128); });
  for (const auto& copy : *copies) {
    KILN_RETURN_IF_ERROR(ToStatus(xnn_setup_fully_connected_nc_qs8(copy.get(), problem.m(), a.get(),
                                                                   problem.c<int8_t>(), Pool())));
  }
  const auto call = [&problem, copies, a] {
    return ToStatus(xnn_run_operator((*copies)[problem.NextCopy()].get(), Pool()));
  };
  const auto check = [&problem, scale](const Contender& self) {
    return problem.Check(self, RequantizedToS8([scale](int64_t /*col*/) { return scale; }));
  };
  return std::vector<Contender>{
      {.name = kXnnpack, .implementation = "fully connected qs8", .call = call, .check = check}};
}

}  // namespace

// It has no setting for this, but chooses by these flags. It has no use for the other extensions.
void CapXnnpack([[maybe_unused]] Isa cap) {
#if defined(__x86_64__)
  if (cpuinfo_initialize() && !Includes(cap, Isa::kAvx512)) cpuinfo_isa.avx512f = false;
#endif
}

Peer Xnnpack() {
  return {
      .name = kXnnpack, .version = "XNNPACK " KILN_XNNPACK_VERSION, .int8_layer = XnnpackInt8Layer};
}

}  // namespace kiln::bench
