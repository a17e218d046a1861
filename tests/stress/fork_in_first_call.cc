// Forks while another thread makes the process's first call. This is no GoogleTest program, because
// those have used Kiln before their first test starts.

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <thread>

#include "absl/functional/function_ref.h"
#include "kiln/ops/matmul/matmul.h"

namespace kiln {
namespace {

bool SquaresTwo() {
  const float two = 2;
  float four = 0;
  return MatMul(Context::Default(), View(&two, 1, 1), View(&two, 1, 1), View(&four, 1, 1)).ok() &&
         four == 4;
}

bool HoldsInChild(absl::FunctionRef<bool()> check) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    _exit(check() ? 0 : 1);
  }
  int status = 0;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

bool ChildOfFirstCallGoesOn(std::chrono::microseconds delay) {
  std::atomic<bool> started = false;
  const std::jthread first([&] {
    started = true;
    SquaresTwo();
  });
  while (!started) std::this_thread::yield();
  std::this_thread::sleep_for(delay);
  return HoldsInChild(SquaresTwo);
}

}  // namespace
}  // namespace kiln

int main() {
  for (int microseconds = 0; microseconds < 5000; microseconds += microseconds / 4 + 1) {
    const std::chrono::microseconds delay(microseconds);
    if (!kiln::HoldsInChild([&] { return kiln::ChildOfFirstCallGoesOn(delay); })) {
      std::printf("a child forked %d us into the first call failed or hung\n", microseconds);
      return 1;
    }
  }
}
