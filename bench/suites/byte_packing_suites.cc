#include <kiln/kiln.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "absl/strings/str_cat.h"
#include "kiln/bench/harness/memory.h"
#include "kiln/bench/harness/random_values.h"
#include "kiln/bench/peers/peers.h"
#include "kiln/bench/suites/suites.h"

namespace kiln::bench {
namespace {

// Spoils the panels, calls the contender, and looks for each element where the format puts it.
absl::Status Check(const Contender& contender, const TensorView& source, const PanelFormat& format,
                   std::byte* panels, const int32_t* sums) {
  std::memset(panels, 0, source.rows() * source.cols());
  KILN_RETURN_IF_ERROR(contender.call());
  for (int64_t line = 0; line < source.rows(); ++line) {
    int32_t sum = 0;
    for (int64_t k = 0; k < source.cols(); ++k) {
      const std::byte value = source.data()[line * source.stride(0) + k * source.stride(1)];
      sum += std::to_integer<int>(value);
      if (panels[format.Offset(line, k, source.cols(), source.rows())] == value) continue;
      return absl::InternalError(absl::StrCat("depth ", k, " of line ", line, " is wrong"));
    }
    if (sums[line] != sum) {
      return absl::InternalError(
          absl::StrCat("line ", line, " sums to ", sum, ", not ", sums[line]));
    }
  }
  return absl::OkStatus();
}

// Both write the format of gemmlowp's kernel.
absl::StatusOr<Contest> BytePacking(const Context& context, int64_t lines, int64_t depth,
                                    WeightOrder order) {
  const auto values = Allocate<uint8_t>(lines * depth);
  FillWithRandomBytes(
      {reinterpret_cast<std::byte*>(values.get()), static_cast<size_t>(lines * depth)}, 1);
  const TensorView source = order == WeightOrder::kNxK
                                ? View(values.get(), lines, depth)
                                : View(values.get(), depth, lines).Transposed();
  PeerPacker peer = GemmlowpPacker(source);
  const PanelFormat format = peer.format;
  peer.contender.check = [=, panels = peer.panels, sums = peer.sums](const Contender& self) {
    return Check(self, source, format, panels, sums);
  };

  KILN_ASSIGN_OR_RETURN(const PackedView size,
                        PackedView::At(nullptr, format, DType::kU8, lines, depth));
  const auto memory = Allocate<std::byte>(size.total_bytes());
  KILN_ASSIGN_OR_RETURN(const PackedView packed,
                        PackedView::At(memory.get(), format, DType::kU8, lines, depth));
  const auto pack = [=, keep = values] {
    return PackMatrixInto(context, source, format,
                          absl::MakeSpan(memory.get(), packed.total_bytes()))
        .status();
  };
  return Contest{.contenders = {{"kiln", format.ToString(), pack}, peer.contender},
                 .check =
                     [=](const Contender& one) {
                       return Check(one, source, format, memory.get(), packed.sums);
                     },
                 .bytes = static_cast<double>(lines * depth)};
}

}  // namespace

std::vector<Case> BytePackingCases(const Context& context, const std::vector<MatMulShape>& shapes) {
  std::vector<Case> cases;
  if (context.info().threads > 1) return cases;  // gemmlowp's packer has one thread.
  const std::vector<MatMulShape> standard = {
      {1, 128, 768}, {1, 768, 768}, {1, 3072, 768}, {1, 768, 3072}, {1, 1001, 1003}};
  for (const WeightOrder order : {WeightOrder::kNxK, WeightOrder::kKxN}) {
    for (const MatMulShape& shape : GivenOr(shapes, standard)) {
      cases.push_back({absl::StrCat(order == WeightOrder::kNxK ? "pack8-nk/" : "pack8-kn/", shape.n,
                                    "x", shape.k),
                       [=] { return BytePacking(context, shape.n, shape.k, order); }});
    }
  }
  return cases;
}

}  // namespace kiln::bench
