#ifndef KILN_CORE_PLATFORM_ATOMIC_FILE_H_
#define KILN_CORE_PLATFORM_ATOMIC_FILE_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "kiln/core/platform/output_place.h"

namespace kiln {

// An output that appears whole, at Commit, or not at all. Until then any file of that name stays as
// it was.
//
// A file is written as a draft, which then takes its name, owner, group and permissions. So whoever
// has the old one open or mapped keeps it, as do its other hard links. A symbolic link is followed,
// even to a file that is not there yet. A read-only file is refused, for root too. If the user may
// write to the file but no draft could take its place, because the owner or the folder is someone
// else's, the draft is copied into it.
//
// A descriptor, pipe or device is written where it stands. Errors give the cause, and the caller
// adds the name.
class AtomicFile {
 public:
  enum class Use : uint8_t {
    kSequential,
    // The writer seeks, and readers map the result. So a stream gets the bytes at Commit, from a
    // draft in TMPDIR, and a file that could only be changed in place is refused.
    kMapped,
  };

  AtomicFile() = default;
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  // The first error sticks: every later call returns it, and does nothing.
  absl::Status Open(const std::string& path, Use use = Use::kSequential);
  absl::Status Seek(int64_t offset);  // Only for kMapped.
  absl::Status Write(absl::string_view bytes);
  absl::Status Commit();

 private:
  // Records errno unless the system call succeeded.
  bool Check(bool succeeded);
  void OpenStream(Use use);
  void OpenFile(Use use);
  // These two leave errno if they fail.
  bool OpenDraftBesideFile();
  bool GiveDraftTheFilesAccess() const;
  void OpenDraftInTemporaryFolder();
  void DiscardDraft();
  void WriteTo(int descriptor, absl::string_view bytes);
  void CopyDraft();
  void RenameDraft();
  std::string PathOfDraftDescriptor() const;

  OutputPlace place_;
  // With only a draft, it is renamed. With both, it is copied to the destination.
  int draft_ = -1;
  int destination_ = -1;
  std::string draft_name_;
  bool draft_is_named_ = false;
  absl::Status status_;
};

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_ATOMIC_FILE_H_
