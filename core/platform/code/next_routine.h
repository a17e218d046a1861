#ifndef KILN_CORE_PLATFORM_CODE_NEXT_ROUTINE_H_
#define KILN_CORE_PLATFORM_CODE_NEXT_ROUTINE_H_

namespace kiln {

// The routine that a call would have reached without the shared library that holds this code,
// which is libkiln_blas. The routine's library stays loaded for as long as this object lives.
// Finding it allocates nothing of Kiln's, since a call may be passed on for lack of memory.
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

#endif  // KILN_CORE_PLATFORM_CODE_NEXT_ROUTINE_H_
