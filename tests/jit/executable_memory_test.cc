#include "kiln/jit/executable_memory.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <fstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "kiln/tests/support/child_process.h"
#include "kiln/tests/support/status_matchers.h"

#if defined(__x86_64__) || defined(__aarch64__)

namespace kiln {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

constexpr int kSetMdwe = 65;  // PR_SET_MDWE, from Linux 6.3.
constexpr int kGetMdwe = 66;

// A function that returns `value`, padded to `bytes`.
std::vector<uint8_t> CodeReturning(uint16_t value, size_t bytes = 8) {
#if defined(__x86_64__)
  const uint64_t instructions = 0xC3'00000000'B8 | uint64_t{value} << 8;  // mov eax, value; ret
#else
  const uint64_t instructions = 0xD65F03C0'52800000 | uint64_t{value} << 5;  // mov w0, value; ret
#endif
  std::vector<uint8_t> code(bytes);
  std::memcpy(code.data(), &instructions, sizeof(instructions));
  return code;
}

ExecutableMemory Returning(uint16_t value) {
  return ValueOf(ExecutableMemory::Publish(CodeReturning(value)));
}

int Call(const ExecutableMemory& memory) {
  return reinterpret_cast<int (*)()>(const_cast<void*>(memory.data()))();
}

// Such as "r-xp"; empty if nothing is mapped there.
std::string PermissionsAt(const void* pointer) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  std::ifstream maps("/proc/self/maps");
  uintptr_t begin = 0;
  uintptr_t end = 0;
  char dash = 0;
  std::string permissions;
  for (std::string rest;
       maps >> std::hex >> begin >> dash >> end >> permissions && std::getline(maps, rest);) {
    if (begin <= address && address < end) return permissions;
  }
  return "";
}

std::string ProcessMaps() {
  std::string maps;
  std::getline(std::ifstream("/proc/self/maps"), maps, '\0');
  return maps;
}

TEST(ExecutableMemoryTest, RunsCodeFromWholePagesAndMoves) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  ExecutableMemory memory;
  EXPECT_EQ(memory.data(), nullptr);
  EXPECT_EQ(memory.size(), 0);
  memory = ValueOf(ExecutableMemory::Publish(CodeReturning(7, page + 1)));
  const ExecutableMemory moved = std::move(memory);
  EXPECT_EQ(Call(moved), 7);
  EXPECT_EQ(moved.size(), 2 * page);
  EXPECT_THAT(ExecutableMemory::Publish({}), FailsWith("no code"));
}

TEST(ExecutableMemoryNativeTest, UnmapsOnDestruction) {
  const void* address = Returning(1).data();
  EXPECT_THAT(PermissionsAt(address), Not(HasSubstr("x")));
}

TEST(ExecutableMemoryNativeTest, StaysExecutableAndNeverWritableWhileOthersPublish) {
  const ExecutableMemory first = Returning(1000);
  std::atomic<bool> stop = false;
  std::atomic<int> published = 0;
  const auto publish = [&] {
    for (uint16_t value = 0; !stop; ++value, ++published) EXPECT_EQ(Call(Returning(value)), value);
  };
  std::thread publishers[] = {std::thread(publish), std::thread(publish)};
  for (int round = 0; (round < 200 || published < 2000) && !HasFailure(); ++round) {
    for (int i = 0; i < 1000; ++i) EXPECT_EQ(Call(first), 1000);
    EXPECT_THAT(ProcessMaps(), Not(HasSubstr(" rwx")));
  }
  stop = true;
  for (std::thread& publisher : publishers) publisher.join();
  EXPECT_EQ(PermissionsAt(first.data()), "r-xp");
}

void ExpectForkKeepsCodeApart() {
  ExecutableMemory inherited = Returning(1);
  const ExecutableMemory kept = Returning(2);
  EXPECT_EQ(PermissionsAt(inherited.data()), "r-xp");
  EXPECT_TRUE(PassesInChild([&] {
    EXPECT_EQ(Call(inherited), 1);
    inherited = {};  // The next kernel is likely to take its address.
    EXPECT_EQ(Call(Returning(3)), 3);
    EXPECT_EQ(Call(kept), 2);
  }));
  EXPECT_EQ(Call(Returning(4)), 4);
  EXPECT_EQ(Call(inherited), 1);
  EXPECT_EQ(Call(kept), 2);
}

TEST(ExecutableMemoryNativeTest, ForkKeepsCodeApart) { ExpectForkKeepsCodeApart(); }

TEST(ExecutableMemoryNativeTest, WorksWhereWritablePagesMayNeverBecomeExecutable) {
  if (prctl(kGetMdwe, 0L, 0L, 0L, 0L) < 0) GTEST_SKIP() << "this kernel lacks PR_SET_MDWE";
  EXPECT_TRUE(PassesInChild([] {
    ASSERT_EQ(prctl(kSetMdwe, 1L, 0L, 0L, 0L), 0);
    // More kernels than descriptors, so that a leak would show.
    rlimit files = {.rlim_cur = 64, .rlim_max = 64};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &files), 0);
    for (uint16_t value = 0; value < 100; ++value) EXPECT_EQ(Call(Returning(value)), value);
    const ExecutableMemory memory = Returning(5);
    EXPECT_THAT(ProcessMaps(), HasSubstr("memfd:kiln-code"));
    ExpectForkKeepsCodeApart();

    files.rlim_cur = 0;
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &files), 0);
    EXPECT_THAT(ExecutableMemory::Publish(CodeReturning(6)), FailsWith("memfd_create"));
  }));
}

}  // namespace
}  // namespace kiln

#endif  // defined(__x86_64__) || defined(__aarch64__)
