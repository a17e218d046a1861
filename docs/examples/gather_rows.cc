// A virtual input that picks rows by index, as an embedding look-up or expert routing would. The
// gathered matrix never exists: Kiln asks for one small block of it at a time.

#include <kiln/kiln.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <iostream>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"

namespace {

// Line x of the matrix is row indices[x] of the table.
class GatheredRows final : public kiln::BlockSource {
 public:
  GatheredRows(const kiln::TensorView& table, absl::Span<const int64_t> indices)
      : table_(table), indices_(indices) {}

  kiln::DType dtype() const override { return kiln::DType::kF32; }
  int64_t lines() const override { return std::ssize(indices_); }

  // Runs on many threads at once.
  absl::Status Read(kiln::Range lines, kiln::Range depth,
                    const kiln::MutableView& block) const override {
    const auto* table = reinterpret_cast<const float*>(table_.data());
    auto* values = reinterpret_cast<float*>(block.data());
    for (int64_t i = 0; i < lines.size(); ++i) {
      const float* row = table + indices_[lines.begin + i] * table_.stride(0);
      std::copy(row + depth.begin, row + depth.end, values + i * block.stride(0));
    }
    return absl::OkStatus();
  }

 private:
  kiln::TensorView table_;
  absl::Span<const int64_t> indices_;
};

// Holds the indices, and checks each table that it is bound to, so that Read need not.
class GatherRows final : public kiln::SourceSpec {
 public:
  explicit GatherRows(std::vector<int64_t> indices) : indices_(std::move(indices)) {}

  absl::StatusOr<std::unique_ptr<kiln::PanelSource>> Bind(const kiln::TensorView& table,
                                                          int64_t depth) const override {
    if (table.dtype() != kiln::DType::kF32 || table.rank() != 2 || table.cols() != depth ||
        table.stride(1) != 1) {
      return absl::InvalidArgumentError(
          absl::StrFormat("The table is %s, but needs rows of %d adjacent floats.",
                          table.layout().ToString(), depth));
    }
    for (const int64_t index : indices_) {
      if (index < 0 || index >= table.rows())
        return absl::OutOfRangeError(absl::StrFormat("The table has no row %d.", index));
    }
    return std::make_unique<GatheredRows>(table, indices_);
  }

 private:
  std::vector<int64_t> indices_;
};

absl::Status Run() {
  const std::array<float, 8> table = {1, 2, 3, 4, 5, 6, 7, 8};  // 4x2
  const std::array<float, 2> w = {10, 1};                       // 2x1
  std::array<float, 3> y = {};

  // A product asks for the panel format that its kernel reads, so the default one will do.
  const kiln::InputSpec spec = kiln::InputSpec::Virtual(
      {}, /*depth=*/2, std::make_shared<GatherRows>(std::vector<int64_t>{3, 0, 3}));
  const absl::StatusOr<kiln::Input> rows = spec.Bind(kiln::View(table.data(), 4, 2));
  if (!rows.ok()) return rows.status();
  absl::Status status = kiln::MatMul(*rows, kiln::View(w.data(), 2, 1), kiln::View(y.data(), 3, 1));
  if (!status.ok()) return status;

  std::cout << y[0] << " " << y[1] << " " << y[2] << "\n";
  return y == std::array<float, 3>{78, 12, 78} ? absl::OkStatus()
                                               : absl::InternalError("wrong product");
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
