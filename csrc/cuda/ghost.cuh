// |g_i|^2 = <A_i A_i', G_i G_i'> for a [B,T,d] and g [B,T,p] at short T.
// A block takes one sample. Its threads share out the columns, each with a whole Gram in registers.
#pragma once

#include "common/numerics.h"
#include "cuda/launch.cuh"

namespace fastdp::cuda {
namespace {

constexpr int kMaxRows = 8;

template <int kRows>
constexpr int kEntries = kRows * (kRows + 1) / 2;

// Thread k gets entry k of sample i's packed Gram. Rows from T on count as zero.
template <DType kType, int kRows>
__device__ __forceinline__ double gram(const Rows& rows, int64_t i, int T) {
  const Data data = typed<kType>(rows.data);
  return sums_over<kEntries<kRows>>(rows.width, [&](int64_t j, float* sums) {
    const int64_t at = i * rows.sample_stride + j * rows.stride;
    float column[kRows];
    FASTDP_UNROLL
    for (int t = 0; t < kRows; ++t) column[t] = t < T ? data.get(at + t * rows.row_stride) : 0;
    FASTDP_UNROLL
    for (int t = 0; t < kRows; ++t) {
      FASTDP_UNROLL
      for (int s = 0; s <= t; ++s) sums[triangle_index(t, s)] += column[t] * column[s];
    }
  });
}

// Asked to fit only one block on a multiprocessor, ptxas does not spill to fit more.
template <DType kType, int kRows>
__global__ void __launch_bounds__(kMaxThreads, 1)
    ghost_kernel(const __grid_constant__ GhostJob job) {
  __shared__ double a_gram[kEntries<kRows>], g_gram[kEntries<kRows>];
  const int T = int(job.T);
  for (int64_t i = blockIdx.x; i < job.B; i += gridDim.x) {
    // The barriers in `gram` also keep these writes behind the last sample's reads.
    const double a = gram<kType, kRows>(job.a, i, T), g = gram<kType, kRows>(job.g, i, T);
    if (threadIdx.x < kEntries<kRows>) a_gram[threadIdx.x] = a, g_gram[threadIdx.x] = g;
    __syncthreads();
    if (threadIdx.x == 0)
      job.norms[i] = marked(ghost_terms(a_gram, g_gram, T, job.a.width, job.g.width));
  }
}

template <DType kType, int kRows>
void launch_ghost(const GhostJob& job, Queue queue) {
  if constexpr (kRows > 1) {
    if (job.T <= kRows / 2) return launch_ghost<kType, kRows / 2>(job, queue);
  }
  // At least one thread for each entry.
  const int threads = threads_for(greater(greater(job.a.width, job.g.width), 4 * kEntries<kRows>));
  launch("linear_ghost_norms", ghost_kernel<kType, kRows>, job, job.B, threads, queue);
}

void linear_ghost_norms(const GhostJob& job, Queue queue) {
  if (job.T > kMaxRows || job.a.data.dtype != job.g.data.dtype) {
    throw std::invalid_argument("the CUDA ghost kernel takes up to 8 rows, of one dtype");
  }
  with_dtype(job.a.data.dtype,
             [&](auto type) { launch_ghost<decltype(type)::value, kMaxRows>(job, queue); });
}

}  // namespace
}  // namespace fastdp::cuda
