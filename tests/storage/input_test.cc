// The kinds of input that a product takes.

#include <algorithm>
#include <array>
#include <functional>
#include <stdexcept>

#include "absl/strings/str_format.h"
#include "kiln/core/platform/fp_mode.h"
#include "kiln/core/tensor/element.h"
#include "kiln/tests/support/fixtures.h"

namespace kiln {
namespace {

using enum DType;
using enum CellOrder;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Gives a matrix's rows as its lines, after calling a hook that may fail.
class RowsSpec final : public SourceSpec {
 public:
  using Hook = std::function<absl::Status(Range lines, Range depth)>;
  explicit RowsSpec(bool depth_major, Hook hook = nullptr)
      : depth_major_(depth_major), hook_(std::move(hook)) {}

  absl::StatusOr<std::unique_ptr<PanelSource>> Bind(const TensorView& tensor,
                                                    int64_t depth) const override {
    if (tensor.cols() != depth) return absl::InvalidArgumentError("the spec's own complaint");
    return std::make_unique<Source>(*this, tensor);
  }

 private:
  struct Source final : BlockSource {
    Source(const RowsSpec& owner, const TensorView& rows) : spec(owner), matrix(rows) {}
    DType dtype() const override { return matrix.dtype(); }
    int64_t lines() const override { return matrix.rows(); }
    bool prefers_depth_major() const override { return spec.depth_major_; }
    absl::Status Read(Range lines, Range depth, const MutableView& block) const override {
      EXPECT_EQ(block.stride(spec.depth_major_ ? 0 : 1), 1);
      if (absl::Status status = spec.hook_ ? spec.hook_(lines, depth) : absl::OkStatus();
          !status.ok()) {
        return status;
      }
      return Relayout(ValueOf(ValueOf(matrix.Sliced(0, lines)).Sliced(1, depth)), block);
    }

    const RowsSpec& spec;
    TensorView matrix;
  };

  bool depth_major_;
  Hook hook_;
};

InputSpec VirtualRows(const PanelFormat& format, int64_t depth, bool depth_major = false,
                      RowsSpec::Hook hook = nullptr) {
  return InputSpec::Virtual(format, depth,
                            std::make_shared<RowsSpec>(depth_major, std::move(hook)));
}

// The same matrix from a source that writes its own panels, using only what is public.
class OwnPanels final : public PanelSource, public SourceSpec {
 public:
  explicit OwnPanels(const TensorView& matrix = {}) : matrix_(matrix) {}

  absl::StatusOr<std::unique_ptr<PanelSource>> Bind(const TensorView& tensor,
                                                    int64_t) const override {
    return std::make_unique<OwnPanels>(tensor);
  }
  DType dtype() const override { return matrix_.dtype(); }
  int64_t lines() const override { return matrix_.rows(); }
  absl::Status Fill(const PanelRequest& request) const override {
    const PanelFormat& format = request.format;
    const PanelTarget& target = request.target;
    std::memset(target.data, 0, request.panels() * target.panel_bytes);
    for (int64_t x = 0; x < std::min(request.lines.end, lines()) - request.lines.begin; ++x) {
      for (int64_t k = 0; k < request.depth.size(); ++k) {
        const double value =
            At(matrix_, request.lines.begin + x, request.depth.begin + k) - format.shift;
        WriteElement(target.data + x / format.width * target.panel_bytes, format.dtype,
                     format.OffsetInRun(x % format.width, k), value);
        if (target.sums != nullptr) target.sums[x] += static_cast<int32_t>(value);
      }
    }
    return absl::OkStatus();
  }

 private:
  TensorView matrix_;
};

// Formats that hold f32 or u8 values exactly.
std::vector<PanelFormat> FormatsFor(DType type) {
  std::vector<PanelFormat> formats = {
      {.dtype = type},
      {.dtype = type, .width = 16, .alignment = 64},
      {.dtype = type, .width = 6, .end_padding = 1, .alignment = 32},
      {.dtype = type, .width = 6, .depth_group = 4},
      {.dtype = type, .width = 16, .depth_group = 4, .depth_multiple = 64, .alignment = 64},
      {type, 12, 2, 4, kDepthMajor, 16},
      {type, 8, 4, 4, kDiagonal},
  };
  if (type == kU8) {
    formats.push_back({.dtype = kI8, .width = 8, .depth_group = 4, .shift = 128});
    formats.push_back({.dtype = kI16, .width = 6, .depth_group = 4, .order = kEvenThenOdd});
    formats.push_back({.dtype = kU8, .width = 6, .depth_group = 4, .sums = true});
    formats.push_back({kI8, 16, 4, 4, kDepthMajor, 64, 0, 0, 0, 64, 128, true});
    formats.push_back({kI8, 16, 4, 0, kWidthMajor, 64, 0, 0, 0, 64, 128, false});
  }
  return formats;
}

class InputTest : public IsaTest {
 protected:
  std::vector<uint8_t> PanelOf(const Input& input, int64_t index) {
    const MutableView scratch = Make(kU8, {input.scratch_bytes()}, {0xFF});
    const size_t bytes = input.scratch_bytes();
    EXPECT_EQ(ValueOf(input.Panel(index, {scratch.data(), bytes}, context_.packers())),
              scratch.data());
    const auto* data = reinterpret_cast<const uint8_t*>(scratch.data());
    return {data, data + bytes};
  }
  MutableView Product(const Input& a, const Input& w, int64_t m, int64_t n) {
    const DType type = a.layout().dtype;
    const MutableView c = Make(SumType(type), {m, n});
    EXPECT_THAT(MatMul(context_, a, w, c,
                       {.quantization = type == kU8 ? Quantization{3.0, 1.0} : Quantization{}}),
                IsOk());
    return c;
  }
  std::string Summary(const Input& a, const Input& w, int64_t m, int64_t n) {
    return ValueOf(DescribeMatMul(context_, a, w, View(static_cast<float*>(nullptr), m, n)))
        .summary;
  }
};
KILN_ON_EACH_ISA(InputTest);

TEST_P(InputTest, ImageAndLowBitViewsMultiplyAndPackAsTheirValues) {
  std::vector<std::pair<DType, TensorFormat>> kinds;
  for (const auto vendor : {ImageDevice::Vendor::kOther, ImageDevice::Vendor::kMali}) {
    for (const DType type : {kF32, kF16, kU8})
      kinds.emplace_back(type, ValueOf(TensorFormat::Image2DPack4(1, {64, vendor})));
  }
  for (const DType type : {kI4, kU4, kI2, kU2, kI1, kU1})
    kinds.emplace_back(type, TensorFormat::For(type));
  for (const auto& [type, format] : kinds) {
    const int64_t size = format.is_image() ? 20 : 21;
    const MutableView square = Random(ValueOf(Layout::Contiguous(type, {size, size}, format)));
    const DType wide = IsFloat(type) ? kF32 : IsSigned(type) ? kI8 : kU8;
    for (const MutableView& x : {square, square.Transposed()}) {
      SCOPED_TRACE(x.layout().ToString());
      const MutableView plain = Make(wide, {size, size}, Elements(x));
      for (const DType other_type : {kF32, kI8}) {
        const MutableView other = Random(other_type, {size, size});
        const auto product = [&](bool packed, const TensorView& a, const TensorView& w) {
          const MutableView c = Make(kF32, {size, size});
          EXPECT_THAT(Multiply(context_, packed, a, w, c), IsOk());
          return c;
        };
        for (const bool packed : {false, true}) {
          EXPECT_TRUE(Holds(product(packed, x, other), Elements(product(false, plain, other))));
          EXPECT_TRUE(Holds(product(packed, other, x), Elements(product(false, other, plain))));
        }
      }
      for (const PanelFormat& panels :
           {PanelFormat{.width = 8}, PanelFormat{.dtype = wide, .width = 6, .depth_group = 4}}) {
        EXPECT_TRUE(ValueOf(PackMatrix(context_, x, panels)) ==
                    ValueOf(PackMatrix(context_, plain, panels)));
      }
    }
  }
}

TEST_P(InputTest, LowBitElementsAreReadLowBitsFirstWithTheirTypesSign) {
  const std::array<uint8_t, 1> byte = {0xE9};
  const MutableView c = Make(kF32, {1, 1});
  const MutableView weights = Make(kF32, {2, 1}, {1, 100});
  for (const auto& [type, sum] : {std::pair{kU4, 1409}, {kI4, -207}, {kU2, 201}, {kI2, -199}}) {
    const TensorView a(byte.data(), ValueOf(Layout::Contiguous(type, {1, 2})));
    ASSERT_THAT(MatMul(context_, a, weights, c), IsOk());
    EXPECT_TRUE(Holds(c, {static_cast<double>(sum)}));
  }
}

TEST_P(InputTest, PrepackedPanelsAreGivenWhereTheyLie) {
  const PanelFormat format = {.width = 4, .end_padding = 1};
  const InputSpec spec = InputSpec::Prepacked(format, 9, 5, /*panel_bytes=*/128);
  EXPECT_EQ(spec.ToString(), "Packed");
  for (int binding = 0; binding < 2; ++binding) {
    const MutableView tensor = Random(kF32, {3 * 32});
    const Input input = ValueOf(spec.Bind(tensor));
    EXPECT_EQ(input.scratch_bytes(), 0);
    EXPECT_EQ(ValueOf(input.Panel(2, {}, context_.packers())), tensor.data() + 256);
    EXPECT_THAT(input.Panel(3, {}, context_.packers()), FailsWith("no panel 3"));
    Values values;
    for (int i = 0; i < 45; ++i)
      values.push_back(Elements(tensor)[i / 5 / 4 * 32 + i % 5 * 4 + i / 5 % 4]);
    const MutableView w = Random(kF32, {5, 7});
    EXPECT_TRUE(
        Holds(Product(input, w, 9, 7), Elements(Product(Make(kF32, {9, 5}, values), w, 9, 7))));
  }
  EXPECT_THAT(spec.Bind(Make(kF32, {95})), FailsWith("96 adjacent f32"));
  EXPECT_THAT(spec.Bind(Make(kI32, {96})), FailsWith("96 adjacent f32"));
  EXPECT_THAT(InputSpec::Prepacked(format, 9, 5, 64).Bind(Make(kF32, {96})),
              FailsWith("a panel takes 96"));
}

TEST_P(InputTest, AVirtualInputNeedsOneAlignedPanelOfScratch) {
  const InputSpec spec =
      VirtualRows({.width = 8, .end_padding = 1, .length_multiple = 1, .alignment = 32}, 27);
  EXPECT_EQ(spec.ToString(), "VirtualPacking");
  const Input input = ValueOf(spec.Bind(Make(kF32, {9, 27})));
  EXPECT_EQ(input.scratch_bytes(), 896);
  std::byte* scratch = Make(kU8, {1024}).data();
  PackerProvider& packers = context_.packers();
  EXPECT_THAT(input.Panel(1, {scratch, 896}, packers), IsOk());
  EXPECT_THAT(input.Panel(2, {scratch, 896}, packers), FailsWith("no panel 2"));
  EXPECT_THAT(input.Panel(-1, {scratch, 896}, packers), FailsWith("no panel -1"));
  EXPECT_THAT(input.Panel(0, {}, packers), FailsWith("896 bytes of scratch aligned to 32"));
  EXPECT_THAT(input.Panel(0, {scratch + 16, 896}, packers), FailsWith("aligned to 32"));
  EXPECT_THAT(spec.Bind(Make(kF32, {9, 26})), FailsWith("the spec's own complaint"));
  EXPECT_THAT(VirtualRows({.slab_depth = 8}, 27).Bind(Make(kF32, {9, 27})), FailsWith("slabs"));
  EXPECT_THAT(InputSpec::Virtual({}, 27, nullptr).Bind(Make(kF32, {9, 27})), FailsWith("source"));
}

TEST_P(InputTest, AVirtualPanelHasTheBytesOfEagerPacking) {
  for (const DType type : {kF32, kU8}) {
    for (const int64_t depth : {0, 7, 1101}) {
      const MutableView matrix = Random(type, {17, depth});
      for (const PanelFormat& format : FormatsFor(type)) {
        const PackedMatrix eager = ValueOf(PackMatrix(context_, matrix, format));
        const auto* bytes = reinterpret_cast<const uint8_t*>(eager.bytes().data());
        for (const bool depth_major : {false, true}) {
          const InputSpec spec = VirtualRows(format, depth, depth_major);
          const Input input = ValueOf(spec.Bind(matrix));
          std::vector<uint8_t> panels;
          for (int64_t i = 0; i * format.width < 17; ++i)
            std::ranges::copy(PanelOf(input, i), std::back_inserter(panels));
          EXPECT_TRUE(std::ranges::equal(panels, absl::Span(bytes, eager.bytes().size())))
              << format.ToString() << ", depth " << depth;
        }
      }
    }
  }
}

TEST_P(InputTest, EitherOperandMayBeVirtualOrPrepackedInAnyFormat) {
  constexpr int64_t kDepth = 270;
  for (const DType type : {kF32, kU8}) {
    for (const auto& [m, n] : {std::pair{1, 35}, {19, 35}, {35, 2}}) {
      const MutableView a = Random(type, {m, kDepth});
      const MutableView columns = Random(type, {n, kDepth});
      const MutableView w = columns.Transposed();
      const Values expected = Elements(Product(a, w, m, n));
      const auto check = [&, m = m, n = n](const Input& other_a, const Input& other_w) {
        EXPECT_TRUE(Holds(Product(other_a, w, m, n), expected));
        EXPECT_TRUE(Holds(Product(a, other_w, m, n), expected));
        EXPECT_TRUE(Holds(Product(other_a, other_w, m, n), expected));
      };
      for (const bool depth_major : {false, true}) {
        const InputSpec spec = VirtualRows({.dtype = type}, kDepth, depth_major);
        check(ValueOf(spec.Bind(a)), ValueOf(spec.Bind(columns)));
      }
      const InputSpec own =
          InputSpec::Virtual({.dtype = type}, kDepth, std::make_shared<OwnPanels>());
      check(ValueOf(own.Bind(a)), ValueOf(own.Bind(columns)));
      std::vector<PanelFormat> formats = FormatsFor(type);
      formats.push_back({.dtype = type, .width = 16, .slab_depth = 64});
      for (const PanelFormat& format : formats) {
        SCOPED_TRACE(absl::StrFormat("%dx%d in %s", m, n, format.ToString()));
        check(ValueOf(PackMatrix(context_, a, format)),
              ValueOf(PackMatrix(context_, columns, format)));
      }
    }
  }
}

TEST_P(InputTest, PanelsUnpackIntoRowsAndIntoColumns) {
  for (const DType type : {kF32, kBF16, kU8}) {
    std::vector<PanelFormat> formats = FormatsFor(type);
    formats.push_back({.dtype = type, .width = 5, .depth_group = 2});
    formats.push_back({.dtype = type, .width = 5, .slab_depth = 4, .end_padding = 1});
    for (const int64_t depth : {1, 8, 11}) {
      const MutableView matrix = Random(type, {19, depth});
      for (const PanelFormat& format : formats) {
        const PackedMatrix packed = ValueOf(PackMatrix(context_, matrix, format));
        for (const MutableView& back :
             {Make(type, {19, depth}), Make(type, {depth, 19}).Transposed()}) {
          ASSERT_THAT(packed.UnpackLines(back), IsOk());
          EXPECT_TRUE(Holds(back, Elements(matrix))) << format.ToString();
        }
      }
    }
  }
}

TEST_P(InputTest, TheCallersFpModeChangesNoVirtualPanel) {
  const InputSpec spec = VirtualRows({.dtype = kBF16}, 1);
  const Input input = ValueOf(spec.Bind(Make(kF32, {1, 1}, {0x1p-130})));
  const FpModeGuard flush(/*flush_denormals=*/true);
  EXPECT_THAT(PanelOf(input, 0), ElementsAre(8, 0));
}

// Under UBSan, this also shows that no address is stepped from null.
TEST_P(InputTest, OperandsThatAreNeverReadMayBeNull) {
  for (const DType type : {kF32, kU8}) {
    const auto null = [&](Extents extents, Extents strides) {
      return TensorView(nullptr, Layout::Strided(type, extents, strides));
    };
    for (const int64_t sign : {1, -1}) {
      const TensorView a = null({2, 19, 0}, {sign * 999, sign * 40, 1});
      const TensorView w = null({2, 0, 35}, {sign * 999, sign * 40, 1});
      const MutableView c = Make(SumType(type), {2, 19, 35});
      ASSERT_THAT(MatMul(context_, a, w, c), IsOk());
      EXPECT_TRUE(Holds(c, {0}));
    }
    for (const int64_t groups : {1, 20}) {
      const MutableView output = Make(SumType(type), {2, 2, 3, 20});
      ASSERT_THAT(Conv(context_, null({2, 0, 3, 20}, {}), Random(type, {20, 1, 1, 20 / groups}),
                       output, {.pad_before = {1, 0}, .pad_after = {1, 0}, .groups = groups}),
                  IsOk());
      EXPECT_TRUE(Holds(output, {0}));
    }
    EXPECT_THAT(Summary(null({70, 600}, {}), null({600, 90}, {}), 70, 90), HasSubstr("A is"));
  }
}

TEST_P(InputTest, TheExplanationSaysHowEachOperandIsRead) {
  const MutableView x = Random(kF32, {32, 32});
  const InputSpec spec = VirtualRows({}, 32);
  const PackedMatrix slabs = ValueOf(PackMatrix(context_, x, {.width = 16, .slab_depth = 8}));
  const PackedWeights weights = ValueOf(PackWeights(context_, x));
  EXPECT_THAT(
      Summary(ValueOf(spec.Bind(x)), weights, 32, 32),
      testing::AllOf(HasSubstr("A is virtual"), HasSubstr("W is prepacked, read in place")));
  EXPECT_THAT(Summary(slabs, weights, 32, 32), HasSubstr("panel extractor; W is"));
  EXPECT_THAT(ValueOf(PlanMatMul(context_, PackedWeights(slabs))).Describe(32),
              HasSubstr("panel extractor. "));
}

TEST_P(InputTest, ASourcesErrorOrExceptionReachesTheCallerAndHarmsNoLaterCall) {
  const MutableView x = Make(kF32, {120, 120}, {1});
  const MutableView c = Make(kF32, {120, 120});
  const InputSpec failing = VirtualRows({}, 120, false, [](Range lines, Range) {
    return lines.end == 120 ? absl::DataLossError("the last row is gone") : absl::OkStatus();
  });
  const InputSpec throwing = VirtualRows({}, 120, false, [](Range lines, Range) {
    if (lines.end == 120) throw std::out_of_range("no last row");
    return absl::OkStatus();
  });
  for (const Context& context : {context_, Context({.threads = 1, .isa = GetParam()})}) {
    const absl::Status lost = absl::DataLossError("the last row is gone");
    EXPECT_EQ(MatMul(context, ValueOf(failing.Bind(x)), x, c), lost);
    EXPECT_EQ(MatMul(context, x, ValueOf(failing.Bind(x)), c), lost);
    EXPECT_THROW(MatMul(context, ValueOf(throwing.Bind(x)), x, c).IgnoreError(), std::out_of_range);
    EXPECT_THAT(MatMul(context, x, x, c), IsOk());
    EXPECT_TRUE(Holds(c, {120}));
  }
}

TEST_P(InputTest, ASourceMayItselfMultiplyAndIsAskedForOneBlockOfDepth) {
  constexpr int64_t kDepth = 40000;
  const InputSpec spec = VirtualRows({}, kDepth, false, [&](Range, Range depth) {
    EXPECT_LT(depth.size(), kDepth);
    const float two = 2;
    float four = 0;
    const absl::Status status =
        MatMul(context_, View(&two, 1, 1), View(&two, 1, 1), View(&four, 1, 1));
    EXPECT_EQ(four, 4);
    return status;
  });
  const Input ones = ValueOf(spec.Bind(Make(kF32, {3, kDepth}, {1})));
  EXPECT_TRUE(Holds(Product(ones, ones, 3, 3), {kDepth}));
}

TEST_P(InputTest, LazyIm2ColGathersPatchesThroughItsTables) {
  const MutableView image = Make(kU8, {1, 3, 3}, {1, 2, 3, 4, 5, 6, 7, 8, 9});
  const auto gather = std::make_shared<OffsetGather>(
      ValueOf(OffsetGather::Im2Col(image.layout(), 0, {{1, 2}, {2, 2}})));
  EXPECT_THAT(gather->line_offsets(), ElementsAre(0, 1, 3, 4));
  EXPECT_THAT(gather->depth_offsets(), ElementsAre(0, 1, 3, 4));
  const InputSpec spec = InputSpec::Virtual({.dtype = kU8, .width = 3}, 4, gather);
  const Input input = ValueOf(spec.Bind(image));
  EXPECT_THAT(PanelOf(input, 0), ElementsAre(1, 2, 4, 2, 3, 5, 4, 5, 7, 5, 6, 8));
  EXPECT_THAT(PanelOf(input, 1), ElementsAre(5, 0, 0, 6, 0, 0, 8, 0, 0, 9, 0, 0));
  EXPECT_THAT(spec.Bind(Make(kU8, {1, 3, 4})), FailsWith("the tables are for u8[1,3,3]"));
  EXPECT_THAT(InputSpec::Virtual({.dtype = kU8}, 5, gather).Bind(image), FailsWith("depth 5"));
  EXPECT_THAT(OffsetGather::Im2Col(image.layout(), 0, {{1, 4}}), FailsWith("4 taps"));
  EXPECT_THAT(OffsetGather::Im2Col(image.layout(), 0, {{0, 1}}), FailsWith("distinct axes"));
  EXPECT_THAT(OffsetGather::Create(image.layout(), {0, 5}, {4}), FailsWith("bytes 4 to 9"));
  EXPECT_THAT(OffsetGather::Create(image.layout(), {-1}, {0}), FailsWith("bytes -1 to -1"));
  EXPECT_THAT(OffsetGather::Create(Layout::Strided(kF32, {4}, {}), {2}, {0}),
              FailsWith("multiples of 4"));
}

TEST_P(InputTest, Im2ColTablesFollowStridesAndServeEveryGroup) {
  // Channels last, with two groups of two: the element strides are 20, 4 and 1.
  const MutableView image = Random(kF32, {4, 5, 4});
  const auto gather = std::make_shared<OffsetGather>(ValueOf(OffsetGather::Im2Col(
      ValueOf(image.Sliced(2, {0, 2})).layout(), 2, {{0, 2, 1, 2}, {1, 1, 3, 1}})));
  EXPECT_THAT(gather->depth_offsets(), ElementsAre(0, 160, 4, 164));
  EXPECT_THAT(gather->line_offsets(), ElementsAre(0, 48, 80, 128));
  const InputSpec spec = InputSpec::Virtual({}, 4, gather);
  for (const int64_t first : {0, 2}) {
    Values patches;
    for (const int line : {0, 12, 20, 32}) {
      for (const int k : {0, 40, 1, 41}) patches.push_back(Elements(image)[first + line + k]);
    }
    EXPECT_TRUE(Holds(Product(ValueOf(spec.Bind(ValueOf(image.Sliced(2, {first, first + 2})))),
                              Make(kF32, {4, 4}, {1, 0, 0, 0, 0}), 4, 4),
                      patches));
  }
}

}  // namespace
}  // namespace kiln
