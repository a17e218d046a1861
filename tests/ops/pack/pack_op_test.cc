#include "kiln/ops/pack/pack_op.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <vector>

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "kiln/core/tensor/element.h"
#include "kiln/ops/matmul/matmul.h"
#include "kiln/ops/pack/relayout.h"
#include "kiln/tests/support/random_layout.h"
#include "kiln/tests/support/serial_executor.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::ElementsAreArray;
using ::testing::HasSubstr;

// Of small integers, whose products and sums are exact.
Tensor RandomTensor(std::mt19937& random, DType dtype, const std::vector<int64_t>& extents) {
  Tensor tensor = ValueOf(Tensor::Zeros(RandomLayout(random, dtype, extents)));
  std::byte* const data = ValueOf(tensor.MutableView()).data();
  for (const int64_t offset : ElementOffsets(tensor.layout())) {
    WriteElement(data, dtype, offset, static_cast<double>(RandomBetween(random, -9, 9)));
  }
  return tensor;
}

PanelFormat RandomFormat(std::mt19937& random, DType dtype) {
  const auto pick = [&](int low, int high) {
    return static_cast<int>(RandomBetween(random, low, high));
  };
  const int depth_group = 1 << pick(0, 2);
  const int depth_multiple = depth_group * pick(1, 2);
  return {.dtype = dtype,
          .width = pick(1, 9),
          .depth_group = depth_group,
          .depth_multiple = depth_multiple,
          .slab_depth = depth_multiple * pick(0, 2),
          .end_padding = pick(0, 2),
          .length_multiple = pick(0, 3),
          .alignment = 1 << pick(0, 8),
          .sums = !IsFloat(dtype) && pick(0, 1) == 1};
}

// Places each element by the format's offset formula.
void ExpectPacks(const Context& context, const PackOp& op, const TensorView& input) {
  SCOPED_TRACE(absl::StrCat(input.layout().ToString(), " as ", op.format.ToString(), ", ",
                            ValueOf(op.MapAxes(input.rank())).ToString()));
  const PackedTensor packed = ValueOf(op.Run(context, input));
  const std::vector<int64_t> shape = ValueOf(op.OutputShape(input.layout().shape()));
  ASSERT_THAT(packed.tensor().shape(), ElementsAreArray(shape));
  ASSERT_EQ(packed.tensor().dtype(), op.format.dtype);
  ASSERT_EQ(packed.tensor().storage().As<PackedMatrixStorage>() != nullptr, op.format.sums);

  const int64_t lines = input.extent(op.mn_axis);
  const int64_t depth = input.extent(op.k_axis);
  Layout batch = input.layout();
  batch.extents[op.mn_axis] = batch.extents[op.k_axis] = 1;
  const std::vector<int64_t> origins = ElementOffsets(batch);
  ASSERT_EQ(packed.matrices().size(), origins.size());
  for (size_t index = 0; index < origins.size(); ++index) {
    std::vector<std::byte> bytes(shape.back() * BytesOf(op.format.dtype));
    std::vector<int32_t> sums(op.format.sums ? RoundUp(lines, op.format.width) : 0);
    for (int64_t x = 0; x < lines; ++x) {
      for (int64_t k = 0; k < depth; ++k) {
        const double value = ReadElement(
            input.data(), input.dtype(),
            origins[index] + x * input.stride(op.mn_axis) + k * input.stride(op.k_axis));
        WriteElement(bytes.data(), op.format.dtype, op.format.Offset(x, k, depth, lines), value);
        if (op.format.sums) sums[x] += static_cast<int32_t>(value);
      }
    }
    const PackedMatrix& matrix = packed.matrices()[index];
    ASSERT_TRUE(std::ranges::equal(matrix.bytes(), bytes)) << "matrix " << index;
    ASSERT_THAT(matrix.sums(), ElementsAreArray(sums));
    if (index == 0 || op.format.sums) {
      ASSERT_EQ(
          reinterpret_cast<uintptr_t>(matrix.bytes().data()) % op.format.Normalized().alignment,
          0U);
    }
    if (!op.format.sums) {
      ASSERT_EQ(matrix.bytes().data(),
                ValueOf(packed.tensor().View()).data() + index * bytes.size());
    }
  }
}

TEST(PackOpTest, BatchAxesComeFirstInTheOutput) {
  const PackOp op = {{.width = 4, .end_padding = 1}, 3, 1};
  EXPECT_THAT(ValueOf(op.OutputShape({2, 5, 3, 7})), ElementsAre(2, 3, 64));
  EXPECT_THAT(ValueOf(op.OutputShape({2, 0, 3, 7})), ElementsAre(2, 3, 0));
  EXPECT_THAT(ValueOf(PackOp{op.format, 0, 1}.OutputShape({7, 5})), ElementsAre(64));
  const AxesMapping mapping = ValueOf(op.MapAxes(4));
  EXPECT_EQ(mapping.ToString(), "aMbK->abP");
  EXPECT_EQ(mapping.OutputAxisOf(2), 1);
  EXPECT_EQ(mapping.OutputAxisOf(1), std::nullopt);
  EXPECT_EQ(mapping.OutputAxisOf(4), std::nullopt);
}

TEST(PackOpTest, InfersASymbolicShape) {
  const PackOp op = {{.width = 8, .end_padding = 1}, 2, 1};
  const std::vector<SymbolicExtent> shape = ValueOf(
      op.SymbolicOutputShape({SymbolicExtent::Symbol("B"), SymbolicExtent::Symbol("S"), 64}));
  ASSERT_EQ(shape.size(), 2U);
  EXPECT_EQ(shape[0].ToString(), "B");
  EXPECT_EQ(shape[1].ToString(), "520*ceil(S/8)");
  EXPECT_EQ(ValueOf(shape[1].Evaluate({{"S", 10}})), 1040);
}

TEST(PackOpTest, ASymbolicShapeEvaluatesToTheConcreteOne) {
  std::mt19937 random(8);
  for (int trial = 0; trial < 50; ++trial) {
    const PackOp op = {RandomFormat(random, DType::kI16), 0, 1};
    const SymbolicExtent length = ValueOf(
        op.SymbolicOutputShape({SymbolicExtent::Symbol("K"), SymbolicExtent::Symbol("X")}))[0];
    for (int64_t depth = 0; depth < 35; ++depth) {
      const int64_t lines = RandomBetween(random, 0, 20);
      ASSERT_EQ(ValueOf(length.Evaluate({{"K", depth}, {"X", lines}})),
                ValueOf(op.OutputShape({depth, lines}))[0])
          << op.format.ToString() << " K=" << depth << " X=" << lines << ": " << length.ToString();
    }
  }
}

TEST(PackOpTest, ComparesByValue) {
  const std::vector<PackOp> ops = {{{.width = 4}, 1, 0},
                                   {{.width = 4}, 2, 0},
                                   {{.width = 4}, 1, 2},
                                   {{.width = 4, .alignment = 64}, 1, 0}};
  const std::vector<PackOp> copies(ops.begin(), ops.end());
  for (size_t i = 0; i < ops.size(); ++i) {
    for (size_t j = 0; j < ops.size(); ++j) {
      EXPECT_EQ(ops[i] == copies[j], i == j);
      EXPECT_EQ(absl::HashOf(ops[i]) == absl::HashOf(copies[j]), i == j);
    }
  }
}

TEST(PackOpTest, PacksAnyAxesOfAnyLayout) {
  constexpr std::array<std::array<DType, 2>, 8> kSourceAndStored = {{{DType::kF32, DType::kF32},
                                                                     {DType::kF32, DType::kBF16},
                                                                     {DType::kF16, DType::kF32},
                                                                     {DType::kI16, DType::kI16},
                                                                     {DType::kU8, DType::kU8},
                                                                     {DType::kI4, DType::kI8},
                                                                     {DType::kU2, DType::kF32},
                                                                     {DType::kI1, DType::kF32}}};
  const Context context({.threads = 1});
  std::mt19937 random(9);
  for (int trial = 0; trial < 240 && !HasFailure(); ++trial) {
    const auto [source, stored] = kSourceAndStored[trial % kSourceAndStored.size()];
    std::vector<int> axes(RandomBetween(random, 2, 4));
    std::iota(axes.begin(), axes.end(), 0);
    std::shuffle(axes.begin(), axes.end(), random);
    std::vector<int64_t> extents(axes.size());
    for (size_t i = 0; i < axes.size(); ++i)
      extents[axes[i]] = RandomBetween(random, 1, i < 2 ? 20 : 3);
    if (trial % 3 == 0) extents.back() = RoundUp(extents.back(), 4);
    if (trial % 7 == 0) extents[random() % extents.size()] = 0;
    const Tensor input = RandomTensor(random, source, extents);
    ExpectPacks(context, {RandomFormat(random, stored), axes[0], axes[1]}, ValueOf(input.View()));
  }
}

TEST(PackOpNativeTest, TasksShareThePanelsOfAllMatrices) {
  std::mt19937 random(10);
  const Tensor input = RandomTensor(random, DType::kU8, {3, 301, 400});
  const PackOp op = {
      {.dtype = DType::kU8, .width = 8, .depth_group = 4, .slab_depth = 128, .sums = true}, 2, 1};
  SerialExecutor executor;
  ExpectPacks(Context({.executor = &executor, .threads = 5}), op, ValueOf(input.View()));
  EXPECT_EQ(executor.most_tasks, 5);
  ExpectPacks(Context({.threads = 2}), op, ValueOf(input.View()));
}

TEST(PackOpTest, NamesEachMistake) {
  const Context& context = Context::Default();
  const std::array<float, 6> data{};
  const TensorView matrix = View(data.data(), 2, 3);
  EXPECT_THAT((PackOp{{}, 1, 1}.Run(context, matrix)), FailsWith("different axes"));
  EXPECT_THAT((PackOp{{}, 2, 0}.Run(context, matrix)), FailsWith("rank is 2"));
  EXPECT_THAT((PackOp{{}, 1, -1}.MapAxes(2)), FailsWith("mn_axis -1"));
  EXPECT_THAT(PackOp{{.width = 0}}.Run(context, matrix), FailsWith("width"));
  EXPECT_THAT(PackOp{{.dtype = DType::kU8}}.Run(context, matrix), FailsWith("cannot hold"));
  EXPECT_THAT(PackOp().Run(context, View<float>(nullptr, 2, 3)), FailsWith("null"));
  EXPECT_THAT(PackOp().Run(context, ViewNd(data.data(), {0, 3, int64_t{1} << 40})),
              FailsWith("too many"));
  EXPECT_THAT(PackOp().OutputShape({INT64_MAX, INT64_MAX}), FailsWith("overflows"));
  EXPECT_THAT(PackOp().OutputShape({2, 3, -1}), FailsWith("negative"));
  EXPECT_THAT(PackOp().SymbolicOutputShape({2, -3}), FailsWith("negative"));
}

TEST(PackedMatrixStorageTest, ComparesByValueAndSharesItsData) {
  std::array<uint8_t, 12> data = {1, 2, 3};
  const PackOp op = {{.dtype = DType::kU8, .width = 4, .sums = true}, 2, 1};
  const auto pack = [&] {
    return ValueOf(op.Run(Context::Default(), ViewNd(data.data(), {2, 2, 3})));
  };
  const Tensor tensor = ValueOf(pack().tensor().Clone());
  const auto* storage = tensor.storage().As<PackedMatrixStorage>();
  EXPECT_EQ(storage->ToString(), "PackedMatrices{batch [2], 24 bytes}");
  EXPECT_THAT(storage->matrices()[0].sums(), ElementsAre(6, 0, 0, 0));
  EXPECT_THAT(tensor.View(), FailsWith("no dense view"));
  EXPECT_EQ(
      ValueOf(tensor.Clone()).storage().As<PackedMatrixStorage>()->matrices()[1].bytes().data(),
      storage->matrices()[1].bytes().data());
  EXPECT_TRUE(tensor == pack().tensor());
  EXPECT_EQ(absl::HashOf(tensor), absl::HashOf(pack().tensor()));
  data.back() = 1;
  EXPECT_FALSE(tensor == pack().tensor());
  EXPECT_NE(absl::HashOf(tensor), absl::HashOf(pack().tensor()));
}

TEST(PackedMatrixStorageTest, HoldsOneMatrixForEachCoordinate) {
  EXPECT_THAT(PackedMatrixStorage::Create({}, std::vector<PackedMatrix>(1)), IsOk());
  EXPECT_THAT(PackedMatrixStorage::Create({}, {}), FailsWith("there are 0"));
  EXPECT_THAT(PackedMatrixStorage::Create({2, 3}, std::vector<PackedMatrix>(5)),
              FailsWith("[2,3]"));
  EXPECT_THAT(PackedMatrixStorage::Create({-1, -1}, std::vector<PackedMatrix>(1)),
              FailsWith("[-1,-1]"));
  EXPECT_THAT(
      Tensor::FromStorage(Layout::Strided(DType::kF32, {3, 4}, {}),
                          ValueOf(PackedMatrixStorage::Create({2}, std::vector<PackedMatrix>(2)))),
      FailsWith("batch shape"));
}

Tensor Product(const Input& a, const Input& w, absl::Span<const int64_t> shape) {
  Tensor c = ValueOf(Tensor::Zeros(DType::kF32, shape));
  EXPECT_THAT(MatMul(a, w, ValueOf(c.MutableView())), IsOk());
  return c;
}

TEST(PackOpTest, MatMulTakesTheOutputAsEitherOperand) {
  const std::vector<std::pair<DType, PanelFormat>> cases = {
      {DType::kF32, {.width = 16, .alignment = 64}},
      {DType::kF32, {.width = 16, .end_padding = 1}},
      {DType::kF32, {.width = 5, .depth_group = 2, .slab_depth = 8}},
      {DType::kF32, {.dtype = DType::kBF16, .width = 16, .depth_group = 2}},
      {DType::kU8, {.dtype = DType::kI8, .width = 4, .depth_group = 4, .shift = 128, .sums = true}},
      {DType::kU16, {.dtype = DType::kI16, .width = 3, .shift = 32768}},
      {DType::kI4, {.dtype = DType::kU8, .width = 8, .shift = -8}}};
  std::mt19937 random(11);
  for (const auto& [dtype, format] : cases) {
    SCOPED_TRACE(format.ToString());
    const Tensor a = RandomTensor(random, dtype, {2, 1, 7, 20});
    const Tensor w = RandomTensor(random, dtype, {3, 20, 36});
    const TensorView a_view = ValueOf(a.View());
    const TensorView w_view = ValueOf(w.View());
    const PackedTensor packed_a = ValueOf(PackOp{format, 3, 2}.Run(Context::Default(), a_view));
    const PackedTensor packed_w = ValueOf(PackOp{format, 1, 2}.Run(Context::Default(), w_view));
    const Tensor plain_a = ValueOf(Relayout(a_view, TensorFormat(), DType::kF32));
    const Tensor plain_w = ValueOf(Relayout(w_view, TensorFormat(), DType::kF32));
    const std::vector<int64_t> shape = {2, 3, 7, 36};
    const Tensor expected = Product(ValueOf(plain_a.View()), ValueOf(plain_w.View()), shape);
    EXPECT_TRUE(Product(a_view, w_view, shape) == expected);
    EXPECT_TRUE(Product(packed_a, w_view, shape) == expected);
    EXPECT_TRUE(Product(a_view, packed_w, shape) == expected);
    EXPECT_TRUE(Product(packed_a, packed_w, shape) == expected);
  }
}

TEST(PackOpTest, MatMulCopiesOnlyWhatItsKernelCannotRead) {
  std::mt19937 random(13);
  const Tensor w = RandomTensor(random, DType::kF32, {2, 20, 36});
  const auto explain = [&](const PanelFormat& format) {
    const Context& context = Context::Default();
    return ValueOf(DescribeMatMul(context, View<float>(nullptr, 7, 20),
                                  ValueOf(PackOp{format, 1, 2}.Run(context, ValueOf(w.View()))),
                                  ViewNd<float>(nullptr, {2, 7, 36})))
        .summary;
  };
  EXPECT_THAT(explain({.width = 16, .alignment = 64}), HasSubstr("prepacked, read in place"));
  EXPECT_THAT(explain({.width = 16, .slab_depth = 8}), HasSubstr("extractor"));
}

TEST(PackOpTest, TheDenseTensorAloneBindsAsAnOperand) {
  std::mt19937 random(14);
  const Tensor a = RandomTensor(random, DType::kF32, {7, 20});
  const Tensor w = RandomTensor(random, DType::kF32, {2, 20, 36});
  const PackOp op = {{.width = 16, .alignment = 64}, 1, 2};
  const Tensor packed =
      ValueOf(ValueOf(op.Run(Context::Default(), ValueOf(w.View()))).tensor().Clone());
  const InputSpec spec = InputSpec::Prepacked(op.format, 36, 20);
  EXPECT_TRUE(Product(ValueOf(a.View()), ValueOf(spec.Bind(ValueOf(packed.View()))), {2, 7, 36}) ==
              Product(ValueOf(a.View()), ValueOf(w.View()), {2, 7, 36}));
}

TEST(PackOpTest, MatMulTakesEmptyOutputs) {
  const auto pack = [](absl::Span<const int64_t> shape) {
    return ValueOf(
        PackOp{{.width = 16}, 1, 2}.Run(Context::Default(), ViewNd<float>(nullptr, shape)));
  };
  std::array<float, 6> data = {1, 2, 3, 4, 5, 6};
  EXPECT_THAT(MatMul(View(data.data(), 2, 3), pack({0, 3, 4}), ViewNd<float>(nullptr, {0, 2, 4})),
              IsOk());
  EXPECT_THAT(MatMul(View<float>(nullptr, 2, 0), pack({1, 0, 3}), ViewNd(data.data(), {1, 2, 3})),
              IsOk());
  EXPECT_THAT(data, Each(0));
}

}  // namespace
}  // namespace kiln
