#ifndef KILN_BENCH_CLI_FILES_NPY_H_
#define KILN_BENCH_CLI_FILES_NPY_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kiln/bench/cli/files/array.h"
#include "kiln/bench/harness/files/output_file.h"

namespace kiln::cli {

// Reads NumPy's format, versions 1 to 3, in C or Fortran order and either byte order.
absl::StatusOr<Array> ReadNpy(const std::string& path);

extern const bench::FileKind kNpyKind;

// The array must be row-major, and of a type that NumPy has.
absl::Status WriteNpy(const Array& array, bench::OutputFile& output);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_FILES_NPY_H_
