#include "kiln/ops/frontends/llama/available_memory.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace kiln::llama {
namespace {

// The number that follows the word `key` in a file or, without a key, that starts it.
std::optional<int64_t> NumberIn(const std::filesystem::path& path, const std::string& key = "") {
  std::ifstream file(path);
  std::string word;
  while (word != key && file >> word) continue;
  int64_t number = 0;
  if (file >> word && absl::SimpleAtoi(word, &number)) return number;
  return std::nullopt;
}

struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* stat_prefix;
};
constexpr CgroupFiles kCgroupVersion1 = {"/sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                         "memory.usage_in_bytes", "total_"};
constexpr CgroupFiles kCgroupVersion2 = {"/sys/fs/cgroup", "memory.max", "memory.current", ""};

// A group that is not there, as those above a container's are not, has no limit.
int64_t RoomInCgroup(const std::filesystem::path& group, const CgroupFiles& files) {
  const int64_t limit = std::min(NumberIn(group / files.limit).value_or(INT64_MAX),
                                 NumberIn(group / "memory.high").value_or(INT64_MAX));
  int64_t held = NumberIn(group / files.usage).value_or(0);
  for (const char* cache : {"active_file", "inactive_file"})
    held -= NumberIn(group / "memory.stat", absl::StrCat(files.stat_prefix, cache)).value_or(0);
  return limit - std::max<int64_t>(held, 0);
}

}  // namespace

int64_t AvailableMemoryBytes(const std::string& root) {
  const std::optional<int64_t> kib = NumberIn(root + "/proc/meminfo", "MemAvailable:");
  int64_t room = kib ? *kib * 1024 : INT64_MAX;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {  // Each is "id:controllers:/path".
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const bool version2 = fields[1].empty();
    if (!version2 && !absl::StrContains(absl::StrCat(",", fields[1], ","), ",memory,")) continue;
    const CgroupFiles& files = version2 ? kCgroupVersion2 : kCgroupVersion1;
    std::filesystem::path group = root + files.mount;
    room = std::min(room, RoomInCgroup(group, files));
    for (const auto& name : std::filesystem::path(fields[2]).relative_path())
      room = std::min(room, RoomInCgroup(group /= name, files));
  }
  return std::max<int64_t>(room, 0);
}

}  // namespace kiln::llama
