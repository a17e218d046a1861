#include <algorithm>
#include <numeric>

#include "kiln/tests/support/fixtures.h"

namespace kiln {
namespace {

using enum DType;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

struct Convolution {
  std::vector<int64_t> image;   // [N, spatial..., C]
  std::vector<int64_t> filter;  // [O, spatial..., C / groups]
  ConvOptions options;

  int spatial() const { return static_cast<int>(image.size()) - 2; }
  std::vector<int64_t> Output() const {
    std::vector<int64_t> extents = image;
    extents.back() = filter[0];
    for (int i = 0; i < spatial(); ++i) {
      const int64_t padded = image[i + 1] + options.pad_before[i] + options.pad_after[i];
      extents[i + 1] =
          (padded - (filter[i + 1] - 1) * options.dilations[i] - 1) / options.strides[i] + 1;
    }
    return extents;
  }

  // The values of one group's im2col matrix: a row for each output position, and a column for each
  // (tap, channel).
  Values Im2Col(const Values& pixels, int64_t group, double padding) const {
    const std::vector<int64_t> output = Output();
    const int64_t channels = filter.back();
    int64_t rows = image[0], taps = 1;
    for (int i = 1; i <= spatial(); ++i) rows *= output[i], taps *= filter[i];
    Values matrix;
    for (int64_t cell = 0; cell < rows * taps; ++cell) {
      int64_t position = cell / taps, tap = cell % taps;
      int64_t offset = group * channels, stride = image.back();
      bool inside = true;
      for (int i = spatial(); i >= 1; --i) {
        const int64_t x = position % output[i] * options.strides[i - 1] +
                          tap % filter[i] * options.dilations[i - 1] - options.pad_before[i - 1];
        inside &= x >= 0 && x < image[i];
        offset += x * stride;
        stride *= image[i];
        position /= output[i];
        tap /= filter[i];
      }
      for (int64_t channel = 0; channel < channels; ++channel)
        matrix.push_back(inside ? pixels[position * stride + offset + channel] : padding);
    }
    return matrix;
  }
};

std::string SummaryOf(const ConvPlan& plan, const TensorView& image, const MutableView& output) {
  return ValueOf(plan.Describe(image, output)).summary;
}

class ConvTest : public IsaTest {
 protected:
  // A tensor in `order`, and the same elements seen channels-last.
  std::pair<MutableView, MutableView> InOrder(ChannelOrder order, DType type,
                                              std::vector<int64_t> extents) {
    std::vector<int> axes(extents.size());
    std::iota(axes.begin(), axes.end(), 0);
    if (order == ChannelOrder::kFirst) {
      std::rotate(extents.begin() + 1, extents.end() - 1, extents.end());
      std::rotate(axes.begin() + 1, axes.begin() + 2, axes.end());
    }
    const MutableView tensor = Random(type, extents);
    return {tensor, ValueOf(tensor.Permuted(axes))};
  }

  void ExpectEqualToMatMul(const Convolution& conv, ChannelOrder order, DType type, DType w_type,
                           std::string* summary = nullptr) {
    const DType sum = SumType(type);
    const auto [image, pixels] = InOrder(order, type, conv.image);
    const auto [filter, taps] = InOrder(order, w_type, conv.filter);
    const int64_t channels = conv.filter[0];
    const MutableView bias = Random(sum, {channels});
    const MutableView w_zero = Random(w_type, {channels});
    const double zero = IsFloat(type) ? 0 : static_cast<double>(Between(MinOf(type), MaxOf(type)));
    ConvOptions options = conv.options;
    options.order = order;
    options.epilogue.Bias(bias);
    if (!IsFloat(type)) options.quantization = {zero, w_zero};
    SCOPED_TRACE(image.layout().ToString() + " * " + filter.layout().ToString());

    const Values weights = Elements(taps);
    const int64_t depth = std::ssize(weights) / channels;
    const int64_t width = channels / options.groups;
    const MutableView w = Make(w_type, {channels, depth}, weights).Transposed();
    const MutableView expected = Make(sum, conv.Output());
    const int64_t rows = *expected.layout().ElementCount() / channels;
    const MutableView c(expected.data(), Layout::Strided(sum, {rows, channels}, {}));
    for (int64_t group = 0; group < options.groups; ++group) {
      const auto part = [&](const MutableView& x) {
        return ValueOf(x.Sliced(x.rank() - 1, {group * width, (group + 1) * width}));
      };
      MatMulOptions product = {.epilogue = Epilogue().Bias(part(bias))};
      if (!IsFloat(type)) product.quantization = {zero, part(w_zero)};
      ASSERT_THAT(
          MatMul(context_, Make(type, {rows, depth}, conv.Im2Col(Elements(pixels), group, zero)),
                 part(w), part(c), product),
          IsOk());
    }
    for (const bool planned : {false, true}) {
      const auto [output, results] = InOrder(order, sum, conv.Output());
      EXPECT_EQ(ValueOf(ConvOutputShape(image.layout(), filter.layout(), options)),
                output.layout().shape());
      ASSERT_THAT(planned ? ValueOf(PlanConv(context_, filter, options)).Run(image, output)
                          : Conv(context_, image, filter, output, options),
                  IsOk());
      EXPECT_TRUE(Holds(results, Elements(expected))) << "planned = " << planned;
      if (planned && summary != nullptr)
        *summary = SummaryOf(ValueOf(PlanConv(context_, filter, options)), image, output);
    }
  }
};
KILN_ON_EACH_ISA(ConvTest);

TEST_P(ConvTest, HasTheBitsOfMatMulOnTheIm2ColMatrix) {
  const Convolution convolutions[] = {
      {{2, 17, 5}, {7, 4, 5}, {.strides = {2}, .dilations = {3}, .pad_before = {5}}},
      {{1, 6, 7, 35}, {18, 3, 3, 35}, {.pad_before = {1, 1}, .pad_after = {1, 1}}},
      {{1, 9, 9, 3}, {5, 7, 7, 3}, {.strides = {2, 2}, .pad_before = {3, 3}, .pad_after = {2, 0}}},
      {{2, 4, 5, 9}, {20, 1, 1, 9}},
      {{2, 4, 5, 8}, {6, 1, 1, 4}, {.groups = 2}},
      {{1, 4, 5, 9}, {3, 1, 1, 9}, {.strides = {2, 3}, .pad_after = {1, 0}}},
      {{3, 3, 3, 4}, {2, 3, 3, 4}},
      // Some windows lie wholly in the padding.
      {{1, 2, 1, 4}, {3, 2, 2, 4}, {.pad_before = {4, 0}, .pad_after = {0, 5}}},
      {{2, 5, 6, 6}, {9, 2, 3, 2}, {.dilations = {2, 1}, .pad_before = {0, 2}, .groups = 3}},
      {{2, 5, 6, 19}, {19, 3, 3, 1}, {.pad_before = {1, 1}, .pad_after = {1, 1}, .groups = 19}},
      {{1, 305, 3}, {3, 300, 1}, {.pad_before = {2}, .groups = 3}},
      {{1, 5, 5, 3}, {6, 3, 3, 1}, {.strides = {2, 1}, .groups = 3}},
      {{2, 4, 5, 3, 4},
       {6, 2, 3, 2, 2},
       {ChannelOrder::kLast, {1, 2, 1}, {2, 1, 1}, {1, 0, 1}, {0, 2, 1}, 2}},
  };
  for (const Convolution& conv : convolutions) {
    for (const ChannelOrder order : {ChannelOrder::kLast, ChannelOrder::kFirst}) {
      for (const auto& [type, w_type] :
           {std::pair{kF32, kF32}, {kF16, kBF16}, {kU8, kI8}, {kI8, kU8}})
        ExpectEqualToMatMul(conv, order, type, w_type);
    }
  }
}

// These are copied in several bands, or in one that spans images, or are too wide to be copied.
TEST_P(ConvTest, DepthwiseImagesOfAnySizeMayHaveTheirChannelsApart) {
  const Convolution convolutions[] = {
      {{1, 40, 37, 2}, {2, 2, 2, 1}, {.pad_before = {1, 1}, .groups = 2}},
      {{1, 47, 45, 3}, {3, 2, 1, 1}, {.strides = {3, 4}, .pad_before = {5, 7}, .groups = 3}},
      {{3, 2, 3, 2, 18}, {36, 2, 2, 1, 1}, {.pad_after = {1, 3, 2}, .groups = 18}},
      {{1, 8300, 2}, {2, 2, 1}, {.dilations = {8200}, .groups = 2}},
  };
  for (const Convolution& conv : convolutions)
    ExpectEqualToMatMul(conv, ChannelOrder::kFirst, kF32, kF32);
}

TEST_P(ConvTest, DenseImagesAreStagedInAnyNumberOfBandsAndPanels) {
  const Convolution convolutions[] = {
      // Two panels, the last part empty, and more than one block of depth.
      {{2, 4, 5, 125}, {3, 3, 3, 125}, {.pad_before = {1, 1}, .pad_after = {1, 1}}},
      {{2, 3, 4, 140}, {4, 2, 2, 70}, {.pad_before = {1, 0}, .groups = 2}},
      // Several bands, each with more than one block of depth.
      {{1, 36, 40, 130}, {17, 3, 3, 130}, {.strides = {5, 7}, .pad_before = {1, 1}}},
      // A chunk of rows reads more pixels than one band holds.
      {{1, 50, 41, 17}, {2, 2, 2, 17}, {.strides = {3, 4}, .pad_before = {5, 7}}},
      {{2, 3, 2, 3, 99}, {6, 2, 2, 1, 33}, {.pad_after = {1, 3, 2}, .groups = 3}},
  };
  for (const Convolution& conv : convolutions) {
    for (const auto& [order, type] : {std::pair{ChannelOrder::kFirst, kF32},
                                      {ChannelOrder::kFirst, kF16},
                                      {ChannelOrder::kLast, kBF16}}) {
      std::string summary;
      ExpectEqualToMatMul(conv, order, type, kF32, &summary);
      EXPECT_THAT(summary, HasSubstr("a band of pixels"));
    }
  }
}

TEST_P(ConvTest, DilatedTapsEnterAndLeaveTheImageAtAnyPosition) {
  for (const int64_t size : {1, 4, 13}) {
    for (const int64_t stride : {1, 2, 5}) {
      for (const int64_t dilation : {3, 6}) {
        const ConvOptions options = {
            ChannelOrder::kLast, {1, stride}, {2, dilation}, {3, 3 * dilation + 2}, {2, 17}};
        ExpectEqualToMatMul({{1, 3, size, 2}, {16, 2, 4, 2}, options}, ChannelOrder::kLast, kF32,
                            kF32);
      }
    }
  }
}

TEST_P(ConvTest, TakesPerCallOperandsAndAResidualThatIsTheOutput) {
  for (const ChannelOrder order : {ChannelOrder::kLast, ChannelOrder::kFirst}) {
    for (const int64_t groups : {1, 2, 6}) {
      const MutableView filter = InOrder(order, kF32, {6, 2, 2, 6 / groups}).first;
      const ConvPlan plan =
          ValueOf(PlanConv(context_, Assign(filter, {1}),
                           {.order = order,
                            .groups = groups,
                            .epilogue = Epilogue().Multiply(PerCall{1}).Add(PerCall{0})}));
      for (const int64_t size : {2, 7}) {
        const MutableView image = Assign(InOrder(order, kF32, {2, size, size, 6}).first, {1});
        const auto [output, results] = InOrder(order, kF32, {2, size - 1, size - 1, 6});
        const MutableView scales = Random(kF32, {6});
        Values expected = Elements(results);
        for (size_t i = 0; i < expected.size(); ++i) {
          expected[i] = static_cast<float>(
              static_cast<float>(Elements(scales)[i % 6] * 24 / groups) + expected[i]);
        }
        EXPECT_THAT(plan.Run(image, output, {output}), FailsWith("need 2 per-call operands"));
        ASSERT_THAT(plan.Run(image, output, {output, scales}), IsOk());
        EXPECT_TRUE(Holds(results, expected));
      }
    }
  }
}

TEST_P(ConvTest, DescribeTellsOfInPlaceReadsAndTheDepthwiseKernel) {
  const MutableView image(nullptr, Layout::Strided(kF32, {1, 8, 8, 32}, {}));
  const MutableView& output = image;
  const auto summary = [&](const TensorView& filter, const ConvOptions& options,
                           const MutableView& to) {
    return SummaryOf(ValueOf(PlanConv(context_, filter, options)), image, to);
  };
  EXPECT_THAT(summary(Make(kF32, {32, 1, 1, 32}), {}, output),
              HasSubstr("A is read in place; W is prepacked, read in place"));
  EXPECT_THAT(summary(Make(kF32, {32, 3, 3, 1}),
                      {.pad_before = {1, 1}, .pad_after = {1, 1}, .groups = 32}, output),
              HasSubstr("depthwise"));
  const Description staged =
      ValueOf(DescribeConv(context_, image, Make(kF32, {16, 1, 1, 3}), Make(kF32, {1, 16, 8, 30}),
                           {.order = ChannelOrder::kFirst, .groups = 8}));
  EXPECT_THAT(staged.summary, testing::AllOf(HasSubstr("depthwise"), HasSubstr("a box of pixels")));
  EXPECT_EQ(staged.listing.empty(), context_.info().isa == Isa::kPortable);
  const ConvOptions residual = {.epilogue = Epilogue().Add(PerCall{0})};
  const ConvPlan plan = ValueOf(PlanConv(context_, Make(kF32, {32, 1, 1, 32}), residual));
  EXPECT_THAT(ValueOf(plan.Describe(image, output, {output})).summary, HasSubstr("W is prepacked"));
  EXPECT_THAT(plan.Describe(image, output), FailsWith("need 1 per-call operand"));
}

TEST_P(ConvTest, DepthwiseSumsAreExactOnExtremeBytes) {
  for (const int64_t taps : {256, 257, 1100}) {
    const MutableView image = Assign(Make(kU8, {1, taps, 20}), {0});
    const MutableView output = Make(kI32, {1, 1, 20});
    const ConvPlan plan =
        ValueOf(PlanConv(context_, Assign(Make(kU8, {20, taps, 1}), {255}),
                         {.groups = 20, .quantization = {.a_zero_point = 255.0}}));
    EXPECT_THAT(SummaryOf(plan, image, output), HasSubstr("depthwise"));
    ASSERT_THAT(plan.Run(image, output), IsOk());
    EXPECT_TRUE(Holds(output, Values(20, -255.0 * 255 * taps)));
  }
}

TEST_P(ConvTest, BytesThatAreReadInPlaceGiveTheSameSums) {
  for (const int64_t channels : {4, 12, 260}) {
    for (const int64_t groups : {1, 2}) {
      for (const auto& [zero_point, pad] : {std::pair(0.0, 2), {77.0, 0}, {77.0, 1}}) {
        const MutableView image = Random(kU8, {2, 9, 8, groups * channels});
        const MutableView filter = Random(kI8, {groups * 40, 3, 3, channels});
        const ConvOptions options = {.strides = {2, 1},
                                     .dilations = {1, 2},
                                     .pad_before = {pad, pad},
                                     .pad_after = {pad, pad},
                                     .groups = groups,
                                     .quantization = {.a_zero_point = zero_point}};
        const auto shape = ValueOf(ConvOutputShape(image.layout(), filter.layout(), options));
        const MutableView output = Make(kI32, {2, shape[1], shape[2], shape[3]});
        const MutableView expected = Make(kI32, {2, shape[1], shape[2], shape[3]});
        // Channels that lie apart are always packed.
        const MutableView apart =
            ValueOf(Make(kU8, {2, groups * channels, 9, 8}).Permuted({0, 2, 3, 1}));
        ASSERT_THAT(Relayout(image, apart), IsOk());
        ASSERT_THAT(Conv(context_, apart, filter, expected, options), IsOk());
        ASSERT_THAT(ValueOf(PlanConv(context_, filter, options)).Run(image, output), IsOk());
        EXPECT_TRUE(Holds(output, Elements(expected)));
      }
    }
  }
}

TEST_P(ConvTest, TheImagesZeroPointMayComeWithEachRun) {
  for (const int64_t groups : {1, 6}) {
    const MutableView image = Random(kU8, {1, 5, 6});
    const MutableView filter = Random(kU8, {6, 3, 6 / groups});
    const MutableView output = Make(kI32, {1, 5, 6});
    const MutableView expected = Make(kI32, {1, 5, 6});
    ConvOptions options = {.pad_before = {1}, .pad_after = {1}, .groups = groups};
    options.quantization = {.a_zero_point = PerCall{0}, .w_zero_point = 9.0};
    const ConvPlan plan = ValueOf(PlanConv(context_, filter, options));
    for (const double zero_point : {0, 131}) {
      options.quantization.a_zero_point = zero_point;
      ASSERT_THAT(Conv(context_, image, filter, expected, options), IsOk());
      ASSERT_THAT(plan.Run(image, output, {Assign(Make(kU8, {1}), {zero_point})}), IsOk());
      EXPECT_TRUE(Holds(output, Elements(expected)));
    }
    EXPECT_THAT(plan.Run(image, output, {Make(kU8, {6})}), FailsWith("must be a scalar"));
    EXPECT_THAT(plan.Run(image, output, {Assign(Make(kI32, {1}), {256})}), FailsWith("0..255"));
  }
}

TEST_P(ConvTest, EmptyBatchesAndChannelsAreAllowed) {
  const MutableView output = Make(kF32, {1, 3, 2});
  const ConvOptions options = {.epilogue = Epilogue().Bias(Make(kF32, {2}, {4, 5}))};
  EXPECT_THAT(
      Conv(context_, Make(kF32, {0, 4, 3}), Make(kF32, {2, 2, 3}), Make(kF32, {0, 3, 2}), options),
      IsOk());
  EXPECT_THAT(Conv(context_, Make(kF32, {1, 4, 3}), Make(kF32, {0, 2, 3}), Make(kF32, {1, 3, 0})),
              IsOk());
  EXPECT_THAT(Conv(context_, Make(kF32, {1, 4, 0}), Make(kF32, {2, 2, 0}), output, options),
              IsOk());
  EXPECT_TRUE(Holds(output, {4, 5}));
  EXPECT_THAT(ValueOf(PlanConv(context_, Make(kF32, {2, 2, 0}), options))
                  .Run(Make(kF32, {1, 4, 0}), Assign(output, {77})),
              IsOk());
  EXPECT_TRUE(Holds(output, {4, 5}));
}

using ConvRefusalTest = TensorsTest;

TEST_F(ConvRefusalTest, NamesEachMistakeAndWritesNothing) {
  const Context& context = Context::Default();
  const MutableView image = Make(kF32, {1, 5, 5, 4});
  const MutableView filter = Make(kF32, {6, 3, 3, 4});
  const MutableView output = Make(kF32, {1, 3, 3, 6});
  const auto with = [&](const ConvOptions& options) {
    return Conv(context, image, filter, output, options);
  };
  const auto quantized = [&](const Quantization& quantization) {
    return Conv(context, Make(kU8, {1, 5, 5, 4}), Make(kI8, {6, 3, 3, 4}), output,
                {.quantization = quantization});
  };
  EXPECT_THAT(ValueOf(ConvOutputShape(image.layout(), filter.layout())), ElementsAre(1, 3, 3, 6));
  const std::pair<absl::Status, const char*> refusals[] = {
      {with({.dilations = {1, 3}}), "reaches over 7 elements, but the padded input has only 5"},
      {with({.strides = {0, 1}}), "stride 0"},
      {with({.dilations = {1, -1}}), "dilation -1"},
      {with({.pad_before = {-1}}), "padding -1 and 0"},
      {with({.pad_after = {INT64_MAX}}), "none may pass"},
      {with({.groups = 0}), "groups is 0"},
      {with({.groups = 4}), "divide the filter's 6 output channels"},
      {with({.groups = 2}), "4 channels on axis 3 for each of 2 groups"},
      {with({.order = ChannelOrder::kFirst}), "Is the channel order right?"},
      {with({.strides = {2, 1}}), "need it to be [1,2,3,6]"},
      {with({.epilogue = Epilogue().Bias(Make(kF32, {3}))}), "A bias needs 6 values"},
      {quantized({.a_zero_point = 256.0}), "0..255"},
      {quantized({.a_zero_point = Make(kU8, {1})}), "must be a scalar"},
      {quantized({.w_zero_point = Make(kI8, {5})}), "does not broadcast"},
      {Conv(context, Make(kF32, {5, 4}), Make(kF32, {6, 4}), output), "one to three spatial"},
      {Conv(context, Make(kF32, {1, 5, 4}), filter, output), "needs 4 axes"},
      {Conv(context, image, Make(kF32, {6, 0, 3, 4}), output), "0 taps"},
      {Conv(context, image, Make(kI4, {6, 3, 3, 4}), output), "whole bytes"},
      {Conv(context, {nullptr, image.layout()}, filter, output), "the input is null"},
      {Conv(context, image, {nullptr, filter.layout()}, output), "the filter is null"},
      {PlanConv(context, {nullptr, filter.layout()}).status(), "the filter is null"},
      {PlanConv(context, filter, {.epilogue = Epilogue().Bias(Make(kF32, {3}))}).status(),
       "each of the 6"},
      {Conv(context, image, filter, {nullptr, output.layout()}), "the output is null"},
      {Conv(context, image, filter, {image.data(), output.layout()}), "with the input"},
      {Conv(context, image, filter, {filter.data(), output.layout()}), "with the filter"},
  };
  for (const auto& [status, message] : refusals) EXPECT_THAT(status, FailsWith(message));
  for (const MutableView& view : {image, filter, output}) EXPECT_TRUE(Holds(view, {77}));
}

}  // namespace
}  // namespace kiln
