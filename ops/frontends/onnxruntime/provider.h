#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_PROVIDER_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_PROVIDER_H_

#include <exception>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kiln/ops/frontends/onnxruntime/layer.h"
#include "onnxruntime_cxx_api.h"

namespace kiln::ort {

// For the functions that ONNX Runtime calls, which no exception may leave.
OrtStatus* Guarded(const auto& function) noexcept {
  try {
    function();
    return nullptr;
  } catch (const std::exception& error) {
    return Ort::GetApi().CreateStatus(ORT_FAIL, absl::StrCat("Kiln: ", error.what()).c_str());
  }
}

class FusedNode;

// Kiln in one session. ONNX Runtime offers it each graph and then has it compile what it claimed.
// Weights are packed at the offer, so a node that Kiln turns out to refuse is never claimed.
class Provider : public OrtEp {
 public:
  Provider(const OrtSessionOptions* options, const OrtLogger* logger,
           std::string_view host_version);
  ~Provider();

 private:
  void Claim(const OrtGraph* offered, OrtEpGraphSupportInfo* claims);
  OrtNodeComputeInfo* Bind(const OrtNode* fused);
  void Log(const std::string& message, OrtLoggingLevel level = ORT_LOGGING_LEVEL_INFO) const;

  Ort::Logger logger_;
  Ort::SessionOptions options_;
  Session session_;
  bool stands_aside_ = false;
  bool has_warned_of_initializers_ = false;
  // Before 1.24.4, ONNX Runtime gives the fused nodes of each offer the same names, and then
  // refuses the model.
  bool takes_one_offer_;
  // Those of the latest offer, by the name of each output.
  std::map<std::string, std::shared_ptr<FusedNode>> claimed_;
  std::vector<std::shared_ptr<FusedNode>> compiled_;
};

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_PROVIDER_H_
