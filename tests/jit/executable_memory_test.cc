#include "kiln/core/platform/code/executable_memory.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <fstream>
#include <memory>
#include <string>
#include <thread>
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

const void* Returning(ExecutableMemory& memory, uint16_t value, size_t bytes = 8) {
  return ValueOf(memory.Publish(CodeReturning(value, bytes)));
}

int Call(const void* code) { return reinterpret_cast<int (*)()>(const_cast<void*>(code))(); }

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

TEST(ExecutableMemoryTest, PacksCodeOfAnySizeEndToEnd) {
  ExecutableMemory memory;
  std::vector<const char*> pieces;
  for (const size_t bytes : {8, 65, 5000, 8, 300000, 8})
    pieces.push_back(static_cast<const char*>(Returning(memory, pieces.size(), bytes)));
  for (int i = 0; i < std::ssize(pieces); ++i) EXPECT_EQ(Call(pieces[i]), i);
  EXPECT_EQ(pieces[1] - pieces[0], 64);
  EXPECT_EQ(pieces[2] - pieces[1], 128);
  EXPECT_THAT(memory.Publish({}), FailsWith("no code"));
}

TEST(ExecutableMemoryNativeTest, UnmapsOnDestruction) {
  auto memory = std::make_unique<ExecutableMemory>();
  const void* address = Returning(*memory, 1);
  memory.reset();
  EXPECT_THAT(PermissionsAt(address), Not(HasSubstr("x")));
}

// This thread keeps running the latest code, whose page the others are replacing.
void ExpectCodeRunsWhileOthersPublish() {
  ExecutableMemory memory;
  std::atomic<const void*> latest = Returning(memory, 1000);
  std::atomic<int> publishers = 2;
  const auto publish = [&] {
    for (uint16_t value = 0; value < 1000; ++value) {
      EXPECT_EQ(Call(Returning(memory, value, 200)), value);
      latest = Returning(memory, 1000);
    }
    --publishers;
  };
  const std::jthread threads[] = {std::jthread(publish), std::jthread(publish)};
  while (publishers > 0) {
    for (int i = 0; i < 10000; ++i) ASSERT_EQ(Call(latest), 1000);
    ASSERT_THAT(ProcessMaps(), Not(HasSubstr(" rwx")));
  }
  EXPECT_EQ(PermissionsAt(latest), "r-xp");
}

TEST(ExecutableMemoryNativeTest, StaysExecutableAndNeverWritableWhileOthersPublish) {
  ExpectCodeRunsWhileOthersPublish();
}

// Both processes put different code at the same address.
void ExpectForkKeepsCodeApart() {
  ExecutableMemory memory;
  const auto* inherited = static_cast<const uint8_t*>(Returning(memory, 1));
  EXPECT_TRUE(PassesInChild([&] {
    EXPECT_EQ(Call(Returning(memory, 3)), 3);
    EXPECT_EQ(Call(inherited), 1);
  }));
  EXPECT_EQ(inherited[ExecutableMemory::kAlignment], 0);
  EXPECT_EQ(Call(Returning(memory, 4)), 4);
  EXPECT_EQ(Call(inherited), 1);
}

TEST(ExecutableMemoryNativeTest, ForkKeepsCodeApart) { ExpectForkKeepsCodeApart(); }

// Linux allows a process 65,530 by default.
void ExpectAFullBudgetTakesFewMappings() {
  const int64_t before = std::ranges::count(ProcessMaps(), '\n');
  ExecutableMemory memory;
  constexpr int kBytes = 6000;
  for (int i = 0; i < (32 << 20) / kBytes; ++i) ASSERT_EQ(Call(Returning(memory, i, kBytes)), i);
  EXPECT_LE(std::ranges::count(ProcessMaps(), '\n') - before, 150);
}

TEST(ExecutableMemoryNativeTest, AFullBudgetTakesFewMappings) {
  ExpectAFullBudgetTakesFewMappings();
}

TEST(ExecutableMemoryNativeTest, WorksWhereWritablePagesMayNeverBecomeExecutable) {
  if (prctl(kGetMdwe, 0L, 0L, 0L, 0L) < 0) GTEST_SKIP() << "this kernel lacks PR_SET_MDWE";
  EXPECT_TRUE(PassesInChild([] {
    ASSERT_EQ(prctl(kSetMdwe, 1L, 0L, 0L, 0L), 0);
    // Fewer descriptors than kernels, so that a leak would show.
    rlimit files = {.rlim_cur = 64, .rlim_max = 64};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &files), 0);
    ExpectAFullBudgetTakesFewMappings();
    ExpectCodeRunsWhileOthersPublish();
    ExpectForkKeepsCodeApart();
    ExecutableMemory memory;
    const void* const first = Returning(memory, 5);
    EXPECT_THAT(ProcessMaps(), HasSubstr("memfd:kiln-code"));

    files.rlim_cur = 0;
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &files), 0);
    EXPECT_TRUE(absl::IsResourceExhausted(memory.Publish(CodeReturning(6)).status()));
    EXPECT_EQ(Call(first), 5);
    files.rlim_cur = 64;
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &files), 0);
    EXPECT_EQ(Call(Returning(memory, 6)), 6);

    const rlimit file_bytes = {.rlim_cur = 16 << 10, .rlim_max = 16 << 10};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &file_bytes), 0);
    if (sysconf(_SC_PAGESIZE) > 4096) return;  // One page's code would be over the limit.
    for (uint16_t i = 0; i < 100; ++i) EXPECT_EQ(Call(Returning(memory, i, 3000)), i);
  }));
}

}  // namespace
}  // namespace kiln

#endif  // defined(__x86_64__) || defined(__aarch64__)
