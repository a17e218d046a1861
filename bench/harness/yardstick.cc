#include "kiln/bench/harness/yardstick.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

#include "kiln/bench/harness/memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/cpu.h"
#include "kiln/ops/runtime/thread_pool.h"

namespace kiln::bench {
namespace {

constexpr int64_t kIterations = 50'000;

// Each loop repeats its body on independent accumulators, enough to fill every pipe. RunPeakLoop
// returns the operations done, or zero if it has no loop for the best instructions of this CPU.
// clang-format off
#if defined(__x86_64__)
// r is the kind of register, and the body adds to r\i.
#define KILN_PEAK_LOOP(r, body)                                                                \
  asm volatile("vzeroall\n.p2align 6\n1:\n.irp r," r "\n.irp i,0,1,2,3,4,5,6,7,8,9,10,11\n"    \
               body "\n.endr\n.endr\ndec %0\njnz 1b\nvzeroupper"                               \
               : "+r"(left) :                                                                  \
               : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", \
                 "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15")
#define KILN_X86_LOOP(body) \
  if (wide) KILN_PEAK_LOOP("zmm", body); else KILN_PEAK_LOOP("ymm", body)
#define KILN_REG(number) " %%\\r\\()" number

int64_t RunPeakLoop(Arithmetic arithmetic, const IsaSet& isas) {
  if (!isas.Has(Isa::kAvx2)) return 0;
  int64_t left = kIterations;
  const bool wide = isas.Has(Isa::kAvx512);
  const int64_t vector_bytes = kIterations * 12 * (wide ? 64 : 32);
  if (arithmetic == Arithmetic::kF32) {
    KILN_X86_LOOP("vfmadd231ps" KILN_REG("14,") KILN_REG("15,") KILN_REG("\\i"));
    return vector_bytes / 2;
  }
  if (isas.Has(Isa::kAmx)) return 0;
  if (isas.Has(Isa::kAvx512Vnni)) {
    KILN_PEAK_LOOP("zmm", "vpdpbusd %%zmm14, %%zmm15, %%zmm\\i");
  } else if (isas.Has(Isa::kAvxVnni) && !wide) {
    KILN_PEAK_LOOP("ymm", "%{vex%} vpdpbusd %%ymm14, %%ymm15, %%ymm\\i");
  } else if (arithmetic == Arithmetic::kNarrowInt) {
    KILN_X86_LOOP("vpmaddubsw" KILN_REG("14,") KILN_REG("15,") KILN_REG("12\n")
                  "vpaddw" KILN_REG("12,") KILN_REG("\\i,") KILN_REG("\\i"));
  } else {
    KILN_X86_LOOP("vpmaddubsw" KILN_REG("14,") KILN_REG("15,") KILN_REG("12\n")
                  "vpmaddwd" KILN_REG("13,") KILN_REG("12,") KILN_REG("12\n")
                  "vpaddd" KILN_REG("12,") KILN_REG("\\i,") KILN_REG("\\i"));
  }
  return 2 * vector_bytes;
}
#elif defined(__aarch64__)
// The body adds to v\i.
#define KILN_PEAK_LOOP(body)                                                                   \
  asm volatile("movi v0.4s, #0\n1:\n.irp i,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"  \
               body "\n.endr\nsubs %0, %0, #1\nb.ne 1b"                                        \
               : "+r"(left) :                                                                  \
               : "cc", "v0", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24",    \
                 "v25", "v26", "v27", "v28", "v29", "v30", "v31")

int64_t RunPeakLoop(Arithmetic arithmetic, const IsaSet& isas) {
  int64_t left = kIterations;
  int64_t products = 4;  // In one instruction.
  if (arithmetic == Arithmetic::kF32) {
    KILN_PEAK_LOOP("fmla v\\i\\().4s, v0.4s, v0.4s");
  } else if (isas.Has(Isa::kI8mm)) {
    KILN_PEAK_LOOP(".inst 0x4e80a400 + \\i");  // smmla v\i.4s, v0.16b, v0.16b
    products = 32;
  } else if (isas.Has(Isa::kDotprod)) {
    KILN_PEAK_LOOP(".inst 0x4e809400 + \\i");  // sdot v\i.4s, v0.16b, v0.16b
    products = 16;
  } else {
    KILN_PEAK_LOOP("smlal v\\i\\().8h, v0.8b, v0.8b");
    products = 8;
  }
  return kIterations * 16 * products * 2;
}
#else
int64_t RunPeakLoop(Arithmetic /*arithmetic*/, const IsaSet& /*isas*/) { return 0; }
#endif
// clang-format on

// One load brings in a whole cache line, so it needs no vectors.
template <int kStreams, int kPrefetchBytes>
void ReadLines(const char* data, int64_t bytes) {
  constexpr int64_t kLineBytes = 64;
  // A few lines short, so that the streams fall in different cache sets.
  const int64_t stream_bytes = bytes / kStreams - 17 * kLineBytes;
  for (int64_t offset = 0; offset < stream_bytes; offset += kLineBytes) {
#pragma GCC unroll 8
    for (int stream = 0; stream < kStreams; ++stream) {
      const char* line = data + stream * stream_bytes + offset;
      if (kPrefetchBytes > 0) __builtin_prefetch(line + kPrefetchBytes);
      asm volatile("" : : "r"(*line));
    }
  }
}

Contender OnEachThread(const std::shared_ptr<ThreadPool>& pool,
                       const std::function<void(int)>& task) {
  return {.call = [pool, task] {
    pool->ParallelFor(pool->concurrency(), task);
    return absl::OkStatus();
  }};
}

// The median time of a call, for each.
absl::StatusOr<std::vector<double>> SecondsOf(const std::vector<Contender>& contenders) {
  constexpr int kRounds = 7;
  KILN_RETURN_IF_ERROR(contenders[0].call());
  Race race(contenders);
  for (int round = 0; round < kRounds; ++round) KILN_RETURN_IF_ERROR(race.RunRound());
  std::vector<double> medians(contenders.size());
  for (size_t i = 0; i < medians.size(); ++i) medians[i] = Median(race.seconds(i));
  return medians;
}

}  // namespace

absl::StatusOr<Yardstick> Yardstick::Measure(const Context& context) {
  Yardstick yardstick;
  const int threads = context.info().threads;
  const IsaSet isas = SelectIsa(HostCpu(), context.info().isa).usable;
  const auto pool = std::make_shared<ThreadPool>(threads);
  for (const Arithmetic arithmetic :
       {Arithmetic::kF32, Arithmetic::kInt8, Arithmetic::kNarrowInt}) {
    const Loop loop = {OnEachThread(pool, [=](int) { RunPeakLoop(arithmetic, isas); }),
                       static_cast<double>(threads * RunPeakLoop(arithmetic, isas))};
    if (loop.work == 0) continue;
    KILN_ASSIGN_OR_RETURN(const std::vector<double> seconds, SecondsOf({loop.contender}));
    yardstick.peaks_[arithmetic] = loop;
    yardstick.limits_.operations_per_second[arithmetic] = loop.work / seconds[0];
  }

  // A gigabyte is beyond any cache, however many threads share it.
  const int64_t slice_bytes = std::min(kColdBytes, 4 * kColdBytes / threads);
  const auto memory = Allocate<char>(threads * slice_bytes);
  std::vector<Contender> readers;
  for (const auto read :
       {ReadLines<1, 0>, ReadLines<1, 4096>, ReadLines<2, 0>, ReadLines<2, 2048>, ReadLines<4, 0>,
        ReadLines<4, 256>, ReadLines<4, 1024>, ReadLines<4, 4096>, ReadLines<8, 0>,
        ReadLines<8, 256>, ReadLines<8, 1024>}) {
    readers.push_back(OnEachThread(
        pool, [=](int thread) { read(memory.get() + thread * slice_bytes, slice_bytes); }));
  }
  KILN_ASSIGN_OR_RETURN(const std::vector<double> seconds, SecondsOf(readers));
  const auto best = std::ranges::min_element(seconds);
  yardstick.reader_ = {readers[best - seconds.begin()], static_cast<double>(threads * slice_bytes)};
  yardstick.limits_.dram_bytes_per_second = yardstick.reader_.work / *best;
  return yardstick;
}

std::optional<Yardstick::Bound> Yardstick::BoundOf(const Contest& contest) const {
  const auto peak = peaks_.find(contest.arithmetic);
  if (contest.operations == 0 || peak == peaks_.end()) return std::nullopt;
  if (contest.bytes_come_from_dram &&
      contest.bytes / limits_.dram_bytes_per_second >
          contest.operations / limits_.operations_per_second.at(contest.arithmetic)) {
    return Bound{reader_.contender, contest.bytes / reader_.work, /*by_memory=*/true};
  }
  return Bound{peak->second.contender, contest.operations / peak->second.work, /*by_memory=*/false};
}

}  // namespace kiln::bench
