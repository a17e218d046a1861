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

  int32_t ExpertOf(int64_t route) const {
    int32_t id;
    std::memcpy(&id, ids.data() + OffsetOf(ids.layout(), route) * 4, sizeof id);
    return id;
  }
  int64_t InputRowOf(int64_t route) const {
    const int64_t per_token = a.layout().extents[0] / ids.rows();
    return route / slots() * per_token + route % per_token;
  }
  std::byte* OutputOf(int64_t route, int64_t column) const {
    return c.data() + (OffsetOf(c.layout(), route) + column) * BytesOf(c.dtype());
  }
  int64_t OffsetOf(const Layout& layout, int64_t route) const {
    return route / slots() * layout.strides[0] + route % slots() * layout.strides[1];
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
