// Each reader, and then a use of whatever it accepted.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kiln/bench/check/seeded_problem.h"
#include "kiln/bench/cli/checkpoint/checkpoint.h"
#include "kiln/bench/cli/checkpoint/checkpoint_files.h"
#include "kiln/bench/cli/checkpoint/checkpoint_matrices.h"
#include "kiln/bench/cli/checkpoint/gguf_model.h"
#include "kiln/bench/cli/checkpoint/quantized_checkpoint.h"
#include "kiln/bench/cli/files/npy.h"
#include "kiln/bench/cli/files/safetensors.h"
#include "kiln/bench/cli/files/shape_list.h"
#include "kiln/bench/cli/report/html_report.h"
#include "kiln/bench/cli/report/run_tables.h"
#include "kiln/kiln.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/tuning/tuning_file.h"
#include "kiln/ops/tuning/tuning_table.h"
#include "kiln/ops/weights/weight_file_format.h"
#include "kiln/tests/fuzz/targets.h"

namespace kiln::fuzz {
namespace {

// The path of a file in memory that holds these bytes until the next call.
std::string FileOf(absl::string_view bytes) {
  static const int file = memfd_create("input", 0);
  Require(
      ftruncate(file, 0) == 0 && pwrite(file, bytes.data(), bytes.size(), 0) == std::ssize(bytes),
      "cannot write the input");
  return absl::StrCat("/proc/self/fd/", file);
}

// A refusal has a message, and no file can put a terminal's control codes in it.
template <typename T>
bool Accepted(const absl::StatusOr<T>& result) {
  const absl::string_view message = result.status().message();
  const auto is_code = [](char c) { return absl::ascii_iscntrl(c) && c != '\n'; };
  Require(result.ok() || (!message.empty() && std::ranges::none_of(message, is_code)), message);
  return result.ok();
}

void UseArray(const absl::StatusOr<cli::Array>& array, size_t file_bytes) {
  if (!Accepted(array)) return;
  Require(array->bytes <= static_cast<int64_t>(file_bytes), "an array is larger than its file");
  const absl::StatusOr<LayoutSpan> span = array->view().layout().Span();
  Require(!span.ok() || span->bytes.end <= array->bytes, "an array's view leaves its memory");
}

// Mutations would otherwise never get past the checksums.
std::string WithRightChecksums(std::string file) {
  weight_file::Header header;
  if (file.size() < sizeof header) return file;
  std::memcpy(&header, file.data(), sizeof header);
  header.file_bytes = file.size();
  const absl::Span<const std::byte> all(reinterpret_cast<std::byte*>(file.data()), file.size());
  header.index_checksum = Crc32(all.subspan(std::min(header.index_offset, file.size())));
  header.checksum = header.Checksum();
  std::memcpy(file.data(), &header, sizeof header);
  return file;
}

void UseWeights(const PackedWeights& weights) {
  const int64_t n = weights.n();
  const int64_t k = weights.depth();
  if (std::max(n, k) > 4096) return;  // Empty weights may have any number of the other.
  std::vector<float> values(n * k), a(k, 1), c(n);
  Require(weights.Unpack(View(values.data(), k, n)).ok(), "loaded weights do not unpack");
  static const std::array contexts = {Context({.threads = 1}),
                                      Context({.threads = 1, .isa = Isa::kPortable})};
  for (const Context& context : contexts) {
    const absl::Status status =
        MatMul(context, View(a.data(), 1, k), weights, View(c.data(), 1, n));
    Require(status.ok(), status.message());
  }
}

// Any setting that a file can hold must give the reference's bits.
void UseTuning(const Tuning& tuning, uint64_t seed) {
  static const Context context({.threads = 2});
  EngineOf(context).tunings().trial() = {tuning};
  EngineOf(context).NextEpoch();
  std::vector<std::vector<std::byte>> memory;
  SeededValues random(seed, [&](int64_t bytes) { return memory.emplace_back(bytes).data(); });
  using enum ProductKind;
  const ProductKind kind = std::array{kF32, kInt8, kNarrowBlocks, kByteBlocks}[seed % 4];
  const absl::Status status = SeededProblem{kind, 2000}.Run(random, context).status;
  Require(status.ok(), status.message());
}

}  // namespace

void Npy(absl::string_view bytes) { UseArray(cli::ReadNpy(FileOf(bytes)), bytes.size()); }

void Safetensors(absl::string_view bytes) {
  UseArray(cli::ReadSafetensor(FileOf(bytes), "w"), bytes.size());
}

// Mutated bytes would seldom keep a header's shapes and offsets in step. So each line of the input
// is a tensor's name, type and extents, and the file is made from those.
void CheckpointLayers(absl::string_view bytes) {
  nlohmann::json header = nlohmann::json::object();
  uint64_t size = 0;
  for (const absl::string_view line : absl::StrSplit(bytes, '\n')) {
    const std::vector<std::string> words = absl::StrSplit(line, ' ');
    if (words.size() < 2 || header.contains(words[0])) continue;
    std::vector<uint32_t> shape(words.size() - 2);
    uint64_t length = absl::EndsWith(words[1], "8") ? 1 : absl::EndsWith(words[1], "16") ? 2 : 4;
    for (size_t i = 0; i < shape.size(); ++i) {
      if (!absl::SimpleAtoi(words[i + 2], &shape[i])) return;
      length *= shape[i];
      if (length > 1 << 14) return;
    }
    header[words[0]] = {
        {"dtype", words[1]}, {"shape", shape}, {"data_offsets", {size, size + length}}};
    size += length;
  }
  const std::string text = header.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  const uint64_t text_bytes = text.size();
  const std::string file =
      std::string(reinterpret_cast<const char*>(&text_bytes), 8) + text + std::string(size, '\0');
  const absl::StatusOr<cli::Checkpoint> checkpoint = cli::Checkpoint::Open({FileOf(file)});
  if (!Accepted(checkpoint) || !cli::CheckUnquantized(*checkpoint, {}).ok()) return;
  const cli::WeightOrders orders(*checkpoint);
  for (const auto& [name, tensor] : checkpoint->tensors) {
    for (const cli::CheckpointMatrix& matrix : cli::MatricesOf(*checkpoint, orders, name)) {
      const absl::StatusOr<cli::Array> array = cli::ReadArray(tensor.file, matrix.stored);
      Require(array.ok(), array.status().message());
      UseArray(array, tensor.bytes);
    }
  }
}

void Gguf(absl::string_view bytes) {
  const absl::StatusOr<cli::GgufModel> model = cli::GgufModel::Open({FileOf(bytes)});
  if (!Accepted(model)) return;
  static const Context context({.threads = 1});
  for (const cli::GgufMatrix& matrix : model->matrices) {
    if (matrix.is_quantized()) {
      const absl::StatusOr<PackedWeights> weights = matrix.PackItsBlocks(context);
      Require(weights.ok(), weights.status().message());
      UseWeights(*weights);
    } else {
      const absl::StatusOr<cli::Array> array = cli::ReadArray(matrix.file, matrix.AsArray());
      Require(array.ok(), array.status().message());
      UseArray(array, bytes.size());
    }
  }
}

void ShardIndex(absl::string_view bytes) {
  const absl::StatusOr<cli::ShardOfTensor> shards = cli::ParseShardIndex(bytes);
  if (!Accepted(shards)) return;
  for (const auto& [tensor, shard] : *shards) {
    Require(!shard.empty() && shard[0] != '/' && !absl::StrContains("/" + shard + "/", "/../"),
            "a shard lies outside its index's folder");
  }
}

void ModelConfig(absl::string_view bytes) { Accepted(cli::ParseModelConfig(bytes)); }

void PackedWeightFile(absl::string_view bytes) {
  Accepted(WeightFile::Open(FileOf(bytes)));
  const auto file =
      WeightFile::Open(FileOf(WithRightChecksums(std::string(bytes))), {.verify = false});
  if (!Accepted(file)) return;
  for (const WeightFile::Entry& entry : file->entries()) {
    file->Verify(entry.name).IgnoreError();
    for (const auto& weights :
         {file->Get(entry.name), file->Get(entry.name, {entry.n / 16 * 16, entry.n})}) {
      Require(weights.ok(), weights.status().message());
      UseWeights(*weights);
    }
  }
  for (const WeightFile::Attachment& attachment : file->attachments()) {
    const auto mapped = file->MapAttachment(attachment.name);
    Require(mapped.ok(), mapped.status().message());
    for (std::byte& byte : mapped->bytes) byte = ~byte;
  }
}

void TuningFile(absl::string_view bytes) {
  const absl::StatusOr<TuningsByCpu> all = ReadTuningFile(FileOf(bytes));
  if (!Accepted(all) || all->empty() || all->begin()->second.empty()) return;
  const auto& [problem, entry] = *all->begin()->second.begin();
  UseTuning(entry.tuning, std::hash<std::string>()(problem));
}

void ShapeList(absl::string_view bytes) {
  const absl::StatusOr<std::vector<cli::CsvRow>> rows = cli::ParseCsv(bytes);
  if (!Accepted(rows)) return;
  std::vector<std::string> ignored;
  const absl::StatusOr<std::vector<cli::Workload>> list = cli::ReadShapeList(*rows, {}, ignored);
  if (!Accepted(list)) return;
  const auto text = [](const auto& shape) { return shape.ToString(); };
  for (const cli::Workload& workload : *list) {
    const std::string written = std::visit(text, workload.shape);
    const absl::StatusOr<cli::AnyShape> again = cli::ParseAnyShape(written);
    Require(again.ok() && std::visit(text, *again) == written, "a shape does not read back");
  }
}

void SavedRun(absl::string_view bytes) {
  const absl::StatusOr<bench::SavedRun> run = bench::SavedRun::FromJson(bytes);
  if (!Accepted(run)) return;
  Require(!absl::StrContains(cli::HtmlReport(*run), "<x"), "a name became a tag");
  Require(cli::Compare(*run, *run, 0).table.Markdown().find('\x1B') == std::string::npos,
          "a name became a control code");
  const absl::StatusOr<bench::SavedRun> again = bench::SavedRun::FromJson(run->ToJson());
  Require(again.ok() && again->ToJson() == run->ToJson(), "a run does not read back");
}

void SerialisedFormat(absl::string_view text) {
  const std::vector<uint8_t> bytes(text.begin(), text.end());
  for (const auto& device : {std::optional<ImageDevice>(), std::optional(ImageDevice{64})}) {
    const absl::StatusOr<TensorFormat> format = TensorFormat::Deserialize(bytes, device);
    if (!Accepted(format)) continue;
    Require(format->Serialize() == bytes, "a format does not write back");
    Accepted(Layout::Contiguous(DType::kF32, {2, 3, 4}, *format));
  }
}

}  // namespace kiln::fuzz
