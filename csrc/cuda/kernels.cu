// The one translation unit of the CUDA kernels. It uses no launch syntax, so that the tests can
// also compile it for the host.
#include "cuda/api.h"
#include "cuda/depthwise.cuh"
#include "cuda/ghost.cuh"
#include "cuda/kept.cuh"
#include "cuda/noise.cuh"

namespace fastdp::cuda {

// Loading one kernel finds a driver that is too old, and an architecture that was not built.
static const char* why_unusable(int device) {
  int current = 0;
  cudaError_t status = cudaGetDevice(&current);
  if (status == cudaSuccess) {
    const DeviceGuard guard(device);
    cudaFuncAttributes attributes;
    status = cudaFuncGetAttributes(&attributes, factors_kernel);
  }
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

const Kernels& kernels() {
  static constexpr Kernels table{why_unusable,      linear_ghost_norms, kept_norms,
                                 kept_clipped_sums, clip_factors,       add_noise,
                                 conv_sample_grads};
  return table;
}

}  // namespace fastdp::cuda
