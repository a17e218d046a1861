#include "kiln/core/platform/output_place.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <system_error>

#include "absl/strings/numbers.h"

namespace kiln {
namespace {

constexpr int kMostLinks = 40;  // Linux's own limit.

// A path that cannot be resolved stays as it is, so that /dev/fd works without /proc.
std::string RealPath(const std::string& path) {
  std::array<char, PATH_MAX> real = {};
  return realpath(path.c_str(), real.data()) != nullptr ? real.data() : path;
}

bool ListsOwnDescriptors(const std::string& folder) {
  const std::string real = RealPath(folder);
  return real == RealPath("/proc/self/fd/.") || real == RealPath("/proc/thread-self/fd/.") ||
         real == RealPath("/dev/fd/.");
}

bool IsInProc(const std::string& folder) {
  struct statfs system = {};
  return statfs(folder.c_str(), &system) == 0 && system.f_type == PROC_SUPER_MAGIC;
}

}  // namespace

absl::Status OutputError(int error) {
  // Abseil's codes for the rest would pass a full disk off as a lack of memory.
  const bool is_plain = error == ENOENT || error == EACCES;
  return {is_plain ? absl::ErrnoToStatusCode(error) : absl::StatusCode::kUnavailable,
          std::generic_category().message(error)};
}

absl::StatusOr<OutputPlace> OutputPlace::Find(const std::string& path) {
  OutputPlace place = {.path = path};
  // This also lets the kernel refuse a link that it protects, as in a shared /tmp.
  const bool exists = stat(path.c_str(), &place.facts) == 0;
  if (!exists && (errno != ENOENT || path.empty())) return OutputError(errno);
  if (exists) place.kind = S_ISREG(place.facts.st_mode) ? Kind::kFile : Kind::kStream;

  // One link at a time: realpath fails on a dangling link, and goes through a descriptor.
  for (int links = 0; links <= kMostLinks; ++links) {
    const size_t name_begin = place.path.rfind('/') + 1;
    if (int number = 0; absl::SimpleAtoi(place.path.substr(name_begin), &number) &&
                        ListsOwnDescriptors(place.Folder())) {
      place.kind = Kind::kDescriptor;
      place.descriptor = number;
      return place;
    }
    std::array<char, PATH_MAX> target = {};
    if (readlink(place.path.c_str(), target.data(), target.size() - 1) < 0) return place;
    if (IsInProc(place.Folder())) {
      place.kind = Kind::kStream;
      return place;
    }
    place.path.erase(target[0] == '/' ? 0 : name_begin).append(target.data());
  }
  return OutputError(ELOOP);
}

OutputLock::OutputLock(const OutputPlace& place) {
  if (place.is_file()) folder_ = open(place.Folder().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  while (folder_ >= 0 && flock(folder_, LOCK_EX) != 0 && errno == EINTR) continue;
}

OutputLock::~OutputLock() {
  if (folder_ >= 0) close(folder_);
}

}  // namespace kiln
