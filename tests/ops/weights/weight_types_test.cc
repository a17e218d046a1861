// The public walk over the table of weight types, in C++ and C.

#include <vector>

#include "kiln/core/kernel/kernel_family.h"
#include "kiln/kiln_c.h"
#include "kiln/ops/tuning/tuning_table.h"
#include "kiln/tests/support/fixtures.h"

namespace kiln {
namespace {

TEST(WeightTypesTest, NamesAndGgmlIdsLeadBackToTheirType) {
  ASSERT_EQ(kiln_weight_type_count(), WeightTypes().size());
  for (int index = 0; index < kiln_weight_type_count(); ++index) {
    const WeightType type = WeightTypes()[index];
    SCOPED_TRACE(WeightTypeName(type));
    EXPECT_EQ(ValueOf(ParseWeightType(WeightTypeName(type))), type);
    kiln_weight_type_info info = {sizeof info};
    ASSERT_EQ(kiln_weight_type_get_info(index, &info), KILN_OK);
    EXPECT_STREQ(info.name, WeightTypeName(type));
    const GgmlType ggml = GgmlTypeOf(type).value_or(GgmlType{-1, 0, 0});
    EXPECT_EQ(info.ggml_type, ggml.id);
    EXPECT_EQ(info.block_weights, ggml.block_weights);
    EXPECT_EQ(info.block_bytes, ggml.block_bytes);
    if (ggml.id < 0) continue;
    EXPECT_EQ(WeightTypeOfGgml(ggml.id), type);
    info = {sizeof info};
    ASSERT_EQ(kiln_weight_type_of_ggml(ggml.id, &info), KILN_OK);
    EXPECT_STREQ(info.name, WeightTypeName(type));
    if (ggml.block_weights == 1) continue;
    EXPECT_EQ(ValueOf(BlockBytes(type, 3, ggml.block_weights)), 3 * ggml.block_bytes);
    EXPECT_STREQ(BlocksName(QuantLayoutOf({type})).data(), WeightTypeName(type));
  }
}

TEST(WeightTypesTest, WhatOneSideLacksIsReported) {
  constexpr int kGgmlIq2Xxs = 16;
  kiln_weight_type_info info = {sizeof info};
  for (const int id : {-1, kGgmlIq2Xxs, 1000}) {
    EXPECT_FALSE(WeightTypeOfGgml(id).has_value());
    EXPECT_EQ(kiln_weight_type_of_ggml(id, &info), KILN_NOT_FOUND);
  }
  for (const WeightType type : {WeightType::kAuto, WeightType::kNBits4, WeightType{200}})
    EXPECT_FALSE(GgmlTypeOf(type).has_value());
  for (const int index : {-1, kiln_weight_type_count()})
    EXPECT_NE(kiln_weight_type_get_info(index, &info), KILN_OK);
}

TEST(WeightTypesTest, TheWidthOfTheSumsFollowsFromTheRangeOfTheCodes) {
  using enum ProductKind;
  EXPECT_EQ(KindOfQuantized({.bits = 5, .zero = 16}), kNarrowBlocks);
  EXPECT_EQ(KindOfQuantized({.bits = 5, .zero = 0}), kByteBlocks);
  EXPECT_EQ(KindOfQuantized({.bits = 6, .block_depth = 16, .zero = 32}), kNarrowBlocks);
  EXPECT_EQ(KindOfQuantized({.bits = 6, .block_depth = 32, .zero = 32}), kByteBlocks);
  EXPECT_EQ(KindOfQuantized(QuantLayoutOf({WeightType::kMXFP4})), kNarrowBlocks);
  EXPECT_EQ(KindOfQuantized(QuantLayoutOf({WeightType::kIQ4_NL})), kByteBlocks);
}

}  // namespace
}  // namespace kiln
