#ifndef KILN_CORE_ENVIRONMENT_H_
#define KILN_CORE_ENVIRONMENT_H_

#include <cstdlib>
#include <string_view>

namespace kiln {

// Whether a variable is set to anything but nothing or 0. A set-user-ID program ignores it.
inline bool IsSwitchedOn(const char* variable) {
  const char* value = secure_getenv(variable);
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

}  // namespace kiln

#endif  // KILN_CORE_ENVIRONMENT_H_
