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

// Columns [at, at + count) of one tensor's sum, four samples to a pass over them.
inline void sum_columns(const KeptSumsJob& job, const Kept& kept, int64_t at, int64_t count) {
  alignas(64) static const float zeros[kKeptRun] = {};
  alignas(64) float buffers[4][kKeptRun], sum[kKeptRun];
  memset(sum, 0, ceil_div(count, kLanes) * sizeof(Vec));
  for (int64_t i = 0; i < job.B;) {
    const float* rows[4] = {zeros, zeros, zeros, zeros};
    float c[4] = {};
    for (int k = 0; k < 4 && i < job.B; ++i) {
      if (job.factors[i] == 0) continue;  // It may hold NaN.
      c[k] = job.factors[i];
      rows[k] = widened(kept.grads, i * kept.size + at, count, buffers[k]);
      ++k;
    }
    for_vectors(0, count, [&](int64_t j, int lanes) {
      Vec four = c[0] * load(rows[0] + j, lanes);
      for (int k = 1; k < 4; ++k) four += c[k] * load(rows[k] + j, lanes);
      store(sum + j, load(sum + j) + four);
    });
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
