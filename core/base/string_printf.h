#ifndef KILN_CORE_BASE_STRING_PRINTF_H_
#define KILN_CORE_BASE_STRING_PRINTF_H_

#include <string>

#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"

namespace kiln {

// Abseil writes the end of a text from a destructor, where an exception ends the process. So this
// keeps a failure to allocate until the text is taken.
class TextSink {
 public:
  // Throws std::bad_alloc if any of the text was lost.
  std::string Take();

 private:
  friend void AbslFormatFlush(TextSink* sink, absl::string_view part) noexcept;

  std::string text_;
  bool is_whole_ = true;
};

// Replaces absl::StrFormat in the library. Without memory it throws std::bad_alloc, where that
// would end the process.
template <typename... Args>
std::string StringPrintf(const absl::FormatSpec<Args...>& format, const Args&... args) {
  TextSink sink;
  absl::Format(&sink, format, args...);
  return sink.Take();
}

}  // namespace kiln

#endif  // KILN_CORE_BASE_STRING_PRINTF_H_
