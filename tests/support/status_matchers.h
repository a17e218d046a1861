#ifndef KILN_TESTS_SUPPORT_STATUS_MATCHERS_H_
#define KILN_TESTS_SUPPORT_STATUS_MATCHERS_H_

#include <gmock/gmock.h>

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace kiln {

inline const absl::Status& StatusOf(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

MATCHER(IsOk, "") {
  *result_listener << StatusOf(arg);
  return StatusOf(arg).ok();
}

MATCHER_P(FailsWith, text, "") {
  *result_listener << StatusOf(arg);
  return !StatusOf(arg).ok() &&
         std::string(StatusOf(arg).message()).find(text) != std::string::npos;
}

// The value of a result that a test needs before it can go on.
template <typename T>
T ValueOf(absl::StatusOr<T> result) {
  EXPECT_THAT(result, IsOk());
  return std::move(result).value();
}

}  // namespace kiln

#endif  // KILN_TESTS_SUPPORT_STATUS_MATCHERS_H_
