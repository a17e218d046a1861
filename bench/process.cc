#include "kiln/bench/process.h"

#include <dirent.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <new>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "kiln/core/cpu.h"

namespace kiln::bench {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kCacheLineBytes = 64;

// What each peer calls an ISA.
struct PeerCap {
  Isa isa;
  const char* onednn;
  const char* openblas;
  const char* openblas_on_amd;
};
constexpr std::array<PeerCap, 5> kPeerCaps = {{
    {Isa::kAvx2, "AVX2", "Haswell", "Zen"},
    {Isa::kAvxVnni, "AVX2_VNNI", "Haswell", "Zen"},
    {Isa::kAvx512, "AVX512_CORE", "SkylakeX", "SkylakeX"},
    {Isa::kAvx512Vnni, "AVX512_CORE_VNNI", "SkylakeX", "SkylakeX"},
    {Isa::kAvx512Bf16, "AVX512_CORE_BF16", "Cooperlake", "Cooperlake"},
}};

// In the order of their creation.
std::vector<int> OtherThreads() {
  std::vector<int> ids;
  if (DIR* tasks = opendir("/proc/self/task")) {
    while (const dirent* entry = readdir(tasks)) {
      int id = 0;
      if (absl::SimpleAtoi(entry->d_name, &id) && id != gettid()) ids.push_back(id);
    }
    closedir(tasks);
  }
  std::ranges::sort(ids);
  return ids;
}

bool IsRunning(int thread_id) {
  std::string stat;
  std::getline(std::ifstream(absl::StrCat("/proc/self/task/", thread_id, "/stat")), stat);
  return absl::StrContains(stat, ") R ");
}

}  // namespace

absl::Status RestartUnderEqualConditions(char** argv, int threads, std::optional<Isa> cap) {
  const std::vector<int> cpus = AllowedCpus();
  if (threads < 1 || std::cmp_greater(threads, cpus.size())) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--threads is ", threads, " but must be from 1 to ", cpus.size(), ", one for each CPU."));
  }
  // An empty value stands for an unset variable.
  std::map<std::string, std::string> wanted = {
      {"GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"},
      {"OMP_NUM_THREADS", absl::StrCat(threads)},
      {"OMP_PLACES", ""},
      {"OMP_PROC_BIND", ""},
      {"OMP_WAIT_POLICY", ""},
      {"ONEDNN_MAX_CPU_ISA", ""},
      {"OPENBLAS_CORETYPE", ""},
      {"OPENBLAS_L2_SIZE", ""},
      {"OPENBLAS_NUM_THREADS", absl::StrCat(threads)},
      // Idle threads spin for 2^25 cycles: far longer than any gap within a turn, and short
      // enough to wait for between turns.
      {"OPENBLAS_THREAD_TIMEOUT", "25"},
  };
  if (cap) {
    const auto* names = std::ranges::find(kPeerCaps, *cap, &PeerCap::isa);
    if (names == kPeerCaps.end() || !HostCpu().isas.Has(*cap)) {
      return absl::InvalidArgumentError(
          absl::StrCat("The peers can't be capped to ", IsaName(*cap),
                       " on this CPU. To cap Kiln alone, set KILN_ISA."));
    }
    wanted["ONEDNN_MAX_CPU_ISA"] = names->onednn;
    wanted["OPENBLAS_CORETYPE"] =
        absl::StrContains(HostCpu().name, "AMD") ? names->openblas_on_amd : names->openblas;
  }

  bool changed = std::cmp_not_equal(threads, cpus.size());
  RunOn(absl::MakeConstSpan(cpus).last(threads));  // The first CPUs serve more interrupts.
  for (const auto& [name, value] : wanted) {
    const char* current = std::getenv(name.c_str());
    changed |= value != (current == nullptr ? "" : current);
    value.empty() ? unsetenv(name.c_str()) : setenv(name.c_str(), value.c_str(), 1);
  }
  if (!changed) return absl::OkStatus();
  // By its real name, which is the one that profilers then show.
  std::array<char, PATH_MAX> program{};
  if (realpath("/proc/self/exe", program.data()) != nullptr) execv(program.data(), argv);
  return absl::ErrnoToStatus(errno, "Restarting the benchmark");
}

std::vector<int> AllowedCpus() {
  cpu_set_t set{};
  sched_getaffinity(0, sizeof set, &set);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}

void RunOn(absl::Span<const int> cpus, int thread_id) {
  cpu_set_t set{};
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  sched_setaffinity(thread_id, sizeof set, &set);
}

void PinEachThread(absl::Span<const int> cpus) {
  RunOn(cpus.first(1));
  if (cpus.size() > 1) cpus.remove_prefix(1);
  size_t next = 0;
  for (const int id : OtherThreads()) RunOn(cpus.subspan(next++ % cpus.size(), 1), id);
}

absl::Status WaitForOtherThreadsToSleep() {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
  // Polling, because a core that has slept starts the next turn at a lower clock.
  while (std::ranges::any_of(OtherThreads(), IsRunning)) {
    if (std::chrono::steady_clock::now() > deadline) {
      return absl::DeadlineExceededError("an idle thread has been spinning for five seconds");
    }
  }
  return absl::OkStatus();
}

double SecondsWaitedForCpus() {
  std::vector<int> ids = OtherThreads();
  ids.push_back(gettid());
  double nanoseconds = 0;
  for (const int id : ids) {
    double ran = 0;
    double waited = 0;
    std::ifstream(absl::StrCat("/proc/self/task/", id, "/schedstat")) >> ran >> waited;
    nanoseconds += waited;
  }
  return nanoseconds / 1e9;
}

void ParallelFor(int threads, absl::FunctionRef<void(int)> task) {
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int thread = 0; thread < threads; ++thread) task(thread);
}

std::shared_ptr<void> AllocateBytes(int64_t bytes) {
  const bool huge = std::cmp_greater_equal(bytes, kHugePageBytes);
  const size_t unit = huge ? kHugePageBytes : kCacheLineBytes;
  const size_t rounded = (bytes + unit - 1) / unit * unit;
  void* memory = operator new(rounded, std::align_val_t{unit});
  if (huge) madvise(memory, rounded, MADV_HUGEPAGE);
  std::memset(memory, 0, rounded);
  return {memory, [unit](void* owned) { operator delete(owned, std::align_val_t{unit}); }};
}

}  // namespace kiln::bench

// OpenBLAS maps its packing buffers itself, out of reach of malloc's setting. Standing in for the
// C library's mmap gives them huge pages too.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,performance-no-int-to-ptr)
extern "C" void* mmap(void* address, size_t bytes, int protection, int flags, int file,
                      off_t offset) noexcept {
  void* memory =
      reinterpret_cast<void*>(syscall(SYS_mmap, address, bytes, protection, flags, file, offset));
  if (memory != MAP_FAILED && (flags & MAP_ANONYMOUS) != 0 &&
      protection == (PROT_READ | PROT_WRITE) && bytes >= kiln::bench::kHugePageBytes) {
    madvise(memory, bytes, MADV_HUGEPAGE);
  }
  return memory;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,performance-no-int-to-ptr)
