// Kiln takes the calls that are valid and that it can complete. It passes any other, untouched, to
// the BLAS that the program would have used without it, which may well accept it. Only where there
// is none does Kiln report an error itself.

#include "kiln/ops/frontends/blas/blas.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/code/next_routine.h"
#include "kiln/kiln.h"

// The program's handlers, if it has any. Each is told the position of a wrong argument, from 1.
// This library defines neither, since preloaded it would hide those of modules loaded later.
extern "C" [[gnu::weak]] void xerbla_(const char* routine, const int* position,
                                      size_t routine_length);
extern "C" [[gnu::weak]] void cblas_xerbla(int position, const char* routine, const char* format,
                                           ...);
// Handlers written for the reference CBLAS exchange some positions while this is set.
extern "C" [[gnu::weak]] int RowMajorStrg;

namespace kiln {
namespace {

constexpr int kRowMajor = 101;
constexpr int kColumnMajor = 102;
constexpr int kNoTranspose = 111;
constexpr int kTranspose = 112;
constexpr int kConjugateTranspose = 113;

int TransposeOf(char letter) {
  if (letter == 'N' || letter == 'n') return kNoTranspose;
  return letter == 'T' || letter == 't' || letter == 'C' || letter == 'c' ? kTranspose : 0;
}

bool IsOrder(int order) { return order == kRowMajor || order == kColumnMajor; }
bool IsTranspose(int trans) { return trans >= kNoTranspose && trans <= kConjugateTranspose; }

// A matrix argument, with the rows and columns that it has once `trans` is applied.
template <typename T>
struct Matrix {
  bool by_rows() const { return (order == kRowMajor) == (trans == kNoTranspose); }
  bool fits() const { return leading >= std::max(1, by_rows() ? cols : rows); }
  ViewOf<T> view() const {
    return by_rows() ? View(data, rows, cols, leading, 1) : View(data, rows, cols, 1, leading);
  }

  T* data;
  int rows, cols, leading, order, trans;
};

// As a column. With a negative increment, the first element is the last in memory.
template <typename T>
ViewOf<T> Column(T* data, int64_t size, int64_t increment) {
  return View(increment < 0 ? data - (size - 1) * increment : data, size, 1, increment);
}

absl::Status MultiplyThroughCopy(const TensorView& a, const TensorView& b, const MutableView& c,
                                 const MatMulOptions& options) {
  KILN_ASSIGN_OR_RETURN(Blob memory, Blob::Allocate(c.rows() * c.cols() * 4));
  const MutableView copy = View(reinterpret_cast<float*>(memory.data()), c.rows(), c.cols());
  KILN_RETURN_IF_ERROR(Relayout(c, copy));
  KILN_RETURN_IF_ERROR(MatMul(a, b, copy, options));
  return Relayout(copy, c);
}

// The program runs on, but its user should learn why Kiln does nothing.
void ReportABadSettingOnce() {
  static std::atomic<bool> reported = false;
  const absl::Status status = Context::Default().status();
  if (status.ok() || reported.exchange(true)) return;
  absl::FPrintF(stderr, "Kiln BLAS: %s Calls go to the next BLAS.\n", status.message());
}

// Passes the call on, or returns false if there is no other BLAS.
using PassOn = absl::FunctionRef<bool()>;

void Multiply(float alpha, const TensorView& a, const TensorView& b, float beta,
              const MutableView& c, PassOn pass_on) {
  if (c.layout().HasZeroExtent() || ((alpha == 0 || a.cols() == 0) && beta == 1)) return;
  const MatMulOptions options = {.alpha = alpha, .beta = beta};
  // On plain views, MatMul fails only before it has written anything.
  absl::Status status = MatMul(a, b, c, options);
  if (status.ok()) return;
  const bool out_of_memory = absl::IsResourceExhausted(status);
  if (pass_on()) {
    if (!out_of_memory) ReportABadSettingOnce();
    return;
  }
  // MatMul refuses an output that overlaps an input. BLAS forbids that too, but never checks.
  if (absl::IsInvalidArgument(status)) status = MultiplyThroughCopy(a, b, c, options);
  if (status.ok()) return;
  // BLAS has no way to report this, and returning would pass off the old C as the result.
  absl::FPrintF(stderr, "Kiln BLAS: %s\n", status.message());
  std::abort();
}

struct Check {
  int position;  // Among the arguments of the CBLAS routine.
  bool passed;
};

int FirstFailure(std::initializer_list<Check> checks) {
  const auto* failure = std::ranges::find(checks, false, &Check::passed);
  return failure == checks.end() ? 0 : failure->position;
}

// These two return the position of the first wrong argument, or have the work done and return zero.

int Gemm(int order, int trans_a, int trans_b, int m, int n, int k, float alpha, const float* a_data,
         int lda, const float* b_data, int ldb, float beta, float* c_data, int ldc,
         PassOn pass_on) {
  const Matrix<const float> a = {a_data, m, k, lda, order, trans_a};
  const Matrix<const float> b = {b_data, k, n, ldb, order, trans_b};
  const Matrix<float> c = {c_data, m, n, ldc, order, kNoTranspose};
  const int wrong = FirstFailure({{1, IsOrder(order)},
                                  {2, IsTranspose(trans_a)},
                                  {3, IsTranspose(trans_b)},
                                  {4, m >= 0},
                                  {5, n >= 0},
                                  {6, k >= 0},
                                  {9, a.fits()},
                                  {11, b.fits()},
                                  {14, c.fits()}});
  if (wrong == 0) Multiply(alpha, a.view(), b.view(), beta, c.view(), pass_on);
  return wrong;
}

int Gemv(int order, int trans, int m, int n, float alpha, const float* a_data, int lda,
         const float* x, int incx, float beta, float* y, int incy, PassOn pass_on) {
  const Matrix<const float> a = {
      a_data, trans == kNoTranspose ? m : n, trans == kNoTranspose ? n : m, lda, order, trans};
  const int wrong = FirstFailure({{1, IsOrder(order)},
                                  {2, IsTranspose(trans)},
                                  {3, m >= 0},
                                  {4, n >= 0},
                                  {7, a.fits()},
                                  {9, incx != 0},
                                  {12, incy != 0}});
  // Unlike gemm, gemv leaves y unscaled when there is nothing to sum.
  if (wrong == 0 && m > 0 && n > 0)
    Multiply(alpha, a.view(), Column(x, a.cols, incx), beta, Column(y, a.rows, incy), pass_on);
  return wrong;
}

void PrintWrongArgument(int position, absl::string_view routine) {
  absl::FPrintF(stderr, "Kiln BLAS: argument %d of %s is invalid.\n", position, routine);
}

void ReportToFortran(int wrong, absl::string_view routine) {
  const int position = wrong - 1;  // There is no order argument.
  if (&xerbla_ == nullptr) return PrintWrongArgument(position, routine);
  xerbla_(routine.data(), &position, routine.size());
}

void ReportToC(int wrong, const char* routine) {
  if (&cblas_xerbla == nullptr) return PrintWrongArgument(wrong, routine);
  if (&RowMajorStrg != nullptr) RowMajorStrg = 0;
  cblas_xerbla(wrong, routine, "");
}

// A PassOn for a call that came from `caller` with these arguments.
template <typename... Arguments>
auto ToNextBlas(const char* routine, const void* caller, Arguments... arguments) {
  return [=] {
    const NextRoutine next(routine, caller);
    if (next.address() == nullptr) return false;
    reinterpret_cast<void (*)(Arguments...)>(next.address())(arguments...);
    return true;
  };
}

// Fortran passes the length of each string after the other arguments. Callers in C seldom do.
constexpr size_t kOneLetter = 1;

}  // namespace
}  // namespace kiln

void sgemm_(const char* trans_a, const char* trans_b, const int* m, const int* n, const int* k,
            const float* alpha, const float* a, const int* lda, const float* b, const int* ldb,
            const float* beta, float* c, const int* ldc) {
  const auto pass_on =
      kiln::ToNextBlas(__func__, __builtin_return_address(0), trans_a, trans_b, m, n, k, alpha, a,
                       lda, b, ldb, beta, c, ldc, kiln::kOneLetter, kiln::kOneLetter);
  const int wrong =
      kiln::Gemm(kiln::kColumnMajor, kiln::TransposeOf(*trans_a), kiln::TransposeOf(*trans_b), *m,
                 *n, *k, *alpha, a, *lda, b, *ldb, *beta, c, *ldc, pass_on);
  if (wrong != 0 && !pass_on()) kiln::ReportToFortran(wrong, "SGEMM ");
}

void sgemv_(const char* trans, const int* m, const int* n, const float* alpha, const float* a,
            const int* lda, const float* x, const int* incx, const float* beta, float* y,
            const int* incy) {
  const auto pass_on = kiln::ToNextBlas(__func__, __builtin_return_address(0), trans, m, n, alpha,
                                        a, lda, x, incx, beta, y, incy, kiln::kOneLetter);
  const int wrong = kiln::Gemv(kiln::kColumnMajor, kiln::TransposeOf(*trans), *m, *n, *alpha, a,
                               *lda, x, *incx, *beta, y, *incy, pass_on);
  if (wrong != 0 && !pass_on()) kiln::ReportToFortran(wrong, "SGEMV ");
}

void cblas_sgemm(int order, int trans_a, int trans_b, int m, int n, int k, float alpha,
                 const float* a, int lda, const float* b, int ldb, float beta, float* c, int ldc) {
  const auto pass_on = kiln::ToNextBlas(__func__, __builtin_return_address(0), order, trans_a,
                                        trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
  const int wrong =
      kiln::Gemm(order, trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, pass_on);
  if (wrong != 0 && !pass_on()) kiln::ReportToC(wrong, __func__);
}

void cblas_sgemv(int order, int trans, int m, int n, float alpha, const float* a, int lda,
                 const float* x, int incx, float beta, float* y, int incy) {
  const auto pass_on = kiln::ToNextBlas(__func__, __builtin_return_address(0), order, trans, m, n,
                                        alpha, a, lda, x, incx, beta, y, incy);
  const int wrong = kiln::Gemv(order, trans, m, n, alpha, a, lda, x, incx, beta, y, incy, pass_on);
  if (wrong != 0 && !pass_on()) kiln::ReportToC(wrong, __func__);
}
