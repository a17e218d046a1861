#include "kiln/ops/frontends/llama/ggml_library.h"

#include <dlfcn.h>

#include <cstdio>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace kiln::llama {
namespace {

template <typename Function>
Function Find(void* library, const char* name) {
  return reinterpret_cast<Function>(dlsym(library, name));
}

absl::string_view TextOf(void* library, const char* function) {
  const auto get = Find<const char* (*)()>(library, function);
  return get != nullptr ? get() : "unknown";
}

// ggml changes its structs and renumbers its operations without changing its interface's version.
absl::Status CheckVersion(void* library) {
  const absl::string_view version = TextOf(library, "ggml_version");
  // It is abbreviated, and merely unpacking a source package makes it dirty.
  const absl::string_view commit = absl::StripSuffix(TextOf(library, "ggml_commit"), "-dirty");
  const absl::string_view built_commit = KILN_GGML_COMMIT;
  if (version == KILN_GGML_VERSION && !commit.empty() && absl::StartsWith(built_commit, commit))
    return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "this is ggml ", version, " (", commit,
      "), but the plug-in was built for " KILN_GGML_VERSION " (", built_commit.substr(0, 7),
      "). Build it with KILN_LLAMA_SOURCE set to this llama.cpp's source"));
}

// A tree with local changes, or one from outside git, can differ and still pass the check above.
bool HasExpectedLayout(const GgmlLibrary& found, ggml_backend_reg* cpu) {
  constexpr size_t kObjectHeaderBytes = 32;
  if (cpu->api_version != GGML_BACKEND_API_VERSION ||
      found.ggml_tensor_overhead() != kObjectHeaderBytes + sizeof(ggml_tensor)) {
    return false;
  }
  const std::pair<ggml_op, std::string_view> operations[] = {
      {GGML_OP_MUL_MAT, "MUL_MAT"},
      {GGML_OP_MUL_MAT_ID, "MUL_MAT_ID"},
      {GGML_OP_GET_ROWS, "GET_ROWS"},
      {GGML_OP_FLASH_ATTN_EXT, "FLASH_ATTN_EXT"}};
  for (const auto& [op, name] : operations) {
    if (found.ggml_op_name(op) != name) return false;
  }
  // The fields that follow each table of functions move if it gains or loses one. The second
  // element is there to be read if they have.
  ggml_backend_buffer_type types[2] = {{.device = found.ggml_backend_reg_dev_get(cpu, 0)}};
  if (found.ggml_backend_buft_get_device(types) != types[0].device) return false;
  ggml_backend_buffer* const buffer = found.ggml_backend_buffer_init(types, {}, nullptr, 0);
  const bool same = buffer->buft == types;
  found.ggml_backend_buffer_free(buffer);
  return same;
}

}  // namespace

absl::StatusOr<GgmlLibrary> GgmlLibrary::Open(void* library, ggml_backend_reg* cpu) {
  if (absl::Status status = CheckVersion(library); !status.ok()) return status;
  GgmlLibrary found;
  const char* missing = nullptr;
  const auto find = [&]<typename Function>(Function& function, const char* name) {
    function = Find<Function>(library, name);
    if (function == nullptr) missing = name;
  };
#define KILN_GGML_FIND(name) find(found.name, #name);
  KILN_GGML_FUNCTIONS(KILN_GGML_FIND)
#undef KILN_GGML_FIND
  find(found.extra_buffer_types, "_Z39ggml_backend_cpu_get_extra_buffer_typesv");
  if (missing != nullptr)
    return absl::NotFoundError(absl::StrCat("this ggml does not export ", missing));
  if (HasExpectedLayout(found, cpu)) return found;
  return absl::FailedPreconditionError(
      "this ggml was compiled from other headers than the plug-in, though its version is the same");
}

bool IsCpuBackend(void* library, ggml_backend_reg* backend) {
  const auto name = Find<decltype(&ggml_backend_reg_name)>(library, "ggml_backend_reg_name");
  return name != nullptr && std::string_view(name(backend)) == "CPU";
}

void LogStandingAside(void* library, const absl::Status& reason) {
  const std::string line =
      absl::StrCat("kiln: standing aside: ", absl::StripSuffix(reason.message(), "."), ".\n");
  if (const auto log = Find<decltype(&ggml_log_internal)>(library, "ggml_log_internal"))
    log(GGML_LOG_LEVEL_WARN, "%s", line.c_str());
  else
    std::fputs(line.c_str(), stderr);
}

void Log(const std::string& line) {
  ggml.ggml_log_internal(GGML_LOG_LEVEL_WARN, "kiln: %s\n", line.c_str());
}

void AbortOnError(const absl::Status& status, const ggml_tensor& tensor) {
  if (!status.ok())
    ggml.ggml_abort("libkiln_ggml.so", 0, "kiln: %s: %s", tensor.name, status.ToString().c_str());
}

}  // namespace kiln::llama
