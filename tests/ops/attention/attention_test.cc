#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>
#include <vector>

#include "kiln/bench/check/attention_reference.h"
#include "kiln/bench/check/seeded_problem.h"
#include "kiln/kiln.h"
#include "kiln/tests/support/counted_allocations.h"
#include "kiln/tests/support/fixtures.h"
#include "kiln/tests/support/guarded_buffer.h"

namespace kiln {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

// Each tensor touches a guard page, at one end or the other.
void RunGuardedAttention(const Context& context, int count, int64_t max_work) {
  std::deque<GuardedBuffer> memory;
  int problem = 0;
  SeededValues random(/*seed=*/max_work, [&](int64_t bytes) {
    using enum GuardedBuffer::Guard;
    return memory.emplace_back(bytes, problem % 3 == 0 ? kBefore : kAfter).data();
  });
  for (; problem < count; ++problem) {
    const SeededProblem seeded = {ProductKind::kF32, max_work};
    ASSERT_THAT(seeded.RunAttention(random, context).status, IsOk()) << "problem " << problem;
    memory.clear();
  }
  EXPECT_EQ(context.cache_stats().failures, 0);
}

class AttentionTest : public IsaTest {
 protected:
  MutableView Attend(const AttentionInputs& inputs, const AttentionOptions& options = {}) {
    const MutableView output =
        Make(DType::kF32, {inputs.q.extent(0), inputs.q.rows(), inputs.v.cols()});
    EXPECT_THAT(Attention(context_, inputs, output, options), IsOk());
    return output;
  }
  static MutableView Tokens(const MutableView& view, Range range) {
    return ValueOf(view.Sliced(1, range));
  }
};
using AttentionNativeTest = AttentionTest;
KILN_ON_EACH_BACK_END(AttentionTest);
KILN_ON_EACH_BACK_END(AttentionNativeTest);

TEST_P(AttentionTest, MatchesTheReferenceAndStaysInBounds) {
  RunGuardedAttention(context_, 60, 100000);
}

TEST_P(AttentionTest, GeneralKernelsGiveTheSameBitsPastTheBudget) {
  RunGuardedAttention(Context({.threads = 1, .isa = GetParam(), .code_budget_bytes = 0}), 25,
                      80000);
}

TEST_P(AttentionNativeTest, ManySmallProblemsMatchTheReference) {
  RunGuardedAttention(context_, 400, 300000);
}

TEST_P(AttentionNativeTest, ProblemsOfSeveralBlocksMatchTheReference) {
  RunGuardedAttention(Context({.threads = 3, .isa = GetParam()}), 80, 12000000);
}

TEST_P(AttentionTest, DecodingGivesTheBitsOfOnePrefill) {
  const MutableView q = Random(DType::kF32, {4, 70, 24});
  const MutableView k = Random(DType::kF16, {2, 70, 24});
  const MutableView v = Random(DType::kF16, {2, 70, 16});
  const MutableView all = Attend({q, k, v}, {.causal = true});
  for (const Range step : {Range{0, 1}, {1, 9}, {63, 64}, {64, 65}, {40, 70}}) {
    const Range seen = {0, step.end};
    EXPECT_TRUE(Holds(Attend({Tokens(q, step), Tokens(k, seen), Tokens(v, seen)}, {.causal = true}),
                      Elements(Tokens(all, step))));
  }
}

TEST_P(AttentionTest, MaskedKeysChangeNoBitWhereverTheyLieAndWhateverTheyHold) {
  constexpr int64_t kKeys = 330;
  const MutableView q = Random(DType::kF32, {1, 2, 8});
  const MutableView k = Make(DType::kF32, {1, kKeys, 8}, {NAN});
  const MutableView v = Make(DType::kF32, {1, kKeys, 16}, {kMinusInfinity, NAN});
  const MutableView own_k = Random(DType::kF32, {1, 50, 8});
  const MutableView own_v = Random(DType::kF32, {1, 50, 16});
  // The first query sees 50 scattered keys, and the second all the spoilt ones too.
  Values mask(2 * kKeys, 0);
  std::fill_n(mask.begin(), kKeys, std::numeric_limits<float>::lowest());
  for (int64_t i = 0, key = 67; i < 50; ++i, key += Between(1, 5)) {
    mask[key] = 0;
    Assign(Tokens(k, {key, key + 1}), Elements(Tokens(own_k, {i, i + 1})));
    Assign(Tokens(v, {key, key + 1}), Elements(Tokens(own_v, {i, i + 1})));
  }
  const MutableView output = Attend({q, k, v, Make(DType::kF32, {2, kKeys}, mask)});
  EXPECT_TRUE(Holds(Tokens(output, {0, 1}), Elements(Attend({Tokens(q, {0, 1}), own_k, own_v}))));
  EXPECT_TRUE(Holds(Tokens(output, {1, 2}), {NAN}));
}

TEST_P(AttentionTest, KeyRowsGiveTheBitsOfAGatheredCache) {
  // A stretch of consecutive rows with gaps, scattered rows, and a stretch that ends with the
  // cache.
  Values rows, present;
  for (int i = 0; i < 128; ++i) rows.push_back(i % 50 == 49 ? -1 : i + 3);
  for (int i = 0; i < 64; ++i) rows.push_back(i % 9 == 0 ? -7 : Between(0, 199));
  for (int i = 0; i < 64; ++i) rows.push_back(i < 20 ? 180 + i : -1);
  std::ranges::copy_if(rows, std::back_inserter(present), [](double row) { return row >= 0; });
  const auto gathered = [&](const MutableView& cache) {
    const MutableView some = Make(cache.dtype(), {2, std::ssize(present), 16});
    for (int64_t i = 0; i < std::ssize(present); ++i) {
      const auto row = static_cast<int64_t>(present[i]);
      Assign(Tokens(some, {i, i + 1}), Elements(Tokens(cache, {row, row + 1})));
    }
    return some;
  };
  const TensorView key_rows = Make(DType::kI32, {std::ssize(rows)}, rows);
  const MutableView k = Random(DType::kF16, {2, 200, 16});
  const MutableView transposed = Random(DType::kF32, {2, 16, 200}).Transposed();
  for (const MutableView& v : {Random(DType::kF16, {2, 200, 16}), transposed}) {
    for (const int64_t queries : {1, 20}) {
      const TensorView q = Random(DType::kF32, {4, queries, 16});
      EXPECT_TRUE(
          Holds(Attend({q, k, v, {}, key_rows}), Elements(Attend({q, gathered(k), gathered(v)}))));
    }
  }
  EXPECT_THAT(Attention(context_, {k, k, k, {}, Make(DType::kI32, {2}, {0, 200})},
                        Make(DType::kF32, {2, 200, 16}))
                  .message(),
              testing::HasSubstr("key_rows holds 200, but K and V have 200 rows"));
}

TEST_P(AttentionTest, AQueryWithNoKeysGivesZeros) {
  const MutableView q = Random(DType::kF32, {1, 5, 8});
  const MutableView two = Make(DType::kF32, {1, 2, 8}, {3});
  EXPECT_TRUE(Holds(Attend({q, two, two, Make(DType::kU8, {2}, {0})}), {0}));
  EXPECT_TRUE(Holds(Attend({q, Tokens(two, {0, 0}), Tokens(two, {0, 0})}), {0}));
  const MutableView causal = Attend({q, two, two}, {.causal = true});
  EXPECT_TRUE(Holds(Tokens(causal, {0, 3}), {0}));
  EXPECT_TRUE(Holds(Tokens(causal, {3, 5}), {3}));
}

// One head in double precision, with everything that the options can add.
Values ExactAttention(const AttentionInputs& in, const AttentionOptions& options) {
  const Values q = Elements(in.q), k = Elements(in.k), v = Elements(in.v);
  const int64_t queries = in.q.rows(), keys = in.k.rows(), depth = in.q.cols(), cols = in.v.cols();
  Values output(queries * cols);
  for (int64_t i = 0; i < queries; ++i) {
    Values scores(keys, kMinusInfinity);
    for (int64_t j = 0; j < keys; ++j) {
      const int64_t distance = i + keys - queries - j;
      if ((options.causal && distance < 0) || (options.window > 0 && distance >= options.window))
        continue;
      double score = 0;
      for (int64_t d = 0; d < depth; ++d) score += q[i * depth + d] * k[j * depth + d];
      score *= options.scale.value_or(1 / std::sqrt(depth));
      if (options.soft_cap > 0) score = options.soft_cap * std::tanh(score / options.soft_cap);
      if (options.alibi_slopes.rank() != 0) score -= Elements(options.alibi_slopes)[0] * distance;
      scores[j] = score;
    }
    const double most = *std::ranges::max_element(scores);
    double total = options.sinks.rank() != 0 ? std::exp(Elements(options.sinks)[0] - most) : 0;
    for (const double score : scores) total += std::exp(score - most);
    for (int64_t j = 0; j < keys; ++j) {
      for (int64_t c = 0; c < cols; ++c)
        output[i * cols + c] += std::exp(scores[j] - most) / total * v[j * cols + c];
    }
  }
  return output;
}

TEST_P(AttentionNativeTest, TheErrorIsThatOfSinglePrecision) {
  const TensorView slope = Make(DType::kF32, {1}, {1.0 / 256});
  const TensorView sink = Make(DType::kF32, {1}, {2});
  struct Case {
    int64_t keys;
    AttentionOptions options;
    double tolerance;  // Of the largest output.
  };
  for (const Case& one : {Case{100, {}, 5e-7},
                          {60000, {.causal = true}, 2e-5},
                          {2000, {.scale = 30}, 3e-5},  // Scores of hundreds, each good to 2^-24.
                          {2000,
                           {.scale = 3,
                            .causal = true,
                            .window = 700,
                            .soft_cap = 8,
                            .alibi_slopes = slope,
                            .sinks = sink},
                           3e-6}}) {
    const AttentionInputs inputs = {Random(DType::kF32, {1, 3, 32}),
                                    Random(DType::kF16, {1, one.keys, 32}),
                                    Random(DType::kF16, {1, one.keys, 4})};
    const Values actual = Elements(Attend(inputs, one.options));
    const Values exact = ExactAttention(inputs, one.options);
    double largest = 0;
    for (const double value : exact) largest = std::max(largest, std::abs(value));
    for (size_t i = 0; i < exact.size(); ++i)
      EXPECT_NEAR(actual[i], exact[i], one.tolerance * largest) << one.keys << " keys";
  }
}

// So many keys that some of their scores are computed twice.
TEST_P(AttentionNativeTest, ScratchStopsGrowingAndTheBitsStayThoseOfEachQueryAlone) {
  constexpr int64_t kKeys = 50000;
  const MutableView q = Random(DType::kF32, {1, 96, 2});
  const MutableView cache = Random(DType::kF16, {1, kKeys, 2});
  const MutableView last = Make(DType::kF32, {1, 1, 2});
  ReferenceAttention({Tokens(q, {95, 96}), cache, cache}, last);
  const MutableView all = Make(DType::kF32, {1, 96, 2});
  ASSERT_THAT(Attention(context_, {q, cache, cache}, all, {.causal = true}, {0, 1}), IsOk());
  EXPECT_TRUE(Holds(Tokens(all, {95, 96}), Elements(last)));

  const MutableView huge(nullptr, Layout::Strided(DType::kF16, {8, 1 << 20, 128}, {}));
  EXPECT_LT(ValueOf(AttentionScratchBytes(context_, {huge, huge, huge}, huge, {}, 1)), 18 << 20);
}

TEST_P(AttentionTest, DecodingUsesEveryShareEvenWithOneKeyValueHead) {
  for (const int64_t heads : {1, 8}) {
    const AttentionInputs inputs = {Random(DType::kF32, {heads, 1, 64}),
                                    Make(DType::kF16, {1, 1200, 64}, {0.5}),
                                    Make(DType::kF16, {1, 1200, 64}, {2})};
    for (int share = 0; share < 4; ++share) {
      const MutableView output = Make(DType::kF32, {heads, 1, 64}, {0});
      ASSERT_THAT(Attention(context_, inputs, output, {}, {share, 4}), IsOk());
      EXPECT_EQ(std::ranges::count(Elements(output), 2), heads * 64 / 4);
    }
  }
}

TEST_P(AttentionTest, APlanKeepsItsOptionsAndRunsInTheCallersScratch) {
  const AttentionInputs inputs = {Random(DType::kBF16, {4, 30, 40}),
                                  Random(DType::kF16, {2, 90, 40}),
                                  Random(DType::kF32, {2, 90, 20}), Random(DType::kF16, {30, 90})};
  const MutableView sinks = Random(DType::kF16, {4});
  const AttentionOptions options = {.causal = true, .sinks = sinks};
  const Values expected = Elements(Attend(inputs, options));
  const AttentionPlan plan = ValueOf(PlanAttention(context_, options));
  Assign(sinks, {NAN});

  const MutableView output = Make(DType::kF32, {4, 30, 20});
  const int64_t bytes = ValueOf(plan.ScratchBytes(inputs, output));
  GuardedBuffer scratch(bytes, GuardedBuffer::Guard::kAfter);
  std::memset(scratch.data(), 0xFF, bytes);
  const absl::Span<std::byte> lent(scratch.data(), bytes);
  EXPECT_THAT(plan.Run(inputs, output, {.scratch = lent.subspan(1)}), FailsWith("scratch"));
  ASSERT_THAT(plan.Run(inputs, output, {.scratch = lent}), IsOk());
  EXPECT_TRUE(Holds(output, expected));
  EXPECT_THAT(ValueOf(plan.Describe(inputs, output)).summary, testing::HasSubstr("4 heads over 2"));
}

TEST_P(AttentionNativeTest, AWarmCallAllocatesAndCompilesNothingWhateverItsMask) {
  const Context context({.threads = 1, .isa = GetParam()});
  const AttentionPlan plan = ValueOf(PlanAttention(context));
  const MutableView cache = Random(DType::kF16, {2, 200, 48});
  Assign(Tokens(cache, {150, 151}), {NAN});
  const MutableView mask = Make(DType::kU8, {37, 200}, {0});
  const AttentionInputs inputs = {Random(DType::kF32, {6, 37, 48}), cache, cache, mask};
  const MutableView output = Make(DType::kF32, {6, 37, 48});
  ASSERT_THAT(plan.WarmUp(inputs, output), IsOk());
  EXPECT_TRUE(Holds(output, {77}));
  Assign(mask, {1, 0, 0, 1, 1, 0, 1});
  const int64_t kernels = context.cache_stats().kernels;
  const int64_t allocated = bytes_allocated_by_this_thread;
  const absl::Status status = plan.Run(inputs, output);
  EXPECT_EQ(bytes_allocated_by_this_thread - allocated, 0);
  EXPECT_THAT(status, IsOk());
  EXPECT_EQ(context.cache_stats().kernels, kernels);
}

TEST_P(AttentionTest, MistakesAreRefusedWithTheirFigures) {
  const MutableView q = Make(DType::kF32, {2, 6, 3, 8});
  const MutableView k = Make(DType::kF32, {2, 3, 5, 8});
  const MutableView out = Make(DType::kF32, {2, 6, 3, 8});
  const auto run = [&](const AttentionInputs& inputs, const AttentionOptions& options = {}) {
    return Attention(context_, inputs, out, options);
  };
  const auto floats = [&](Extents extents) { return Make(DType::kF32, extents); };
  EXPECT_THAT(run({q, floats({2, 3, 5, 7}), k}), FailsWith("has a depth of 8, but K"));
  EXPECT_THAT(run({q, k, floats({2, 3, 4, 8})}), FailsWith("has 3 heads of 5 keys"));
  EXPECT_THAT(run({q, floats({4, 5, 8}), floats({4, 5, 8})}), FailsWith("no multiple of the 4"));
  EXPECT_THAT(run({q, k, floats({2, 3, 5, 9})}), FailsWith("[..., 6, 3, 9]"));
  EXPECT_THAT(run({q, floats({3, 3, 5, 8}), k}), FailsWith("the batch axes of K"));
  EXPECT_THAT(run({q, k, k, floats({3, 4})}), FailsWith("[..., 6, 3, 5]"));
  EXPECT_THAT(run({q, k, k, Make(DType::kI32, {5})}), FailsWith("floats or 8-bit integers"));
  EXPECT_THAT(run({floats({8}), k, k}), FailsWith("[..., heads, tokens, depth]"));
  EXPECT_THAT(run({q, Make(DType::kU8, {2, 3, 5, 8}), k}), FailsWith("must be f32, f16 or bf16"));
  EXPECT_THAT(run({q, k, k}, {.k_type = WeightType::kQ8_0}), FailsWith("blocks of 34"));
  EXPECT_THAT(run({q, k, k}, {.v_type = WeightType::kQ4_K}), FailsWith("not blocks of q4_k"));
  EXPECT_THAT(run({q, k, k}, {.sinks = floats({3})}), FailsWith("3 values, but Q has 6 heads"));
  EXPECT_THAT(run({q, k, k}, {.alibi_slopes = Make(DType::kF32, {6}, {NAN})}), FailsWith("finite"));
  EXPECT_THAT(run({q, k, k}, {.scale = NAN}), FailsWith("scale is nan"));
  EXPECT_THAT(run({q, k, k}, {.window = -1}), FailsWith("window is -1"));
  EXPECT_THAT(run({q, k, k}, {.soft_cap = -2}), FailsWith("soft_cap is -2"));
  EXPECT_THAT(run({out, k, k}), FailsWith("shares elements with Q"));
  EXPECT_THAT(run({q, k, TensorView(nullptr, k.layout())}), FailsWith("V is null"));
  EXPECT_TRUE(Holds(out, {77}));
}

}  // namespace
}  // namespace kiln
