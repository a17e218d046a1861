// A later release gives the bits of an earlier one. The other tests compare kernels with the
// reference, and would not notice if both changed.

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/tests/release/fixed_inputs.h"

namespace kiln {
namespace {

using enum DType;

// One row; a few, with a tail in each axis; and enough for several tiles, runs and depth blocks.
struct Shape {
  int64_t m, n, k;
};
constexpr std::array<Shape, 3> kShapes = {{{1, 83, 515}, {7, 37, 300}, {45, 70, 1100}}};
constexpr std::array<Shape, 3> kBlockShapes = {{{1, 83, 512}, {7, 37, 768}, {37, 70, 4352}}};
constexpr std::array kFloats = {kF32, kF16, kBF16};

// One named digest, over all the outputs that are added to it.
class Pin : public FixedInputs {
 public:
  Pin(const Context& context, const std::string& name)
      : FixedInputs(name), context_(context), name_(name) {}
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;

  ~Pin() {
    const std::map<std::string, uint64_t> pinned = {
#include "kiln/tests/release/digests.inc"
    };
    const auto found = pinned.find(name_);
    EXPECT_TRUE(found != pinned.end() && found->second == digest_)
        << absl::StrFormat("It is now\n{\"%s\", 0x%016X},", name_, digest_);
  }

  void Add(absl::Span<const std::byte> bytes) { digest_ = DigestOf(bytes, digest_); }

  // The sign of a zero is outside the promise.
  void Add(const MutableView& dense) {
    const int64_t size = BytesOf(dense.dtype());
    for (int64_t i = 0; i < dense.extent(0) * dense.stride(0); ++i) {
      uint32_t bits = 0;
      std::memcpy(&bits, dense.data() + i * size, size);
      if (IsFloat(dense.dtype()) && bits == 1U << (8 * size - 1)) bits = 0;
      Add({reinterpret_cast<const std::byte*>(&bits), sizeof(bits)});
    }
  }

  void Multiply(const TensorView& a, const Input& w, int64_t n, DType output,
                const MatMulOptions& options = {}) {
    const MutableView c = Draw(output, {a.rows(), n});
    ASSERT_THAT(MatMul(context_, a, w, c, options), IsOk()) << name_;
    Add(c);
  }

  // Its bytes, its values, and its products with each type of A, quantised and not.
  void AddQuantized(const PackedWeights& w, int64_t rows) {
    Add(w.bytes());
    const MutableView values = Draw(kF32, {w.k(), w.n()});
    ASSERT_THAT(w.Unpack(values), IsOk());
    Add(values);
    for (const DType type : kFloats) {
      const TensorView a = Draw(type, {rows, w.k()});
      Multiply(a, w, w.n(), type);
      Multiply(a, w, w.n(), kF32, {.quantization = {.quantize_activations = false}});
    }
  }

 private:
  const Context& context_;
  std::string name_;
  uint64_t digest_ = DigestOf({});
};

class PinnedBitsTest : public testing::TestWithParam<Isa> {
 protected:
  void TearDown() override { EXPECT_EQ(context_.cache_stats().failures, 0); }

  const Context context_{{.threads = 2, .isa = GetParam()}};
};

TEST_P(PinnedBitsTest, FloatProducts) {
  for (const DType a_type : kFloats) {
    for (const DType w_type : kFloats) {
      Pin pin(context_, absl::StrCat(DTypeName(a_type), " x ", DTypeName(w_type)));
      for (const auto& [m, n, k] : kShapes) {
        const TensorView a = pin.Draw(a_type, {m, k});
        const TensorView w = pin.Draw(w_type, {k, n});
        const PackedWeights packed = ValueOf(PackWeights(context_, w));
        pin.Add(packed.bytes());
        pin.Multiply(a, w, n, kF32);
        pin.Multiply(a, packed, n, a_type);
        pin.Multiply(a, pin.Draw(w_type, {n, k}).Transposed(), n, kF32,
                     {.alpha = 0.3F, .beta = -1.7F});
      }
    }
  }
}

TEST_P(PinnedBitsTest, Attention) {
  Pin pin(context_, "attention");
  const AttentionOptions everything = {.scale = 2,
                                       .causal = true,
                                       .window = 90,
                                       .soft_cap = 5,
                                       .alibi_slopes = pin.Draw(kF32, {4}),
                                       .sinks = pin.Draw(kF32, {4})};
  for (const DType type : kFloats) {
    for (const AttentionOptions& options : {AttentionOptions(), everything}) {
      const MutableView output = pin.Draw(type, {4, 9, 20});
      const AttentionInputs inputs = {pin.Draw(type, {4, 9, 40}), pin.Draw(type, {2, 150, 40}),
                                      pin.Draw(type, {2, 150, 20}), pin.Draw(type, {9, 150})};
      ASSERT_THAT(Attention(context_, inputs, output, options), IsOk());
      pin.Add(output);
    }
  }
}

TEST_P(PinnedBitsTest, BatchesAndGroups) {
  Pin pin(context_, "batches and groups");
  const MutableView batch = pin.Draw(kF32, {2, 3, 5, 19});
  const TensorView matrices = pin.Draw(kF32, {3, 300, 19});
  ASSERT_THAT(MatMul(context_, pin.Draw(kF32, {2, 1, 5, 300}), matrices, batch), IsOk());
  pin.Add(batch);

  std::deque<MatMulPlan> plans;
  std::vector<MatMulGroup> groups;
  for (const PinnedBlockType& row : PinnedBlockTypes()) {
    const auto rows = static_cast<int64_t>(1 + 4 * plans.size());
    plans.push_back(ValueOf(PlanMatMul(context_, pin.Blocks(context_, row, 40, 256))));
    const TensorView a = pin.Draw(kF32, {rows, 256});
    groups.push_back({&plans.back(), a, pin.Draw(kF32, {rows, 40})});
  }
  ASSERT_THAT(MatMulGroups(groups), IsOk());
  for (const MatMulGroup& group : groups) pin.Add(group.c);
}

TEST_P(PinnedBitsTest, IntegerProducts) {
  for (const DType w_type : {kU8, kI8}) {
    for (const DType a_type : {kU8, kI8, kF32, kF16, kBF16}) {
      Pin pin(context_, absl::StrCat(DTypeName(a_type), " x ", DTypeName(w_type)));
      for (const auto& [m, n, k] : kShapes) {
        const TensorView a = pin.Draw(a_type, {m, k});
        const TensorView w = pin.Draw(w_type, {k, n});
        const PackedWeights packed = ValueOf(PackWeights(context_, w));
        pin.Add(packed.bytes());
        if (IsFloat(a_type)) {
          pin.Multiply(a, packed, n, kF32);
          pin.Multiply(a, packed, n, kF32,
                       {.quantization = {.w_zero_point = pin.Draw(w_type, {n}),
                                         .quantize_activations = true}});
          continue;
        }
        pin.Multiply(a, packed, n, kI32);
        pin.Multiply(a, w, n, kI32, {.quantization = {3, 101}});
        pin.Multiply(a, packed, n, kI32,
                     {.quantization = {pin.Draw(a_type, {m, 1}), pin.Draw(w_type, {n})}});
      }
    }
  }
}

TEST_P(PinnedBitsTest, GgmlBlocks) {
  for (const PinnedBlockType& row : PinnedBlockTypes()) {
    Pin pin(context_, WeightTypeName(row.type));
    for (const auto& [m, n, k] : kBlockShapes) pin.AddQuantized(pin.Blocks(context_, row, n, k), m);
  }
}

TEST_P(PinnedBitsTest, LaterBlocks) {
  for (const PinnedBlockType& row : LaterBlockTypes()) {
    Pin pin(context_, WeightTypeName(row.type));
    for (const auto& [m, n, k] : kBlockShapes) pin.AddQuantized(pin.Blocks(context_, row, n, k), m);
  }
  for (const WeightFormat& format : LaterNBitsFormats()) {
    Pin pin(context_, format.ToString());
    pin.AddQuantized(pin.NBits(context_, format, 70, 515), 1);
    pin.AddQuantized(pin.NBits(context_, format, 21, 1100), 37);
  }
}

TEST(PinnedTypesTest, EachOfGgmlsBlockTypesIsPinned) {
  EXPECT_EQ(PinnedBlockTypes().size() + LaterBlockTypes().size(),
            WeightTypesWhere(HasGgmlBlocks).size());
}

// The quantisers of other types may improve, but these two give ggml's bytes.
TEST_P(PinnedBitsTest, QuantizersThatFollowGgml) {
  for (const WeightType type : {WeightType::kQ4_0, WeightType::kQ8_0}) {
    Pin pin(context_, absl::StrCat("quantising to ", WeightTypeName(type)));
    pin.Add(ValueOf(PackWeights(context_, pin.Draw(kF32, {256, 37}), {type})).bytes());
  }
}

TEST_P(PinnedBitsTest, NBitsBlocks) {
  for (const WeightFormat& format : PinnedNBitsFormats()) {
    Pin pin(context_, format.ToString());
    pin.AddQuantized(pin.NBits(context_, format, 70, 515), 1);
    pin.AddQuantized(pin.NBits(context_, format, 21, 300), 37);
  }
}

using Steps = std::function<void(Epilogue&, Pin&)>;
constexpr int64_t kRows = 33;
constexpr int64_t kCols = 67;

TEST_P(PinnedBitsTest, FloatEpilogues) {
  const std::map<std::string, Steps> epilogues = {
      {"bias", [](Epilogue& e, Pin& p) { e.Bias(p.Draw(kF32, {kCols})); }},
      {"residual", [](Epilogue& e, Pin& p) { e.Add(p.Draw(kBF16, {kRows, kCols})); }},
      {"subtract", [](Epilogue& e, Pin& p) { e.Subtract(p.Draw(kF16, {kRows, 1})); }},
      {"subtract from", [](Epilogue& e, Pin&) { e.SubtractFrom(0.1); }},
      {"multiply", [](Epilogue& e, Pin& p) { e.Multiply(p.Draw(kF32, {kCols})); }},
      {"add product", [](Epilogue& e, Pin& p) { e.AddProduct(p.Draw(kF32, {kRows, 1}), 0.7); }},
      {"clamp", [](Epilogue& e, Pin&) { e.Clamp(-0.3, 6); }},
      {"relu", [](Epilogue& e, Pin&) { e.Relu(); }},
      {"leaky relu", [](Epilogue& e, Pin&) { e.LeakyRelu(0.01); }},
      {"sigmoid", [](Epilogue& e, Pin&) { e.Sigmoid(); }},
      {"tanh", [](Epilogue& e, Pin&) { e.Tanh(); }},
      {"silu", [](Epilogue& e, Pin&) { e.Silu(); }},
      {"gelu", [](Epilogue& e, Pin&) { e.Gelu(); }},
      {"gelu tanh", [](Epilogue& e, Pin&) { e.GeluTanh(); }},
      {"hard swish", [](Epilogue& e, Pin&) { e.HardSwish(); }},
  };
  for (const auto& [name, add_steps] : epilogues) {
    Pin pin(context_, name);
    MatMulOptions options;
    add_steps(options.epilogue, pin);
    // The sums run from tiny ones to those that saturate every activation.
    for (const int exponent : {-20, -4, 0, 2, 4, 7}) {
      const TensorView a = pin.Draw(kF32, {kRows, 3}, exponent);
      const TensorView w = pin.Draw(kF32, {3, kCols});
      for (const DType output : kFloats) pin.Multiply(a, w, kCols, output, options);
    }
  }
}

TEST_P(PinnedBitsTest, IntegerEpilogues) {
  const auto requantize = [](Rounding rounding) -> Steps {
    return [=](Epilogue& e, Pin& p) {
      e.Bias(p.Integers({kCols}, -5000, 5000));
      e.Requantize({rounding, 0.02, p.PositiveFloats(kCols, -6), 0.2, 5});
    };
  };
  const std::map<std::string, Steps> epilogues = {
      {"requantize, double", requantize(Rounding::kDouble)},
      {"requantize, single", requantize(Rounding::kSingle)},
      {"requantize, float", requantize(Rounding::kFloat)},
      {"integer scale", [](Epilogue& e, Pin&) { e.IntegerScale(-77, 13, 13); }},
      {"fixed-point scale",
       [](Epilogue& e, Pin& p) {
         e.FixedPointScale(p.Integers({kCols}, 1 << 30, INT32_MAX), -9, 3);
       }},
      {"integer arithmetic",
       [](Epilogue& e, Pin& p) {
         e.Subtract(p.Integers({kRows, 1}, -9999, 9999)).Multiply(3).SubtractFrom(11).Relu();
         e.AddProduct(p.Integers({kCols}, -99, 99), 7).Clamp(-200, 30000);
       }},
      {"dequantize",
       [](Epilogue& e, Pin& p) { e.Dequantize(p.PositiveFloats(kCols, -14)).Silu(); }},
  };
  for (const auto& [name, add_steps] : epilogues) {
    Pin pin(context_, name);
    MatMulOptions options = {.quantization = {.a_zero_point = 128}};
    add_steps(options.epilogue, pin);
    const TensorView a = pin.Draw(kU8, {kRows, 50});
    const TensorView w = pin.Draw(kI8, {50, kCols});
    for (const DType output : name == "dequantize" ? kFloats : std::array{kU8, kI8, kI16})
      pin.Multiply(a, w, kCols, output, options);
  }
}

TEST_P(PinnedBitsTest, Convolutions) {
  struct Layer {
    std::vector<int64_t> image;  // With channels last, like the filter.
    std::vector<int64_t> filter;
    ConvOptions options;
  };
  constexpr std::array<int64_t, 3> kOnes = {1, 1, 1};
  const std::map<std::string, Layer> layers = {
      {"3x3", {{2, 9, 11, 37}, {21, 3, 3, 37}, {.pad_before = kOnes, .pad_after = kOnes}}},
      {"1x1", {{1, 7, 9, 300}, {35, 1, 1, 300}}},
      {"stem", {{1, 23, 21, 3}, {24, 7, 7, 3}, {.strides = {2, 2}, .pad_before = {3, 3}}}},
      {"dilated", {{1, 12, 13, 8}, {17, 3, 2, 8}, {.dilations = {2, 3}, .pad_after = {2, 1}}}},
      {"grouped", {{1, 8, 9, 24}, {36, 3, 3, 4}, {.pad_before = kOnes, .groups = 6}}},
      {"groups of 2", {{1, 8, 9, 34}, {34, 3, 3, 2}, {.pad_after = kOnes, .groups = 17}}},
      {"depthwise", {{2, 9, 11, 37}, {37, 3, 3, 1}, {.pad_before = kOnes, .groups = 37}}},
      {"depthwise x2", {{1, 11, 12, 19}, {38, 5, 5, 1}, {.strides = {2, 2}, .groups = 19}}},
      {"depthwise 17x17", {{1, 18, 19, 5}, {5, 17, 17, 1}, {.pad_after = kOnes, .groups = 5}}},
      {"1-D", {{2, 40, 70}, {19, 5, 70}, {.strides = {3}, .pad_before = {2}}}},
      {"3-D", {{1, 5, 6, 7, 10}, {18, 3, 3, 3, 10}, {.pad_before = kOnes}}},
      {"3-D depthwise", {{1, 5, 6, 7, 18}, {18, 3, 3, 3, 1}, {.pad_after = kOnes, .groups = 18}}},
  };
  for (const auto& [name, layer] : layers) {
    Pin pin(context_, "convolution, " + name);
    for (const ChannelOrder order : {ChannelOrder::kLast, ChannelOrder::kFirst}) {
      for (const auto& [image_type, filter_type, output_type] : {std::array{kF32, kF32, kF32},
                                                                 {kF16, kBF16, kF16},
                                                                 {kU8, kI8, kI32},
                                                                 {kI8, kU8, kI32}}) {
        const auto draw = [&](DType type, std::vector<int64_t> extents) {
          if (order == ChannelOrder::kFirst)
            std::rotate(extents.begin() + 1, extents.end() - 1, extents.end());
          return pin.Draw(type, extents);
        };
        const TensorView image = draw(image_type, layer.image);
        const TensorView filter = draw(filter_type, layer.filter);
        ConvOptions options = layer.options;
        options.order = order;
        if (IsFloat(image_type)) options.epilogue.Bias(pin.Draw(kF32, {filter.extent(0)}));
        if (image_type == kU8) options.quantization = {131, -3};
        if (image_type == kI8) options.quantization = {-7, pin.Draw(kU8, {filter.extent(0)})};
        const MutableView output = pin.Draw(
            output_type, ValueOf(ConvOutputShape(image.layout(), filter.layout(), options)));
        ASSERT_THAT(Conv(context_, image, filter, output, options), IsOk());
        pin.Add(output);
        ASSERT_THAT(ValueOf(PlanConv(context_, filter, options)).Run(image, output), IsOk());
        pin.Add(output);
      }
    }
  }
}

TEST_P(PinnedBitsTest, TransposedConvolutions) {
  Pin pin(context_, "transposed convolution");
  for (const int64_t groups : {1, 6, 90}) {
    for (const auto& [image_type, filter_type, output_type] :
         {std::array{kF32, kF32, kF32}, {kU8, kI8, kI32}}) {
      const TensorView image = pin.Draw(image_type, {1, 3, 4, 90});
      const TensorView filter = pin.Draw(filter_type, {90, 4, 3, groups == 1 ? 19 : 2});
      ConvTransposeOptions options = {
          .strides = {2, 2}, .pad_before = {1, 1}, .output_padding = {0, 1}, .groups = groups};
      if (image_type == kU8) options.quantization = {131, -3};
      const MutableView output = pin.Draw(
          output_type, ValueOf(ConvTransposeOutputShape(image.layout(), filter.layout(), options)));
      ASSERT_THAT(ValueOf(PlanConvTranspose(context_, filter, options)).Run(image, output), IsOk());
      pin.Add(output);
    }
  }
}

TEST_P(PinnedBitsTest, WinogradConvolutions) {
  Pin pin(context_, "convolution with fast_math");
  for (const int64_t side : {2, 6, 8, 18}) {  // Direct, and tiles of 2, 4 and 6.
    const TensorView image = pin.Draw(kF32, {1, side, side, 21});
    const TensorView filter = pin.Draw(kF32, {27, 3, 3, 21});
    const MutableView output = pin.Draw(kF32, {1, side, side, 27});
    ASSERT_THAT(Conv(context_, image, filter, output,
                     {.pad_before = {1, 1}, .pad_after = {1, 1}, .fast_math = true}),
                IsOk());
    pin.Add(output);
  }
}

std::vector<Isa> IsasOfHost() {
  std::vector<Isa> isas;
  for (int i = 0; ParseIsa(IsaName(static_cast<Isa>(i))).ok(); ++i) {
    const auto isa = static_cast<Isa>(i);
    if (Context({.isa = isa}).info().isa == isa) isas.push_back(isa);
  }
  return isas;
}

INSTANTIATE_TEST_SUITE_P(Isas, PinnedBitsTest, testing::ValuesIn(IsasOfHost()),
                         [](const auto& row) { return std::string(IsaName(row.param)); });

}  // namespace
}  // namespace kiln
