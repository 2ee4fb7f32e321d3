// Per-sample gradients held in full, [B, size] for each of N tensors.
#pragma once

#include "common/numerics.h"
#include "cpu/convert.h"
#include "cpu/threads.h"

namespace fastdp::cpu {
namespace {

constexpr int64_t kKeptRun = 1024;

inline int64_t total_size(const Kept* tensors, int64_t N) {
  int64_t total = 0;
  for (int64_t n = 0; n < N; ++n) total += tensors[n].size;
  return total;
}

// |g_i|^2. A task is one sample of one tensor.
void kept_norms(const KeptNormsJob& job, int threads) {
  const int64_t work = job.B * total_size(job.tensors, job.N);
  parallel_for(job.B * job.N, work, threads, [&](int64_t begin, int64_t end) {
    alignas(64) float buffer[kKeptRun];
    for (int64_t task = begin; task < end; ++task) {
      const int64_t i = task / job.N, n = task % job.N;
      const Kept& kept = job.tensors[n];
      double total = 0;
      for (int64_t at = 0; at < kept.size; at += kKeptRun) {
        const int64_t count = lesser(kKeptRun, kept.size - at);
        const float* run = widened(kept.grads, i * kept.size + at, count, buffer);
        total += dot(run, run, count);
      }
      job.norms[n * job.B + i] = float(total);
    }
  });
}

// Columns [at, at + count) of the sum over samples [i, end), four samples to a pass over them.
inline void sum_samples(const KeptSumsJob& job, const Kept& kept, int64_t at, int64_t count,
                        int64_t i, int64_t end, float* sum) {
  alignas(64) static const float zeros[kKeptRun] = {};
  alignas(64) float buffers[4][kKeptRun];
  const float* factors = job.factors + (&kept - job.tensors) * job.factors_stride;
  memset(sum, 0, ceil_div(count, kLanes) * sizeof(Vec));
  while (i < end) {
    const float* rows[4] = {zeros, zeros, zeros, zeros};
    float c[4] = {};
    for (int k = 0; k < 4 && i < end; ++i) {
      if (factors[i] == 0) continue;  // It may hold NaN.
      c[k] = factors[i];
      rows[k] = widened(kept.grads, i * kept.size + at, count, buffers[k]);
      ++k;
    }
    for_vectors(0, count, [&](int64_t j, int lanes) {
      Vec four = c[0] * load(rows[0] + j, lanes);
      for (int k = 1; k < 4; ++k) four += c[k] * load(rows[k] + j, lanes);
      store(sum + j, load(sum + j) + four);
    });
  }
}

// Columns [at, at + count) of one tensor's sum. A large batch moves on to double, run by run.
inline void sum_columns(const KeptSumsJob& job, const Kept& kept, int64_t at, int64_t count) {
  constexpr int64_t kSampleRun = 64;
  alignas(64) float sum[kKeptRun];
  sum_samples(job, kept, at, count, 0, lesser(job.B, kSampleRun), sum);
  if (job.B > kSampleRun) {
    alignas(64) double totals[kKeptRun];
    for (int64_t j = 0; j < count; ++j) totals[j] = sum[j];
    for (int64_t i = kSampleRun; i < job.B; i += kSampleRun) {
      sum_samples(job, kept, at, count, i, lesser(job.B, i + kSampleRun), sum);
      for (int64_t j = 0; j < count; ++j) totals[j] += sum[j];
    }
    for (int64_t j = 0; j < count; ++j) sum[j] = float(totals[j]);
  }
  float* out = kept.sum + at;
  for_vectors(0, count, [&](int64_t j, int lanes) {
    store(out + j, job.accumulate ? load(out + j, lanes) + load(sum + j) : load(sum + j), lanes);
  });
}

// sum_i c_i g_i. A task is a cache line of columns, counted through all the tensors.
void kept_clipped_sums(const KeptSumsJob& job, int threads) {
  constexpr int64_t kLine = 16;
  int64_t lines = 0;
  for (int64_t n = 0; n < job.N; ++n) lines += ceil_div(job.tensors[n].size, kLine);
  parallel_for(lines, job.B * lines * kLine, threads, [&](int64_t begin, int64_t end) {
    for (int64_t n = 0, first = 0; first < end; first += ceil_div(job.tensors[n++].size, kLine)) {
      const Kept& kept = job.tensors[n];
      const int64_t stop = lesser(kept.size, (end - first) * kLine);
      for (int64_t at = greater(begin - first, 0) * kLine; at < stop; at += kKeptRun) {
        sum_columns(job, kept, at, lesser(kKeptRun, stop - at));
      }
    }
  });
}

void clip_factors(const FactorsJob& job, int threads) {
  parallel_for(job.B, job.B * job.N, threads, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) clip_sample(job, i);
  });
}

}  // namespace
}  // namespace fastdp::cpu
