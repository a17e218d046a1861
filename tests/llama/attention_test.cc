// FLASH_ATTN_EXT in the real ggml, against the same formula built from ggml's other operations.

#include "kiln/tests/llama/graph.h"

namespace kiln::llama {
namespace {

constexpr int64_t kDepth = 64;
constexpr int64_t kHeads = 6;
constexpr int64_t kKeys = 200;
constexpr int64_t kQueries = 9;
constexpr int64_t kSequences = 2;
constexpr float kScale = 0.5;
// ggml's own flash attention rounds Q and its sums to f16, so it would not pass.
constexpr double kSinglePrecisionError = 2e-6;

class FlashAttentionTest : public GraphTest {
 protected:
  struct Cache {
    ggml_tensor* stored;
    ggml_tensor* exact;
  };

  Cache RandomCache(ggml_type type, const Shape& shape) {
    const Weights weights = RandomWeights(type, shape);
    return {Tensor(type, shape, weights.bytes.data()), weights.exact};
  }

  // Causal, with a hole at every fifth key, and minus the distance elsewhere.
  ggml_tensor* Mask() {
    std::vector<ggml_fp16_t> mask;
    for (int64_t row = 0; row < kQueries * kSequences; ++row) {
      for (int64_t key = 0; key < kKeys; ++key) {
        const auto distance = static_cast<float>(kKeys - kQueries + row % kQueries - key);
        mask.push_back(
            ggml_fp32_to_fp16(distance < 0 || (key + row) % 5 == 0 ? -INFINITY : -distance / 32));
      }
    }
    return Tensor(GGML_TYPE_F16, {kKeys, kQueries, 1, kSequences}, mask.data());
  }

  Floats Composed(ggml_tensor* k, ggml_tensor* v, float max_bias, float cap, ggml_tensor* sinks) {
    ggml_context* const c = context();
    ggml_tensor* scores = ggml_scale(c, ggml_mul_mat(c, k, q_), kScale);
    if (cap > 0) scores = ggml_scale(c, ggml_tanh(c, ggml_scale(c, scores, 1 / cap)), cap);
    ggml_tensor* weights = ggml_soft_max_ext(c, scores, mask_, 1, max_bias);
    ggml_soft_max_add_sinks(weights, sinks);
    ggml_tensor* sums = ggml_mul_mat(c, ggml_cont(c, ggml_transpose(c, v)), weights);
    return Run({ggml_cont(c, ggml_permute(c, sums, 0, 2, 1, 3))});
  }

  ggml_tensor* q_ =
      ggml_permute(context(), Random({kDepth, kHeads, kQueries, kSequences}), 0, 2, 1, 3);
  ggml_tensor* mask_ = Mask();
};

TEST_F(FlashAttentionTest, EachTypeOfCacheAndEachOptionIsTaken) {
  for (const ggml_type type :
       {GGML_TYPE_F16, GGML_TYPE_F32, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0}) {
    const Cache k = RandomCache(type, {kDepth, kKeys, 2, kSequences});
    const Cache v = RandomCache(type, {2 * kDepth, kKeys, 2, kSequences});
    for (const bool with_options : {false, true}) {
      SCOPED_TRACE(testing::Message() << ggml_type_name(type) << ", options " << with_options);
      const float max_bias = with_options ? 8 : 0;
      const float cap = with_options ? 2 : 0;
      ggml_tensor* sinks = with_options ? Random({kHeads}) : nullptr;
      const auto fused = [&](int threads) {
        ggml_tensor* node =
            ggml_flash_attn_ext(context(), q_, k.stored, v.stored, mask_, kScale, max_bias, cap);
        ggml_flash_attn_ext_add_sinks(node, sinks);
        return Run({node}, threads);
      };
      EXPECT_LE(RelativeError(fused(1), Composed(k.exact, v.exact, max_bias, cap, sinks)),
                kSinglePrecisionError);
      EXPECT_EQ(fused(3), fused(1));
    }
  }
}

TEST_F(FlashAttentionTest, EachSequenceReadsItsOwnRowsOfASharedCache) {
  const Cache cache = RandomCache(GGML_TYPE_F16, {kDepth, 3 * kKeys, 1});
  std::vector<int32_t> list(kSequences * kKeys);
  for (int32_t key = 0; key < kKeys; ++key) {
    list[key] = key + 7;
    list[kKeys + key] = 3 * key + 1;
  }
  ggml_tensor* rows = Tensor(GGML_TYPE_I32, {kKeys, kSequences}, list.data());
  ggml_tensor* own = ggml_reshape_4d(
      context(),
      ggml_get_rows(context(), cache.exact, ggml_reshape_1d(context(), rows, kKeys * kSequences)),
      kDepth, kKeys, 1, kSequences);
  const Floats fused = Run({ggml_flash_attn_ext_rows(context(), q_, cache.stored, cache.stored,
                                                     mask_, rows, kScale, 0, 0)});
  EXPECT_LE(RelativeError(fused, Composed(own, own, 0, 0, nullptr)), kSinglePrecisionError);
}

TEST_F(FlashAttentionTest, OtherTypesOfCacheStayWithGgml) {
  const Cache cache = RandomCache(GGML_TYPE_Q5_1, {kDepth, kKeys, 2, kSequences});
  const double error = RelativeError(
      Run({ggml_flash_attn_ext(context(), q_, cache.stored, cache.stored, mask_, kScale, 0, 0)}),
      Composed(cache.exact, cache.exact, 0, 0, nullptr));
  EXPECT_LE(error, 0.02);
}

}  // namespace
}  // namespace kiln::llama
