#ifndef KILN_OPS_FRONTENDS_BLAS_NEXT_BLAS_H_
#define KILN_OPS_FRONTENDS_BLAS_NEXT_BLAS_H_

namespace kiln {

// The routine that a call would have reached without libkiln_blas. Its library stays loaded for as
// long as this object lives. Finding it allocates nothing of Kiln's, since a call may be passed on
// for lack of memory.
class NextRoutine {
 public:
  // `caller` is the call's return address.
  NextRoutine(const char* name, const void* caller);
  NextRoutine(const NextRoutine&) = delete;
  NextRoutine& operator=(const NextRoutine&) = delete;
  ~NextRoutine();

  // Null if the process has no other BLAS.
  void* address() const { return address_; }

 private:
  bool FindFrom(const char* library, const char* name);

  void* address_ = nullptr;
  void* handle_ = nullptr;
};

}  // namespace kiln

#endif  // KILN_OPS_FRONTENDS_BLAS_NEXT_BLAS_H_
