#include "kiln/storage/tensor/blob.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <utility>

#include "absl/hash/hash.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {
namespace {

constexpr std::array kBytes = {std::byte{1}, std::byte{2}};

uintptr_t AddressOf(const Blob& blob) { return reinterpret_cast<uintptr_t>(blob.data()); }

TEST(BlobTest, HonoursItsAlignment) {
  for (const int64_t alignment : {1, 16, 4096}) {
    const Blob blob = ValueOf(Blob::Allocate(3, alignment));
    EXPECT_EQ(AddressOf(blob) % alignment, 0U);
    EXPECT_EQ(blob.alignment(), alignment);
  }
  const Blob large = ValueOf(Blob::Allocate(2 << 20, 16));
  EXPECT_EQ(AddressOf(large) % (2 << 20), 0U);
  EXPECT_EQ(large.alignment(), 16);
  EXPECT_EQ(ValueOf(Blob::CopyOf(kBytes)).ToString(), "Blob{2 bytes, alignment 128}");
}

TEST(BlobTest, AnEmptyBlobRemembersItsAlignment) {
  const Blob blob = ValueOf(Blob::Allocate(0, 16));
  EXPECT_EQ(blob.data(), nullptr);
  EXPECT_EQ(ValueOf(blob.Clone()).alignment(), 16);
  EXPECT_NE(blob, ValueOf(Blob::Allocate(0, 64)));
  EXPECT_EQ(Blob(), ValueOf(Blob::Allocate(0, 128)));
}

TEST(BlobTest, ComparesAlignmentAndBytesButNotTheAddress) {
  Blob blob = ValueOf(Blob::CopyOf(kBytes, 16));
  const Blob copy = ValueOf(blob.Clone());
  const Blob more_aligned = ValueOf(Blob::CopyOf(kBytes, 64));
  EXPECT_NE(blob.data(), copy.data());
  EXPECT_EQ(blob, copy);
  EXPECT_EQ(absl::HashOf(blob), absl::HashOf(copy));
  EXPECT_NE(blob, more_aligned);
  EXPECT_NE(absl::HashOf(blob), absl::HashOf(more_aligned));
  blob.data()[1] = std::byte{3};
  EXPECT_NE(blob, copy);
  EXPECT_NE(absl::HashOf(blob), absl::HashOf(copy));
}

TEST(BlobTest, EnsureReallocatesOnlyWhenItMust) {
  Blob blob = ValueOf(Blob::Allocate(100, 64));
  const uintptr_t address = AddressOf(blob);
  ASSERT_THAT(blob.Ensure(50, 16), IsOk());
  EXPECT_THAT(blob.Ensure(50, 3), FailsWith("power of two"));
  EXPECT_EQ(AddressOf(blob), address);
  EXPECT_EQ(blob.ToString(), "Blob{100 bytes, alignment 64}");
  ASSERT_THAT(blob.Ensure(50, 256), IsOk());
  EXPECT_EQ(blob.ToString(), "Blob{50 bytes, alignment 256}");
  ASSERT_THAT(blob.Ensure(51, 8), IsOk());
  EXPECT_EQ(blob.ToString(), "Blob{51 bytes, alignment 8}");
}

TEST(BlobTest, RefusesBadRequests) {
  EXPECT_THAT(Blob::Allocate(-1), FailsWith("-1 bytes"));
  for (const int64_t alignment : {0, 24, -8}) {
    EXPECT_THAT(Blob::Allocate(0, alignment), FailsWith("power of two"));
  }
}

TEST(BlobTest, RunningOutOfMemoryIsAStatus) {
  EXPECT_THAT(Blob::Allocate(int64_t{1} << 62), FailsWith("Out of memory"));
}

}  // namespace
}  // namespace kiln
