#include <utility>

#include "kiln/core/base/string_printf.h"
#include "kiln/ops/frontends/c/boundary.h"
#include "kiln/ops/weights/weight_file.h"

struct kiln_file {
  kiln::WeightFile file;
};

struct kiln_attachment {
  kiln::WeightFile::MappedBytes mapped;
};

namespace kiln::c {
namespace {

absl::Status SaveWeightFile(const char* path, const kiln_named_weights* entries, size_t count,
                            const kiln_named_bytes* attachments, size_t attachment_count) {
  KILN_ASSIGN_OR_RETURN(WeightFileWriter writer, WeightFileWriter::Create(path));
  for (size_t i = 0; i < count; ++i) {
    if (entries == nullptr || entries[i].name == nullptr || entries[i].weights == nullptr)
      return absl::InvalidArgumentError(StringPrintf("entry %d is, or holds, NULL.", i));
    KILN_RETURN_IF_ERROR(writer.Add(entries[i].name, entries[i].weights->weights));
  }
  for (size_t i = 0; i < attachment_count; ++i) {
    const auto [name, bytes] = attachments != nullptr ? attachments[i] : kiln_named_bytes{};
    if (name == nullptr || (bytes.data == nullptr && bytes.size > 0))
      return absl::InvalidArgumentError(StringPrintf("attachment %d is, or holds, NULL.", i));
    KILN_RETURN_IF_ERROR(
        writer.Attach(name, {static_cast<const std::byte*>(bytes.data), bytes.size}));
  }
  return std::move(writer).Commit();
}

absl::Status OpenWeightFile(const char* path, const kiln_file_options* tagged, kiln_file** file) {
  KILN_ASSIGN_OR_RETURN(const kiln_file_options given, ReadOptions(tagged));
  KILN_ASSIGN_OR_RETURN(const WeightFile opened,
                        WeightFile::Open(path, {.verify = given.verify >= 0}));
  *file = new kiln_file{opened};
  return absl::OkStatus();
}

}  // namespace

extern "C" {

KILN_API kiln_status kiln_file_save(const char* path, const kiln_named_weights* entries,
                                    size_t count) {
  return Guard(__func__, {{"path", path}},
               [&] { return SaveWeightFile(path, entries, count, nullptr, 0); });
}

KILN_API kiln_status kiln_file_save_with_attachments(const char* path,
                                                     const kiln_named_weights* entries,
                                                     size_t count,
                                                     const kiln_named_bytes* attachments,
                                                     size_t attachment_count) {
  return Guard(__func__, {{"path", path}},
               [&] { return SaveWeightFile(path, entries, count, attachments, attachment_count); });
}

KILN_API kiln_status kiln_file_open(const char* path, kiln_file** file) {
  return Guard(__func__, {{"path", path}, {"file", file}},
               [&] { return OpenWeightFile(path, nullptr, file); });
}

KILN_API kiln_status kiln_file_open_with_options(const char* path, const kiln_file_options* options,
                                                 kiln_file** file) {
  return Guard(__func__, {{"path", path}, {"file", file}},
               [&] { return OpenWeightFile(path, options, file); });
}

KILN_API const char* kiln_file_name(const kiln_file* file, size_t index) {
  return file != nullptr && index < file->file.entries().size()
             ? file->file.entries()[index].name.c_str()
             : nullptr;
}

KILN_API const char* kiln_file_attachment_name(const kiln_file* file, size_t index) {
  return file != nullptr && index < file->file.attachments().size()
             ? file->file.attachments()[index].name.c_str()
             : nullptr;
}

KILN_API kiln_status kiln_file_get(const kiln_file* file, const char* name,
                                   kiln_weights** weights) {
  return Guard(__func__, {{"file", file}, {"name", name}, {"weights", weights}},
               [&] { return StoreWeights(file->file.Get(name), weights); });
}

KILN_API kiln_status kiln_file_get_columns(const kiln_file* file, const char* name, int64_t begin,
                                           int64_t end, kiln_weights** weights) {
  return Guard(__func__, {{"file", file}, {"name", name}, {"weights", weights}},
               [&] { return StoreWeights(file->file.Get(name, {begin, end}), weights); });
}

KILN_API kiln_status kiln_file_verify(const kiln_file* file, const char* name) {
  return Guard(__func__, {{"file", file}, {"name", name}}, [&] { return file->file.Verify(name); });
}

KILN_API void kiln_file_destroy(kiln_file* file) { delete file; }

KILN_API kiln_status kiln_file_map_attachment(const kiln_file* file, const char* name,
                                              kiln_attachment** attachment) {
  return Guard(__func__, {{"file", file}, {"name", name}, {"attachment", attachment}}, [&] {
    const absl::StatusOr<WeightFile::MappedBytes> mapped = file->file.MapAttachment(name);
    if (mapped.ok()) *attachment = new kiln_attachment{*mapped};
    return mapped.status();
  });
}

KILN_API kiln_bytes kiln_attachment_bytes(const kiln_attachment* attachment) {
  if (attachment == nullptr) return {};
  return {attachment->mapped.bytes.data(), attachment->mapped.bytes.size()};
}

KILN_API void kiln_attachment_destroy(kiln_attachment* attachment) { delete attachment; }
}
}  // namespace kiln::c
