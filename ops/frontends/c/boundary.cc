#include "kiln/ops/frontends/c/boundary.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <exception>
#include <new>

#include "absl/strings/str_format.h"
#include "kiln/core/base/string_printf.h"

namespace kiln::c {
namespace {

// A later release's field would fall on padding at a struct's end, which callers need not zero.
#define KILN_ENDS_WITH(type, field) \
  static_assert(offsetof(type, field) + sizeof(type::field) == sizeof(type))
KILN_ENDS_WITH(kiln_context_options, tuning_file);
KILN_ENDS_WITH(kiln_context_info, isa_reason);
KILN_ENDS_WITH(kiln_pack_options, total_cols);
KILN_ENDS_WITH(kiln_weights_info, bytes);
KILN_ENDS_WITH(kiln_source_options, depth);
KILN_ENDS_WITH(kiln_matmul_options, w_zero_point);
KILN_ENDS_WITH(kiln_conv_options, output_padding);
KILN_ENDS_WITH(kiln_call, scratch_bytes);
KILN_ENDS_WITH(kiln_tune_options, user);

// No struct will grow this large, so a size beyond it was never set.
constexpr size_t kLargestStruct = 4096;

// Not a string, so that running out of memory can be reported.
thread_local std::array<char, 1024> last_error;

kiln_status Fail(kiln_status code, const char* function, absl::string_view message) {
  absl::SNPrintF(last_error.data(), last_error.size(), "%s: %s", function, message);
  return code;
}

kiln_status CodeOf(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kAlreadyExists:
      return KILN_INVALID_ARGUMENT;
    case absl::StatusCode::kResourceExhausted:
      return KILN_OUT_OF_MEMORY;
    case absl::StatusCode::kUnimplemented:
      return KILN_UNSUPPORTED;
    case absl::StatusCode::kNotFound:
      return KILN_NOT_FOUND;
    case absl::StatusCode::kDataLoss:
      return KILN_DAMAGED;
    case absl::StatusCode::kAborted:
      return KILN_CALLBACK_FAILED;
    default:
      return KILN_SYSTEM_ERROR;
  }
}

absl::StatusOr<size_t> TaggedSize(const void* tagged) {
  const size_t size = *static_cast<const size_t*>(tagged);
  if (size >= sizeof size && size <= kLargestStruct && size % 4 == 0) return size;
  return absl::InvalidArgumentError(
      StringPrintf("a struct's size field is %d. Set it to the struct's sizeof.", size));
}

}  // namespace

kiln_status Guard(const char* function, std::initializer_list<Required> required,
                  absl::FunctionRef<absl::Status()> body) noexcept try {
  for (const auto& [name, pointer] : required) {
    if (pointer == nullptr)
      return Fail(KILN_INVALID_ARGUMENT, function, StringPrintf("%s is NULL.", name));
  }
  const absl::Status status = body();
  return status.ok() ? KILN_OK : Fail(CodeOf(status), function, status.message());
} catch (const std::bad_alloc&) {
  return Fail(KILN_OUT_OF_MEMORY, function, "out of memory.");
} catch (const std::exception& error) {
  return Fail(KILN_CALLBACK_FAILED, function, error.what());
} catch (...) {
  return Fail(KILN_CALLBACK_FAILED, function, "a callback threw an exception.");
}

absl::Status CopyOptions(const void* from, void* to, size_t size) {
  if (from == nullptr) return absl::OkStatus();
  KILN_ASSIGN_OR_RETURN(const size_t given, TaggedSize(from));
  const auto* bytes = static_cast<const char*>(from);
  if (given > size && std::any_of(bytes + size, bytes + given, [](char c) { return c != 0; })) {
    return absl::UnimplementedError(StringPrintf(
        "an option is set that Kiln %s does not have. Use a newer library.", Version()));
  }
  std::memcpy(to, from, std::min(given, size));
  return absl::OkStatus();
}

absl::Status CopyInfo(const void* from, size_t size, void* to) {
  KILN_ASSIGN_OR_RETURN(const size_t room, TaggedSize(to));
  std::memset(to, 0, room);
  std::memcpy(to, from, std::min(room, size));
  *static_cast<size_t*>(to) = room;
  return absl::OkStatus();
}

Resources ToResources(const kiln_call& call) {
  return {call.share, call.shares, {static_cast<std::byte*>(call.scratch), call.scratch_bytes}};
}

absl::StatusOr<Resources> OneShotResources(const kiln_call* tagged) {
  KILN_ASSIGN_OR_RETURN(const kiln_call call, ReadOptions(tagged));
  if (call.operand_count == 0) return ToResources(call);
  return absl::InvalidArgumentError("only a plan takes operands. Put the views in the epilogue.");
}

absl::StatusOr<Input> ToInput(const kiln_input& input) {
  const bool has_view = input.view.rank != 0 || input.view.data != nullptr;
  if (has_view + (input.weights != nullptr) + (input.source != nullptr) != 1)
    return absl::InvalidArgumentError(
        "a kiln_input needs exactly one of view, weights and source.");
  if (input.weights != nullptr) return Input(input.weights->weights);
  return input.source != nullptr ? input.source->input : Input(ToView(input.view));
}

}  // namespace kiln::c

const char* kiln_last_error() { return kiln::c::last_error.data(); }
const char* kiln_version() { return kiln::Version(); }
