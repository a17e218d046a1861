#include "kiln/storage/tensor/tensor.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <fstream>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kiln/core/tensor/element.h"
#include "kiln/storage/tensor/block_quantized_storage.h"
#include "kiln/storage/tensor/mapped_file_storage.h"
#include "kiln/storage/tensor/storage.h"
#include "kiln/tests/support/random_layout.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {
namespace {

// A back end as a user would write it.
class VectorStorage final : public Storage {
 public:
  explicit VectorStorage(size_t size) : bytes_(size) {}

  int64_t byte_size() const override { return std::ssize(bytes_); }
  std::string ToString() const override { return "Vector"; }
  absl::StatusOr<std::unique_ptr<Storage>> Clone() const override {
    return std::make_unique<VectorStorage>(*this);
  }
  std::optional<absl::Span<const std::byte>> Dense() const override { return bytes_; }
  std::optional<absl::Span<std::byte>> MutableDense() override { return absl::MakeSpan(bytes_); }

 private:
  bool Equals(const Storage& other) const override {
    return bytes_ == static_cast<const VectorStorage&>(other).bytes_;
  }
  void Hash(absl::HashState state) const override {
    absl::HashState::combine(std::move(state), bytes_);
  }

  std::vector<std::byte> bytes_;
};

template <typename T>
void ExpectEqual(const T& a, const T& b, bool equal) {
  EXPECT_EQ(a == b, equal);
  EXPECT_EQ(absl::HashOf(a) == absl::HashOf(b), equal);
}

StorageHolder Blocks(WeightType format, int64_t bytes) {
  return ValueOf(
      BlockQuantizedStorage::Create(format, std::make_shared<Blob>(ValueOf(Blob::Zeros(bytes)))));
}

Layout F32(absl::Span<const int64_t> extents, absl::Span<const int64_t> strides = {}) {
  return Layout::Strided(DType::kF32, extents, strides);
}

TEST(StorageTest, ACloneIsEqualButIndependentAndKeepsItsAlternative) {
  std::vector<StorageHolder> holders;
  holders.emplace_back(ValueOf(Blob::Zeros(8)));
  holders.emplace_back(std::make_unique<DenseStorage>(ValueOf(Blob::Zeros(8))));
  holders.emplace_back(std::make_unique<VectorStorage>(8));
  ExpectEqual(holders[0], holders[1], true);
  ExpectEqual(holders[0], holders[2], false);
  for (StorageHolder& holder : holders) {
    SCOPED_TRACE(holder->ToString());
    const StorageHolder clone = ValueOf(holder.Clone());
    EXPECT_EQ(clone.is_inline(), &holder == holders.data());
    EXPECT_EQ(clone->byte_size(), 8);
    ExpectEqual(holder, clone, true);
    EXPECT_TRUE(holder->SameAs(*holder));
    EXPECT_FALSE(holder->SameAs(*clone));
    holder.MutableDense().value_or(absl::Span<std::byte>()).at(7) = std::byte{1};
    ExpectEqual(holder, clone, false);
  }
}

TEST(StorageTest, AnEmptyStorageEqualsItselfButIsNotTheSameAsItself) {
  const StorageHolder holder;
  EXPECT_TRUE(holder->empty());
  ExpectEqual(holder, holder, true);
  EXPECT_FALSE(holder->SameAs(*holder));
}

TEST(StorageTest, ABlobKeepsItsAddressIntoATensorAndBack) {
  Blob blob = ValueOf(Blob::Zeros(8));
  const std::byte* const address = blob.data();
  Tensor tensor = ValueOf(Tensor::FromStorage(F32({2}), std::move(blob)));
  EXPECT_EQ(ValueOf(tensor.View()).data(), address);
  EXPECT_EQ(tensor.ToString(), "f32[2]/(1) in Dense{Blob{8 bytes, alignment 128}}");
  EXPECT_EQ(std::move(tensor).ReleaseStorage().IntoDense().value_or(Blob()).data(), address);
  EXPECT_FALSE(StorageHolder(std::make_unique<VectorStorage>(8)).IntoDense().has_value());
}

TEST(TensorTest, EqualityDependsOnTheElementsAlone) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 140; ++trial) {
    const auto dtype = static_cast<DType>(trial % internal::kDTypes.size());
    const std::vector<int64_t> extents = {RandomBetween(random, 1, 3), trial % 5 == 0 ? 300 : 4};
    Tensor a = ValueOf(Tensor::Zeros(RandomLayout(random, dtype, extents), 16));
    Tensor b = ValueOf(Tensor::Zeros(RandomLayout(random, dtype, extents), 64));
    SCOPED_TRACE(a.ToString() + " and " + b.ToString());
    const std::vector<int64_t> a_offsets = ElementOffsets(a.layout());
    const std::vector<int64_t> b_offsets = ElementOffsets(b.layout());
    std::byte* const a_data = ValueOf(a.MutableView()).data();
    std::byte* const b_data = ValueOf(b.MutableView()).data();
    for (size_t i = 0; i < a_offsets.size(); ++i) {
      const double value =
          i == 1 ? std::nan("") : static_cast<double>(RandomBetween(random, -3, 3));
      WriteElement(a_data, dtype, a_offsets[i], value);
      WriteElement(b_data, dtype, b_offsets[i], value);
    }
    ExpectEqual(a, b, true);
    const Tensor clone = ValueOf(b.Clone());
    const int64_t changed = b_offsets[RandomBetween(random, 0, std::ssize(b_offsets) - 1)];
    const double non_zero = IsSigned(dtype) ? -1 : 1;
    WriteElement(b_data, dtype, changed, ReadElement(b_data, dtype, changed) == 0 ? non_zero : 0);
    ExpectEqual(a, b, false);
    ExpectEqual(a, clone, true);
  }
}

TEST(TensorTest, TypeShapeAndDensenessMustMatch) {
  const Tensor tensor = ValueOf(Tensor::Zeros(DType::kF32, {1, 32}));
  ExpectEqual(tensor, ValueOf(Tensor::Zeros(DType::kI32, {1, 32})), false);
  ExpectEqual(tensor, ValueOf(Tensor::Zeros(DType::kF32, {32, 1})), false);
  ExpectEqual(tensor, ValueOf(Tensor::FromStorage(tensor.layout(), Blocks(WeightType::kQ4_0, 18))),
              false);
  ExpectEqual(tensor,
              ValueOf(Tensor::FromStorage(tensor.layout(), std::make_unique<VectorStorage>(128))),
              true);
  ExpectEqual(Tensor(), ValueOf(Tensor().Clone()), true);
}

TEST(TensorTest, TheLayoutMustLieWithinTheStorage) {
  const auto make = [](const Layout& layout, int64_t offset) {
    return Tensor::FromStorage(layout, ValueOf(Blob::Zeros(16)), offset);
  };
  EXPECT_THAT(make(F32({4}, {-1}), 12), IsOk());
  EXPECT_THAT(make(F32({4}, {-1}), 11), FailsWith("bytes -12..4"));
  EXPECT_THAT(make(F32({4}), 1), FailsWith("bytes 0..16"));
  EXPECT_THAT(make(F32({4}), INT64_MAX), FailsWith("bytes 0..16"));
  EXPECT_THAT(make(F32({-4}), 0), FailsWith("negative"));
}

TEST(BlockQuantizedStorageTest, HoldsExactlyTheBlocksOfItsShape) {
  const auto make = [](WeightType format, int64_t bytes, const Layout& layout) {
    return Tensor::FromStorage(layout, Blocks(format, bytes));
  };
  EXPECT_THAT(make(WeightType::kQ4_0, 432, F32({3, 256})), IsOk());
  EXPECT_THAT(make(WeightType::kQ8_0, 816, F32({3, 256})), IsOk());
  EXPECT_THAT(make(WeightType::kQ4_K, 432, F32({3, 256})), IsOk());
  EXPECT_THAT(make(WeightType::kQ6_K, 630, F32({3, 256})), IsOk());
  EXPECT_THAT(make(WeightType::kQ4_0, 54, F32({2, 32})), FailsWith("takes 2 blocks"));
  EXPECT_THAT(make(WeightType::kQ4_0, 18, F32({2, 16})), FailsWith("multiple of 32"));
  EXPECT_THAT(make(WeightType::kQ4_0, 36, F32({2, 32}, {1, 2})), FailsWith("row-major"));
  EXPECT_THAT(BlockQuantizedStorage::Create(WeightType::kQ4_0,
                                            std::make_shared<Blob>(ValueOf(Blob::Zeros(19)))),
              FailsWith("19 bytes"));
  EXPECT_THAT(BlockQuantizedStorage::Create(WeightType::kQ4_0, nullptr), FailsWith("blob"));
}

TEST(BlockQuantizedStorageTest, ComparesByValueSharesItsBlobAndHasNoDenseView) {
  const Tensor tensor = ValueOf(Tensor::FromStorage(F32({256}), Blocks(WeightType::kQ4_K, 144)));
  const Tensor clone = ValueOf(tensor.Clone());
  ExpectEqual(tensor, clone, true);
  ExpectEqual(tensor.storage(), Blocks(WeightType::kQ4_K, 144), true);
  ExpectEqual(tensor.storage(), Blocks(WeightType::kQ4_K, 288), false);
  ExpectEqual(tensor.storage(), Blocks(WeightType::kQ4_0, 144), false);
  EXPECT_EQ(&clone.storage().As<BlockQuantizedStorage>()->blocks(),
            &tensor.storage().As<BlockQuantizedStorage>()->blocks());
  EXPECT_FALSE(tensor.storage()->SameAs(*clone.storage()));
  EXPECT_THAT(tensor.View(), FailsWith("no dense view"));
}

class MappedFileNativeTest : public testing::Test {
 protected:
  MappedFileNativeTest() { std::ofstream(path_) << std::string(70000, '.') << "kiln"; }
  ~MappedFileNativeTest() override { std::remove(path_.c_str()); }

  std::string path_ = absl::StrCat(testing::TempDir(), "kiln_mapped_", getpid());
};

TEST_F(MappedFileNativeTest, ShowsAnyRangeReadOnly) {
  Tensor tensor = ValueOf(Tensor::FromStorage(Layout::Strided(DType::kU8, {3}, {}),
                                              ValueOf(MappedFileStorage::Open(path_, 70001))));
  EXPECT_EQ(std::string(reinterpret_cast<const char*>(ValueOf(tensor.View()).data()), 3), "iln");
  EXPECT_THAT(tensor.MutableView(), FailsWith("no writable"));
  EXPECT_EQ(ValueOf(MappedFileStorage::Open(path_))->byte_size(), 70004);
  EXPECT_TRUE(ValueOf(MappedFileStorage::Open(path_, 70004))->empty());
}

TEST_F(MappedFileNativeTest, ACloneOutlivesChangesToTheFile) {
  const StorageHolder mapped = ValueOf(MappedFileStorage::Open(path_, 0, 4));
  const StorageHolder clone = ValueOf(mapped.Clone());
  ExpectEqual(mapped, clone, true);
  EXPECT_FALSE(mapped->SameAs(*clone));
  std::fstream(path_) << "new";
  ExpectEqual<StorageHolder>(clone, ValueOf(MappedFileStorage::Open(path_, 0, 4)), false);
  ExpectEqual<StorageHolder>(clone, ValueOf(MappedFileStorage::Open(path_, 4, 4)), true);
}

TEST_F(MappedFileNativeTest, NamesTheFileAndTheCause) {
  EXPECT_THAT(MappedFileStorage::Open(path_ + ".missing"), FailsWith(".missing: No such file"));
  EXPECT_THAT(MappedFileStorage::Open(testing::TempDir()), FailsWith("not a regular file"));
  EXPECT_THAT(MappedFileStorage::Open(path_, 70000, 5), FailsWith("70004 bytes"));
  EXPECT_THAT(MappedFileStorage::Open(path_, -1), FailsWith("offset -1"));
}

}  // namespace
}  // namespace kiln
