#include <array>

#include "kiln/kiln.h"
#include "kiln/tests/support/fixtures.h"

namespace kiln {
namespace {

using UnpackColumnsTest = TensorsTest;

TEST_F(UnpackColumnsTest, GivesWhatUnpackDoesForEveryType) {
  constexpr std::array<int32_t, 4> kColumns = {18, 0, 15, 18};
  for (int i = 1; ParseWeightType(WeightTypeName(static_cast<WeightType>(i))).ok(); ++i) {
    const WeightFormat format = {static_cast<WeightType>(i)};
    SCOPED_TRACE(format.ToString());
    const DType source = format.type == WeightType::kInt8 ? DType::kI8 : DType::kF32;
    const PackedWeights w =
        ValueOf(PackWeights(Context::Default(), Random(source, {512, 19}), format));
    const MutableView all = Make(DType::kF32, {19, 512});
    ASSERT_THAT(w.Unpack(all.Transposed()), IsOk());
    const MutableView rows = Make(DType::kF32, {4, 512});
    ASSERT_THAT(UnpackColumns(w, kColumns, rows), IsOk());
    for (int row = 0; row < 4; ++row)
      EXPECT_TRUE(
          Holds(ValueOf(rows.Indexed(0, row)), Elements(ValueOf(all.Indexed(0, kColumns[row])))));
  }
}

TEST_F(UnpackColumnsTest, MistakesAreRefusedWithNothingWritten) {
  const PackedWeights w = ValueOf(PackWeights(Context::Default(), Random(DType::kF32, {8, 19})));
  const MutableView rows = Make(DType::kF32, {2, 8});
  EXPECT_THAT(UnpackColumns(w, {0, 19}, rows), FailsWith("no column 19"));
  EXPECT_THAT(UnpackColumns(w, {0, -1}, rows), FailsWith("no column -1"));
  EXPECT_THAT(UnpackColumns(w, {0}, rows), FailsWith("need it to be 1x8"));
  EXPECT_THAT(UnpackColumns(w, {0, 1}, {nullptr, rows.layout()}), FailsWith("null"));
  EXPECT_TRUE(Holds(rows, {77}));
}

}  // namespace
}  // namespace kiln
