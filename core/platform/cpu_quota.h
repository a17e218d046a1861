#ifndef KILN_CORE_PLATFORM_CPU_QUOTA_H_
#define KILN_CORE_PLATFORM_CPU_QUOTA_H_

#include <optional>
#include <string>

namespace kiln {

// How many CPUs' worth of time this process's control group (version 1 or 2) and its ancestors
// allow, rounded up. Empty if there is no limit or none can be read. /proc and the mount points
// that it names are looked for under `root`.
std::optional<int> CgroupCpuQuota(const std::string& root = "");

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_CPU_QUOTA_H_
