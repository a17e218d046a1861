#include <gmock/gmock.h>

#include <array>
#include <memory>
#include <stdexcept>
#include <thread>
#include <vector>

#include "kiln/core/tensor/element.h"
#include "kiln/kiln.h"
#include "kiln/kiln_c.h"
#include "kiln/ops/frontends/c/boundary.h"
#include "kiln/tests/support/fixtures.h"

namespace kiln {
namespace {

using c::FromView;
using testing::HasSubstr;

MATCHER(Succeeds, "") {
  *result_listener << kiln_last_error();
  return arg == KILN_OK;
}
MATCHER_P2(Fails, code, text, "") {
  *result_listener << kiln_last_error();
  return arg == code && testing::Value(kiln_last_error(), HasSubstr(text));
}

kiln_operand Scalar(double value) { return {.scalar = value}; }

class CInterfaceTest : public TensorsTest {
 protected:
  static kiln_status Product(const kiln_input& a, const TensorView& w, const MutableView& c,
                             const kiln_matmul_options* options = nullptr,
                             const kiln_context* context = nullptr) {
    const kiln_input right = {FromView(w)};
    const kiln_view output = FromView(c);
    return kiln_matmul(context, &a, &right, &output, options, nullptr);
  }

  void ExpectStep(DType input, DType output, const kiln_step& step, const Epilogue& epilogue) {
    const TensorView a = Random(input, {3, 9}), w = Random(input, {9, 5});
    const MutableView expected = Make(output, {3, 5}), actual = Make(output, {3, 5});
    ASSERT_THAT(MatMul(a, w, expected, {.epilogue = epilogue}), IsOk());
    const kiln_matmul_options options = {sizeof options, &step, 1};
    ASSERT_THAT(Product({FromView(a)}, w, actual, &options), Succeeds());
    EXPECT_TRUE(Holds(actual, Elements(expected))) << "op " << step.op;
  }
};

TEST_F(CInterfaceTest, EachStepIsThatOfTheSameName) {
  const TensorView v = Random(DType::kF32, {5});
  const kiln_operand p = {FromView(v)};
  const auto on_floats = [&](int op, const Epilogue& epilogue) {
    ExpectStep(DType::kF32, DType::kF32, {op, {p}}, epilogue);
  };
  const auto activation = [&](int op, const Epilogue& epilogue) {
    ExpectStep(DType::kF32, DType::kF32, {op}, epilogue);
  };
  on_floats(KILN_ADD, Epilogue().Add(v));
  on_floats(KILN_SUBTRACT, Epilogue().Subtract(v));
  on_floats(KILN_SUBTRACT_FROM, Epilogue().SubtractFrom(v));
  on_floats(KILN_MULTIPLY, Epilogue().Multiply(v));
  ExpectStep(DType::kF32, DType::kF32, {KILN_ADD_PRODUCT, {p, Scalar(3)}},
             Epilogue().AddProduct(v, 3));
  on_floats(KILN_MIN, Epilogue().Min(v));
  on_floats(KILN_MAX, Epilogue().Max(v));
  activation(KILN_RELU, Epilogue().Relu());
  on_floats(KILN_LEAKY_RELU, Epilogue().LeakyRelu(v));
  activation(KILN_SIGMOID, Epilogue().Sigmoid());
  activation(KILN_TANH, Epilogue().Tanh());
  activation(KILN_HARD_SWISH, Epilogue().HardSwish());
  activation(KILN_SILU, Epilogue().Silu());
  activation(KILN_GELU, Epilogue().Gelu());
  activation(KILN_GELU_TANH, Epilogue().GeluTanh());
  ExpectStep(DType::kI8, DType::kF32, {KILN_DEQUANTIZE, {Scalar(0.5)}}, Epilogue().Dequantize(0.5));
  // Halves and quarters are where the roundings differ.
  for (const auto& [op, rounding] : {std::pair{KILN_REQUANTIZE_DOUBLE, Rounding::kDouble},
                                     {KILN_REQUANTIZE_SINGLE, Rounding::kSingle},
                                     {KILN_REQUANTIZE_FLOAT, Rounding::kFloat}}) {
    ExpectStep(DType::kI8, DType::kI16, {op, {Scalar(0.5), Scalar(2), Scalar(4), Scalar(-7)}},
               Epilogue().Requantize({rounding, 0.5, 2, 4, -7}));
  }
  ExpectStep(DType::kI8, DType::kI32, {KILN_INTEGER_SCALE, {Scalar(5), Scalar(3), Scalar(2)}},
             Epilogue().IntegerScale(5, 3, 2));
  ExpectStep(DType::kI8, DType::kI32,
             {KILN_FIXED_POINT_SCALE, {Scalar(1 << 30), Scalar(-2), Scalar(9)}},
             Epilogue().FixedPointScale(1 << 30, -2, 9));
}

TEST_F(CInterfaceTest, TakesAlphaBetaAndZeroPoints) {
  const float alpha = 3;
  const MutableView c = Make(DType::kF32, {1, 1}, {10});
  const kiln_matmul_options scaled = {.size = sizeof scaled, .alpha = &alpha, .beta = 2};
  ASSERT_THAT(Product({FromView(Make(DType::kF32, {1, 2}, {1}))}, Make(DType::kF32, {2, 1}, {1}), c,
                      &scaled),
              Succeeds());
  EXPECT_TRUE(Holds(c, {26}));
  const kiln_matmul_options shifted = {
      .size = sizeof shifted, .a_zero_point = Scalar(5), .w_zero_point = Scalar(-1)};
  ASSERT_THAT(Product({FromView(Make(DType::kU8, {1, 2}, {255}))}, Make(DType::kI8, {2, 1}, {127}),
                      c, &shifted),
              Succeeds());
  EXPECT_TRUE(Holds(c, {2 * 250 * 128}));
}

TEST_F(CInterfaceTest, FastMathRoundsAAsItDoesInCpp) {
  const MutableView a = Make(DType::kF32, {4, 64}, {1 + 1.0 / 1024});
  const MutableView w = Make(DType::kBF16, {64, 16}, {1});
  const MutableView expected = Make(DType::kF32, {4, 16});
  const MutableView c = Make(DType::kF32, {4, 16});
  ASSERT_THAT(MatMul(a, w, expected, {.fast_math = true}), IsOk());
  const kiln_matmul_options fast = {.size = sizeof fast, .fast_math = 1};
  ASSERT_THAT(Product({FromView(a)}, w, c, &fast), Succeeds());
  EXPECT_TRUE(Holds(c, Elements(expected)));
}

TEST_F(CInterfaceTest, APlanRunsOnTheHostsPoolAndOutlivesItsOtherHandles) {
  int tasks = 0;
  const kiln_context_options pool = {
      sizeof pool,
      [](void* user, int32_t count, void (*task)(void*, int32_t), void* argument) {
        *static_cast<int*>(user) += count;
        while (count-- > 0) task(argument, count);
      },
      &tasks, 3};
  kiln_context* context = nullptr;
  ASSERT_THAT(kiln_context_create(&pool, &context), Succeeds());
  kiln_context_info info = {sizeof info};
  ASSERT_THAT(kiln_context_get_info(context, &info), Succeeds());
  EXPECT_EQ(info.threads, 3);
  EXPECT_EQ(info.isa_reason, Context().info().isa_reason);
  const kiln_view w = FromView(Make(DType::kF32, {128, 192}, {1}));
  kiln_weights* weights = nullptr;
  ASSERT_THAT(kiln_pack(context, &w, nullptr, &weights), Succeeds());
  const kiln_step step = {KILN_ADD, {{.per_call = 1}}};
  const kiln_matmul_options options = {sizeof options, &step, 1};
  kiln_plan* plan = nullptr;
  ASSERT_THAT(kiln_plan_matmul(context, weights, &options, &plan), Succeeds());
  kiln_weights_destroy(weights);
  kiln_context_destroy(context);

  const kiln_input a = {FromView(Make(DType::kF32, {48, 128}, {1}))};
  const MutableView c = Make(DType::kF32, {48, 192}, {0});
  const kiln_view output = FromView(c);  // Also the operand, so that each run adds to it.
  kiln_call call = {sizeof call, &output, 1};
  std::array<char, 19> text;
  ASSERT_THAT(kiln_plan_describe(plan, &a, &output, &call, text.data(), text.size()), Succeeds());
  EXPECT_STREQ(text.data(), "48x192x128: kernel");
  EXPECT_THAT(kiln_plan_describe(plan, &a, &output, nullptr, text.data(), text.size()),
              Fails(KILN_INVALID_ARGUMENT, "need 1 per-call operand"));
  ASSERT_THAT(kiln_plan_warm_up(plan, &a, &output, &call), Succeeds());
  tasks = 0;
  ASSERT_THAT(kiln_plan_run(plan, &a, &output, &call), Succeeds());
  EXPECT_EQ(tasks, 3);
  EXPECT_TRUE(Holds(c, {128}));

  call.shares = 2;
  ASSERT_THAT(kiln_plan_scratch_bytes(plan, &a, &output, &call, &call.scratch_bytes), Succeeds());
  std::vector<char> scratch(call.scratch_bytes);
  call.scratch = scratch.data();
  for (call.share = 0; call.share < 2; ++call.share)
    ASSERT_THAT(kiln_plan_run(plan, &a, &output, &call), Succeeds());
  EXPECT_EQ(tasks, 3);
  EXPECT_TRUE(Holds(c, {256}));
  call.share = 0;
  --call.scratch_bytes;
  EXPECT_THAT(kiln_plan_run(plan, &a, &output, &call), Fails(KILN_INVALID_ARGUMENT, "scratch"));
  kiln_plan_destroy(plan);
}

TEST_F(CInterfaceTest, ImportsBlocksAndMayLeaveActivationsAsFloats) {
  std::array<uint8_t, 18> block = {0x00, 0x40};  // A scale of 2, in f16.
  std::fill(block.begin() + 2, block.end(), 0xBB);
  const float scale = 2, zero = 7;
  const kiln_pack_options ggml = {sizeof ggml, "q4_0"};
  const kiln_pack_options onnx = {sizeof onnx, "nbits4", KILN_F32, KILN_FLOAT_ZERO_POINTS};
  std::array<kiln_weights*, 2> weights = {};
  EXPECT_THAT(kiln_pack_blocks(nullptr, {block.data(), 17}, 1, 32, &ggml, &weights[0]),
              Fails(KILN_INVALID_ARGUMENT, "18"));
  ASSERT_THAT(kiln_pack_blocks(nullptr, {block.data(), 18}, 1, 32, &ggml, &weights[0]), Succeeds());
  ASSERT_THAT(
      kiln_pack_nbits(nullptr, {&block[2], 16}, {&scale, 4}, {&zero, 4}, 1, 32, &onnx, &weights[1]),
      Succeeds());
  for (const auto& [packed, value] : {std::pair{weights[0], 6.0}, {weights[1], 8.0}}) {
    const kiln_view w = FromView(Make(DType::kF32, {32, 1}));
    ASSERT_THAT(kiln_weights_unpack(packed, &w), Succeeds());
    EXPECT_TRUE(Holds(c::ToView(w), {value}));
    // Quantising a row loses the ones beside its thousands.
    const kiln_input a = {FromView(Make(DType::kF32, {1, 32}, {1000, 1}))},
                     right = {.weights = packed};
    const kiln_view y = FromView(Make(DType::kF32, {1, 1}));
    for (const int quantize : {-1, 0, 1}) {
      const kiln_matmul_options options = {.size = sizeof options,
                                           .quantize_activations = quantize};
      ASSERT_THAT(kiln_matmul(nullptr, &a, &right, &y, &options, nullptr), Succeeds());
      EXPECT_NEAR(At(c::ToView(y), 0, 0), 16 * value * (quantize < 0 ? 1001 : 1000), 1);
    }
    kiln_weights_destroy(packed);
  }
}

TEST_F(CInterfaceTest, EachGroupHasItsOwnRowsAndOperands) {
  const kiln_view w = FromView(Make(DType::kF32, {8, 20}, {1}));
  const kiln_step step = {KILN_ADD, {{.per_call = 1}}};
  const kiln_matmul_options options = {sizeof options, &step, 1};
  kiln_weights* weights = nullptr;
  kiln_plan* plan = nullptr;
  ASSERT_THAT(kiln_pack(nullptr, &w, nullptr, &weights), Succeeds());
  ASSERT_THAT(kiln_plan_matmul(nullptr, weights, &options, &plan), Succeeds());
  std::array<kiln_view, 3> biases = {};
  std::array<kiln_matmul_group, 3> groups = {};
  for (int i = 0; i < 3; ++i) {
    biases[i] = FromView(Make(DType::kF32, {20}, {100.0 * i}));
    groups[i] = {plan,
                 {FromView(Make(DType::kF32, {i, 8}, {1.0 * i}))},
                 FromView(Make(DType::kF32, {i, 20})),
                 &biases[i],
                 1};
  }
  kiln_call call = {sizeof call};
  ASSERT_THAT(kiln_matmul_groups_scratch_bytes(groups.data(), 3, &call, &call.scratch_bytes),
              Succeeds());
  std::vector<char> scratch(call.scratch_bytes);
  call.scratch = scratch.data();
  groups[2].plan = nullptr;
  EXPECT_THAT(kiln_matmul_groups(groups.data(), 3, &call), Fails(KILN_INVALID_ARGUMENT, "group 2"));
  EXPECT_TRUE(Holds(c::ToView(groups[1].output), {77}));
  groups[2].plan = plan;
  ASSERT_THAT(kiln_matmul_groups(groups.data(), 3, &call), Succeeds());
  EXPECT_TRUE(Holds(c::ToView(groups[1].output), {108}));
  EXPECT_TRUE(Holds(c::ToView(groups[2].output), {216}));
  kiln_plan_destroy(plan);
  kiln_weights_destroy(weights);
}

TEST_F(CInterfaceTest, ConvolvesInOneShotAndWithAPlan) {
  const TensorView x = Random(DType::kF32, {2, 4, 9, 8}), w = Random(DType::kF32, {6, 2, 3, 2});
  const MutableView expected = Make(DType::kF32, {2, 6, 4, 8});
  ASSERT_THAT(Conv(Context::Default(), x, w, expected,
                   {ChannelOrder::kFirst, {2, 1}, {1, 2}, {1, 0}, {0, 2}, 2, Epilogue().Relu()}),
              IsOk());

  const kiln_step relu = {KILN_RELU};
  const kiln_conv_options options = {sizeof options, &relu, 1, 1, {2}, {0, 2}, 2, {1}, {0, 2}};
  const kiln_input input = {FromView(x)};
  const kiln_view filter = FromView(w);
  std::array<int64_t, 4> shape = {};
  ASSERT_THAT(kiln_conv_output_shape(&input.view, &filter, &options, shape.data()), Succeeds());
  const MutableView y = Make(DType::kF32, shape);
  const kiln_view output = kiln_tensor(y.data(), KILN_F32, 4, shape.data());
  ASSERT_THAT(kiln_conv(nullptr, &input.view, &filter, &output, &options, nullptr), Succeeds());
  EXPECT_TRUE(Holds(y, Elements(expected)));

  Assign(y, {77});
  kiln_call call = {.size = sizeof call, .shares = 2};
  const kiln_view no_filter = FromView({nullptr, w.layout()});
  ASSERT_THAT(kiln_conv_scratch_bytes(nullptr, &input.view, &no_filter, &output, &options, &call,
                                      &call.scratch_bytes),
              Succeeds());
  std::vector<char> scratch(call.scratch_bytes--);
  call.scratch = scratch.data();
  const auto run = [&] {
    return kiln_conv(nullptr, &input.view, &filter, &output, &options, &call);
  };
  EXPECT_THAT(run(), Fails(KILN_INVALID_ARGUMENT, "scratch has"));
  ++call.scratch_bytes;
  for (const int share : {1, 0}) {
    EXPECT_FALSE(Holds(y, Elements(expected)));
    call.share = share;
    ASSERT_THAT(run(), Succeeds());
  }
  EXPECT_TRUE(Holds(y, Elements(expected)));

  kiln_plan* plan = nullptr;
  ASSERT_THAT(kiln_plan_conv(nullptr, &filter, &options, &plan), Succeeds());
  Assign(y, {77});
  ASSERT_THAT(kiln_plan_run(plan, &input, &output, nullptr), Succeeds());
  EXPECT_TRUE(Holds(y, Elements(expected)));
  kiln_plan_destroy(plan);
}

TEST_F(CInterfaceTest, ASourceSuppliesBlocksAndItsFailuresComeBack) {
  enum class Mood : uint8_t { kWorks, kFails, kThrows } mood = Mood::kWorks;
  const auto read = [](void* user, int64_t line, int64_t depth, const kiln_view* block) -> int32_t {
    if (*static_cast<Mood*>(user) == Mood::kThrows) throw std::runtime_error("thrown");
    for (int64_t i = 0; i < block->extents[0]; ++i) {
      for (int64_t j = 0; j < block->extents[1]; ++j)
        WriteElement(static_cast<std::byte*>(block->data), c::ToDType(block->dtype),
                     i * block->strides[0] + j, (line + i) * ((depth + j) % 2));
    }
    return *static_cast<Mood*>(user) == Mood::kFails ? 42 : 0;
  };
  for (const DType type : {DType::kF32, DType::kU8}) {
    const kiln_source_options options = {sizeof options,         read, &mood,
                                         static_cast<int>(type), 3,    5000};
    kiln_source* source = nullptr;
    ASSERT_THAT(kiln_source_create(&options, &source), Succeeds());
    const MutableView c = Make(SumType(type), {3, 1});
    const auto run = [&](Mood now) {
      mood = now;
      return Product({.source = source}, Make(type, {5000, 1}, {1}), c);
    };
    ASSERT_THAT(run(Mood::kWorks), Succeeds());
    EXPECT_TRUE(Holds(c, {0, 2500, 5000}));
    EXPECT_THAT(run(Mood::kFails), Fails(KILN_CALLBACK_FAILED, "42"));
    EXPECT_THAT(run(Mood::kThrows), Fails(KILN_CALLBACK_FAILED, "thrown"));
    kiln_source_destroy(source);
  }
}

TEST_F(CInterfaceTest, OptionsOfOlderAndNewerReleasesWork) {
  const kiln_input a = {FromView(Make(DType::kF32, {1, 1}, {2}))};
  const MutableView c = Make(DType::kF32, {1, 1});
  const auto run = [&](const kiln_matmul_options& options) {
    return Product(a, Make(DType::kF32, {1, 1}, {3}), c, &options);
  };
  EXPECT_THAT(run({.size = offsetof(kiln_matmul_options, beta), .beta = 1}), Succeeds());
  EXPECT_TRUE(Holds(c, {6}));
  struct {
    kiln_matmul_options known;
    int64_t added;
  } newer = {{sizeof newer}, 0};
  EXPECT_THAT(run(newer.known), Succeeds());
  newer.added = 1;
  EXPECT_THAT(run(newer.known), Fails(KILN_UNSUPPORTED, "newer"));
  EXPECT_THAT(run({}), Fails(KILN_INVALID_ARGUMENT, "size field is 0"));
}

TEST_F(CInterfaceTest, WhatWouldBeIgnoredIsRefused) {
  const TensorView w = Make(DType::kF32, {1, 1});
  const MutableView c = Make(DType::kF32, {1, 1});
  const kiln_input a = {FromView(w)};
  const auto refused = [](const char* text) { return Fails(KILN_INVALID_ARGUMENT, text); };
  const auto run = [&](const kiln_step* steps, size_t count, const kiln_operand& zero_point = {}) {
    const kiln_matmul_options options = {.size = sizeof options,
                                         .epilogue = steps,
                                         .epilogue_count = count,
                                         .w_zero_point = zero_point};
    return Product(a, w, c, &options);
  };
  const kiln_step relu = {KILN_RELU};
  EXPECT_THAT(run(&relu, 0), refused("is not NULL, but epilogue_count is 0"));
  EXPECT_THAT(run(nullptr, 1), refused("is NULL, but epilogue_count is 1"));
  EXPECT_THAT(run(nullptr, 0, {.view = {a.view.data}}),
              refused("w_zero_point has a view of rank 0"));
  const std::pair<kiln_step, const char*> mistakes[] = {
      {{KILN_ADD, {{.view = {a.view.data}}}}, "epilogue[0].operands[0] has a view of rank 0"},
      {{KILN_ADD, {{.view = a.view, .scalar = 2}}}, "more than one"},
      {{KILN_ADD, {{.view = a.view, .per_call = 1}}}, "more than one"},
      {{KILN_ADD, {{.per_call = 1, .scalar = 2}}}, "more than one"},
      {{KILN_ADD, {{.per_call = -1}}}, "negative per_call"},
      {{KILN_ADD, {{.per_call = 1}}}, "need 1 per-call operand, but the call has 0"},
      {{KILN_RELU, {Scalar(6)}}, "operands[0] is set, but the op does not take it"},
      {{KILN_MAX, {Scalar(0), Scalar(6)}}, "operands[1] is set"}};
  for (const auto& [step, message] : mistakes) EXPECT_THAT(run(&step, 1), refused(message));
  EXPECT_TRUE(Holds(c, {77}));
}

TEST_F(CInterfaceTest, MistakesGetAMessageOnTheirOwnThread) {
  const TensorView w = Make(DType::kF32, {1, 1});
  const MutableView c = Make(DType::kF32, {1, 1});
  const kiln_input a = {FromView(w)};
  EXPECT_THAT(Product({}, w, c), Fails(KILN_INVALID_ARGUMENT, "exactly one"));
  for (const int dtype : {-1, 8, 256})
    EXPECT_EQ(Product({kiln_matrix(w.data(), dtype, 1, 1)}, w, c), KILN_INVALID_ARGUMENT);
  const std::array<int64_t, 8> extents = {1, 1, 1, 1, 1, 1, 1, 1};
  EXPECT_EQ(Product({kiln_transposed(kiln_tensor(w.data(), KILN_F32, 8, extents.data()))}, w, c),
            KILN_INVALID_ARGUMENT);
  const kiln_step unknown = {99};
  const kiln_matmul_options options = {sizeof options, &unknown, 1};
  EXPECT_THAT(Product(a, w, c, &options), Fails(KILN_INVALID_ARGUMENT, "op 99"));
  EXPECT_TRUE(Holds(c, {77}));
  const kiln_context_options isa = {.size = sizeof isa, .isa = "z80"};
  kiln_context* context = nullptr;
  EXPECT_THAT(kiln_context_create(&isa, &context), Fails(KILN_INVALID_ARGUMENT, "z80"));
  std::thread([] {
    EXPECT_THAT(kiln_plan_run(nullptr, nullptr, nullptr, nullptr),
                Fails(KILN_INVALID_ARGUMENT, "kiln_plan_run: plan is NULL"));
  }).join();
  EXPECT_THAT(kiln_last_error(), HasSubstr("z80"));
}

}  // namespace
}  // namespace kiln
