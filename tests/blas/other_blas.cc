// Stands for a BLAS that accepts more than the reference does. Its routines set the first output
// to MARK, which differs between the two builds of this file.

#include "kiln/ops/frontends/blas/blas.h"

extern "C" {

void xerbla_(const char*, const int*, size_t) {}

// As if its first argument were wrong.
void dgemm_() {
  const int position = 1;
  xerbla_("DGEMM ", &position, 6);
}

void sgemm_(const char*, const char*, const int* m, const int*, const int*, const float*,
            const float*, const int*, const float*, const int*, const float*, float* c,
            const int*) {
  const int position = 3;
  if (*m < 0) return xerbla_("SGEMM ", &position, 6);
  *c = MARK;
}

void sgemv_(const char*, const int*, const int*, const float*, const float*, const int*,
            const float*, const int*, const float*, float* y, const int*) {
  *y = MARK;
}

void cblas_sgemm(int, int, int, int, int, int, float, const float*, int, const float*, int, float,
                 float* c, int) {
  *c = MARK;
}

void cblas_sgemv(int, int, int, int, float, const float*, int, const float*, int, float, float* y,
                 int) {
  *y = MARK;
}
}
