#ifndef KILN_OPS_MATMUL_EXPERT_CALL_H_
#define KILN_OPS_MATMUL_EXPERT_CALL_H_

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kiln/ops/matmul/expert_matmul.h"

namespace kiln {

// The arguments of MatMulExperts. A route is one slot of one token, numbered token by token.
struct ExpertCall {
  // What a query can check, which reads no data. The accessors need it to have passed.
  absl::Status CheckShapes() const;
  // The rest, for a call whose output is not empty.
  absl::Status CheckData() const;

  const PackedWeights& first() const { return *experts[0]; }
  int64_t slots() const { return ids.cols(); }
  int64_t routes() const { return ids.rows() * slots(); }

  // Calls visit(route, its expert) for each, in order.
  template <typename Visit>
  void ForEachRoute(Visit visit) const {
    const Layout& layout = ids.layout();
    for (int32_t token = 0, route = 0; token < layout.extents[0]; ++token) {
      for (int64_t slot = 0; slot < layout.extents[1]; ++slot) {
        int32_t id;
        std::memcpy(&id, ids.data() + (token * layout.strides[0] + slot * layout.strides[1]) * 4,
                    sizeof id);
        visit(route++, id);
      }
    }
  }
  int64_t InputRowOf(int64_t route) const {
    const int64_t per_token = a.layout().extents[0] / ids.rows();
    return route / slots() * per_token + route % per_token;
  }
  std::byte* OutputOf(int64_t route, int64_t column) const {
    const auto& strides = c.layout().strides;
    return c.data() + (route / slots() * strides[0] + route % slots() * strides[1] + column) *
                          BytesOf(c.dtype());
  }

  const Context& context;
  const Input& a;
  absl::Span<const PackedWeights* const> experts;
  const TensorView& ids;
  const MutableView& c;
  const ExpertOptions& options;
};

}  // namespace kiln

#endif  // KILN_OPS_MATMUL_EXPERT_CALL_H_
