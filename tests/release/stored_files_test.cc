// What users stored with a release opens, whole, in every later one. The files in files/ were
// written by release 0.1.0, and must never be written again.

#include <gtest/gtest.h>

#include <fstream>
#include <map>
#include <regex>
#include <sstream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kiln/tests/release/fixed_inputs.h"

namespace kiln {
namespace {

using testing::AllOf;
using testing::HasSubstr;

std::string PathOf(const std::string& name) { return absl::StrCat(KILN_STORED_FILES, "/", name); }

std::string Contents(const std::string& path) {
  std::stringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

// What weights-1.kiln was made of.
std::map<std::string, PackedWeights> StoredWeights() {
  constexpr int64_t kColumns = 19;
  const Context& context = Context::Default();
  FixedInputs inputs("stored weights");
  std::map<std::string, PackedWeights> weights;
  for (const DType type : {DType::kF32, DType::kF16, DType::kBF16, DType::kU8, DType::kI8})
    weights.emplace(DTypeName(type),
                    ValueOf(PackWeights(context, inputs.Draw(type, {5, kColumns}))));
  for (const PinnedBlockType& row : PinnedBlockTypes())
    weights.emplace(WeightTypeName(row.type), inputs.Blocks(context, row, kColumns, 256));
  for (const WeightFormat& format : PinnedNBitsFormats()) {
    if (format.block_size <= 64)
      weights.emplace(format.ToString(), inputs.NBits(context, format, 3, 70));
  }
  return weights;
}

TEST(StoredFilesTest, PackedWeightFileOfVersion1) {
  const WeightFile file = ValueOf(WeightFile::Open(PathOf("weights-1.kiln")));
  const std::map<std::string, PackedWeights> sources = StoredWeights();
  ASSERT_EQ(file.entries().size(), sources.size());
  for (const auto& [name, source] : sources) {
    SCOPED_TRACE(name);
    EXPECT_THAT(file.Verify(name), IsOk());
    const PackedWeights stored = ValueOf(file.Get(name));
    EXPECT_EQ(stored.weight_format(), source.weight_format());
    EXPECT_TRUE(stored == source);
    EXPECT_EQ(stored.sums(), source.sums());
  }
}

// The file's entries are for the portable kernels, which every CPU has.
TEST(StoredFilesTest, TuningFileOfVersion1) {
  const auto describe = [](const std::string& file, WeightType type, int rows = 24) {
    const Context context({.threads = 1, .isa = Isa::kPortable, .tuning_file = file});
    EXPECT_THAT(context.status(), IsOk());
    FixedInputs inputs("tuning");
    const TensorView w =
        inputs.Draw(type == WeightType::kInt8 ? DType::kI8 : DType::kF32, {256, 64});
    return ValueOf(PlanMatMul(context, ValueOf(PackWeights(context, w, {type})))).Describe(rows);
  };
  const ContextInfo host = Context::Default().info();
  const std::string path = testing::TempDir() + "kiln-stored-tuning.txt";
  std::ofstream(path) << std::regex_replace(
      Contents(PathOf("tuning-1.txt")), std::regex("\ncpu .*"),
      absl::StrCat("\ncpu ", host.cpu, ", L1 ", host.l1_bytes >> 10, " KiB, L2 ",
                   host.l2_bytes >> 10, " KiB"));
  for (const WeightType type :
       {WeightType::kF32, WeightType::kF16, WeightType::kBF16, WeightType::kInt8, WeightType::kQ4_0,
        WeightType::kQ8_0, WeightType::kQ4_K, WeightType::kQ6_K, WeightType::kNBits4,
        WeightType::kNBits8}) {
    EXPECT_THAT(describe(PathOf("tuning-1.txt"), type), HasSubstr("Tuning: "));
    EXPECT_THAT(describe(path, type), testing::ContainsRegex("Tuning: (default|[a-z_]+=)"))
        << WeightTypeName(type);
  }
  EXPECT_THAT(describe(path, WeightType::kF32, /*rows=*/48),
              AllOf(HasSubstr("tile_rows=3"), HasSubstr("prefetch_distance=-1"),
                    HasSubstr("Blocks of 12x32x256 in chunks of 6 rows")));
}

TEST(StoredFilesTest, SerializedTensorFormats) {
  const ImageDevice device = {64, ImageDevice::Vendor::kOther};
  const std::map<std::string, TensorFormat> formats = {
      {"default", TensorFormat()},
      {"low-bit", ValueOf(TensorFormat::LowBit(4))},
      {"image", ValueOf(TensorFormat::Image2DPack4(2, device))}};
  for (const auto& [name, format] : formats) {
    const std::string text = Contents(PathOf(absl::StrCat("tensor-format-", name, ".bin")));
    const std::vector<uint8_t> bytes(text.begin(), text.end());
    EXPECT_EQ(ValueOf(TensorFormat::Deserialize(bytes, device)), format) << name;
  }
}

}  // namespace
}  // namespace kiln
