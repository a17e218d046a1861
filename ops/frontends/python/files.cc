#include <nanobind/stl/string.h>

#include <algorithm>
#include <bit>
#include <new>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kiln/core/base/crc32.h"
#include "kiln/ops/frontends/python/boundary.h"

namespace kiln::python {
namespace {

void Save(const nb::bytes& path, const nb::dict& entries) {
  WeightFileWriter writer =
      WithoutGil([name = TextOf(path)] { return WeightFileWriter::Create(name); });
  for (const auto& [key, value] : entries) {
    const std::string name = TextOf(nb::cast<nb::bytes>(key));
    if (nb::isinstance<PackedWeights>(value)) {
      const auto weights = nb::cast<PackedWeights>(value);
      WithoutGil([&] { return writer.Add(name, weights); });
    } else {
      Arrays arrays;
      const std::string what = absl::StrCat("In attachments, '", name, "'");
      const auto bytes = BytesOfView(what.c_str(), arrays.Read(what.c_str(), value));
      WithoutGil([&] { return writer.Attach(name, bytes); });
    }
  }
  WithoutGil([&] { return std::move(writer).Commit(); });
}

nb::dict Load(const nb::bytes& path, int share, int shares, bool verify) {
  const WeightFile file = WithoutGil(
      [name = TextOf(path), verify] { return WeightFile::Open(name, {.verify = verify}); });
  nb::dict result;
  for (const WeightFile::Entry& entry : file.entries()) {
    PackedWeights weights = WithoutGil([&] { return file.Get(entry.name); });
    const int64_t panels = weights.view().panels();
    const auto edge = [&](int64_t i) {
      return std::min(
          entry.n, (panels / shares * i + panels % shares * i / shares) * weights.format().width);
    };
    if (shares > 1) weights = Check(file.Get(entry.name, {edge(share), edge(share + 1)}));
    result[nb::bytes(entry.name.data(), entry.name.size())] = weights;
  }
  return result;
}

// Reads one entry at a time, so that a file can be refused before its weights have been checked.
void InitFile(WeightFile* self, const nb::bytes& path, bool verify) {
  new (self) WeightFile(WithoutGil(
      [name = TextOf(path), verify] { return WeightFile::Open(name, {.verify = verify}); }));
}

PackedWeights WeightsInFile(const WeightFile& file, const std::string& name) {
  return WithoutGil([&] { return file.Get(name); });
}

ByteArray AttachmentInFile(const WeightFile& file, const std::string& name) {
  const WeightFile::MappedBytes mapped = WithoutGil([&] { return file.MapAttachment(name); });
  return ArrayOfBytes(mapped.bytes, mapped.owner);
}

nb::dict AttachmentsInFile(const WeightFile& file) {
  nb::dict result;
  for (const WeightFile::Attachment& attachment : file.attachments()) {
    result[nb::bytes(attachment.name.data(), attachment.name.size())] =
        AttachmentInFile(file, attachment.name);
  }
  return result;
}

uint32_t ChecksumAt(uintptr_t address, size_t bytes) {
  const ReleasedGil released;
  return Crc32({std::bit_cast<const std::byte*>(address), bytes});
}

}  // namespace

void DefineFiles(nb::module_& module) {
  module.def("save", Save);
  module.def("load", Load);
  nb::class_<WeightFile>(module, "File")
      .def("__init__", InitFile)
      .def("weights", WeightsInFile)
      .def("attachment", AttachmentInFile)
      .def("attachments", AttachmentsInFile);
  module.def("checksum", ChecksumAt);
}

}  // namespace kiln::python
