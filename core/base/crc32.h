#ifndef KILN_CORE_BASE_CRC32_H_
#define KILN_CORE_BASE_CRC32_H_

#include <cstddef>
#include <cstdint>

#include "absl/types/span.h"

namespace kiln {

// The CRC-32 of zlib and PNG. `before` is that of any bytes that come first.
uint32_t Crc32(absl::Span<const std::byte> bytes, uint32_t before = 0);

}  // namespace kiln

#endif  // KILN_CORE_BASE_CRC32_H_
