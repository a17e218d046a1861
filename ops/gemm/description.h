#ifndef KILN_OPS_GEMM_DESCRIPTION_H_
#define KILN_OPS_GEMM_DESCRIPTION_H_

#include <string>

namespace kiln {

// How a call would run. The text is for people, and its wording may change.
struct Description {
  std::string summary;  // The kernel family, tile and blocking, and how each operand is read.
  std::string listing;  // The assembly of the kernels and packers that the call uses.
};

}  // namespace kiln

#endif  // KILN_OPS_GEMM_DESCRIPTION_H_
