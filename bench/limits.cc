#include "kiln/bench/limits.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "kiln/bench/contest.h"
#include "kiln/bench/process.h"
#include "kiln/core/cpu.h"
#include "kiln/core/status_macros.h"

namespace kiln::bench {
namespace {

constexpr int64_t kFmaIterations = 100'000;

// Each of these runs independent FMAs, enough to fill every pipe, and returns the operations done.
#if defined(__x86_64__)
#define KILN_FMA_LOOP(reg)                                                                    \
  asm volatile(                                                                               \
      "vzeroall\n.p2align 6\n1:\n.irp i,0,1,2,3,4,5,6,7,8,9,10,11,12,13\n"                    \
      "vfmadd231ps %%" reg "14, %%" reg "15, %%" reg                                          \
      "\\i\n"                                                                                 \
      ".endr\ndec %0\njnz 1b\nvzeroupper"                                                     \
      : "+r"(left)                                                                            \
      :                                                                                       \
      : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", \
        "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15")

int64_t RunFmas(const IsaSet& isas) {
  int64_t left = kFmaIterations;  // NOLINT(misc-const-correctness)
  if (isas.Has(Isa::kAvx512)) {
    KILN_FMA_LOOP("zmm");
    return kFmaIterations * 14 * 16 * 2;
  }
  if (!isas.Has(Isa::kAvx2)) return 0;
  KILN_FMA_LOOP("ymm");
  return kFmaIterations * 14 * 8 * 2;
}
#elif defined(__aarch64__)
int64_t RunFmas(const IsaSet& /*isas*/) {
  int64_t left = kFmaIterations;  // NOLINT(misc-const-correctness)
  asm volatile(
      "movi v0.4s, #0\n1:\n.irp i,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
      "fmla v\\i\\().4s, v0.4s, v0.4s\n.endr\nsubs %0, %0, #1\nb.ne 1b"
      : "+r"(left)
      :
      : "cc", "v0", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26",
        "v27", "v28", "v29", "v30", "v31");
  return kFmaIterations * 16 * 4 * 2;
}
#else
int64_t RunFmas(const IsaSet& /*isas*/) { return 0; }
#endif

// Fetches kColdBytes. One load brings in a whole cache line, so it needs no vectors.
template <int kStreams, bool kPrefetch>
void ReadLines(const char* data) {
  constexpr int64_t kLineBytes = 64;
  constexpr int64_t kPrefetchBytes = 1024;
  // A few lines short, so that the streams fall in different cache sets.
  constexpr int64_t kStreamBytes = kColdBytes / kStreams - 17 * kLineBytes;
  for (int64_t offset = 0; offset < kStreamBytes; offset += kLineBytes) {
#pragma GCC unroll 8
    for (int stream = 0; stream < kStreams; ++stream) {
      const char* line = data + stream * kStreamBytes + offset;
      if (kPrefetch) __builtin_prefetch(line + kPrefetchBytes);
      asm volatile("" : : "r"(*line));
    }
  }
}

Contender OnEachThread(int threads, const std::function<void(int)>& task) {
  return {.call = [=] {
    ParallelFor(threads, task);
    return absl::OkStatus();
  }};
}

absl::StatusOr<double> BestSeconds(const std::vector<Contender>& contenders, int rounds) {
  KILN_RETURN_IF_ERROR(contenders[0].call());
  Race race(contenders);
  for (int round = 0; round < rounds; ++round) KILN_RETURN_IF_ERROR(race.RunRound());
  double best = race.seconds(0)[0];
  for (size_t i = 0; i < contenders.size(); ++i) {
    best = std::min(best, std::ranges::min(race.seconds(i)));
  }
  return best;
}

}  // namespace

absl::StatusOr<double> MeasureFmaRate(int threads, std::optional<Isa> cap) {
  const IsaSet isas = SelectIsa(HostCpu(), cap).usable;
  KILN_ASSIGN_OR_RETURN(
      const double seconds,
      BestSeconds({OnEachThread(threads, [&](int) { RunFmas(isas); })}, /*rounds=*/5));
  return static_cast<double>(threads * RunFmas(isas)) / seconds;
}

absl::StatusOr<Limits> MeasureLimits(int threads, std::optional<Isa> cap) {
  KILN_ASSIGN_OR_RETURN(const double fma_rate, MeasureFmaRate(threads, cap));
  const auto memory = Allocate<char>(threads * kColdBytes);
  std::vector<Contender> readers;
  for (const auto read :
       {ReadLines<1, false>, ReadLines<1, true>, ReadLines<2, false>, ReadLines<2, true>,
        ReadLines<4, false>, ReadLines<4, true>, ReadLines<8, false>, ReadLines<8, true>}) {
    readers.push_back(
        OnEachThread(threads, [&, read](int thread) { read(memory.get() + thread * kColdBytes); }));
  }
  KILN_ASSIGN_OR_RETURN(const double read_seconds, BestSeconds(readers, /*rounds=*/3));
  return Limits{fma_rate, static_cast<double>(threads * kColdBytes) / read_seconds};
}

}  // namespace kiln::bench
