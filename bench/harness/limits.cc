#include "kiln/bench/harness/limits.h"

#include <array>

#include "absl/strings/str_format.h"

namespace kiln::bench {

const char* ArithmeticName(Arithmetic arithmetic) {
  constexpr std::array kNames = {"f32", "8-bit", "4- and 6-bit"};
  return kNames[static_cast<size_t>(arithmetic)];
}

std::string Limits::ToString() const {
  std::string text;
  for (const auto& [arithmetic, rate] : operations_per_second) {
    absl::StrAppendFormat(&text, "%s %.1f GOP/s, ", ArithmeticName(arithmetic), rate / 1e9);
  }
  return absl::StrFormat("%sDRAM %.1f GB/s", text, dram_bytes_per_second / 1e9);
}

}  // namespace kiln::bench
