// The C functions that an inference engine needs beside plain products.

#include <unistd.h>

#include <array>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kiln/kiln.h"
#include "kiln/kiln_c.h"
#include "kiln/ops/frontends/c/boundary.h"
#include "kiln/tests/support/fixtures.h"

namespace kiln {
namespace {

class CEngineCallsTest : public TensorsTest {
 protected:
  kiln_weights Packed(WeightType type, int64_t k = 64) {
    return {ValueOf(PackWeights(Context::Default(), Random(DType::kF32, {k, 20}), {type}))};
  }
};

TEST_F(CEngineCallsTest, QuantisedActivationsServeProductsAndExperts) {
  const kiln_weights first = Packed(WeightType::kQ4_0), second = Packed(WeightType::kQ4_0);
  const kiln_weights deeper = Packed(WeightType::kQ4_0, 96), floats = Packed(WeightType::kF32);
  size_t bytes = 0;
  EXPECT_EQ(kiln_activations_bytes(nullptr, &floats, 3, &bytes), KILN_INVALID_ARGUMENT);
  ASSERT_EQ(kiln_activations_bytes(nullptr, &first, 3, &bytes), KILN_OK);
  std::vector<char> memory(bytes);
  kiln_activations* rows = nullptr;
  EXPECT_EQ(kiln_activations_wrap(nullptr, &first, 3, memory.data(), bytes - 1, &rows),
            KILN_INVALID_ARGUMENT);
  ASSERT_EQ(kiln_activations_wrap(nullptr, &first, 3, memory.data(), bytes, &rows), KILN_OK);
  EXPECT_EQ(kiln_activations_suit(rows, &second), 1);
  EXPECT_EQ(kiln_activations_suit(rows, &deeper), 0);
  EXPECT_EQ(kiln_activations_suit(rows, &floats), 0);
  EXPECT_EQ(kiln_activations_suit(nullptr, &second), 0);

  const TensorView a = Random(DType::kF32, {3, 64});
  const kiln_input plain = {c::FromView(a)};
  for (const int32_t share : {0, 1}) {
    const kiln_call call = {.size = sizeof call, .share = share, .shares = 2};
    EXPECT_EQ(kiln_activations_quantize(rows, &plain, &call), KILN_OK);
  }
  const MutableView expected = Make(DType::kF32, {3, 20}), product = Make(DType::kF32, {3, 20});
  EXPECT_THAT(MatMul(a, second.weights, expected), IsOk());
  const kiln_input quantized = {.source = kiln_activations_source(rows)}, w = {.weights = &second};
  const kiln_view output = c::FromView(product);
  EXPECT_EQ(kiln_matmul(nullptr, &quantized, &w, &output, nullptr, nullptr), KILN_OK);
  EXPECT_TRUE(Holds(product, Elements(expected)));

  const std::array experts = {&first, &second};
  const MutableView routed = Make(DType::kF32, {3, 1, 20});
  const kiln_view ids = c::FromView(Make(DType::kI32, {3, 1}, {1})), slots = c::FromView(routed);
  kiln_call call = {.size = sizeof call};
  EXPECT_EQ(kiln_matmul_experts_scratch_bytes(nullptr, &quantized, experts.data(), 2, &ids, &slots,
                                              nullptr, &call, &call.scratch_bytes),
            KILN_OK);
  std::vector<char> scratch(call.scratch_bytes);
  call.scratch = scratch.data();
  EXPECT_EQ(
      kiln_matmul_experts(nullptr, &quantized, experts.data(), 2, &ids, &slots, nullptr, &call),
      KILN_OK);
  EXPECT_TRUE(Holds(routed, Elements(expected)));
  const kiln_expert_options unquantized = {sizeof unquantized, -1};
  EXPECT_EQ(kiln_matmul_experts(nullptr, &quantized, experts.data(), 2, &ids, &slots, &unquantized,
                                nullptr),
            KILN_INVALID_ARGUMENT);
  kiln_activations_destroy(rows);
}

TEST_F(CEngineCallsTest, BlocksAndColumnsComeBackOut) {
  const kiln_weights w = Packed(WeightType::kQ8_0);
  size_t bytes = 0;
  EXPECT_EQ(kiln_block_bytes("f32", 20, 64, &bytes), KILN_INVALID_ARGUMENT);
  ASSERT_EQ(kiln_block_bytes("q8_0", 20, 64, &bytes), KILN_OK);
  ASSERT_EQ(bytes, 20 * 2 * 34);
  std::vector<std::byte> blocks(bytes);
  EXPECT_EQ(kiln_weights_export_blocks(&w, blocks.data(), bytes - 1), KILN_INVALID_ARGUMENT);
  ASSERT_EQ(kiln_weights_export_blocks(&w, blocks.data(), bytes), KILN_OK);
  const PackedWeights again =
      ValueOf(PackBlocks(Context::Default(), blocks, WeightType::kQ8_0, 20, 64));
  const MutableView all = Make(DType::kF32, {20, 64}), row = Make(DType::kF32, {1, 64});
  ASSERT_THAT(again.Unpack(all.Transposed()), IsOk());

  const int32_t column = 17;
  const kiln_view output = c::FromView(row);
  ASSERT_EQ(kiln_weights_unpack_columns(&w, &column, 1, &output), KILN_OK);
  EXPECT_TRUE(Holds(row, Elements(ValueOf(all.Indexed(0, column)))));
  EXPECT_EQ(kiln_weights_unpack_columns(&w, nullptr, 1, &output), KILN_INVALID_ARGUMENT);
}

TEST_F(CEngineCallsTest, AttachmentsLieBesideTheWeightsAndOutliveTheirFile) {
  const std::string path = absl::StrCat(testing::TempDir(), "kiln-c-attachments-", getpid());
  const kiln_weights w = Packed(WeightType::kQ8_0);
  const kiln_named_weights entry = {"w", &w};
  const auto save = [&](const kiln_named_bytes& one) {
    return kiln_file_save_with_attachments(path.c_str(), &entry, 1, &one, 1);
  };
  EXPECT_EQ(save({"w", {"abc", 3}}), KILN_INVALID_ARGUMENT);
  EXPECT_EQ(save({"bias", {nullptr, 3}}), KILN_INVALID_ARGUMENT);
  ASSERT_EQ(save({"bias", {"abc", 3}}), KILN_OK);
  kiln_file* file = nullptr;
  ASSERT_EQ(kiln_file_open(path.c_str(), &file), KILN_OK);
  unlink(path.c_str());
  EXPECT_STREQ(kiln_file_name(file, 0), "w");
  EXPECT_STREQ(kiln_file_attachment_name(file, 0), "bias");
  EXPECT_EQ(kiln_file_attachment_name(file, 1), nullptr);
  kiln_attachment* bias = nullptr;
  EXPECT_EQ(kiln_file_map_attachment(file, "scale", &bias), KILN_NOT_FOUND);
  ASSERT_EQ(kiln_file_map_attachment(file, "bias", &bias), KILN_OK);
  kiln_file_destroy(file);
  const kiln_bytes bytes = kiln_attachment_bytes(bias);
  EXPECT_EQ(std::string(static_cast<const char*>(bytes.data), bytes.size), "abc");
  kiln_attachment_destroy(bias);
}

}  // namespace
}  // namespace kiln
