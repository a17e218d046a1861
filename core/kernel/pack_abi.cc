#include "kiln/core/kernel/pack_abi.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <type_traits>

#include "kiln/core/base/string_printf.h"
#include "kiln/core/platform/cpu.h"

namespace kiln {

static_assert(std::has_unique_object_representations_v<PackKey>);

int PackKey::BlockDepth() const {
  const auto per_line = static_cast<unsigned>(kCacheLineBytes / ElementBytes());
  const unsigned depth = depth_major ? std::max(4U, std::bit_floor(per_line / width)) : per_line;
  return std::lcm(static_cast<int>(depth), int{depth_group});
}

std::string PackKey::ToString() const {
  return StringPrintf("pack %s %s%s to %s, %d lines, k=%d mod %d%s", DTypeName(source),
                      depth_major ? "depth-major" : "width-major", strided ? " strided" : "",
                      format().ToString(), lines, depth_tail, BlockDepth(),
                      streaming ? ", streaming" : (quantizes ? ", quantising" : ""));
}

}  // namespace kiln
