// Loads and sums inside one block. Sums run in a fixed order, so results repeat bit for bit.
#pragma once

#include <cuda_runtime.h>

#include "common/dtypes.h"

namespace fastdp::cuda {
namespace {

constexpr int kWarpSize = 32, kMaxThreads = 256, kMaxWarps = kMaxThreads / kWarpSize;
// A thread adds this many terms in fp32 before it moves on to double, which can be 64 times slower.
constexpr int kRun = 32;

// With the dtype a constant, no branch stands between one load and the next.
template <DType kType>
__device__ __forceinline__ Data typed(Data data) {
  return {data.pointer, kType};
}

// Adds up each of N values over the block, and returns total k to thread k. Every thread calls it.
template <int N>
__device__ __forceinline__ double block_sums(const float (&values)[N]) {
  __shared__ float of_warp[kMaxWarps][N];
  FASTDP_UNROLL
  for (int k = 0; k < N; ++k) {
    float sum = values[k];
    FASTDP_UNROLL
    for (int gap = kWarpSize / 2; gap > 0; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
    if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize][k] = sum;
  }
  __syncthreads();
  double total = 0;
  if (threadIdx.x < N) {
    for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
      total += of_warp[warp][threadIdx.x];
    }
  }
  __syncthreads();  // The next call writes `of_warp` again.
  return total;
}

// N sums over [0, n), to which body(j, sums) adds. Thread k gets total k.
template <int N, class Body>
__device__ __forceinline__ double sums_over(int64_t n, const Body& body) {
  const int threads = blockDim.x;
  double total = 0;
  for (int64_t begin = 0; begin < n; begin += kRun * threads) {
    const int count = int(lesser(n - begin, kRun * threads));
    float sums[N] = {};
    for (int j = threadIdx.x; j < count; j += threads) body(begin + j, sums);
    total += block_sums(sums);
  }
  return total;
}

// Adds up `value` over the threads that are equal modulo `columns`, for the first of them.
__device__ __forceinline__ float column_sum(float value, unsigned columns) {
  __shared__ float of_thread[kMaxThreads];
  of_thread[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x < columns) {
    for (unsigned k = threadIdx.x + columns; k < blockDim.x; k += columns) value += of_thread[k];
  }
  __syncthreads();  // The next call writes `of_thread` again.
  return value;
}

}  // namespace
}  // namespace fastdp::cuda
