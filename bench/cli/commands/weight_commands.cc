// The commands for files of packed weights: pack and inspect.

#include <fnmatch.h>
#include <kiln/kiln.h>

#include <algorithm>
#include <cstdio>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kiln/bench/cli/checkpoint/checkpoint_matrices.h"
#include "kiln/bench/cli/checkpoint/quantized_checkpoint.h"
#include "kiln/bench/cli/commands/commands.h"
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

  WeightType type = WeightType::kAuto;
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
    return absl::InvalidArgumentError(absl::StrCat(
        "nothing tells whether ", Quote(matrix.name),
        " is stored KxN, as in GPT-2, or NxK, as in StarCoder. Put the model's config.json beside "
        "it, or add --kxn '*.c_*.weight' or --nxk '*.c_*.weight'"));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Matrix>> ChooseMatrices(const Checkpoint& checkpoint,
                                                   const PackArguments& arguments) {
  std::set<std::string> skipped;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    if (MatchesAny(arguments.skip, name)) skipped.insert(name);
  }
  KILN_RETURN_IF_ERROR(CheckUnquantized(checkpoint, skipped));

  const WeightOrders orders(checkpoint);
  std::vector<Matrix> matrices;
  std::vector<std::string> others;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    const std::vector<CheckpointMatrix> parts = MatricesOf(checkpoint, orders, name);
    for (const CheckpointMatrix& part : parts) matrices.push_back({part});
    if (parts.empty() && !skipped.contains(name)) others.push_back(name);
  }
  for (const std::string& pattern : arguments.skip) {
    if (std::ranges::none_of(skipped,
                             [&](const std::string& name) { return Matches(pattern, name); }))
      KILN_RETURN_IF_ERROR(CheckPattern(pattern, matrices));
  }
  for (const auto* patterns : {&arguments.kxn, &arguments.nxk}) {
    for (const std::string& pattern : *patterns)
      KILN_RETURN_IF_ERROR(CheckPattern(pattern, matrices));
  }
  KILN_RETURN_IF_ERROR(AssignTypes(arguments.types, matrices));
  std::erase_if(matrices, [&](const Matrix& m) { return MatchesAny(arguments.skip, m); });
  if (matrices.empty())
    return absl::NotFoundError("there is no matrix of f64, f32, f16 or bf16 to pack");
  KILN_RETURN_IF_ERROR(AssignOrders(arguments, matrices));
  if (!others.empty()) {
    Note(absl::StrCat("left out ", others.size(),
                      " tensor(s) that are vectors, indices or masks, such as ",
                      Quote(others.front())));
  }
  return matrices;
}

absl::StatusOr<PackedWeights> PackMatrixOf(const Context& context, const InputFile& file,
                                           const Matrix& matrix, ProgressBar& progress) {
  KILN_ASSIGN_OR_RETURN(const Array array, ReadArray(file, matrix.stored));
  const TensorView w = matrix.order == WeightOrder::kKxN ? array.view() : array.view().Transposed();
  WeightFormat format = {matrix.type};
  std::string notice = array.notice;
  if (GgmlBlockBytes(format.type) != 0 && !format.Validate(w.cols(), w.rows()).ok()) {
    notice = absl::StrFormat("kept as %s, since K = %d is not whole %s blocks",
                             DTypeName(w.dtype()), w.rows(), WeightTypeName(format.type));
    format = {};
  }
  // What holds for a stack's first matrix holds for the rest.
  if (!notice.empty() && (matrix.name == matrix.tensor || matrix.name == matrix.tensor + ".0")) {
    progress.Clear();
    Note(absl::StrCat(Quote(matrix.tensor), ": ", notice));
  }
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
  KILN_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(arguments.inputs));
  KILN_ASSIGN_OR_RETURN(const std::vector<Matrix> matrices, ChooseMatrices(checkpoint, arguments));
  int64_t elements = 0;
  for (const Matrix& matrix : matrices) elements += matrix.elements();
  ProgressBar progress("packing", elements);
  int64_t bytes = 0;
  for (const Matrix& matrix : matrices) {
    const Checkpoint::Tensor& tensor = checkpoint.tensors.at(matrix.tensor);
    const absl::StatusOr<PackedWeights> packed =
        PackMatrixOf(context, tensor.file, matrix, progress);
    if (!packed.ok())
      return About(absl::StrCat(tensor.path, ": ", Quote(matrix.name)), packed.status());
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
  PrintTotal(stdout, path, std::ssize(file.entries()), bytes);
  return first_damage;
}

}  // namespace kiln::cli
