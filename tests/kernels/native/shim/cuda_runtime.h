// As much of CUDA as csrc/cuda uses, so that the host compiler can build that same source.
// Blocks run one after another, and a block's threads are fibers that meet at its barriers.
#pragma once

#include <stddef.h>

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x;
  explicit dim3(unsigned x = 1) : x(x) {}
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
float __shfl_xor_sync(unsigned mask, float value, int lanes);

// Here an error is its own message.
using cudaError_t = const char*;
using cudaStream_t = struct Stream*;
constexpr cudaError_t cudaSuccess = nullptr;
struct cudaFuncAttributes {};

inline const char* cudaGetErrorString(cudaError_t error) { return error; }
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}

cudaError_t run_grid(void (*thread)(const void*), const void* context, dim3 grid, dim3 block,
                     cudaStream_t stream);

template <class Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments), dim3 grid, dim3 block, void** arguments,
                             size_t, cudaStream_t stream) {
  const auto call = [&] { kernel(*static_cast<Arguments*>(arguments[0])); };
  const auto thread = [](const void* context) { (*static_cast<decltype(&call)>(context))(); };
  return run_grid(thread, &call, grid, block, stream);
}
