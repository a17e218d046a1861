#include <memory>

#include "kiln/core/base/string_printf.h"
#include "kiln/ops/frontends/c/boundary.h"

namespace kiln::c {
namespace {

// Needs no tensor, so it is its own spec.
class CallbackSource final : public BlockSource, public SourceSpec {
 public:
  explicit CallbackSource(const kiln_source_options& options) : options_(options) {}

  DType dtype() const override { return ToDType(options_.dtype); }
  int64_t lines() const override { return options_.lines; }
  absl::Status Read(Range lines, Range depth, const MutableView& block) const override {
    const kiln_view view = FromView(block);
    const int32_t code = options_.read(options_.user, lines.begin, depth.begin, &view);
    return code == 0 ? absl::OkStatus()
                     : absl::AbortedError(StringPrintf("the source's read returned %d.", code));
  }
  absl::StatusOr<std::unique_ptr<PanelSource>> Bind(const TensorView&, int64_t) const override {
    return std::make_unique<CallbackSource>(*this);
  }

 private:
  kiln_source_options options_;
};

}  // namespace

extern "C" {

KILN_API kiln_status kiln_source_create(const kiln_source_options* options, kiln_source** source) {
  return Guard(__func__, {{"options", options}, {"source", source}}, [&] {
    KILN_ASSIGN_OR_RETURN(const kiln_source_options given, ReadOptions(options));
    if (given.read == nullptr) return absl::InvalidArgumentError("read is NULL.");
    const InputSpec spec = InputSpec::Virtual({.dtype = ToDType(given.dtype)}, given.depth,
                                              std::make_shared<CallbackSource>(given));
    KILN_ASSIGN_OR_RETURN(const Input input, spec.Bind({}));
    *source = new kiln_source{spec, input};
    return absl::OkStatus();
  });
}

KILN_API void kiln_source_destroy(kiln_source* source) { delete source; }
}
}  // namespace kiln::c
