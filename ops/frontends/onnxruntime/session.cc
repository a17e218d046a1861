#include "kiln/ops/frontends/onnxruntime/session.h"

#include <malloc.h>

#include "absl/hash/hash.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "kiln/ops/frontends/onnxruntime/errors.h"
#include "onnxruntime_cxx_api.h"

namespace kiln::ort {
namespace {

std::unordered_map<std::string, std::string> SettingsOf(const OrtSessionOptions* options) {
  OrtKeyValuePairs* entries = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(options, &entries));
  return Ort::KeyValuePairs(entries).GetKeyValuePairs();
}

}  // namespace

Session::Session(const OrtSessionOptions* options)
    : settings_(SettingsOf(options)),
      context_(
          {.threads = 1, .flush_denormals = Setting("session.set_denormal_as_zero", "0") == "1"}) {
  Check(context_.status());
  // ONNX Runtime files a provider's options among the session's, after a prefix.
  const std::string prefix = absl::StrCat("ep.", absl::AsciiStrToLower(kProviderName), ".");
  for (const auto& [key, value] : settings_) {
    if (!key.starts_with(prefix)) continue;
    const std::string name = key.substr(prefix.size());
    if (name != "fast_math")
      throw std::runtime_error(absl::StrCat("there is no option \"", name, "\", only fast_math."));
    if (!absl::SimpleAtob(value, &fast_math_))
      throw std::runtime_error(absl::StrCat("fast_math is \"", value, "\"; set it to 0 or 1."));
  }
}

std::string Session::Setting(const std::string& key, const std::string& otherwise) const {
  const auto found = settings_.find(key);
  return found == settings_.end() ? otherwise : found->second;
}

void Session::FinishPacking() {
  if (packed_.empty()) return;
  packed_.clear();
#if defined(__GLIBC__)
  // The originals lie among blocks that are still in use, so glibc would keep their pages.
  malloc_trim(0);
#endif
}

std::string Session::KeyOf(absl::Span<const Value* const> constants, std::string_view manner) {
  std::string key(manner);
  for (const Value* value : constants) {
    if (value == nullptr) continue;
    // Two branches may give one name to different constants, so the bytes count too.
    const Array array = value->constant();
    const std::string_view bytes(array.as<const char>(), array.bytes());
    absl::StrAppend(&key, " ", value->name, " ", array.type, ShapeText(array.shape),
                    absl::HashOf(bytes));
  }
  return key;
}

}  // namespace kiln::ort
