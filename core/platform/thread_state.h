#ifndef KILN_CORE_PLATFORM_THREAD_STATE_H_
#define KILN_CORE_PLATFORM_THREAD_STATE_H_

// What a thread keeps between calls, so that a warm one allocates nothing.
//
// A thread_local with a destructor cannot serve. It is destroyed before atexit handlers, static
// destructors and the destructors of pthread keys run, and any of those may call Kiln. So the
// thread_local is a plain pointer, and a pthread key frees the object when the thread ends. `exit`
// runs no key's destructor, so the exiting thread keeps its state to the last.

#include <memory>
#include <new>
#include <utility>

namespace kiln {

// One object of a thread, in the list of those that are freed with it.
struct ThreadSlot {
  // Whether the slot is now in the list. False once the list has been freed, since nothing might
  // free it again, and if the system has no key or memory to spare.
  bool FreeWithThread();

  void (*destroy)(void* object);
  void* object = nullptr;
  ThreadSlot* next = nullptr;
};

// Out of line, so that a warm call saves no registers for it.
template <typename T>
[[gnu::noinline]] T* MakeThreadState(ThreadSlot& slot) {
  if (slot.FreeWithThread()) slot.object = new (std::nothrow) T;
  return static_cast<T*>(slot.object);
}

// This thread's T, made at first use. Null if memory has run out or the thread is ending; the
// caller then does without.
template <typename T>
T* ThreadState() {
  constinit thread_local ThreadSlot slot = {[](void* object) { delete static_cast<T*>(object); }};
  if (slot.object == nullptr) [[unlikely]]
    return MakeThreadState<T>(slot);
  return static_cast<T*>(slot.object);
}

// A T for one call alone, which goes back to the thread afterwards. A call from inside a call, as a
// virtual input or a host's scheduler may make, gets another.
template <typename T>
class Borrowed {
 public:
  // Throws std::bad_alloc if the thread has no idle T and none can be made.
  Borrowed() : idle_(ThreadState<std::unique_ptr<Node>>()) {
    if (idle_ != nullptr && *idle_ != nullptr) {
      node_ = std::move(*idle_);
      *idle_ = std::move(node_->next);
    } else {
      node_.reset(new Node);
    }
  }
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;

  ~Borrowed() {
    if (idle_ == nullptr) return;
    node_->next = std::move(*idle_);
    *idle_ = std::move(node_);
  }

  // The T that the next call would get, or null. It is for work that cannot make a call itself.
  static T* Idle() {
    const auto* idle = ThreadState<std::unique_ptr<Node>>();
    return idle != nullptr && *idle != nullptr ? &(*idle)->value : nullptr;
  }

  T& operator*() const { return node_->value; }
  T* operator->() const { return &node_->value; }

 private:
  struct Node {
    T value;
    std::unique_ptr<Node> next;
  };

  std::unique_ptr<Node>* idle_;
  std::unique_ptr<Node> node_;
};

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_THREAD_STATE_H_
