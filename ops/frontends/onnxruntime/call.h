#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_CALL_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_CALL_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kiln/kiln.h"
#include "kiln/ops/frontends/onnxruntime/array.h"
#include "kiln/ops/frontends/onnxruntime/thread_count.h"

namespace kiln::ort {

// Where an input or an output of a layer is in a run.
struct Port {
  ElementType type = kFloat;
  bool channels_last = false;
  // Among those of the fused node. It has no constant, and no output that nothing reads.
  std::optional<size_t> index;
  std::optional<Array> constant;
};

struct Ports {
  std::vector<Port> inputs;
  std::vector<Port> outputs;
};

class Call;

// Any number of threads may run one at once.
using Kernel = std::function<void(Call&)>;

// A layer within another, which writes some channels of the other's first output.
struct LayerPart {
  const Kernel& kernel;
  int first_input;  // Among those of the whole.
  Range channels;
  int64_t all_channels;
};

// One run of one layer: its arrays, and the session's threads and memory. Inputs and outputs are
// numbered as in the Layer. Only the thread that is given a call may use it.
class Call {
 public:
  Call(OrtKernelContext* kernel, const Ports& ports, ThreadCount& threads)
      : kernel_(kernel), ports_(ports), threads_(threads) {}
  Call(const Call&) = delete;
  ~Call();

  Array Input(int index) const;
  // Allocates it, so it is asked for once.
  Array Output(int index, const Shape& shape);
  ElementType OutputType(int index) const { return ports_.outputs[index].type; }
  bool IsRead(int output) const { return ports_.outputs[output].index.has_value(); }
  // Unset memory that lasts until the call ends.
  Array Temporary(ElementType type, const Shape& shape, bool channels_last = false);

  // Runs its kernel, for which Input and Output give the part's own arrays.
  void RunPart(const LayerPart& part);

  // These two use as many threads as the work is worth, which is counted in multiplications.

  // Gives each thread its share of one of Kiln's operations.
  void Share(int64_t work, absl::FunctionRef<absl::Status(const Resources&)> operation);
  // Gives each thread a range of `count` equal items. The task may throw.
  void ForRanges(int64_t count, int64_t work, absl::FunctionRef<void(Range)> task);

 private:
  Array Allocate(int output, const Shape& shape);
  int ThreadsFor(int64_t work);
  void RunTasks(int count, absl::FunctionRef<void(int)> task);

  OrtKernelContext* kernel_;
  const Ports& ports_;
  ThreadCount& threads_;
  OrtAllocator* allocator_ = nullptr;
  absl::InlinedVector<void*, 4> temporaries_;
  const LayerPart* part_ = nullptr;
  std::optional<Array> whole_;  // The output that parts share.
};

// Reading a byte from beyond L2 takes about as long as this many multiplications.
inline constexpr int64_t kWorkPerByte = 4;

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_CALL_H_
