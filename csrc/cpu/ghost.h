// |g_i|^2 = <A_i A_i', G_i G_i'> for a [B,T,d] and g [B,T,p] at short T. A task is one sample.
#pragma once

#include "common/numerics.h"
#include "cpu/convert.h"
#include "cpu/threads.h"
#include "cpu/tiled_ghost.h"

namespace fastdp::cpu {
namespace {

// The packed Gram of the T rows from element `first` on, a run of columns at a time so that they
// come from memory once.
inline void gram(const Rows& rows, int64_t first, int T, float* buffer, double* entries) {
  for (int k = 0; k < triangle_index(T, 0); ++k) entries[k] = 0;
  for (int64_t column = 0; column < rows.width; column += kGramRun) {
    const int64_t n = lesser(kGramRun, rows.width - column);
    const float* run[kMaxGhostPatches];
    for (int t = 0; t < T; ++t) {
      const int64_t at = first + t * rows.row_stride + column * rows.stride;
      run[t] = widened(rows.data, at, n, buffer + t * kGramRun, rows.stride);
      double* row = entries + triangle_index(t, 0);
      int s = 0;
      for (; s + 3 <= t; s += 4) {
        double four[4] = {};
        accurate_sums(n, four, [&](int64_t j, int lanes, Vec* sums) {
          const Vec own = load(run[t] + j, lanes);
          FASTDP_UNROLL
          for (int k = 0; k < 4; ++k) sums[k] += own * load(run[s + k] + j, lanes);
        });
        for (int k = 0; k < 4; ++k) row[s + k] += four[k];
      }
      for (; s <= t; ++s) row[s] += dot(run[t], run[s], n);
    }
  }
}

void linear_ghost_norms(const GhostJob& job, int threads) {
  if (job.T > kMaxGhostRows) return tiled_ghost_norms(job, threads);
  const int64_t d = job.a.width, p = job.g.width;
  const int64_t work = job.B * job.T * (d + p) * ceil_div(job.T, 4);
  parallel_for(job.B, work, threads, [&](int64_t begin, int64_t end) {
    constexpr int kEntries = kMaxGhostRows * (kMaxGhostRows + 1) / 2;
    double a_gram[kEntries], g_gram[kEntries];
    const Scratch<float> buffer(job.T * kGramRun);
    for (int64_t i = begin; i < end; ++i) {
      gram(job.a, i * job.a.sample_stride, job.T, buffer, a_gram);
      gram(job.g, i * job.g.sample_stride, job.T, buffer, g_gram);
      job.norms[i] = marked(ghost_terms(a_gram, g_gram, job.T, d, p));
    }
  });
}

}  // namespace
}  // namespace fastdp::cpu
