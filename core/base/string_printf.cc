#include "kiln/core/base/string_printf.h"

#include <new>
#include <utility>

namespace kiln {

void AbslFormatFlush(TextSink* sink, absl::string_view part) noexcept try {
  sink->text_.append(part.data(), part.size());
} catch (const std::bad_alloc&) {
  sink->is_whole_ = false;
}

std::string TextSink::Take() {
  if (!is_whole_) throw std::bad_alloc();
  return std::move(text_);
}

}  // namespace kiln
