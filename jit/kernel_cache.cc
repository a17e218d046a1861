#include "kiln/jit/kernel_cache.h"

#include <unistd.h>

#include <chrono>
#include <cstring>
#include <memory>
#include <new>
#include <string>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/hash/hash.h"
#include "kiln/core/environment.h"
#include "kiln/jit/executable_memory.h"
#include "kiln/jit/pack_generator.h"
#include "kiln/jit/perf_map.h"
#include "kiln/jit/quantizer_generator.h"
#include "kiln/jit/tile_generator.h"

namespace kiln {
namespace {

constexpr pid_t kUnclaimed = -1;
constexpr pid_t kDone = 0;
constexpr TileKernel kCompiledIn;

// The kinds of key differ in length, so they cannot collide.
template <typename Key>
absl::string_view BytesOfKey(const Key& key) {
  static_assert(sizeof(TileKey) > sizeof(PackKey) && sizeof(PackKey) > sizeof(QuantizerKey));
  return {reinterpret_cast<const char*>(&key), sizeof(key)};
}

std::string NameOfKey(absl::string_view bytes) {
  const auto name = [&](auto key) {
    std::memcpy(&key, bytes.data(), sizeof(key));
    return key.ToString();
  };
  if (bytes.size() == sizeof(TileKey)) return name(TileKey());
  return bytes.size() == sizeof(PackKey) ? name(PackKey()) : name(QuantizerKey());
}

TileKey Generalize(TileKey key) {
  key.segmented = true;
  key.steps = TileKey::kAtRunTime;
  if (key.blocks.empty()) key.unroll = TileKey().unroll;
  key.prefetch_lines = 0;
  key.prefetch_streams = 1;
  key.epilogue = {};
  if (key.kernel_family().kind == ProductKind::kDepthwiseF32)
    key.a_step_bytes = key.b_step_bytes = TileKey::kAtRunTime;
  else if (key.b_padded)
    key.cols = key.panels() * kPanelWidth;
  return key;
}

}  // namespace

struct KernelCache::Entry {
  std::string key;
  TileKernel kernel;  // A packer is kept here too, under a tile's function type.
  Entry* next = nullptr;
  // The process that is generating the kernel. A forked child takes over from its parent.
  std::atomic<pid_t> generator = kUnclaimed;
  ExecutableMemory memory;
};

KernelCache::~KernelCache() {
  for (const std::atomic<Entry*>& bucket : buckets_) {
    for (Entry* entry = bucket; entry != nullptr;) delete std::exchange(entry, entry->next);
  }
}

const TileKernel& KernelCache::FindTile(const TileKey& key) {
  if (key.kernel_family().recipe == Recipe::kCompiledIn) return kCompiledIn;
  const Entry* entry = Find(BytesOfKey(key), budget_bytes_, key.epilogue.matrix_count > 0,
                            [&] { return GenerateTile(key); });
  if (entry == nullptr) {
    const TileKey general = Generalize(key);
    entry = Find(BytesOfKey(general), ReserveLimit(), /*has_epilogue=*/false,
                 [&] { return GenerateTile(general); });
  }
  return entry != nullptr ? entry->kernel : kCompiledIn;
}

PackFunction KernelCache::FindPacker(const PackKey& key) {
  return FindPackFunction(BytesOfKey(key), [&] { return GeneratePacker(isa_, key); });
}

PackFunction KernelCache::FindQuantizer(const QuantizerKey& key) {
  return FindPackFunction(BytesOfKey(key), [&] { return GenerateQuantizer(isa_, key); });
}

PackFunction KernelCache::FindPackFunction(absl::string_view key, Generator generate) {
  if (isa_ == Isa::kPortable) return nullptr;
  const Entry* entry = Find(key, ReserveLimit(), /*has_epilogue=*/false, generate);
  return entry != nullptr ? reinterpret_cast<PackFunction>(entry->kernel.function) : nullptr;
}

const KernelCache::Entry* KernelCache::Find(absl::string_view key, int64_t limit_bytes,
                                            bool has_epilogue, Generator generate) try {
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
    if (fresh == nullptr) fresh.reset(new Entry{std::string(key), {nullptr, has_epilogue}});
    fresh->next = head;
    if (bucket.compare_exchange_strong(head, fresh.get())) entry = fresh.release();
  }
  while (entry->generator != kDone) Complete(*entry, generate);
  return entry->kernel.function != nullptr ? entry : nullptr;
} catch (const std::bad_alloc&) {
  return nullptr;
}

// Generates the entry's kernel, or waits a moment for the thread that is doing so.
void KernelCache::Complete(Entry& entry, Generator generate) {
  pid_t holder = entry.generator;
  if (holder == kDone) return;
  if (holder == getpid() || !entry.generator.compare_exchange_strong(holder, getpid())) {
    std::this_thread::sleep_for(std::chrono::microseconds(10));
    return;
  }
  // If memory runs out, a later call tries again.
  absl::Cleanup unclaim = [&] { entry.generator = kUnclaimed; };
  const auto start = std::chrono::steady_clock::now();
  const absl::StatusOr<Code> code = generate();
  absl::StatusOr<ExecutableMemory> memory =
      code.ok() ? ExecutableMemory::Publish(code->bytes) : code.status();
  if (memory.ok()) {
    if (IsSwitchedOn("KILN_PERF_MAP"))
      AddToPerfMap(memory->data(), code->bytes.size(), NameOfKey(entry.key));
    entry.memory = *std::move(memory);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): code is not an object, so it has no pointer cast.
    entry.kernel.function = reinterpret_cast<TileFunction>(
        reinterpret_cast<uintptr_t>(entry.memory.data()) + code->entry);
    bytes_ += entry.memory.size();
    ++misses_;
  } else {
    ++failures_;
  }
  compile_nanoseconds_ +=
      std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  std::move(unclaim).Cancel();
  entry.generator = kDone;
}

void KernelCache::CountHit() {
  static std::atomic<size_t> threads_seen = 0;
  thread_local const size_t thread_number = threads_seen++;
  hits_[thread_number % hits_.size()].value.fetch_add(1, std::memory_order_relaxed);
}

KernelCache::Stats KernelCache::stats() const {
  int64_t hits = 0;
  for (const Counter& counter : hits_) hits += counter.value;
  return {hits, misses_, bytes_, compile_nanoseconds_, failures_};
}

}  // namespace kiln
