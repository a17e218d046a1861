#ifndef KILN_TESTS_FUZZ_C_CHECKS_H_
#define KILN_TESTS_FUZZ_C_CHECKS_H_

// What the targets of the C interface hold every call to.

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "kiln/tests/fuzz/c_arguments.h"
#include "kiln/tests/fuzz/targets.h"

namespace kiln::fuzz {

template <typename T, void (*kDestroy)(T*)>
struct Handle {
  Handle() = default;
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() { kDestroy(pointer); }
  T* pointer = nullptr;
};
using WeightsHandle = Handle<kiln_weights, kiln_weights_destroy>;
using PlanHandle = Handle<kiln_plan, kiln_plan_destroy>;

inline bool Succeeds(kiln_status status) {
  Require(status == KILN_OK || status == KILN_INVALID_ARGUMENT || status == KILN_OUT_OF_MEMORY ||
              status == KILN_UNSUPPORTED || status == KILN_NOT_FOUND,
          kiln_last_error());
  Require(status == KILN_OK || absl::StartsWith(kiln_last_error(), "kiln_"), "no message");
  return status == KILN_OK;
}

// After a wrong argument, the output's first byte must be as it was.
template <typename Run>
void RunInto(const kiln_view& output, Run run) {
  const auto first_byte = [&] {
    const bool has_one = output.data != nullptr && output.dtype >= 0 && output.dtype <= KILN_U8 &&
                         output.rank > 0 && output.rank <= KILN_MAX_RANK &&
                         *std::min_element(output.extents, output.extents + output.rank) > 0;
    return has_one ? *static_cast<const char*>(output.data) : 0;
  };
  const int before = first_byte();
  const kiln_status status = run();
  Require(Succeeds(status) || status != KILN_INVALID_ARGUMENT || first_byte() == before,
          "a refused call wrote its output");
}

// The sanitizers see into the portable kernels, and guard pages watch the others.
inline const kiln_context* AnyContext(CArguments& draw) {
  const auto create = [](const char* isa) {
    const kiln_context_options options = {.size = sizeof options, .threads = 2, .isa = isa};
    kiln_context* context = nullptr;
    Require(Succeeds(kiln_context_create(&options, &context)), kiln_last_error());
    return context;
  };
  static const std::array contexts = {create(nullptr), create("portable")};
  return contexts[draw.Below(2)];
}

// Sometimes lends just the scratch that the call asks for, against a guard page.
template <typename Ask>
void LendExactScratch(CArguments& draw, kiln_call& call, Ask ask) {
  size_t bytes = 0;
  if (!Succeeds(ask(&bytes)) || draw.Below(2) == 0) return;
  call.scratch = draw.Memory(bytes);
  call.scratch_bytes = call.scratch != nullptr ? bytes : 0;
}

}  // namespace kiln::fuzz

#endif  // KILN_TESTS_FUZZ_C_CHECKS_H_
