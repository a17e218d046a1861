// A plug-in that links other_blas.cc, and has an error handler of its own. Its one function says
// whether each of its calls reached the library that it should, with Kiln preloaded.

#include <sys/resource.h>

#include <cstdio>
#include <cstdlib>

#include "kiln/ops/frontends/blas/blas.h"

namespace {

constexpr int kRowMajor = 101;
constexpr int kPlain = 111;
constexpr int kConjugateOnly = 114;

int handled_position = 0;

// Until the process ends.
void ExhaustMemory() {
  const rlimit none = {};
  setrlimit(RLIMIT_AS, &none);
  for (size_t bytes = 1 << 20; bytes >= 8;) {
    if (void* volatile taken = std::malloc(bytes); taken == nullptr) bytes /= 2;
  }
}

}  // namespace

extern "C" {

void dgemm_();

void xerbla_(const char*, const int* position, size_t) { handled_position = *position; }

bool CallsGoWhereTheyShould(bool kiln_works, bool exhaust_memory) {
  bool passed = true;
  float c = 0;
  const auto expect = [&](bool holds, const char* call) {
    if (!holds) std::fprintf(stderr, "%s went astray, and gave %g.\n", call, c);
    passed = passed && holds;
    c = 0;
  };
  const float two = 2;
  const float naught = 0;
  const int one = 1;
  const int zero = 0;
  const int negative = -1;
  if (exhaust_memory) ExhaustMemory();
  const float product = kiln_works ? 8 : MARK;
  cblas_sgemm(kRowMajor, kPlain, kPlain, 1, 1, 1, 2, &two, 1, &two, 1, 0, &c, 1);
  expect(c == product, "A valid cblas_sgemm");
  cblas_sgemv(kRowMajor, kPlain, 1, 1, 2, &two, 1, &two, 1, 0, &c, 1);
  expect(c == product, "A valid cblas_sgemv");
  sgemm_("N", "N", &one, &one, &one, &two, &two, &one, &two, &one, &naught, &c, &one);
  expect(c == product, "A valid sgemm_");
  sgemv_("N", &one, &one, &two, &two, &one, &two, &one, &naught, &c, &one);
  expect(c == product, "A valid sgemv_");

  cblas_sgemm(kRowMajor, kPlain, kPlain, 1, 1, 0, 1, &two, 0, &two, 1, 0, &c, 1);
  expect(c == MARK, "cblas_sgemm with K = 0 and lda = 0");
  cblas_sgemm(kRowMajor, kConjugateOnly, kPlain, 1, 1, 1, 1, &two, 1, &two, 1, 0, &c, 1);
  expect(c == MARK, "cblas_sgemm with CblasConjNoTrans");
  cblas_sgemv(kRowMajor, kConjugateOnly, 1, 1, 1, &two, 1, &two, 1, 0, &c, 1);
  expect(c == MARK, "cblas_sgemv with CblasConjNoTrans");
  sgemm_("R", "N", &one, &one, &one, &two, &two, &one, &two, &one, &naught, &c, &one);
  expect(c == MARK, "sgemm_ with R");
  sgemv_("N", &one, &one, &two, &two, &one, &two, &zero, &naught, &c, &one);
  expect(c == MARK, "sgemv_ with incx = 0");
  cblas_sgemm(kRowMajor, kPlain, kPlain, 1, 1, 1, 1, &c, 1, &two, 1, 0, &c, 1);
  expect(c == MARK, "cblas_sgemm in place");

  dgemm_();
  expect(handled_position == 1, "An error in dgemm_");
  sgemm_("N", "N", &negative, &one, &one, &two, &two, &one, &two, &one, &naught, &c, &one);
  expect(handled_position == 3, "An error in sgemm_");
  return passed;
}
}
