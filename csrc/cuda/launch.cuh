// Queues kernels on the caller's device and stream.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "cuda/api.h"
#include "cuda/block.cuh"

namespace fastdp::cuda {
namespace {

// Enough to fill any device many times over. A block takes several tasks when there are more.
constexpr int64_t kMaxBlocks = 1 << 16;
constexpr size_t kMaxArgumentBytes = 4096;

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("fastdp: ") + what + ": " + cudaGetErrorString(status));
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "cudaGetDevice");
    if (previous_ != device_) check(cudaSetDevice(device_), "cudaSetDevice");
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int device_, previous_ = 0;
};

// Whole warps for `items` pieces of work, about four to a thread.
int threads_for(int64_t items) {
  return int(lesser(kMaxThreads, ceil_div(items, 4 * kWarpSize) * kWarpSize));
}

// The arguments travel by value with the launch, so nothing is copied or waited for.
template <class Arguments>
void launch(const char* name, void (*kernel)(Arguments), Arguments arguments, int64_t tasks,
            int threads, Queue queue) {
  static_assert(sizeof(Arguments) <= kMaxArgumentBytes);
  const DeviceGuard guard(queue.device);
  const dim3 grid(unsigned(lesser(tasks, kMaxBlocks))), block(threads);
  void* pointers[] = {&arguments};
  check(cudaLaunchKernel(kernel, grid, block, pointers, 0, cudaStream_t(queue.stream)), name);
}

// Calls body(type), where `type.value` is `dtype` as a constant.
template <class Body>
void with_dtype(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) return body(std::integral_constant<DType, DType::kFloat32>{});
  if (dtype == DType::kBFloat16) return body(std::integral_constant<DType, DType::kBFloat16>{});
  body(std::integral_constant<DType, DType::kFloat16>{});
}

}  // namespace
}  // namespace fastdp::cuda
