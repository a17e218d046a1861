// Inputs on which other GEMM libraries have failed.

#include <sys/mman.h>
#include <unistd.h>

#include <cfenv>
#include <numeric>
#include <thread>

#include "absl/strings/str_format.h"
#include "kiln/bench/check/reference.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/runtime/thread_pool.h"
#include "kiln/tests/support/child_process.h"
#include "kiln/tests/support/fixtures.h"
#include "kiln/tests/support/guarded_buffer.h"
#include "kiln/tests/support/resident_bytes.h"
#include "kiln/tests/support/serial_executor.h"

namespace kiln {
namespace {

using enum DType;

class KnownFaultTest : public IsaTest {
 protected:
  // Runs `body` for one row and for several, in one shot and prepacked.
  void OnEachRoute(absl::FunctionRef<void(int64_t rows)> body, int64_t several = 7) {
    for (const bool prepacked : {false, true}) {
      for (const int64_t rows : {int64_t{1}, several}) {
        SCOPED_TRACE(absl::StrFormat("M = %d, prepacked = %d", rows, prepacked));
        prepacked_ = prepacked;
        body(rows);
      }
    }
  }
  MutableView Product(const TensorView& a, const TensorView& w, const MutableView& c,
                      const MatMulOptions& options = {}) const {
    EXPECT_THAT(Multiply(context_, prepacked_, a, w, c, options), IsOk());
    return c;
  }

  bool prepacked_ = false;
};
KILN_ON_EACH_ISA(KnownFaultTest);

TEST_P(KnownFaultTest, ExtremeOperandsNeitherSaturateNorWrap) {
  const struct {
    DType a_type, w_type;
    double a, w;
    int64_t k;
    double sum;
  } cases[] = {
      {kU8, kI8, 255, 127, 2, 64770},       {kU8, kI8, 255, -128, 256, -8355840},
      {kI8, kU8, -128, 255, 256, -8355840}, {kU8, kU8, 255, 255, 256, 16646400},
      {kI8, kI8, -128, -1, 32, 4096},       {kI8, kI8, -1, -128, 32, 4096},
      {kI8, kI8, -128, -128, 32, 524288},   {kF16, kU4, 4096, 1, 32, 131072},
      {kBF16, kBF16, 1, 1, 1024, 1024},
  };
  OnEachRoute([&](int64_t m) {
    for (const auto& [a_type, w_type, a, w, k, sum] : cases) {
      EXPECT_TRUE(Holds(Product(Make(a_type, {m, k}, {a}), Make(w_type, {k, 17}, {w}),
                                Make(SumType(a_type), {m, 17})),
                        {sum}));
    }
  });
}

TEST_P(KnownFaultTest, RequantisationAddsTheZeroPointInFullWidth) {
  OnEachRoute([&](int64_t m) {
    for (const Rounding rounding : {Rounding::kDouble, Rounding::kSingle, Rounding::kFloat}) {
      const auto result = [&](double bias, int zero_point) {
        return Product(Make(kI8, {m, 8}, {0}), Make(kI8, {8, 17}, {0}), Make(kI8, {m, 17}),
                       {.epilogue = Epilogue()
                                        .Bias(Make(kI32, {17}, {bias}))
                                        .Requantize({rounding, 1.0, 1.0, 1.0, zero_point})});
      };
      EXPECT_TRUE(Holds(result(32767, 1), {127}));
      EXPECT_TRUE(Holds(result(-32768, -1), {-128}));
      EXPECT_TRUE(Holds(result(INT32_MAX, 127), {127}));
      EXPECT_TRUE(Holds(result(INT32_MIN, -128), {-128}));
    }
  });
}

TEST_P(KnownFaultTest, ABlocksSumDoesNotOverflowF16) {
  for (const WeightType type : {WeightType::kQ4_0, WeightType::kNBits4}) {
    const PackedWeights w = ValueOf(PackWeights(context_, Make(kF32, {32, 3}, {1}), {type, kF16}));
    for (const int64_t m : {1, 5}) {
      const MutableView c = Make(kF32, {m, 3});
      ASSERT_THAT(MatMul(context_, Make(kF16, {m, 32}, {4096}), w, c), IsOk());
      EXPECT_THAT(Elements(c), testing::Each(testing::DoubleNear(131072, 0.1)));
    }
  }
}

TEST_P(KnownFaultTest, DepthTailsOfBlocksMatchTheReference) {
  const auto check = [&](const WeightFormat& format, int64_t n, int64_t k) {
    const PackedWeights w = ValueOf(PackWeights(context_, Random(kF32, {k, n}), format));
    for (const int64_t m : {1, 6}) {
      const TensorView a = Random(kF32, {m, k});
      const MutableView expected = Make(kF32, {m, n});
      const MutableView c = Make(kF32, {m, n});
      ReferenceMatMul(a, w, expected);
      ASSERT_THAT(MatMul(context_, a, w, c), IsOk());
      EXPECT_TRUE(Holds(c, Elements(expected))) << format.ToString() << " k=" << k;
    }
  };
  check({WeightType::kQ8_0}, 20, 576);
  check({WeightType::kNBits4, kF32, ZeroPoints::kInteger}, 96, 256);
  check({WeightType::kNBits4, kF32, ZeroPoints::kInteger, 256}, 5, 257);
}

TEST_P(KnownFaultTest, AZeroRowQuantisesToZeros) {
  OnEachRoute([&](int64_t m) {
    const MutableView a = Random(kF32, {m, 40});
    const MutableView bias = Random(kF32, {17});
    Assign(ValueOf(a.Indexed(0, m / 2)), {0});
    const MutableView c = Product(a, Random(kI8, {40, 17}), Make(kF32, {m, 17}),
                                  {.epilogue = Epilogue().Dequantize(0.5).Bias(bias),
                                   .quantization = {.quantize_activations = true}});
    EXPECT_TRUE(Holds(ValueOf(c.Indexed(0, m / 2)), Elements(bias)));
  });
}

TEST_P(KnownFaultTest, ALargeRowDoesNotDisturbTheQuantisationOfAnother) {
  const MatMulOptions dynamic = {.quantization = {.quantize_activations = true}};
  const MutableView row = Random(kF32, {1, 40});
  const MutableView w = Random(kI8, {40, 17});
  const Values alone = Elements(Product(row, w, Make(kF32, {1, 17}), dynamic));
  OnEachRoute([&](int64_t m) {
    const MutableView a = Make(kF32, {m, 40}, {1000, INFINITY, NAN});
    if (m > 1) Assign(ValueOf(a.Indexed(0, 1)), {1000, -700});
    Assign(ValueOf(a.Indexed(0, 0)), Elements(row));
    EXPECT_TRUE(Holds(ValueOf(Product(a, w, Make(kF32, {m, 17}), dynamic).Indexed(0, 0)), alone));
  });
}

TEST_P(KnownFaultTest, StaleNaNsInTheOutputAndTheScratchAreNotRead) {
  OnEachRoute([&](int64_t m) {
    Product(Make(kF32, {9, 300}, {NAN}), Make(kF32, {33, 300}, {NAN}).Transposed(),
            Make(kF16, {9, 33}));
    for (const DType output : {kF32, kF16}) {
      EXPECT_TRUE(Holds(Product(Make(kF32, {m, 5}, {1}), Make(kF32, {17, 5}, {1}).Transposed(),
                                Make(output, {m, 17}, {NAN})),
                        {5}));
    }
  });
}

TEST_P(KnownFaultTest, AnEmptyDepthGivesTheBiasOrZeros) {
  OnEachRoute([&](int64_t m) {
    for (const DType type : {kF32, kU8, kI8}) {
      const MutableView a = Make(type, {m, 0});
      const MutableView w = Make(type, {0, 17});
      const MutableView bias = Random(SumType(type), {17});
      const Quantization zero_points = IsFloat(type) ? Quantization{} : Quantization{3.0, 5.0};
      EXPECT_TRUE(Holds(Product(a, w, Make(SumType(type), {m, 17})), {0}));
      EXPECT_TRUE(Holds(Product(a, w, Make(SumType(type), {m, 17}),
                                {.epilogue = Epilogue().Bias(bias), .quantization = zero_points}),
                        Elements(bias)));
    }
  });
}

TEST_P(KnownFaultTest, FusedActivationsDoNotOverflow) {
  OnEachRoute([&](int64_t m) {
    const auto activate = [&](const Values& x, const Epilogue& epilogue) {
      return Product(Make(kF32, {m, 1}, {1}), Make(kF32, {1, 18}, x), Make(kF32, {m, 18}),
                     {.epilogue = epilogue});
    };
    for (const Epilogue& gelu : {Epilogue().Gelu(), Epilogue().GeluTanh()}) {
      EXPECT_TRUE(Holds(activate({10.6F, 40, 3e38F}, gelu), {10.6F, 40, 3e38F}));
      EXPECT_THAT(Elements(activate({-13.24, -40, -3e38}, gelu)),
                  testing::Each(testing::DoubleNear(0, 1e-6)));
    }
    for (const Epilogue& activation :
         {Epilogue().Relu(), Epilogue().Clamp(0.0, 6.0), Epilogue().LeakyRelu(0.1),
          Epilogue().Sigmoid(), Epilogue().Tanh(), Epilogue().Silu(), Epilogue().Gelu(),
          Epilogue().GeluTanh()}) {
      EXPECT_TRUE(Holds(activate({NAN, -NAN}, activation), {NAN}));
    }
  });
}

TEST_P(KnownFaultTest, DenormalsAreFlushedOnlyOnRequestAndTheCallersFlagsSurvive) {
  const Context flushing({.threads = 1, .isa = GetParam(), .flush_denormals = true});
  OnEachRoute([&](int64_t m) {
    const MutableView a = Make(kF32, {m, 4}, {0x1p100});
    const MutableView w = Make(kF32, {4, 17}, {1e-40F});
    const MutableView c = Make(kF32, {m, 17});
    std::feclearexcept(FE_ALL_EXCEPT);
    std::feraiseexcept(FE_DIVBYZERO);
    const absl::Status status = Multiply(flushing, prepacked_, a, w, c);
    // The planner's own arithmetic may be inexact.
    EXPECT_EQ(std::fetestexcept(FE_ALL_EXCEPT & ~FE_INEXACT), FE_DIVBYZERO);
    EXPECT_THAT(status, IsOk());
    EXPECT_TRUE(Holds(c, {0}));
    const volatile float denormal = 1e-40F;
    EXPECT_GT(denormal * 0x1p100F, 0);
    EXPECT_TRUE(Holds(Product(a, w, c), {0x1p102 * 1e-40F}));
  });
}

// A matrix whose rows are 2^30 + 16 elements apart. Only their own pages are accessible.
class FarRows {
 public:
  FarRows(DType dtype, int64_t rows, int64_t cols) : bytes_(rows * kStride * BytesOf(dtype)) {
    void* data = mmap(nullptr, bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    view_ = {data, Layout::Strided(dtype, {rows, cols}, {kStride, 1})};
    for (int64_t row = 0; row < rows; ++row) {
      EXPECT_EQ(mprotect(view_.data() + (row << 30) * BytesOf(dtype), 4096, PROT_READ | PROT_WRITE),
                0);
    }
  }
  FarRows(const FarRows&) = delete;
  FarRows& operator=(const FarRows&) = delete;
  ~FarRows() { munmap(view_.data(), bytes_); }

  const MutableView& view() const { return view_; }

 private:
  static constexpr int64_t kStride = (int64_t{1} << 30) + 16;
  int64_t bytes_;
  MutableView view_;
};

TEST_P(KnownFaultTest, OffsetsHave64Bits) {
  for (const DType type : {kF32, kU8}) {
    const DType sum = SumType(type);
    // Five rows of bytes pass 2^32 too.
    const FarRows a(type, 5, 5), w(type, 5, 5), c(sum, 5, 5), residual(sum, 5, 5);
    OnEachRoute(
        [&](int64_t m) {
          for (const bool transposed : {false, true}) {
            const auto far = [&](const FarRows& rows, const TensorView& values) {
              const MutableView all = transposed ? rows.view().Transposed() : rows.view();
              return Assign(ValueOf(all.Sliced(0, {0, values.rows()})), Elements(values));
            };
            const MutableView near_a = Random(type, {m, 5});
            const MutableView near_w = Random(type, {5, 5});
            const MutableView near_residual = Random(sum, {m, 5});
            EXPECT_TRUE(Holds(Product(far(a, near_a), far(w, near_w), far(c, Make(sum, {m, 5})),
                                      {.epilogue = Epilogue().Add(far(residual, near_residual))}),
                              Elements(Product(near_a, near_w, Make(sum, {m, 5}),
                                               {.epilogue = Epilogue().Add(near_residual)}))));
          }
        },
        5);
  }
}

TEST_P(KnownFaultTest, EveryIsaPacksNarrowWeightsToTheSameBytes) {
  const MutableView w = Random(kF32, {256, 19});
  const Context portable({.threads = 1, .isa = Isa::kPortable});
  for (const WeightType type : {WeightType::kF16, WeightType::kBF16, WeightType::kQ4_0,
                                WeightType::kQ8_0, WeightType::kQ4_K, WeightType::kQ6_K}) {
    EXPECT_TRUE(ValueOf(PackWeights(context_, w, {type})) ==
                ValueOf(PackWeights(portable, w, {type})));
  }
}

TEST_P(KnownFaultTest, WeightsPackedUnderOneIsaRunUnderEveryOther) {
  for (const DType type : {kF32, kU8, kI8}) {
    const MutableView w = Random(type, {70, 19});
    const PackedWeights own = ValueOf(PackWeights(context_, w));
    for (const Isa isa : RunnableIsas()) {
      const Context other({.threads = 1, .isa = isa});
      const PackedWeights foreign = ValueOf(PackWeights(other, w));
      EXPECT_TRUE(foreign == own && foreign.sums() == own.sums()) << IsaName(isa);
      for (const int64_t m : {1, 3}) {
        const MutableView a = Random(type, {m, 70});
        const MutableView c = Make(SumType(type), {m, 19});
        ASSERT_THAT(ValueOf(PlanMatMul(context_, foreign)).Run(a, c), IsOk());
        EXPECT_TRUE(Holds(c, Elements(Product(a, w, Make(SumType(type), {m, 19})))));
      }
    }
  }
}

TEST_P(KnownFaultTest, RowPaddingIsNotWritten) {
  OnEachRoute(
      [&](int64_t m) {
        for (const auto& [type, output] :
             {std::pair{kF32, kF32}, {kF32, kF16}, {kU8, kI32}, {kU8, kU8}}) {
          const auto part = [](const MutableView& matrix, Range cols) {
            return ValueOf(matrix.Sliced(1, cols));
          };
          const MutableView c = Make(output, {m, 240}, {77});
          EXPECT_TRUE(Holds(Product(part(Make(type, {m, 240}, {1}), {0, 64}),
                                    part(Make(type, {64, 240}, {1}), {0, 239}), part(c, {0, 239})),
                            {64}));
          EXPECT_TRUE(Holds(part(c, {239, 240}), {77}));
        }
      },
      64);
}

// Multiplies ones, at every M, N and K among `sides`, against a guard page at either end.
template <typename T, typename Sum>
void SweepGuardedShapes(Isa isa, absl::Span<const int64_t> sides) {
  constexpr int64_t kBytes = 16 << 10;
  // Room for every kernel, so that general ones stand in for none.
  const Context context({.threads = 1, .isa = isa, .code_budget_bytes = int64_t{1} << 30});
  for (const auto guard : {GuardedBuffer::Guard::kBefore, GuardedBuffer::Guard::kAfter}) {
    const GuardedBuffer ones(kBytes, guard), sums(kBytes, guard), panels(kBytes, guard);
    std::fill_n(reinterpret_cast<T*>(ones.data()), kBytes / sizeof(T), 1);
    const auto place = [&](const GuardedBuffer& buffer, int64_t bytes) {
      return buffer.data() + (guard == GuardedBuffer::Guard::kAfter ? kBytes - bytes : 0);
    };
    const auto matrix = [&](int64_t rows, int64_t cols) {
      return View(reinterpret_cast<const T*>(place(ones, rows * cols * sizeof(T))), rows, cols);
    };
    for (size_t shape = 0; shape < sides.size() * sides.size(); ++shape) {
      const int64_t n = sides[shape / sides.size()];
      const int64_t k = sides[shape % sides.size()];
      const size_t bytes = ValueOf(PackedWeightsBytes(ResolveWeightFormat({}, DTypeOf<T>()), n, k));
      const PackedWeights packed = ValueOf(
          PackWeights(context, matrix(k, n), {}, {.memory = {place(panels, bytes), bytes}}));
      for (const int64_t m : sides) {
        auto* const c = reinterpret_cast<Sum*>(place(sums, m * n * sizeof(Sum)));
        for (const Input& w :
             {Input(matrix(k, n)), Input(matrix(n, k).Transposed()), Input(packed)}) {
          std::memset(c, 0, m * n * sizeof(Sum));
          ASSERT_TRUE(MatMul(context, matrix(m, k), w, View(c, m, n)).ok() &&
                      std::count(c, c + m * n, static_cast<Sum>(k)) == m * n)
              << m << "x" << n << "x" << k;
        }
      }
    }
  }
  EXPECT_EQ(context.cache_stats().failures, 0);
}

TEST_P(KnownFaultTest, NoTailTouchesAGuardPage) {
  SweepGuardedShapes<float, float>(GetParam(), {1, 7, 33});
  SweepGuardedShapes<uint8_t, int32_t>(GetParam(), {1, 7, 33});
}

using KnownFaultNativeTest = KnownFaultTest;
KILN_ON_EACH_ISA(KnownFaultNativeTest);

TEST_P(KnownFaultNativeTest, NoSmallShapeTouchesAGuardPage) {
  std::array<int64_t, 33> sides;
  std::iota(sides.begin(), sides.end(), 1);
  if (EngineOf(context_).Family(ProductKind::kF32).isa == GetParam())
    SweepGuardedShapes<float, float>(GetParam(), sides);
  SweepGuardedShapes<uint8_t, int32_t>(GetParam(), sides);
}

TEST_P(KnownFaultNativeTest, BitsDoNotVaryWithThreads) {
  const Context one({.threads = 1, .isa = GetParam()});
  ThreadPool pool(6);
  const Context six({.executor = &pool, .isa = GetParam()});
  SerialExecutor executor;
  const Context serial({.executor = &executor, .isa = GetParam()});
  OnEachRoute([&](int64_t m) {
    for (const int64_t k : {56, 1100}) {
      const MutableView a = Random(kF32, {m, k});
      const MutableView w = Random(kF32, {k, 444});
      const MutableView on_one = Make(kF32, {m, 444});
      const MutableView on_six = Make(kF32, {m, 444});
      ASSERT_THAT(Multiply(one, prepacked_, a, w, on_one), IsOk());
      ASSERT_THAT(Multiply(six, prepacked_, a, w, on_six), IsOk());
      EXPECT_TRUE(Holds(on_six, Elements(on_one)));
      ASSERT_THAT(Multiply(serial, prepacked_, a, w, Assign(on_six, {77})), IsOk());
      EXPECT_TRUE(Holds(on_six, Elements(on_one)));
    }
    EXPECT_GT(std::exchange(executor.most_tasks, 0), 1);
  });
}

TEST_P(KnownFaultNativeTest, ConcurrentCallersEachGetTheirOwnResult) {
  constexpr int64_t kRows = 100000;
  const MutableView floats = Make(kF32, {3, 3}, {1, 0, 0, 0});
  const MutableView bytes = Make(kU8, {3, 3}, {1, 0, 0, 0});
  std::vector<std::jthread> callers;
  callers.reserve(8);
  for (int caller = 0; caller < 8; ++caller) {
    callers.emplace_back([&, caller] {
      const MutableView& identity = caller % 4 < 2 ? floats : bytes;
      std::mt19937 random(caller);
      std::vector<uint32_t> a(kRows * 3);
      // Normal floats, and any bytes.
      for (uint32_t& word : a) word = 0x40000000 | (random() & 0xFFFFFF);
      const Layout layout = Layout::Strided(identity.dtype(), {kRows, 3}, {});
      for (int call = 0; call < 3; ++call) {
        std::vector<uint32_t> c(a.size());
        EXPECT_THAT(Multiply(context_, caller % 2 == 0, TensorView(a.data(), layout), identity,
                             {c.data(), layout}),
                    IsOk());
        EXPECT_EQ(std::memcmp(a.data(), c.data(), kRows * 3 * BytesOf(layout.dtype)), 0);
      }
    });
  }
}

TEST_P(KnownFaultNativeTest, BothSidesOfAForkGenerateAndRunKernels) {
  const auto multiply_ones = [&](int64_t k) {
    OnEachRoute(
        [&](int64_t m) {
          for (const DType type : {kF32, kU8}) {
            EXPECT_TRUE(Holds(Product(Make(type, {m, k}, {1}), Make(type, {k, 150}, {1}),
                                      Make(SumType(type), {m, 150})),
                              {static_cast<double>(k)}));
          }
        },
        150);
  };
  const auto with_new_kernels = [&](int64_t k) {
    const int64_t before = context_.cache_stats().kernels;
    multiply_ones(k);
    EXPECT_EQ(context_.cache_stats().kernels > before, GetParam() != Isa::kPortable);
  };
  multiply_ones(200);
  EXPECT_TRUE(PassesInChild([&] {
    with_new_kernels(171);
    multiply_ones(200);
  }));
  with_new_kernels(183);
  multiply_ones(200);
}

TEST_P(KnownFaultNativeTest, CodeMemoryLevelsOff) {
  if (GetParam() == Isa::kPortable) GTEST_SKIP() << "the portable ISA generates nothing";
  constexpr int64_t kBudget = 1 << 20;
  const Context context({.threads = 1, .isa = GetParam(), .code_budget_bytes = kBudget});
  const std::vector<float> zeros(4096 * 16);
  std::vector<float> c(4096 * 16);
  const auto sweep = [&](Range sizes) {
    for (int64_t size = sizes.begin; size < sizes.end; ++size) {
      for (const DType type : {kF32, kU8}) {
        for (const auto& [m, k] : {std::pair{size, size % 5 + 1}, {size % 5 + 1, size}}) {
          ASSERT_THAT(
              Multiply(context, size % 2 == 0,
                       TensorView(zeros.data(), Layout::Strided(type, {m, k}, {})),
                       {zeros.data(), Layout::Strided(type, {k, 16}, {})}, View(c.data(), m, 16)),
              IsOk());
        }
      }
    }
  };
  sweep({1, 2049});
  const int64_t code_halfway = context.cache_stats().code_bytes;
  const int64_t resident_halfway = ResidentBytes();
  sweep({2049, 4097});
  EXPECT_LE(context.cache_stats().code_bytes, kBudget + (1 << 20));
  EXPECT_LE(context.cache_stats().code_bytes - code_halfway, 256 << 10);
  EXPECT_LE(ResidentBytes() - resident_halfway, 4 << 20);
  EXPECT_EQ(context.cache_stats().failures, 0);
}

}  // namespace
}  // namespace kiln
