#include <algorithm>
#include <bit>
#include <string>
#include <utility>

#include "kiln/core/base/crc32.h"
#include "kiln/ops/frontends/python/boundary.h"

namespace kiln::python {
namespace {

void Save(const nb::bytes& path, const nb::dict& entries) {
  WeightFileWriter writer =
      WithoutGil([name = TextOf(path)] { return WeightFileWriter::Create(name); });
  for (const auto& [key, value] : entries) {
    const std::string name = TextOf(nb::cast<nb::bytes>(key));
    const auto weights = nb::cast<PackedWeights>(value);
    WithoutGil([&] { return writer.Add(name, weights); });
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

uint32_t ChecksumAt(uintptr_t address, size_t bytes) {
  const ReleasedGil released;
  return Crc32({std::bit_cast<const std::byte*>(address), bytes});
}

}  // namespace

void DefineFiles(nb::module_& module) {
  module.def("save", Save);
  module.def("load", Load);
  module.def("checksum", ChecksumAt);
}

}  // namespace kiln::python
