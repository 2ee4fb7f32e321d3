// Threads and their scratch memory.
#pragma once

#include "common/portable.h"

namespace fastdp::cpu {

// Waking a thread costs about as much as streaming this many elements.
constexpr int64_t kWorkPerThread = 1 << 15;

using TaskRange = void (*)(const void* context, int64_t begin, int64_t end);

// Gives each thread one range of the tasks. `work` counts elements, and small work stays serial.
void run_tasks(int64_t tasks, int64_t work, int threads, TaskRange run, const void* context);

template <class Body>
void parallel_for(int64_t tasks, int64_t work, int threads, const Body& body) {
  const TaskRange run = [](const void* context, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  run_tasks(tasks, work, threads, run, &body);
}

bool has_openmp();

void* allocate(int64_t bytes);
void release(void* memory);

// An uninitialised array that starts on a cache line.
template <class T>
class Scratch {
 public:
  FASTDP_INLINE explicit Scratch(int64_t count)
      : data_(count ? static_cast<T*>(allocate(count * sizeof(T))) : nullptr) {}
  FASTDP_INLINE ~Scratch() { release(data_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  FASTDP_INLINE operator T*() const { return data_; }

 private:
  T* data_;
};

}  // namespace fastdp::cpu
