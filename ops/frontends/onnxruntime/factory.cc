// The library's two entry points, and the factory through which ONNX Runtime finds the provider.

#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "kiln/ops/frontends/onnxruntime/provider.h"

namespace kiln::ort {
namespace {

struct Factory : OrtEpFactory {
  std::string host_version;
};

// Kiln attaches itself to the CPU, with no allocator, stream or transfer of its own. Its layers
// then work on the same memory as ONNX Runtime's nodes, and nothing is copied between them.
OrtEpFactory MakeFactory() {
  OrtEpFactory factory = {.ort_version_supported = ORT_API_VERSION};
  factory.GetName = [](const OrtEpFactory*) noexcept { return +kProviderName; };
  factory.GetVendor = [](const OrtEpFactory*) noexcept { return +"Kiln"; };
  factory.GetVendorId = [](const OrtEpFactory*) noexcept { return uint32_t{0}; };
  factory.GetVersion = [](const OrtEpFactory*) noexcept { return Version(); };
  factory.GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* devices,
                                   size_t count, OrtEpDevice** supported, size_t most,
                                   size_t* found) noexcept {
    return Guarded([&] {
      *found = 0;
      for (const OrtHardwareDevice* device : absl::MakeSpan(devices, count)) {
        Ort::ConstHardwareDevice hardware(device);
        if (hardware.Type() == OrtHardwareDeviceType_CPU && *found == 0 && most > 0)
          supported[(*found)++] = Ort::EpDevice(*self, hardware).release();
      }
    });
  };
  factory.CreateEp = [](OrtEpFactory* self, const OrtHardwareDevice* const*,
                        const OrtKeyValuePairs* const*, size_t, const OrtSessionOptions* options,
                        const OrtLogger* logger, OrtEp** provider) noexcept {
    const std::string& host_version = static_cast<Factory*>(self)->host_version;
    return Guarded(
        [&] { *provider = std::make_unique<Provider>(options, logger, host_version).release(); });
  };
  factory.ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept {
    delete static_cast<Provider*>(provider);
  };
  factory.CreateAllocator = [](OrtEpFactory*, const OrtMemoryInfo*, const OrtKeyValuePairs*,
                               OrtAllocator** allocator) noexcept -> OrtStatus* {
    *allocator = nullptr;
    return nullptr;
  };
  factory.ReleaseAllocator = [](OrtEpFactory*, OrtAllocator*) noexcept {};
  factory.CreateDataTransfer = [](OrtEpFactory*,
                                  OrtDataTransferImpl** transfer) noexcept -> OrtStatus* {
    *transfer = nullptr;
    return nullptr;
  };
  factory.IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
  return factory;
}

}  // namespace
}  // namespace kiln::ort

extern "C" {

KILN_API OrtStatus* CreateEpFactories(const char* /*registered_name*/, const OrtApiBase* base,
                                      const OrtLogger* /*logger*/, OrtEpFactory** factories,
                                      size_t most, size_t* count) {
  const OrtApi* api = base->GetApi(ORT_API_VERSION);
  if (api == nullptr) {
    const std::string message = absl::StrCat("Kiln needs ONNX Runtime 1.", ORT_API_VERSION,
                                             " or later, but this is ", base->GetVersionString());
    return base->GetApi(1)->CreateStatus(ORT_FAIL, message.c_str());
  }
  Ort::InitApi(api);
  return kiln::ort::Guarded([&] {
    kiln::ort::Require(most > 0, "there is no room for a factory.");
    factories[0] = new kiln::ort::Factory{kiln::ort::MakeFactory(), base->GetVersionString()};
    *count = 1;
  });
}

KILN_API OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete static_cast<kiln::ort::Factory*>(factory);
  return nullptr;
}

}  // extern "C"
