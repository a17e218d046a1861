// The commands for files of packed weights: pack and inspect.

#include <fnmatch.h>
#include <kiln/kiln.h>

#include <algorithm>
#include <cstdio>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kiln/bench/cli/checkpoint/checkpoint_matrices.h"
#include "kiln/bench/cli/checkpoint/gguf_model.h"
#include "kiln/bench/cli/checkpoint/quantized_checkpoint.h"
#include "kiln/bench/cli/commands/commands.h"
#include "kiln/bench/cli/files/gguf.h"
#include "kiln/bench/cli/messages.h"
#include "kiln/bench/cli/progress_bar.h"
#include "kiln/bench/harness/files/output_file.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/ops/weights/output_heads.h"
#include "kiln/ops/weights/weight_file_format.h"

namespace kiln::cli {
namespace {

constexpr bench::FileKind kWeightFileKind = {
    "a file of packed weights", [](absl::string_view contents) {
      return absl::StartsWith(contents, {weight_file::kMagic.data(), weight_file::kMagic.size()});
    }};

struct Matrix : CheckpointMatrix {
  int64_t elements() const { return stored.shape[0] * stored.shape[1]; }

  std::string path;
  InputFile file;
  std::optional<GgufMatrix>
      quantized;  // If it is stored as blocks. Then `stored` has only a shape.
  WeightType type = WeightType::kAuto;
};

// A model's tensors. Those that --skip names may still be among the matrices.
struct ModelContents {
  std::vector<Matrix> matrices;
  std::vector<std::string> others;
  std::set<std::string> skipped;
};

bool Matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

// A pattern may name one expert, or the tensor that holds them all.
bool Matches(const std::string& pattern, const Matrix& matrix) {
  return Matches(pattern, matrix.name) || Matches(pattern, matrix.tensor);
}

template <typename Named>
bool MatchesAny(const std::vector<std::string>& patterns, const Named& named) {
  return std::ranges::any_of(patterns,
                             [&](const std::string& pattern) { return Matches(pattern, named); });
}

absl::Status CheckPattern(const std::string& pattern, const std::vector<Matrix>& matrices) {
  if (std::ranges::any_of(matrices, [&](const Matrix& m) { return Matches(pattern, m); }))
    return absl::OkStatus();
  return absl::NotFoundError(
      absl::StrCat("no matrix matches ", Quote(pattern), "; a pattern covers the whole name"));
}

// The type of a matrix that no pattern names.
WeightType UsualTypeFor(const std::string& tensor, WeightType type) {
  if (absl::EndsWith(tensor, "bias")) return WeightType::kAuto;  // The experts', one in each row.
  return IsOutputHead(tensor) || IsTokenTable(tensor) ? HeadTypeFor(type) : type;
}

// Each choice is NAME or PATTERN=NAME. Those with a pattern win, and then the later ones.
absl::Status AssignTypes(const std::vector<std::string>& choices, std::vector<Matrix>& matrices) {
  for (const std::string& choice : choices) {
    if (absl::StrContains(choice, '=')) continue;
    KILN_ASSIGN_OR_RETURN(const WeightType type, ParseWeightType(choice));
    for (Matrix& matrix : matrices) matrix.type = UsualTypeFor(matrix.tensor, type);
  }
  for (const std::string& choice : choices) {
    const size_t equals = choice.rfind('=');
    if (equals == choice.npos) continue;
    const std::string pattern = choice.substr(0, equals);
    KILN_ASSIGN_OR_RETURN(const WeightType type, ParseWeightType(choice.substr(equals + 1)));
    KILN_RETURN_IF_ERROR(CheckPattern(pattern, matrices));
    for (Matrix& matrix : matrices) {
      if (Matches(pattern, matrix)) matrix.type = type;
    }
  }
  return absl::OkStatus();
}

// Applies --kxn and --nxk, one of which every matrix of unknown order needs.
absl::Status AssignOrders(const PackArguments& arguments, std::vector<Matrix>& matrices) {
  for (Matrix& matrix : matrices) {
    const bool is_kxn = MatchesAny(arguments.kxn, matrix);
    const bool is_nxk = MatchesAny(arguments.nxk, matrix);
    if (is_kxn && is_nxk)
      return absl::InvalidArgumentError(Quote(matrix.name) + " matches both --kxn and --nxk");
    if (is_kxn || is_nxk) matrix.order = is_kxn ? WeightOrder::kKxN : WeightOrder::kNxK;
    if (matrix.order) continue;
    if (matrix.name != matrix.tensor) {
      return absl::InvalidArgumentError(absl::StrCat(
          "nothing tells whether ", Quote(matrix.tensor),
          " is stored [E, K, N], as gpt-oss's experts are, or [E, N, K], as most others are. Name "
          "it with --kxn or --nxk, or with --skip if it is no stack of matrices"));
    }
    return absl::InvalidArgumentError(absl::StrCat(
        "nothing tells whether ", Quote(matrix.name),
        " is stored KxN, as in GPT-2, or NxK, as in StarCoder. Put the model's config.json beside "
        "it, or add --kxn '*.c_*.weight' or --nxk '*.c_*.weight'"));
  }
  return absl::OkStatus();
}

absl::StatusOr<ModelContents> ContentsOfCheckpoint(const PackArguments& arguments) {
  KILN_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(arguments.inputs));
  ModelContents contents;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    if (MatchesAny(arguments.skip, name)) contents.skipped.insert(name);
  }
  KILN_RETURN_IF_ERROR(CheckUnquantized(checkpoint, contents.skipped));

  const WeightOrders orders(checkpoint);
  for (const auto& [name, tensor] : checkpoint.tensors) {
    const std::vector<CheckpointMatrix> parts = MatricesOf(checkpoint, orders, name);
    for (const CheckpointMatrix& part : parts)
      contents.matrices.push_back({part, tensor.path, tensor.file});
    if (parts.empty() && !contents.skipped.contains(name)) contents.others.push_back(name);
  }
  return contents;
}

absl::StatusOr<ModelContents> ContentsOfGguf(const PackArguments& arguments) {
  KILN_ASSIGN_OR_RETURN(GgufModel model, GgufModel::Open(arguments.inputs));
  ModelContents contents = {.others = model.others};
  const auto skip = [&](const std::string& name) {
    return MatchesAny(arguments.skip, name) && contents.skipped.insert(name).second;
  };
  std::erase_if(contents.others, skip);
  std::erase_if(model.unsupported, [&](const auto& entry) { return skip(entry.first); });
  if (!model.unsupported.empty()) {
    return absl::UnimplementedError(absl::StrCat(
        arguments.inputs.front(), " has ", absl::StrJoin(model.DescribeUnsupported(), "; and "),
        ". Use a file of other types, or leave them out with --skip"));
  }
  for (const GgufMatrix& source : model.matrices) {
    Matrix matrix = {{source.name,
                      source.tensor,
                      {.shape = {source.n, source.k}},
                      source.is_transposed_filter ? WeightOrder::kKxN : WeightOrder::kNxK},
                     source.path,
                     source.file};
    if (source.is_quantized())
      matrix.quantized = source;
    else
      matrix.stored = source.AsArray();
    contents.matrices.push_back(std::move(matrix));
  }
  return contents;
}

absl::StatusOr<std::vector<Matrix>> ChooseMatrices(const PackArguments& arguments) {
  const bool is_gguf = std::ranges::any_of(arguments.inputs, IsGguf);
  if (is_gguf && !arguments.kxn.empty())
    return absl::InvalidArgumentError("--kxn does not apply to GGUF, whose matrices are all NxK");
  KILN_ASSIGN_OR_RETURN(ModelContents contents,
                        is_gguf ? ContentsOfGguf(arguments) : ContentsOfCheckpoint(arguments));
  std::vector<Matrix> matrices = std::move(contents.matrices);
  const std::vector<std::string>& others = contents.others;
  for (const std::string& pattern : arguments.skip) {
    if (std::ranges::none_of(contents.skipped,
                             [&](const std::string& name) { return Matches(pattern, name); }))
      KILN_RETURN_IF_ERROR(CheckPattern(pattern, matrices));
  }
  for (const auto* patterns : {&arguments.kxn, &arguments.nxk}) {
    for (const std::string& pattern : *patterns)
      KILN_RETURN_IF_ERROR(CheckPattern(pattern, matrices));
  }
  KILN_RETURN_IF_ERROR(AssignTypes(arguments.types, matrices));
  std::erase_if(matrices, [&](const Matrix& m) { return MatchesAny(arguments.skip, m); });
  if (matrices.empty()) {
    return absl::NotFoundError(
        absl::StrCat("there is no matrix ", is_gguf ? "" : "of f64, f32, f16 or bf16 ", "to pack"));
  }
  KILN_RETURN_IF_ERROR(AssignOrders(arguments, matrices));
  if (!others.empty()) {
    Note(absl::StrCat("left out ", others.size(),
                      " tensor(s) that are vectors, indices or masks, such as ",
                      Quote(others.front())));
  }
  const auto requantized = std::ranges::count_if(matrices, [](const Matrix& m) {
    return m.quantized && m.type != m.quantized->type && !QuantLayoutOf({m.type}).empty();
  });
  if (requantized > 0) {
    Note(absl::StrCat(
        "--type quantises ", requantized,
        " matrices a second time, which adds error. Without it they keep their blocks"));
  }
  return matrices;
}

absl::StatusOr<Array> Dequantize(const Context& context, const GgufMatrix& matrix) {
  KILN_ASSIGN_OR_RETURN(const PackedWeights blocks, matrix.PackItsBlocks(context));
  KILN_ASSIGN_OR_RETURN(Array array, Array::Allocate(DType::kF32, {matrix.n, matrix.k}));
  KILN_RETURN_IF_ERROR(blocks.Unpack(array.view().Transposed()));
  return array;
}

absl::StatusOr<PackedWeights> PackMatrixOf(const Context& context, const Matrix& matrix,
                                           ProgressBar& progress) {
  const std::optional<GgufMatrix>& quantized = matrix.quantized;
  if (quantized && (matrix.type == WeightType::kAuto || matrix.type == quantized->type))
    return quantized->PackItsBlocks(context);
  KILN_ASSIGN_OR_RETURN(const Array array, quantized ? Dequantize(context, *quantized)
                                                     : ReadArray(matrix.file, matrix.stored));
  const TensorView w = matrix.order == WeightOrder::kKxN ? array.view() : array.view().Transposed();
  WeightFormat format = {matrix.type};
  std::string notice = array.notice;
  if (GgmlBlockBytes(format.type) != 0 && !format.Validate(w.cols(), w.rows()).ok()) {
    notice = absl::StrFormat("kept as %s, since K = %d is not whole %s blocks",
                             quantized ? WeightTypeName(quantized->type) : DTypeName(w.dtype()),
                             w.rows(), WeightTypeName(format.type));
    format = {};
  }
  // What holds for a stack's first matrix holds for the rest.
  if (!notice.empty() && (matrix.name == matrix.tensor || matrix.name == matrix.tensor + ".0")) {
    progress.Clear();
    Note(absl::StrCat(Quote(matrix.tensor), ": ", notice));
  }
  if (quantized && format.type == WeightType::kAuto) return quantized->PackItsBlocks(context);
  return PackWeights(context, w, format);
}

void PrintTotal(std::FILE* to, const std::string& path, int64_t count, int64_t bytes) {
  const double kibibytes = static_cast<double>(bytes) / 1024;
  absl::FPrintF(to, "%s: %d %s, %.1f %s\n", path, count, count == 1 ? "matrix" : "matrices",
                kibibytes < 1024 ? kibibytes : kibibytes / 1024, kibibytes < 1024 ? "KiB" : "MiB");
}

}  // namespace

absl::Status RunPack(const Context& context, const PackArguments& arguments) {
  KILN_RETURN_IF_ERROR(bench::CheckReplaceable(arguments.output, kWeightFileKind));
  KILN_ASSIGN_OR_RETURN(WeightFileWriter writer, WeightFileWriter::Create(arguments.output));
  KILN_ASSIGN_OR_RETURN(const std::vector<Matrix> matrices, ChooseMatrices(arguments));
  int64_t elements = 0;
  for (const Matrix& matrix : matrices) elements += matrix.elements();
  ProgressBar progress("packing", elements);
  int64_t bytes = 0;
  for (const Matrix& matrix : matrices) {
    const absl::StatusOr<PackedWeights> packed = PackMatrixOf(context, matrix, progress);
    if (!packed.ok())
      return About(absl::StrCat(matrix.path, ": ", Quote(matrix.name)), packed.status());
    KILN_RETURN_IF_ERROR(writer.Add(matrix.name, *packed));
    bytes += packed->view().total_bytes();
    progress.Advance(matrix.elements());
  }
  KILN_RETURN_IF_ERROR(std::move(writer).Commit());
  progress.Clear();
  PrintTotal(bench::StreamForSummary(arguments.output), arguments.output, std::ssize(matrices),
             bytes);
  return absl::OkStatus();
}

absl::Status RunInspect(const std::string& path) {
  KILN_ASSIGN_OR_RETURN(const WeightFile file, WeightFile::Open(path));
  constexpr absl::string_view kRow = "%-8s %8s %8s %12s  %-8s  %s\n";
  absl::PrintF(kRow, "type", "K", "N", "bytes", "checksum", "name");
  absl::Status first_damage;
  int64_t bytes = 0;
  for (const auto& [name, format, n, k, size] : file.entries()) {
    const absl::Status status = file.Verify(name);
    absl::PrintF(kRow, WeightTypeName(format.type), absl::StrCat(k), absl::StrCat(n),
                 absl::StrCat(size), status.ok() ? "ok" : "WRONG", absl::CHexEscape(name));
    first_damage.Update(status);
    bytes += size;
  }
  for (const auto& [name, size] : file.attachments()) {
    const absl::Status status = file.Verify(name);
    absl::PrintF(kRow, "bytes", "", "", absl::StrCat(size), status.ok() ? "ok" : "WRONG",
                 absl::CHexEscape(name));
    first_damage.Update(status);
  }
  PrintTotal(stdout, path, std::ssize(file.entries()), bytes);
  return first_damage;
}

}  // namespace kiln::cli
