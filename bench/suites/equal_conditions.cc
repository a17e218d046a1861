#include "kiln/bench/suites/equal_conditions.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kiln/bench/harness/memory.h"
#include "kiln/bench/harness/threads.h"
#include "kiln/bench/suites/cpuid_mask.h"
#include "kiln/core/platform/cpu.h"

namespace kiln::bench {
namespace {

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
      {kMaskCpuidVariable, cap == Isa::kAvx2 ? "1" : ""},
      {"LD_LIBRARY_PATH", cap == Isa::kAvx2 ? KILN_PEERS_DIRECTORY "/ggml-avx2/lib" : ""},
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
