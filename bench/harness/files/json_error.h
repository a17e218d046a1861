#ifndef KILN_BENCH_HARNESS_FILES_JSON_ERROR_H_
#define KILN_BENCH_HARNESS_FILES_JSON_ERROR_H_

#include <algorithm>
#include <exception>
#include <functional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"

namespace kiln::bench {

// Says that a file is not `what` it should be, with the place and cause that the JSON library gave.
inline absl::Status JsonError(const std::string& what, const std::exception& error) {
  // The message starts with the exception's number in brackets, and quotes the file at any length.
  std::string cause = error.what();
  cause = cause.substr(cause.find("] ") + 2, 300);
  std::ranges::replace_if(cause, std::not_fn(absl::ascii_isprint), '?');
  return absl::InvalidArgumentError("not " + what + ": " + cause);
}

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_FILES_JSON_ERROR_H_
