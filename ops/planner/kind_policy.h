#ifndef KILN_OPS_PLANNER_KIND_POLICY_H_
#define KILN_OPS_PLANNER_KIND_POLICY_H_

#include <cstdint>

#include "kiln/ops/planner/draft.h"

namespace kiln {

// The planner's choices that depend on the kind of product. The defaults suit dense operands.
class KindPolicy {
 public:
  static const KindPolicy& Of(ProductKind kind);
  // That of the draft's kind, or one for a special case of it.
  static const KindPolicy& For(const Draft& draft);

  // How each operand is read: the accesses, the formats, and how the tile finds them stored.
  virtual void ChooseAccess(Draft& draft) const = 0;
  // KC and NC, before they are evened out.
  virtual int64_t DepthLimit(const Draft& draft) const;
  virtual int64_t ColumnLimit(const Draft& draft) const;
  // The unrolling, and which distances and depths the microkernel has as constants.
  virtual void ChooseDepthLoop(Draft& draft) const;
  // Whether tiles should run along the rows of C, not down a strip.
  virtual bool RunsAcross(const Draft& draft) const;
  // Whether the transposed product has the same bits, and can run.
  virtual bool MayTranspose(const Problem& /*problem*/) const { return false; }

 protected:
  ~KindPolicy() = default;
};

}  // namespace kiln

#endif  // KILN_OPS_PLANNER_KIND_POLICY_H_
