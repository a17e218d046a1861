#include "kiln/core/platform/cpu_quota.h"

#include <algorithm>
#include <climits>
#include <cstdint>
#include <fstream>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "kiln/core/base/arithmetic.h"

namespace kiln {
namespace {

constexpr int kUnlimited = INT_MAX;

bool ListsCpu(absl::string_view controllers) {
  return absl::StrContains(absl::StrCat(",", controllers, ","), ",cpu,");
}

// This process's group, from lines of the form "id:controllers:/path".
std::optional<std::string> GroupPath(const std::string& root, bool version2) {
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<absl::string_view> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() == 3 && (version2 ? fields[1].empty() : ListsCpu(fields[1]))) {
      return std::string(absl::StripSuffix(fields[2], "/"));
    }
  }
  return std::nullopt;
}

int QuotaIn(const std::string& directory, bool version2) {
  // No limit is written "max" or -1. Neither reads as a positive number.
  int64_t quota = 0;
  int64_t period = 0;
  if (version2) {
    std::ifstream(directory + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(directory + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(directory + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return kUnlimited;
  return static_cast<int>(std::min<int64_t>(CeilDiv(quota, period), kUnlimited));
}

// A line of mountinfo is "id parent device subtree mount-point options... - type source options".
int QuotaUnderMount(const std::string& root, absl::string_view line) {
  const std::vector<absl::string_view> fields = absl::StrSplit(line, ' ');
  if (fields.size() < 10) return kUnlimited;
  const absl::string_view type = fields[fields.size() - 3];
  const bool version2 = type == "cgroup2";
  if (!version2 && (type != "cgroup" || !ListsCpu(fields.back()))) return kUnlimited;

  std::string subtree;
  std::string mount_point;
  const std::optional<std::string> group = GroupPath(root, version2);
  if (!group || !absl::CUnescape(absl::StripSuffix(fields[3], "/"), &subtree) ||
      !absl::CUnescape(fields[4], &mount_point) || !absl::StartsWith(*group + "/", subtree + "/")) {
    return kUnlimited;
  }
  std::string directory = root + mount_point;
  int quota = QuotaIn(directory, version2);
  const std::string below_mount = group->substr(subtree.size());
  for (const absl::string_view name : absl::StrSplit(below_mount, '/', absl::SkipEmpty())) {
    absl::StrAppend(&directory, "/", name);
    quota = std::min(quota, QuotaIn(directory, version2));
  }
  return quota;
}

}  // namespace

std::optional<int> CgroupCpuQuota(const std::string& root) {
  int quota = kUnlimited;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    quota = std::min(quota, QuotaUnderMount(root, line));
  }
  if (quota == kUnlimited) return std::nullopt;
  return quota;
}

}  // namespace kiln
