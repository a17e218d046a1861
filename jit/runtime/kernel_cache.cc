// An insert-only hash table from a key's bytes to its code. Each bucket is a linked list that grows
// at its head by compare-and-swap, and no entry is removed, so readers need no lock.
//
// A thread that misses inserts an empty entry. Whoever then claims it, by writing its process id
// into it, generates the code and marks it done; other threads that want the same key sleep until
// then. The claim is a process id so that a forked child can see that the claimant is gone, and
// take over. If memory runs out, the claim is released for a later call.

#include "kiln/jit/runtime/kernel_cache.h"

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <memory>
#include <new>
#include <string>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/hash/hash.h"
#include "kiln/core/base/arithmetic.h"
#include "kiln/core/platform/code/perf_map.h"
#include "kiln/core/platform/environment.h"
#include "kiln/core/platform/process.h"
#include "kiln/jit/pack/pack_generator.h"
#include "kiln/jit/pack/quantizer_generator.h"
#include "kiln/jit/sliding/sliding_generator.h"
#include "kiln/jit/tile/softmax_generator.h"
#include "kiln/jit/tile/tile_generator.h"
#include "kiln/jit/winograd/winograd_generator.h"

namespace kiln {
namespace {

constexpr int32_t kUnclaimed = -1;
constexpr int32_t kDone = 0;
constexpr TileKernel kCompiledIn;

// The kinds of key differ in length, so they cannot collide.
template <typename Key>
absl::string_view BytesOfKey(const Key& key) {
  static_assert(sizeof(TileKey) > sizeof(PackKey) && sizeof(PackKey) > sizeof(QuantizerKey) &&
                sizeof(QuantizerKey) > sizeof(SoftmaxKey));
  static_assert(sizeof(SlidingKey) > sizeof(TileKey));
  static_assert(sizeof(TileKey) > sizeof(WinogradKey) && sizeof(WinogradKey) > sizeof(PackKey));
  return {reinterpret_cast<const char*>(&key), sizeof(key)};
}

std::string NameOfKey(absl::string_view bytes) {
  const auto name = [&](auto key) {
    std::memcpy(&key, bytes.data(), sizeof(key));
    return key.ToString();
  };
  if (bytes.size() == sizeof(SlidingKey)) return name(SlidingKey());
  if (bytes.size() == sizeof(TileKey)) return name(TileKey());
  if (bytes.size() == sizeof(WinogradKey)) return name(WinogradKey());
  if (bytes.size() == sizeof(SoftmaxKey)) return name(SoftmaxKey());
  return bytes.size() == sizeof(PackKey) ? name(PackKey()) : name(QuantizerKey());
}

// Serves every k, at nearly the same speed.
TileKey ForAnyDepth(TileKey key) {
  key.segmented = true;
  key.steps = TileKey::kAtRunTime;
  // Rows of f32 that lie end to end.
  if (key.kernel_family().multiplies_f32() && key.a_step_bytes == sizeof(float))
    key.a_row_bytes = TileKey::kAtRunTime;
  return key;
}

// Keeps only what decides the sums of one tile, so that few such keys exist.
TileKey Generalize(TileKey key) {
  key = ForAnyDepth(key);
  key.across = false;
  if (!key.quantized() && !key.expands()) key.unroll = TileKey().unroll;
  key.prefetch_lines = 0;
  key.prefetch_streams = 1;
  key.prefetches_output = false;
  key.lookahead_lines = {};
  key.listed_prefetches = 0;
  key.decoding = TileKey::Decoding::kEveryTile;
  key.epilogue = {};
  const KernelFamily& family = key.kernel_family();
  const bool padded = key.b_layout == TileKey::BLayout::kPanels || key.quantized() || key.expands();
  if (padded) key.cols = key.panels() * kPanelWidth;
  if (key.b_layout == TileKey::BLayout::kRows) {
    key.b_step_bytes = TileKey::kAtRunTime;
    key.suspends = true;
  }
  if (family.multiplies_f32() && key.a_step_bytes != family.a_step_bytes())
    key.a_step_bytes = TileKey::kAtRunTime;
  return key;
}

}  // namespace

struct KernelCache::Entry {
  std::string key;
  TileKernel kernel;  // A packer is kept here too, under a tile's function type.
  Entry* next = nullptr;
  // The process that is generating the kernel. A forked child takes over from its parent.
  std::atomic<int32_t> generator = kUnclaimed;
  // Generated but not yet published, so that trying again costs only a system call.
  std::atomic<Code*> unpublished = nullptr;
};

KernelCache::~KernelCache() {
  for (const std::atomic<Entry*>& bucket : buckets_) {
    for (Entry* entry = bucket; entry != nullptr;) {
      delete entry->unpublished;
      delete std::exchange(entry, entry->next);
    }
  }
}

KernelCache::KernelCache(Isa isa, int64_t budget_bytes)
    : isa_(isa),
      exact_limit_(budget_bytes - budget_bytes / 4),
      budget_bytes_(budget_bytes),
      reserve_limit_(std::min(budget_bytes, INT64_MAX - kReserveBytes) + kReserveBytes) {}

const TileKernel& KernelCache::FindTile(const TileKey& key) {
  if (key.kernel_family().recipe == Recipe::kCompiledIn) return kCompiledIn;
  const auto find = [&](const TileKey& wanted, int64_t limit_bytes) {
    return Find(BytesOfKey(wanted), limit_bytes,
                {nullptr, wanted.epilogue.matrix_count > 0, wanted.segmented},
                [&] { return GenerateTile(wanted); });
  };
  const TileKernel* kernel = find(key, exact_limit_);
  if (kernel == nullptr) kernel = find(ForAnyDepth(key), budget_bytes_);
  // Without a decoder, each tile decodes for itself.
  if (kernel == nullptr && key.decoding != TileKey::Decoding::kToScratch)
    kernel = find(Generalize(key), reserve_limit_);
  return kernel != nullptr ? *kernel : kCompiledIn;
}

PackFunction KernelCache::FindPacker(const PackKey& key) {
  return FindPackFunction(BytesOfKey(key), key.depth_tail,
                          [&] { return GeneratePacker(isa_, key); });
}

PackFunction KernelCache::FindQuantizer(const QuantizerKey& key) {
  return FindPackFunction(BytesOfKey(key), key.depth_tail,
                          [&] { return GenerateQuantizer(isa_, key); });
}

SoftmaxFunction KernelCache::FindSoftmax(SoftmaxKey key) {
  return reinterpret_cast<SoftmaxFunction>(FindPackFunction(
      BytesOfKey(key), /*depth_tail=*/0, [&] { return GenerateSoftmax(isa_, key); }));
}

SlidingFunction KernelCache::FindSliding(const SlidingKey& key) {
  if (key.kernel_family().recipe == Recipe::kCompiledIn) return nullptr;
  const TileKernel* kernel =
      Find(BytesOfKey(key), budget_bytes_, {}, [&] { return GenerateSliding(key); });
  return kernel != nullptr ? reinterpret_cast<SlidingFunction>(kernel->function) : nullptr;
}

WinogradFunction KernelCache::FindWinograd(const WinogradKey& key) {
  if (key.kernel_family().recipe == Recipe::kCompiledIn) return nullptr;
  const TileKernel* kernel =
      Find(BytesOfKey(key), key.epilogue.matrix_count > 0 ? budget_bytes_ : reserve_limit_, {},
           [&] { return GenerateWinograd(key); });
  return kernel != nullptr ? reinterpret_cast<WinogradFunction>(kernel->function) : nullptr;
}

PackFunction KernelCache::FindPackFunction(absl::string_view key, int depth_tail,
                                           Generator generate) {
  if (isa_ == Isa::kPortable) return nullptr;
  const TileKernel* kernel =
      Find(key, depth_tail == 0 ? reserve_limit_ : budget_bytes_, {}, generate);
  return kernel != nullptr ? reinterpret_cast<PackFunction>(kernel->function) : nullptr;
}

const TileKernel* KernelCache::Find(absl::string_view key, int64_t limit_bytes, TileKernel traits,
                                    Generator generate) try {
  std::atomic<Entry*>& bucket = buckets_[absl::Hash<absl::string_view>()(key) % buckets_.size()];
  std::unique_ptr<Entry> fresh;
  Entry* entry = nullptr;
  for (Entry* head = bucket.load(); entry == nullptr;) {
    entry = head;
    while (entry != nullptr && entry->key != key) entry = entry->next;
    if (entry != nullptr) {
      CountHit();
      break;
    }
    if (bytes_ >= limit_bytes) return nullptr;
    if (fresh == nullptr) fresh.reset(new Entry{std::string(key), traits});
    fresh->next = head;
    if (bucket.compare_exchange_strong(head, fresh.get())) entry = fresh.release();
  }
  while (entry->generator != kDone) {
    if (!Complete(*entry, generate)) return &kCompiledInForNow;
  }
  return entry->kernel.function != nullptr ? &entry->kernel : nullptr;
} catch (const std::bad_alloc&) {
  return &kCompiledInForNow;
}

// Generates the entry's kernel, or waits a moment for the thread that is doing so. If memory runs
// out, it returns false or throws, and leaves the entry for a later call.
bool KernelCache::Complete(Entry& entry, Generator generate) {
  int32_t holder = entry.generator;
  if (holder == kDone) return true;
  if (holder == ProcessId() || !entry.generator.compare_exchange_strong(holder, ProcessId())) {
    std::this_thread::sleep_for(std::chrono::microseconds(10));
    return true;
  }
  const auto start = std::chrono::steady_clock::now();
  int32_t outcome = kUnclaimed;
  const absl::Cleanup finish = [&] {
    compile_nanoseconds_ +=
        std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
    entry.generator = outcome;
  };
  if (entry.unpublished == nullptr) {
    errno = 0;
    absl::StatusOr<Code> generated = generate();
    // asmjit calls malloc, whose failure comes out as any of several errors.
    if (!generated.ok() && errno == ENOMEM) return false;
    if (generated.ok()) entry.unpublished = new Code(*std::move(generated));
  }
  if (const Code* code = entry.unpublished; code != nullptr) {
    // Nothing may throw once the code is published.
    const std::string name = IsSwitchedOn("KILN_PERF_MAP") ? NameOfKey(entry.key) : "";
    const absl::StatusOr<const void*> address = memory_.Publish(code->bytes);
    if (absl::IsResourceExhausted(address.status())) return false;
    if (address.ok()) {
      const uintptr_t function = reinterpret_cast<uintptr_t>(*address) + code->entry;
      // NOLINTNEXTLINE(performance-no-int-to-ptr): code is not an object, so has no pointer cast.
      entry.kernel.function = reinterpret_cast<TileFunction>(function);
      bytes_ += RoundUp(std::ssize(code->bytes), ExecutableMemory::kAlignment);
      if (!name.empty()) AddToPerfMap(*address, code->bytes.size(), name);
    }
    delete entry.unpublished.exchange(nullptr);
  }
  ++(entry.kernel.function != nullptr ? kernels_ : failures_);
  outcome = kDone;
  return true;
}

void KernelCache::CountHit() {
  static std::atomic<size_t> threads_seen = 0;
  thread_local const size_t thread_number = threads_seen++;
  // A locked addition would wait for the last call's stores. So threads that share a counter may
  // miss a few hits.
  std::atomic<int64_t>& hits = hits_[thread_number % hits_.size()].value;
  hits.store(hits.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

KernelCache::Stats KernelCache::stats() const {
  int64_t hits = 0;
  for (const Counter& counter : hits_) hits += counter.value;
  return {hits, kernels_, bytes_, compile_nanoseconds_, failures_};
}

}  // namespace kiln
