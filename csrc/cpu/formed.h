// Forms g_i = G_i' A_i for the samples whose factor is not zero, for its norm or for the sum. Both
// take the same values, since `sum_rows` does not depend on the threads.
#pragma once

#include "cpu/linear_sum.h"

namespace fastdp::cpu {
namespace {

void linear_formed(const FormedJob& job, int threads) {
  const int64_t size = job.a.width * job.g.width;
  const Scratch<LiveRow> rows(job.T);
  const Scratch<float> grad(size);
  const LinearSumJob product{job.a, job.g, 1, job.T, nullptr, grad, false};
  for (int64_t i = 0; i < job.B; ++i) {
    const float factor = job.factors[i];
    if (job.norms) job.norms[i] = 0;
    if (factor == 0) continue;
    sum_rows(product, rows, list_live_rows(job.a, job.g, i, job.T, 1, rows), threads);
    if (job.norms) {
      job.norms[i] = float(dot(grad, grad, size));
      continue;
    }
    for (int64_t o = 0; o < job.g.width; ++o) {
      float* sum = job.sum + o * job.output_stride;
      const float* own = grad + o * job.a.width;
      for (int64_t j = 0; j < job.a.width; ++j) sum[j * job.column_stride] += factor * own[j];
    }
  }
}

}  // namespace
}  // namespace fastdp::cpu
