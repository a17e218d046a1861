// Calls every front end at each stage of the life of a thread and of the process. It exits with
// status 0 only if every stage ran, every result was right, and ended threads left no memory.

#include <malloc.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "kiln/kiln.h"
#include "kiln/kiln_c.h"
#include "kiln/ops/frontends/blas/blas.h"

namespace {

void Require(bool passed, const char* stage, const char* what) {
  if (passed) return;
  std::fprintf(stderr, "%s: %s\n", stage, what);
  _exit(1);
}

void MultiplyOnes(const char* stage, int size) {
  const std::vector<float> ones(static_cast<size_t>(size) * size, 1);
  std::vector<float> c(ones.size());
  const auto check = [&](bool succeeded, const char* call) {
    Require(succeeded && std::ranges::count(c, size) == std::ssize(c), stage, call);
    std::ranges::fill(c, 0);
  };
  const kiln::TensorView view = kiln::View(ones.data(), size, size);
  for (int i = 0; i < 2; ++i)  // The second small product is a replay.
    check(kiln::MatMul(view, view, kiln::View(c.data(), size, size)).ok(), "MatMul");

  constexpr int kRowMajor = 101;
  constexpr int kPlain = 111;
  cblas_sgemm(kRowMajor, kPlain, kPlain, size, size, size, 1, ones.data(), size, ones.data(), size,
              0, c.data(), size);
  check(true, "cblas_sgemm");

  const kiln_input input = {.view = kiln_matrix(ones.data(), KILN_F32, size, size)};
  kiln_weights* weights = nullptr;
  kiln_plan* plan = nullptr;
  Require(kiln_pack(nullptr, &input.view, nullptr, &weights) == KILN_OK &&
              kiln_plan_matmul(nullptr, weights, nullptr, &plan) == KILN_OK,
          stage, kiln_last_error());
  const kiln_matmul_group group = {
      .plan = plan, .input = input, .output = kiln_matrix(c.data(), KILN_F32, size, size)};
  check(kiln_matmul_groups(&group, 1, nullptr) == KILN_OK, "kiln_matmul_groups");
  const std::vector<int32_t> zeros(size);
  const kiln_view ids = kiln_matrix(zeros.data(), KILN_I32, size, 1);
  const int64_t routed_shape[] = {size, 1, size};
  const kiln_view routed = kiln_tensor(c.data(), KILN_F32, 3, routed_shape);
  check(
      kiln_matmul_experts(nullptr, &input, &weights, 1, &ids, &routed, nullptr, nullptr) == KILN_OK,
      "kiln_matmul_experts");
  kiln_plan_destroy(plan);
  kiln_weights_destroy(weights);

  const int64_t image_shape[] = {1, 1, size, size};
  const int64_t filter_shape[] = {size, 1, 1, size};
  const kiln_view image = kiln_tensor(ones.data(), KILN_F32, 4, image_shape);
  const kiln_view filter = kiln_tensor(ones.data(), KILN_F32, 4, filter_shape);
  const kiln_view output = kiln_tensor(c.data(), KILN_F32, 4, image_shape);
  check(kiln_conv(nullptr, &image, &filter, &output, nullptr, nullptr) == KILN_OK, "kiln_conv");
  check(kiln_conv_transpose(nullptr, &image, &filter, &output, nullptr, nullptr) == KILN_OK,
        "kiln_conv_transpose");

  const std::vector<float> sizes(ones.size(), static_cast<float>(size));
  const kiln_attention_inputs heads = {input.view, input.view,
                                       kiln_matrix(sizes.data(), KILN_F32, size, size)};
  check(kiln_attention(nullptr, &heads, &group.output, nullptr, nullptr) == KILN_OK,
        "kiln_attention");
}

void UseKiln(const char* stage) {
  MultiplyOnes(stage, 4);
  MultiplyOnes(stage, 200);
}

struct UsesKilnWhenDestroyed {
  ~UsesKilnWhenDestroyed() { UseKiln(stage); }
  const char* stage;
};

// The destructor of one runs before that of Kiln's own key, and the other's after it.
pthread_key_t keys[2];

// It sets its key again, so it runs in every round of destructors that the C library makes.
void UseKilnInEveryRound(void* key) {
  UseKiln("a key's destructor");
  pthread_setspecific(*static_cast<pthread_key_t*>(key), key);
}

void RunThreads() {
  for (const bool called_before : {false, true}) {
    std::thread([&] {
      thread_local const UsesKilnWhenDestroyed last = {"a thread_local's destructor"};
      if (called_before) UseKiln("a thread");
    }).join();
    for (pthread_key_t& key : keys) {
      std::thread([&] {
        pthread_setspecific(key, &key);
        if (called_before) UseKiln("a thread");
      }).join();
    }
  }
}

int64_t HeapBytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

[[gnu::constructor]] void First() {
  pthread_key_create(&keys[0], UseKilnInEveryRound);
  UseKiln("a constructor function");
  pthread_key_create(&keys[1], UseKilnInEveryRound);
}

[[gnu::destructor]] void Last() {
  UseKiln("a destructor function");
  std::puts("Every stage passed.");
}

const UsesKilnWhenDestroyed kStatic = {"a static destructor"};

}  // namespace

int main() {
  // A leak would show in every round. What the pool's workers keep shows only in the first few.
  int64_t least_growth = INT64_MAX;
  for (int round = 0; round < 5; ++round) {
    const int64_t before = HeapBytes();
    RunThreads();
    least_growth = std::min(least_growth, HeapBytes() - before);
  }
  Require(least_growth < 1024, "main", "ended threads left memory behind");

  thread_local const UsesKilnWhenDestroyed last = {"the main thread's thread_local destructor"};
  std::atexit([] { UseKiln("atexit"); });
  static std::atomic<bool> running = false;
  std::thread([] {
    for (;; running = true) UseKiln("a thread that outlives main");
  }).detach();
  while (!running) std::this_thread::yield();
}
