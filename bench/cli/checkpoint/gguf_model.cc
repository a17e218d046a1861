#include "kiln/bench/cli/checkpoint/gguf_model.h"

#include <algorithm>
#include <filesystem>
#include <functional>
#include <numeric>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "kiln/bench/cli/checkpoint/checkpoint_matrices.h"
#include "kiln/bench/cli/files/gguf.h"
#include "kiln/bench/cli/messages.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/ops/weights/block_weights.h"

namespace kiln::cli {
namespace {

constexpr int64_t kMostGgufMatrices = 1 << 20;
// In a tensor of three axes, a last one shorter than this is taken for a filter's taps.
constexpr int64_t kLeastStackedDepth = 16;

// Null unless the type is a plain float.
const StoredType* FloatTypeOf(WeightType type) {
  const std::string name = absl::AsciiStrToUpper(WeightTypeName(type));
  const auto found = std::ranges::find(StoredTypes(), name, &StoredType::safetensors);
  return found != StoredTypes().end() ? &*found : nullptr;
}

absl::StatusOr<int64_t> BytesOfRows(WeightType type, int64_t n, int64_t k) {
  if (const StoredType* floats = FloatTypeOf(type)) return n * k * floats->bytes;
  return BlockBytes(type, n, k);
}

std::string EndOfPartName(uint64_t part, uint64_t parts) {
  return absl::StrFormat("-%05d-of-%05d.gguf", part + 1, parts);
}

struct GgufPart {
  static absl::StatusOr<GgufPart> Open(const std::string& path) {
    const absl::StatusOr<InputFile> file = InputFile::Open(path);
    absl::StatusOr<GgufHeader> header = file.ok() ? ReadGgufHeader(*file) : file.status();
    if (!header.ok()) return About(path, header.status());
    return GgufPart{path, *file, *std::move(header)};
  }

  std::string path;
  InputFile file;
  GgufHeader header;
};

class GgufModelBuilder {
 public:
  // Adds the file and, if it is a part, its siblings. They may have been added already.
  absl::Status AddModel(const std::string& path) {
    if (paths_.contains(std::filesystem::path(path).lexically_normal())) return absl::OkStatus();
    KILN_ASSIGN_OR_RETURN(const GgufPart named, GgufPart::Open(path));
    const GgufHeader& header = named.header;
    if (header.parts <= 1) return AddPart(named);

    absl::string_view stem = path;
    if (!absl::ConsumeSuffix(&stem, EndOfPartName(header.part, header.parts))) {
      return absl::InvalidArgumentError(absl::StrCat(path, ": it is part ", header.part + 1, " of ",
                                                     header.parts, ", so its name must end in ",
                                                     EndOfPartName(header.part, header.parts),
                                                     " for the others to be found"));
    }
    uint64_t tensors = 0;
    for (uint64_t i = 0; i < header.parts; ++i) {
      KILN_ASSIGN_OR_RETURN(const GgufPart part,
                            GgufPart::Open(absl::StrCat(stem, EndOfPartName(i, header.parts))));
      if (part.header.part != i || part.header.parts != header.parts) {
        return absl::InvalidArgumentError(absl::StrCat(
            part.path, ": its header does not say that it is part ", i + 1, " of ", header.parts));
      }
      KILN_RETURN_IF_ERROR(AddPart(part));
      tensors += part.header.tensors.size();
    }
    if (header.tensors_in_all_parts == 0 || header.tensors_in_all_parts == tensors)
      return absl::OkStatus();
    return absl::DataLossError(absl::StrCat(path, ": the parts should have ",
                                            header.tensors_in_all_parts, " tensors, but have ",
                                            tensors, ". They may be of different models"));
  }

  GgufModel Finish() && { return std::move(model_); }

 private:
  absl::Status AddPart(const GgufPart& part) {
    paths_.insert(std::filesystem::path(part.path).lexically_normal());
    std::vector<GgufTensor> tensors = part.header.tensors;
    std::ranges::sort(tensors, {}, &GgufTensor::offset);
    end_of_last_ = 0;
    shapes_in_part_.clear();
    for (const GgufTensor& tensor : tensors) shapes_in_part_[tensor.name] = tensor.shape;
    for (const GgufTensor& tensor : tensors) {
      KILN_RETURN_IF_ERROR(
          About(absl::StrCat(part.path, ": ", Quote(tensor.name)), AddTensor(part, tensor)));
    }
    return absl::OkStatus();
  }

  absl::Status AddTensor(const GgufPart& part, const GgufTensor& tensor) {
    if (!names_.insert(tensor.name).second) return absl::InvalidArgumentError("it comes twice");
    const Shape& shape = tensor.shape;
    const int64_t elements = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    const std::string type_name = GgmlTypeName(tensor.type);
    if (elements == 0 || type_name == "i32" || type_name == "i64") {
      model_.others.push_back(tensor.name);
      return absl::OkStatus();
    }
    const std::optional<WeightType> type = WeightTypeOfGgml(static_cast<int>(tensor.type));
    if (!type) {
      model_.unsupported[tensor.name] = type_name;
      return absl::OkStatus();
    }
    const int64_t k = shape.empty() ? 1 : shape.back();
    KILN_ASSIGN_OR_RETURN(const int64_t bytes, BytesOfRows(*type, elements / k, k));
    KILN_RETURN_IF_ERROR(part.file.Holds(tensor.offset, bytes, "it"));
    if (tensor.offset < std::exchange(end_of_last_, tensor.offset + bytes))
      return absl::DataLossError("damaged header: it overlaps another tensor");
    if (shape.size() < 2) {
      model_.others.push_back(tensor.name);
      return absl::OkStatus();
    }

    GgufMatrix matrix = {.name = tensor.name,
                         .tensor = tensor.name,
                         .type = *type,
                         .n = shape.rbegin()[1],
                         .k = k,
                         .path = part.path,
                         .file = part.file,
                         .offset = tensor.offset};
    const bool has_experts = shape.size() > 2 && absl::StrContains(tensor.name, "_exps");
    const auto shape_of = [&](const std::string& name) {
      const auto found = shapes_in_part_.find(name);
      return found != shapes_in_part_.end() ? found->second : Shape();
    };
    matrix.is_transposed_filter =
        !matrix.is_quantized() && IsTransposedFilter(tensor.name, shape, shape_of);
    matrix.is_filter = matrix.is_transposed_filter ||
                       (!has_experts && !matrix.is_quantized() &&
                        (shape.size() == 4 || (shape.size() == 3 && k < kLeastStackedDepth)));
    if (matrix.is_filter) {
      matrix.n = shape[0];
      matrix.k = elements / shape[0];
    }
    const int64_t count = elements / (matrix.n * matrix.k);
    if (count > kMostGgufMatrices - std::ssize(model_.matrices))
      return absl::OutOfRangeError(absl::StrCat("the limit is ", kMostGgufMatrices, " matrices"));
    for (int64_t i = 0; i < count; ++i) {
      if (has_experts || count > 1) matrix.name = absl::StrCat(tensor.name, ".", i);
      model_.matrices.push_back(matrix);
      matrix.offset += bytes / count;
    }
    return absl::OkStatus();
  }

  GgufModel model_;
  std::set<std::filesystem::path> paths_;
  std::set<std::string> names_;
  std::map<std::string, Shape> shapes_in_part_;
  uint64_t end_of_last_ = 0;  // Of the tensors so far in the part at hand.
};

}  // namespace

bool GgufMatrix::is_quantized() const { return FloatTypeOf(type) == nullptr; }

StoredArray GgufMatrix::AsArray() const { return {*FloatTypeOf(type), {n, k}, offset}; }

absl::StatusOr<PackedWeights> GgufMatrix::PackItsBlocks(const Context& context) const {
  KILN_ASSIGN_OR_RETURN(const int64_t bytes, BlockBytes(type, n, k));
  KILN_ASSIGN_OR_RETURN(Blob blocks, Blob::Allocate(bytes));
  KILN_RETURN_IF_ERROR(file.Read(offset, bytes, blocks.data()));
  return PackBlocks(context, blocks.bytes(), type, n, k);
}

absl::StatusOr<GgufModel> GgufModel::Open(const std::vector<std::string>& paths) {
  GgufModelBuilder builder;
  for (const std::string& path : paths) KILN_RETURN_IF_ERROR(builder.AddModel(path));
  return std::move(builder).Finish();
}

std::vector<std::string> GgufModel::DescribeUnsupported() const {
  std::map<std::string, std::vector<std::string>> by_type;
  for (const auto& [tensor, type] : unsupported) by_type[type].push_back(Quote(tensor));
  std::vector<std::string> sentences;
  sentences.reserve(by_type.size());
  for (const auto& [type, tensors] : by_type) {
    sentences.push_back(absl::StrCat(tensors.size(), " tensor(s) of the type ", type,
                                     ", which Kiln lacks: ", absl::StrJoin(tensors, ", ")));
  }
  return sentences;
}

}  // namespace kiln::cli
