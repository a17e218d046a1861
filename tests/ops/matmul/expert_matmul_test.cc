#include <vector>

#include "kiln/kiln.h"
#include "kiln/tests/support/counted_allocations.h"
#include "kiln/tests/support/fixtures.h"
#include "kiln/tests/support/guarded_buffer.h"

namespace kiln {
namespace {

class ExpertMatMulTest : public IsaTest {
 protected:
  static constexpr int64_t kDepth = 64;

  void PackExperts(WeightType type, int64_t n, int count = 4) {
    experts_.clear();
    for (int i = 0; i < count; ++i) {
      experts_.push_back(&packed_.emplace_back(
          ValueOf(PackWeights(context_, Random(DType::kF32, {kDepth, n}), {type}))));
    }
  }

  // Route by route.
  Values Expected(const TensorView& a, const TensorView& ids, const MatMulOptions& options = {}) {
    const MutableView row = Make(DType::kF32, {1, experts_[0]->n()});
    const int64_t per_token = a.rows() / ids.rows();
    Values all;
    for (int64_t token = 0; token < ids.rows(); ++token) {
      for (int64_t slot = 0; slot < ids.cols(); ++slot) {
        const auto id = static_cast<int>(At(ids, token, slot));
        const int64_t source = token * per_token + slot % per_token;
        Assign(row, {0});
        if (id >= 0) {
          EXPECT_THAT(MatMul(context_, ValueOf(a.Sliced(0, {source, source + 1})), *experts_[id],
                             row, options),
                      IsOk());
        }
        for (const double value : Elements(row)) all.push_back(value);
      }
    }
    return all;
  }

  QuantizedActivations Quantized(const TensorView& a, const WeightFormat& format) {
    const int64_t bytes =
        ValueOf(QuantizedActivations::Bytes(context_, format, a.rows(), a.cols()));
    const QuantizedActivations rows = ValueOf(
        QuantizedActivations::Wrap(context_, format, a.rows(), a.cols(),
                                   absl::MakeSpan(Make(DType::kU8, {bytes}).data(), bytes)));
    EXPECT_THAT(rows.Quantize(context_, a), IsOk());
    return rows;
  }

  std::deque<PackedWeights> packed_;
  std::vector<const PackedWeights*> experts_;
};
KILN_ON_EACH_BACK_END(ExpertMatMulTest);

TEST_P(ExpertMatMulTest, EachRouteHasTheBitsOfItsOwnProductOnAnyShares) {
  for (const WeightType type : {WeightType::kF16, WeightType::kQ4_0}) {
    PackExperts(type, 139);
    for (const auto& [tokens, per_token] : {std::pair{1, 1}, {1, 4}, {5, 1}, {5, 2}}) {
      SCOPED_TRACE(absl::StrCat(WeightTypeName(type), " tokens=", tokens, " R=", per_token));
      const TensorView a =
          ValueOf(Random(DType::kF32, {tokens * per_token, 70}).Sliced(1, {0, kDepth}));
      const TensorView ids = Make(DType::kI32, {4, tokens}, {3, 0, -1, 3, 1, 3, 0}).Transposed();
      const Values expected = Expected(a, ids);
      const Input input = type == WeightType::kF16 ? Input(a) : Quantized(a, {type});
      for (const int shares : {0, 1, 3, 20}) {
        const MutableView c = ValueOf(Make(DType::kF32, {tokens, 4, 150}).Sliced(2, {0, 139}));
        for (int share = 0; share < std::max(shares, 1); ++share)
          ASSERT_THAT(MatMulExperts(context_, input, experts_, ids, c, {}, {share, shares}),
                      IsOk());
        EXPECT_TRUE(Holds(c, expected)) << shares << " shares";
      }
    }
  }
}

TEST_P(ExpertMatMulTest, ActivationsCanStayFloats) {
  PackExperts(WeightType::kQ8_0, 20);
  const TensorView a = Random(DType::kBF16, {3, kDepth});
  const TensorView ids = Make(DType::kI32, {3, 2}, {0, 1, 1, 2});
  const MutableView c = Make(DType::kF32, {3, 2, 20});
  ASSERT_THAT(MatMulExperts(context_, a, experts_, ids, c, {.quantize_activations = false}),
              IsOk());
  EXPECT_TRUE(Holds(c, Expected(a, ids, {.quantization = {.quantize_activations = false}})));
}

TEST_P(ExpertMatMulTest, FastMathIsThatOfAProduct) {
  PackExperts(WeightType::kBF16, 20);
  // One term in each sum, so that only the rounding of A shows, and not the order of the sums.
  Values one_hot(kDepth);
  one_hot[5] = 1.001;
  const MutableView a = Make(DType::kF32, {1, kDepth});
  Assign(a, one_hot);
  const TensorView ids = Make(DType::kI32, {1, 2}, {0, 3});
  const MutableView c = Make(DType::kF32, {1, 2, 20});
  ASSERT_THAT(MatMulExperts(context_, a, experts_, ids, c, {.fast_math = true}), IsOk());
  EXPECT_TRUE(Holds(c, Expected(a, ids, {.fast_math = true})));
}

class NativeExpertMatMulTest : public ExpertMatMulTest {};
KILN_ON_EACH_BACK_END(NativeExpertMatMulTest);

TEST_P(NativeExpertMatMulTest, ExpertsOfSeveralBlocksStayInLentScratchAndThenAllocateNothing) {
  PackExperts(WeightType::kQ4_0, 530, 2);
  const TensorView a = Random(DType::kF32, {290, kDepth});
  const TensorView ids = Make(DType::kI32, {290, 1}, {1, 1, 1, 1, 1, 0, 1, 1, 1, 1});
  const Values expected = Expected(a, ids);
  for (const int shares : {0, 2}) {
    const MutableView c = Make(DType::kF32, {290, 1, 530});
    const int64_t bytes =
        ValueOf(MatMulExpertsScratchBytes(context_, a, experts_, ids, c, {}, shares));
    GuardedBuffer scratch(bytes, GuardedBuffer::Guard::kAfter);
    const auto run = [&](absl::Span<std::byte> lent) {
      absl::Status status;
      for (int share = 0; share < std::max(shares, 1); ++share)
        status.Update(MatMulExperts(context_, a, experts_, ids, c, {}, {share, shares, lent}));
      return status;
    };
    EXPECT_THAT(run(absl::MakeSpan(scratch.data(), 1000)), FailsWith("scratch"));
    EXPECT_TRUE(Holds(c, {77}));
    ASSERT_THAT(run(absl::MakeSpan(scratch.data(), bytes)), IsOk());
    EXPECT_TRUE(Holds(c, expected));

    ASSERT_THAT(run({}), IsOk());
    const int64_t before = bytes_allocated_by_this_thread;
    const absl::Status warm = run({});
    EXPECT_EQ(bytes_allocated_by_this_thread, before);
    EXPECT_THAT(warm, IsOk());
  }
}

TEST_P(ExpertMatMulTest, MistakesAreRefusedWithNothingWritten) {
  PackExperts(WeightType::kQ4_0, 16);
  const MutableView a = Random(DType::kF32, {2, kDepth});
  const TensorView ids = Make(DType::kI32, {2, 2}, {0, 1, 2, 3});
  const MutableView c = Make(DType::kF32, {2, 2, 16});
  const auto run = [&](const Input& input, const TensorView& chosen, const MutableView& output) {
    return MatMulExperts(context_, input, experts_, chosen, output);
  };
  EXPECT_THAT(run(a, Make(DType::kI32, {2, 2}, {0, 1, 4, 0}), c), FailsWith("ids[1, 0] is 4"));
  EXPECT_THAT(run(a, Make(DType::kI32, {2, 2}, {-2}), c), FailsWith("ids[0, 0] is -2"));
  EXPECT_THAT(run(a, Make(DType::kF32, {2, 2}), c), FailsWith("must be i32"));
  EXPECT_THAT(run(Random(DType::kF32, {3, kDepth}), ids, c), FailsWith("each of the 2 tokens"));
  EXPECT_THAT(run(Random(DType::kF32, {kDepth, 2}).Transposed(), ids, c), FailsWith("contiguous"));
  EXPECT_THAT(run(a, ids, Make(DType::kF32, {4, 16})), FailsWith("must be [2, 2, 16]"));
  EXPECT_THAT(run(a, ids, {a.data(), c.layout()}), FailsWith("shares elements"));
  EXPECT_THAT(run(a, ids, {nullptr, c.layout()}), FailsWith("null"));
  EXPECT_THAT(MatMulExperts(context_, Quantized(a, {WeightType::kQ4_0}), experts_, ids, c, {false}),
              FailsWith("quantised for other"));
  EXPECT_THAT(MatMulExperts(context_, a, {}, ids, c), FailsWith("no expert 0"));
  const PackedWeights other = ValueOf(PackWeights(context_, Random(DType::kF32, {kDepth, 16})));
  experts_[3] = &other;
  EXPECT_THAT(run(a, ids, c), FailsWith("expert 3 is not q4_0"));
  EXPECT_TRUE(Holds(c, {77}));
  EXPECT_THAT(
      run(Make(DType::kF32, {0, kDepth}), Make(DType::kI32, {0, 2}), Make(DType::kF32, {0, 2, 16})),
      IsOk());
}

}  // namespace
}  // namespace kiln
