#ifndef KILN_OPS_FRONTENDS_BLAS_BLAS_H_
#define KILN_OPS_FRONTENDS_BLAS_BLAS_H_

// What libkiln_blas exports. Programs declare these through their own BLAS's header.

#include <cstddef>

extern "C" {

void sgemm_(const char* trans_a, const char* trans_b, const int* m, const int* n, const int* k,
            const float* alpha, const float* a, const int* lda, const float* b, const int* ldb,
            const float* beta, float* c, const int* ldc);
void sgemv_(const char* trans, const int* m, const int* n, const float* alpha, const float* a,
            const int* lda, const float* x, const int* incx, const float* beta, float* y,
            const int* incy);
void cblas_sgemm(int order, int trans_a, int trans_b, int m, int n, int k, float alpha,
                 const float* a, int lda, const float* b, int ldb, float beta, float* c, int ldc);
void cblas_sgemv(int order, int trans, int m, int n, float alpha, const float* a, int lda,
                 const float* x, int incx, float beta, float* y, int incy);
}

#endif  // KILN_OPS_FRONTENDS_BLAS_BLAS_H_
