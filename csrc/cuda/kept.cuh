// Per-sample gradients held in full, [B, size] for each of N tensors of one dtype.
#pragma once

#include "common/numerics.h"
#include "cuda/launch.cuh"
#include "cuda/table.cuh"

namespace fastdp::cuda {
namespace {

struct NormsArguments {
  Table<Kept> table;
  int64_t B;
  float* norms;
};

// |g_i|^2 [N,B]. A block takes one sample of one tensor.
template <DType kType>
__global__ void __launch_bounds__(kMaxThreads)
    norms_kernel(const __grid_constant__ NormsArguments job) {
  for (int64_t task = blockIdx.x; task < job.table.tasks(); task += gridDim.x) {
    const Kept& kept = job.table.tensors[task / job.B];
    const Data grads = typed<kType>(kept.grads);
    const int64_t at = task % job.B * kept.size;
    const double total = sums_over<1>(kept.size, [&](int64_t j, float* sums) {
      const float value = grads.get(at + j);
      sums[0] += value * value;
    });
    if (threadIdx.x == 0) job.norms[task] = float(total);
  }
}

void kept_norms(const KeptNormsJob& job, Queue queue) {
  const auto tasks_of = [&](const Kept&) { return job.B; };
  for_tables(job.tensors, job.N, tasks_of, [&](const Table<Kept>& table, int64_t first) {
    int64_t largest = 0;
    for (int n = 0; n < table.count; ++n) largest = greater(largest, table.tensors[n].size);
    const NormsArguments arguments{table, job.B, job.norms + first * job.B};
    with_dtype(table.tensors[0].grads.dtype, [&](auto type) {
      launch("kept_norms", norms_kernel<decltype(type)::value>, arguments, table.tasks(),
             threads_for(largest), queue);
    });
  });
}

struct SumsArguments {
  Table<Kept> table;
  int64_t B;
  const float* factors;
  int64_t factors_stride;
  int columns;
  bool accumulate;
};

// sum_i c_i g_i [size]. A block takes `columns` columns of one tensor, and the threads that share
// a column share out its samples.
template <DType kType>
__global__ void __launch_bounds__(kMaxThreads)
    sums_kernel(const __grid_constant__ SumsArguments job) {
  const int step = kMaxThreads / job.columns, slice = threadIdx.x / job.columns;
  for (int64_t task = blockIdx.x; task < job.table.tasks(); task += gridDim.x) {
    const int n = job.table.owner(task);
    const Kept& kept = job.table.tensors[n];
    const Data grads = typed<kType>(kept.grads);
    const int64_t j = (task - job.table.first_task[n]) * job.columns + threadIdx.x % job.columns;
    const float* factors = job.factors + n * job.factors_stride;
    double total = 0;
    for (int64_t begin = slice; j < kept.size && begin < job.B; begin += kRun * step) {
      const int count = int(lesser(job.B - begin, kRun * step));
      float sum = 0;
      for (int k = 0; k < count; k += step) {
        const float c = factors[begin + k], value = grads.get((begin + k) * kept.size + j);
        sum += c * (c == 0 ? 0 : value);  // 0 * NaN would be NaN.
      }
      total += sum;
    }
    const float sum = column_sum(float(total), job.columns);
    if (slice == 0 && j < kept.size) kept.sum[j] = job.accumulate ? kept.sum[j] + sum : sum;
  }
}

void kept_clipped_sums(const KeptSumsJob& job, Queue queue) {
  // Small tensors have too few columns to fill a device, so a large batch is split as well.
  constexpr int64_t kFewestSamples = 16;
  int columns = kMaxThreads;
  while (columns > kWarpSize && job.B * columns >= 2 * kFewestSamples * kMaxThreads) columns /= 2;
  const auto tasks_of = [&](const Kept& kept) { return ceil_div(kept.size, columns); };
  for_tables(job.tensors, job.N, tasks_of, [&](const Table<Kept>& table, int64_t first) {
    const float* factors = job.factors + first * job.factors_stride;
    const SumsArguments arguments{table,   job.B,         factors, job.factors_stride,
                                  columns, job.accumulate};
    with_dtype(table.tensors[0].grads.dtype, [&](auto type) {
      launch("kept_clipped_sums", sums_kernel<decltype(type)::value>, arguments, table.tasks(),
             kMaxThreads, queue);
    });
  });
}

// min(1, C / |g_i|) and |g_i|, each [B], from the parts [N,B]. A thread takes one sample.
__global__ void __launch_bounds__(kMaxThreads)
    factors_kernel(const __grid_constant__ FactorsJob job) {
  const int64_t first = int64_t(blockIdx.x) * kMaxThreads + threadIdx.x;
  for (int64_t i = first; i < job.B; i += int64_t(gridDim.x) * kMaxThreads) clip_sample(job, i);
}

void clip_factors(const FactorsJob& job, Queue queue) {
  launch("clip_factors", factors_kernel, job, ceil_div(job.B, kMaxThreads), kMaxThreads, queue);
}

}  // namespace
}  // namespace fastdp::cuda
