#include "kiln/ops/frontends/llama/available_memory.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

namespace kiln::llama {
namespace {

class AvailableMemoryTest : public testing::Test {
 protected:
  AvailableMemoryTest() { Write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:   1000 kB\n"); }
  ~AvailableMemoryTest() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }

  const std::filesystem::path root_ =
      testing::TempDir() + "kiln-memory-" + std::to_string(getpid());
};

TEST_F(AvailableMemoryTest, IsTheMachinesWithoutALimit) {
  Write("proc/self/cgroup", "0::/a\n");
  Write("sys/fs/cgroup/a/memory.max", "max\n");
  Write("sys/fs/cgroup/a/memory.current", "500\n");
  EXPECT_EQ(AvailableMemoryBytes(root_), 1024000);
}

TEST_F(AvailableMemoryTest, IsTheLeastRoomInAnyVersion2GroupAbove) {
  Write("proc/self/cgroup", "0::/a/b\n");
  Write("sys/fs/cgroup/a/b/memory.max", "9000\n");
  Write("sys/fs/cgroup/a/memory.max", "10000\n");
  Write("sys/fs/cgroup/a/memory.current", "7000\n");
  Write("sys/fs/cgroup/a/memory.stat", "anon 4000\ninactive_file 1000\nactive_file 2000\n");
  EXPECT_EQ(AvailableMemoryBytes(root_), 6000);
  Write("sys/fs/cgroup/a/b/memory.high", "5000\n");
  EXPECT_EQ(AvailableMemoryBytes(root_), 5000);
}

TEST_F(AvailableMemoryTest, FindsAContainersVersion1GroupAtTheTopOfItsMount) {
  Write("proc/self/cgroup", "5:cpu:/other\n4:blkio,memory:/docker/1234\n0::/\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n");
  Write("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
  Write("sys/fs/cgroup/memory/memory.stat", "active_file 1\ntotal_active_file 500\n");
  EXPECT_EQ(AvailableMemoryBytes(root_), 5500);
}

}  // namespace
}  // namespace kiln::llama
