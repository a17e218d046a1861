#include "kiln/ops/weights/weight_file.h"

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <sstream>
#include <string>

#include "kiln/kiln_c.h"
#include "kiln/ops/weights/weight_file_format.h"
#include "kiln/tests/support/child_process.h"
#include "kiln/tests/support/fixtures.h"

namespace kiln {
namespace {

using weight_file::Header;
using weight_file::Record;

absl::Span<const std::byte> AsBytes(const std::string& text) {
  return {reinterpret_cast<const std::byte*>(text.data()), text.size()};
}

class WeightFileTest : public TensorsTest {
 protected:
  void SetUp() override {
    folder_ = testing::TempDir() + "kiln-XXXXXX";
    ASSERT_NE(mkdtemp(folder_.data()), nullptr);
    path_ = folder_ + "/model.kiln";
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  PackedWeights Pack(const WeightFormat& format, int64_t k, int64_t n) {
    const DType type = format.type == WeightType::kInt8 ? DType::kU8 : DType::kF32;
    return ValueOf(PackWeights(Context::Default(), Random(type, {k, n}), format));
  }
  // As "a" and "b".
  absl::Status Save(const PackedWeights& weights) const {
    WeightFileWriter writer = ValueOf(WeightFileWriter::Create(path_));
    writer.Add("a", weights).IgnoreError();
    writer.Add("b", weights).IgnoreError();
    return std::move(writer).Commit();
  }
  // Returns the file's contents.
  std::string SaveSmall() {
    EXPECT_THAT(Save(Pack({WeightType::kF32}, 1, 3)), IsOk());
    return Contents(path_);
  }
  static std::string Contents(const std::string& path) {
    return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
  }
  absl::Status OpenAndVerify(const std::string& contents) const {
    std::ofstream(path_) << contents;
    const absl::StatusOr<WeightFile> file = WeightFile::Open(path_);
    if (!file.ok()) return file.status();
    absl::Status status;
    for (const WeightFile::Entry& entry : file->entries())
      status.Update(file->Get(entry.name).status());
    return status;
  }
  Values Product(const PackedWeights& weights) {
    const bool integer = weights.weight_format().type == WeightType::kInt8;
    const TensorView a = Make(integer ? DType::kI8 : DType::kF32, {1, weights.depth()}, {1, -2, 5});
    const MutableView c = Make(DType::kF32, {1, weights.n()});
    EXPECT_THAT(MatMul(a, weights, c, {.quantization = {.a_zero_point = integer ? 3.0 : 0.0}}),
                IsOk());
    return Elements(c);
  }
  int64_t FileCount() const {
    return std::distance(std::filesystem::directory_iterator(folder_), {});
  }

  std::string folder_;
  std::string path_;
};

TEST(Crc32Test, IsThatOfZlib) {
  EXPECT_EQ(Crc32(AsBytes("123456789")), 0xCBF43926);
  EXPECT_EQ(Crc32(AsBytes("456789"), Crc32(AsBytes("123"))), 0xCBF43926);
}

TEST(Crc32Test, EveryLengthAndAlignmentMatchesTheDefinition) {
  std::string text(600, '\0');
  for (size_t i = 0; i < text.size(); ++i) text[i] = static_cast<char>(i * i * 31 + i / 7);
  for (size_t begin = 0; begin < 16; ++begin) {
    const auto before = static_cast<uint32_t>(begin * 0x9E3779B9);
    uint32_t remainder = ~before;
    for (size_t end = begin; end < text.size(); ++end) {
      ASSERT_EQ(Crc32(AsBytes(text).subspan(begin, end - begin), before), ~remainder)
          << begin << " to " << end;
      remainder ^= static_cast<uint8_t>(text[end]);
      for (int bit = 0; bit < 8; ++bit) remainder = (remainder >> 1) ^ (remainder % 2 * 0xEDB88320);
    }
  }
}

TEST_F(WeightFileTest, AFlippedBitIsRefusedInAnyShareAndCannotBeSavedAgain) {
  for (const WeightType type : {WeightType::kF32, WeightType::kInt8, WeightType::kQ4_0}) {
    SCOPED_TRACE(WeightTypeName(type));
    const PackedWeights packed = Pack({type}, 1024, 48);  // As f32, it is checked in two pieces.
    ASSERT_THAT(Save(packed), IsOk());
    std::string text = Contents(path_);
    text[sizeof(Header) + packed.view().total_bytes() - 1] ^= 1;
    std::ofstream(path_) << text;

    const WeightFile file = ValueOf(WeightFile::Open(path_));
    EXPECT_THAT(file.Get("b"), IsOk());
    EXPECT_THAT(file.Get("a", {32, 48}), FailsWith("is damaged"));
    EXPECT_THAT(file.Get("a"), FailsWith("is damaged"));

    const WeightFile unchecked = ValueOf(WeightFile::Open(path_, {.verify = false}));
    EXPECT_THAT(unchecked.Verify("a"), FailsWith("is damaged"));
    WeightFileWriter writer = ValueOf(WeightFileWriter::Create(path_));
    EXPECT_THAT(writer.Add("a", ValueOf(unchecked.Get("a", {32, 48}))), FailsWith("is damaged"));
    EXPECT_THAT(writer.Add("a", ValueOf(ValueOf(unchecked.Get("a")).Columns({32, 48}))),
                FailsWith("is damaged"));
    EXPECT_THAT(writer.Add("b", ValueOf(unchecked.Get("b"))), IsOk());
  }
}

TEST_F(WeightFileTest, AttachmentsAreCheckedAndEachMappingOfOneIsPrivate) {
  EXPECT_EQ(SaveSmall()[offsetof(Header, version)], 1) << "the first release must read this file";
  WeightFileWriter writer = ValueOf(WeightFileWriter::Create(path_));
  EXPECT_THAT(writer.Attach("note", AsBytes("abc")), IsOk());
  EXPECT_THAT(writer.Add("w", Pack({WeightType::kF32}, 1, 3)), IsOk());
  EXPECT_THAT(writer.Attach("empty", {}), IsOk());
  EXPECT_THAT(writer.Attach("w", {}), FailsWith("in the file already"));
  ASSERT_THAT(std::move(writer).Commit(), IsOk());
  std::string text = Contents(path_);
  {
    const WeightFile file = ValueOf(WeightFile::Open(path_));
    EXPECT_EQ(file.entries().size(), 1);
    ASSERT_EQ(file.attachments().size(), 2);
    EXPECT_EQ(file.attachments()[0].bytes, 3);
    EXPECT_THAT(file.Get("w"), IsOk());
    EXPECT_THAT(file.Get("note"), FailsWith("has no weights named"));
    EXPECT_THAT(file.MapAttachment("w"), FailsWith("has no attachment named"));
    EXPECT_TRUE(ValueOf(file.MapAttachment("empty")).bytes.empty());
    const WeightFile::MappedBytes written = ValueOf(file.MapAttachment("note"));
    written.bytes[0] = std::byte{'x'};
    EXPECT_TRUE(AsBytes("abc") == ValueOf(file.MapAttachment("note")).bytes);
    EXPECT_EQ(Contents(path_), text);
  }
  text[sizeof(Header)] ^= 1;
  std::ofstream(path_) << text;
  const WeightFile file = ValueOf(WeightFile::Open(path_));
  EXPECT_THAT(file.MapAttachment("note"), FailsWith("is damaged"));
  EXPECT_THAT(file.Verify("note"), FailsWith("is damaged"));
}

TEST_F(WeightFileTest, CVerifiesUnlessTheOptionIsNegative) {
  std::string text = SaveSmall();
  text[sizeof(Header)] ^= 1;
  std::ofstream(path_) << text;
  for (const int32_t verify : {-1, 0, 1}) {
    const kiln_file_options options = {sizeof options, verify};
    kiln_file* file = nullptr;
    ASSERT_EQ(verify == 0 ? kiln_file_open(path_.c_str(), &file)
                          : kiln_file_open_with_options(path_.c_str(), &options, &file),
              KILN_OK);
    kiln_weights* weights = nullptr;
    EXPECT_EQ(kiln_file_get(file, "a", &weights), verify < 0 ? KILN_OK : KILN_DAMAGED);
    kiln_weights_destroy(weights);
    kiln_file_destroy(file);
  }
}

TEST_F(WeightFileTest, EveryTypeRunsFromTheMappingWholeOrInPart) {
  std::vector<WeightFormat> formats = {
      {WeightType::kNBits4, DType::kF16, ZeroPoints::kInteger, 16}};
  for (const WeightType type : WeightTypes()) formats.push_back({type});
  for (const WeightFormat& format : formats) {
    SCOPED_TRACE(format.ToString());
    const PackedWeights packed = Pack(format, 256, 41);
    const Values expected = Product(packed);
    ASSERT_THAT(Save(packed), IsOk());
    const PackedWeights whole = ValueOf(ValueOf(WeightFile::Open(path_)).Get("b"));
    const PackedWeights part = ValueOf(ValueOf(WeightFile::Open(path_)).Get("b", {16, 41}));
    EXPECT_EQ(whole.weight_format(), packed.weight_format());
    // Replacing the file leaves both mappings as they were.
    ASSERT_THAT(Save(ValueOf(packed.Columns({0, 16}))), IsOk());
    EXPECT_EQ(Product(whole), expected);
    EXPECT_EQ(Product(part), Values(expected.begin() + 16, expected.end()));
    const WeightFile file = ValueOf(WeightFile::Open(path_));
    EXPECT_THAT(file.Verify("a"), IsOk());
    EXPECT_EQ(Product(ValueOf(file.Get("a"))), Values(expected.begin(), expected.begin() + 16));
    EXPECT_THAT(file.Get("a", {1, 16}), FailsWith("multiple of 16"));
    EXPECT_THAT(file.Get("c"), FailsWith("no weights named \"c\""));
  }
}

TEST_F(WeightFileTest, EveryTruncationAndEveryChangedByteIsCalledWhatItIs) {
  const std::string good = SaveSmall();
  ASSERT_THAT(OpenAndVerify(good), IsOk());
  for (size_t i = 0; i < good.size(); ++i) {
    EXPECT_THAT(OpenAndVerify(good.substr(0, i)), FailsWith("is truncated")) << i;
    std::string changed = good;
    changed[i] ^= 0x10;
    EXPECT_THAT(OpenAndVerify(changed), FailsWith("is damaged")) << i;
  }
  EXPECT_THAT(OpenAndVerify(good + "x"), FailsWith("is damaged"));
  EXPECT_THAT(OpenAndVerify("{\"a\": 1}"), FailsWith("not a file of packed weights"));
}

TEST_F(WeightFileTest, RightChecksumsExcuseNoWrongField) {
  const std::string good = SaveSmall();
  // Edits the header and the second record.
  const auto forge = [&](const std::function<void(Header&, Record&)>& edit, char name = 'b') {
    std::string text = good;
    text.back() = name;
    char* const place = &text.back() - sizeof(Record);
    Header header;
    Record record;
    std::memcpy(&header, text.data(), sizeof header);
    std::memcpy(&record, place, sizeof record);
    const size_t index = header.index_offset;
    edit(header, record);
    std::memcpy(place, &record, sizeof record);
    header.index_checksum = Crc32(AsBytes(text).subspan(index));
    header.checksum = header.Checksum();
    std::memcpy(text.data(), &header, sizeof header);
    return OpenAndVerify(text);
  };
  EXPECT_THAT(forge([](Header&, Record&) {}), IsOk());
  EXPECT_THAT(forge([](Header&, Record&) {}, 'a'), FailsWith("twice"));
  EXPECT_THAT(forge([](Header& h, Record&) { h.version = 3; }), FailsWith("newer Kiln"));
  EXPECT_THAT(forge([](Header&, Record& r) { r.type = 200; }), FailsWith("newer Kiln"));
  EXPECT_THAT(forge([](Header& h, Record&) { h.index_offset = -1; }), FailsWith("outside"));
  EXPECT_THAT(forge([](Header&, Record& r) { r.name_bytes = -1; }), FailsWith("inside a record"));
  EXPECT_THAT(forge([](Header&, Record& r) { r.type = 0; }), FailsWith("is damaged"));
  EXPECT_THAT(forge([](Header&, Record& r) { r.n = 17; }), FailsWith("its shape takes"));
  for (const int64_t extent : {int64_t{-1}, INT64_MAX})
    EXPECT_THAT(forge([&](Header&, Record& r) { r.k = extent; }), FailsWith("out of range"));
  for (const int64_t offset : {0, 64, 129, 192, -64})
    EXPECT_THAT(forge([&](Header&, Record& r) { r.offset = offset; }), FailsWith("cannot lie"));
}

TEST_F(WeightFileTest, AWriteThatDoesNotFinishLeavesTheOldFileAndNoOther) {
  const std::string old = SaveSmall();
  const PackedWeights large = Pack({WeightType::kF32}, 64, 64);
  {
    WeightFileWriter abandoned = ValueOf(WeightFileWriter::Create(path_));
    EXPECT_THAT(abandoned.Add("a", large), IsOk());
    EXPECT_THAT(abandoned.Add("a", large), FailsWith("already"));
  }
  EXPECT_TRUE(PassesInChild([&] {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit limit = {20000, 20000};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    EXPECT_THAT(Save(large), FailsWith("model.kiln: File too large"));
  }));
  EXPECT_EQ(FileCount(), 1);
  const testing::AssertionResult death = PassesInChild([&] {
    WeightFileWriter killed = ValueOf(WeightFileWriter::Create(path_));
    if (killed.Add("a", large).ok()) raise(SIGKILL);
  });
  EXPECT_THAT(death.message(), testing::EndsWith("signal 9"));
  EXPECT_EQ(Contents(path_), old);
  EXPECT_THAT(WeightFileWriter::Create(folder_), FailsWith("directory"));
  EXPECT_THAT(WeightFileWriter::Create(folder_ + "/absent/x"), FailsWith("No such file"));
}

TEST_F(WeightFileTest, CPacksIntoItsOwnMemoryByColumnsAndSavesAndLoads) {
  const TensorView w = Random(DType::kF32, {64, 40});
  kiln_pack_options options = {.size = sizeof options, .type = "q4_0", .total_cols = 40};
  ASSERT_EQ(kiln_packed_weights_bytes(40, 64, &options, &options.memory_bytes), KILN_OK);
  options.memory = Make(DType::kU8, {static_cast<int64_t>(options.memory_bytes)}).data();
  for (const Range columns : {Range{32, 40}, {0, 32}}) {
    const kiln_view part = {const_cast<std::byte*>(w.data()) + 4 * columns.begin,
                            KILN_F32,
                            2,
                            {64, columns.size()},
                            {40, 1}};
    options.first_col = columns.begin;
    ASSERT_EQ(kiln_pack(nullptr, &part, &options, nullptr), KILN_OK) << kiln_last_error();
  }
  kiln_weights* weights = nullptr;
  ASSERT_EQ(kiln_weights_wrap(40, 64, &options, &weights), KILN_OK);
  const kiln_named_weights entry = {"w", weights};
  ASSERT_EQ(kiln_file_save(path_.c_str(), &entry, 1), KILN_OK);
  kiln_weights_destroy(weights);
  EXPECT_TRUE(ValueOf(ValueOf(WeightFile::Open(path_)).Get("w")) ==
              ValueOf(PackWeights(Context::Default(), w, {WeightType::kQ4_0})));

  kiln_file* file = nullptr;
  ASSERT_EQ(kiln_file_open(path_.c_str(), &file), KILN_OK);
  EXPECT_STREQ(kiln_file_name(file, 0), "w");
  EXPECT_EQ(kiln_file_name(file, 1), nullptr);
  EXPECT_EQ(kiln_file_verify(file, "w"), KILN_OK);
  EXPECT_EQ(kiln_file_get(file, "x", &weights), KILN_NOT_FOUND);
  ASSERT_EQ(kiln_file_get_columns(file, "w", 16, 40, &weights), KILN_OK);
  kiln_file_destroy(file);
  kiln_weights_info info = {sizeof info};
  ASSERT_EQ(kiln_weights_get_info(weights, &info), KILN_OK);
  EXPECT_THAT(info, testing::FieldsAre(sizeof info, testing::StrEq("q4_0"), 24, 64, 32 * 2 * 18));
  kiln_weights_destroy(weights);
  std::filesystem::resize_file(path_, 100);
  EXPECT_EQ(kiln_file_open(path_.c_str(), &file), KILN_DAMAGED);
}

}  // namespace
}  // namespace kiln
