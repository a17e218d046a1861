// Loads the shared library, multiplies on its own threads and unloads it, many times over.
// Usage: unload LIBRARY

#include <dlfcn.h>
#include <kiln/kiln_c.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { kSide = 256, kRounds = 20 };
static float ones[kSide * kSide], sums[kSide * kSide];

static void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "unload: %s\n", what);
  exit(1);
}

static void* multiply(void* library) {
  __typeof__(kiln_matmul)* matmul = dlsym(library, "kiln_matmul");
  const kiln_input input = {.view = {ones, KILN_F32, 2, {kSide, kSide}, {kSide, 1}}};
  const kiln_view output = {sums, KILN_F32, 2, {kSide, kSide}, {kSide, 1}};
  sums[kSide * kSide - 1] = 0;
  require(matmul(NULL, &input, &input, &output, NULL, NULL) == KILN_OK, "the product failed");
  require(sums[kSide * kSide - 1] == kSide, "the product is wrong");
  return NULL;
}

static int count_threads(void) {
  FILE* status = fopen("/proc/self/status", "r");
  char line[4096];
  int threads = 0;
  while (fgets(line, sizeof line, status) != NULL) sscanf(line, "Threads: %d", &threads);
  fclose(status);
  return threads;
}

int main(int argc, char** argv) {
  require(argc == 2, "name the library");
  setenv("KILN_THREADS", "2", 1);
  for (int i = 0; i < kSide * kSide; ++i) ones[i] = 1;
  for (int round = 0; round < kRounds; ++round) {
    void* library = dlopen(argv[1], RTLD_NOW);
    require(library != NULL, dlerror());
    // A caller that is still alive would keep the library loaded, through its thread-local scratch.
    pthread_t caller;
    require(pthread_create(&caller, NULL, multiply, library) == 0, "no thread");
    pthread_join(caller, NULL);
    require(dlclose(library) == 0, "dlclose failed");
  }
  usleep(100000);
  require(count_threads() <= 2, "each load leaves a worker behind");
  return 0;
}
