#ifndef KILN_CORE_PLATFORM_ENVIRONMENT_H_
#define KILN_CORE_PLATFORM_ENVIRONMENT_H_

#include <cstdlib>
#include <string_view>

namespace kiln {

// Null if the variable is unset or empty, and always in a set-user-ID program.
inline const char* Environment(const char* variable) {
  const char* value = secure_getenv(variable);
  return value != nullptr && *value != '\0' ? value : nullptr;
}

// Whether a variable is set to anything but nothing or 0.
inline bool IsSwitchedOn(const char* variable) {
  const char* value = Environment(variable);
  return value != nullptr && std::string_view(value) != "0";
}

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_ENVIRONMENT_H_
