#ifndef KILN_CORE_BASE_STATUS_MACROS_H_
#define KILN_CORE_BASE_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"

#define KILN_RETURN_IF_ERROR(expression)                                                \
  do {                                                                                  \
    if (absl::Status kiln_status = (expression); !kiln_status.ok()) return kiln_status; \
  } while (false)

#define KILN_JOIN_EXPANDED(a, b) a##b
#define KILN_JOIN(a, b) KILN_JOIN_EXPANDED(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define KILN_ASSIGN_OR_RETURN(target, expression)                                                 \
  auto KILN_JOIN(kiln_result_, __LINE__) = (expression);                                          \
  if (!KILN_JOIN(kiln_result_, __LINE__).ok()) return KILN_JOIN(kiln_result_, __LINE__).status(); \
  target = *std::move(KILN_JOIN(kiln_result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

#endif  // KILN_CORE_BASE_STATUS_MACROS_H_
