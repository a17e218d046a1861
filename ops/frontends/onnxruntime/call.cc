#include "kiln/ops/frontends/onnxruntime/call.h"

#include <algorithm>
#include <atomic>
#include <exception>

#include "kiln/ops/frontends/onnxruntime/errors.h"
#include "kiln/ops/frontends/onnxruntime/graph.h"
#include "onnxruntime_cxx_api.h"

namespace kiln::ort {
namespace {

// A thread does this much in the few microseconds that handing it a task takes.
constexpr int64_t kWorkPerThread = 256 << 10;

}  // namespace

Call::~Call() {
  if (allocator_ == nullptr) return;
  for (void* memory : temporaries_) allocator_->Free(allocator_, memory);
  Ort::GetApi().ReleaseAllocator(allocator_);
}

Array Call::Input(int index) const {
  const Port& port = ports_.inputs[index + (part_ != nullptr ? part_->first_input : 0)];
  if (port.constant) return *port.constant;
  Array array = ArrayOf(Ort::KernelContext(kernel_).GetInput(*port.index));
  array.channels_last = port.channels_last && array.rank() > 2;
  return array;
}

Array Call::Output(int index, const Shape& shape) {
  if (part_ == nullptr) return Allocate(index, shape);
  Require(shape.size() > 2 && shape[1] == part_->channels.size(),
          "Concat's inputs do not have the axes that the model declares");
  Shape whole = shape;
  whole[1] = part_->all_channels;
  if (!whole_) whole_ = Allocate(0, whole);
  Require(whole_->shape == whole, "Concat's inputs differ on another axis than its own");
  std::byte* const data = Check(whole_->view().Sliced(1, part_->channels)).data();
  return {whole_->type, shape, data, whole_->channels_last, part_->all_channels};
}

void Call::RunPart(const LayerPart& part) {
  part_ = &part;
  part.kernel(*this);
  part_ = nullptr;
}

Array Call::Allocate(int output, const Shape& shape) {
  const Port& port = ports_.outputs[output];
  const bool channels_last = port.channels_last && shape.size() > 2;
  if (!port.index) return Temporary(port.type, shape, channels_last);
  Ort::UnownedValue value =
      Ort::KernelContext(kernel_).GetOutput(*port.index, shape.data(), shape.size());
  return {port.type, shape, static_cast<std::byte*>(value.GetTensorMutableRawData()),
          channels_last};
}

Array Call::Temporary(ElementType type, const Shape& shape, bool channels_last) {
  Array array = {type, shape, nullptr, channels_last};
  if (array.size() == 0) return array;
  if (allocator_ == nullptr) {
    const auto cpu = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    allocator_ = Ort::KernelContext(kernel_).GetAllocator(*cpu).release();
  }
  temporaries_.reserve(temporaries_.size() + 1);
  array.data = static_cast<std::byte*>(allocator_->Alloc(allocator_, array.bytes()));
  Require(array.data != nullptr, "out of memory");
  temporaries_.push_back(array.data);
  return array;
}

void Call::Share(int64_t work, absl::FunctionRef<absl::Status(const Resources&)> operation) {
  const int shares = ThreadsFor(work);
  if (shares == 1) return Check(operation({}));
  RunTasks(shares, [&](int share) { Check(operation({share, shares})); });
}

void Call::ForRanges(int64_t count, int64_t work, absl::FunctionRef<void(Range)> task) {
  const auto tasks = static_cast<int>(std::min<int64_t>(count, ThreadsFor(work)));
  if (tasks == 1) return task({0, count});
  RunTasks(tasks, [&](int i) { task({count * i / tasks, count * (i + 1) / tasks}); });
}

int Call::ThreadsFor(int64_t work) {
  const int64_t worth = work / kWorkPerThread;
  return worth < 2 ? 1 : static_cast<int>(std::min<int64_t>(worth, threads_.Get(kernel_)));
}

void Call::RunTasks(int count, absl::FunctionRef<void(int)> task) {
  std::atomic<bool> has_failed = false;
  std::exception_ptr failure;
  ParallelFor(kernel_, count, [&](int index) {
    try {
      task(index);
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace kiln::ort
