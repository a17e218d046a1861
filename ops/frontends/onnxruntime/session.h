#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_SESSION_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_SESSION_H_

#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <variant>

#include "kiln/kiln.h"
#include "kiln/ops/frontends/onnxruntime/errors.h"
#include "kiln/ops/frontends/onnxruntime/graph.h"
#include "kiln/ops/frontends/onnxruntime/thread_count.h"

namespace kiln::ort {

inline constexpr char kProviderName[] = "KilnExecutionProvider";

// What the layers of one session have in common.
class Session {
 public:
  // Throws for a wrong option.
  explicit Session(const OrtSessionOptions* options);

  // One of the session's configuration entries.
  std::string Setting(const std::string& key, const std::string& otherwise) const;
  bool fast_math() const { return fast_math_; }
  // It has no threads: Call::Share brings ONNX Runtime's.
  const Context& context() const { return context_; }
  ThreadCount& threads() { return threads_; }

  // What `pack` gave for these constants and this `manner`, so that a weight that several nodes or
  // branches use is held once.
  template <typename Pack>
  auto PackOnce(absl::Span<const Value* const> constants, std::string_view manner, Pack pack) {
    const std::string key = KeyOf(constants, manner);
    auto found = packed_.find(key);
    if (found == packed_.end()) found = packed_.emplace(key, Check(pack())).first;
    return std::get<typename decltype(pack())::value_type>(found->second);
  }
  // Lets go of what was packed for layers that ONNX Runtime asked about and then did not compile,
  // and returns the memory of the originals, which it has freed by then.
  void FinishPacking();

 private:
  static std::string KeyOf(absl::Span<const Value* const> constants, std::string_view manner);

  std::unordered_map<std::string, std::string> settings_;
  bool fast_math_ = false;
  Context context_;
  ThreadCount threads_;
  std::map<std::string, std::variant<PackedWeights, ConvPlan>> packed_;
};

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_SESSION_H_
