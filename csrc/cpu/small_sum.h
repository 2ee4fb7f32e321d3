// sum_i c_i G_i' A_i for a [B,T,d] and g [B,T,p] so small that calling a BLAS would cost more than
// the arithmetic. It runs on one thread, and skips the samples whose factor is zero.
#pragma once

#include "common/jobs.h"
#include "cpu/convert.h"
#include "cpu/panel.h"
#include "cpu/threads.h"

namespace fastdp::cpu {
namespace {

// Adds up to kPanelRows rows: their scaled output gradients, and where their activations start.
inline void add_rows(const LinearSumJob& job, const float* g, const int64_t* a_at, int rows) {
  const int64_t d = job.a.width, p = job.g.width;
  alignas(64) float panel[kPanelRows * kPanelStride];
  for (int64_t index = 0; index < panel_count(d); ++index) {
    const Columns columns = panel_columns(d, index);
    for (int row = 0; row < rows; ++row) {
      float* to = panel + row * kPanelStride;
      store(to + (columns.vectors() - 1) * kLanes, Vec{});
      widen_into(to, job.a.data, a_at[row] + columns.begin * job.a.stride,
                 columns.end - columns.begin, job.a.stride);
    }
    float* out = job.sum + columns.begin;
    const PanelProduct product{panel, g, 1, p, out, d, rows, columns.last_lanes(), true};
    multiply_panel<kPanelVectors>(product, columns.vectors(), p);
  }
}

void linear_clipped_sum(const LinearSumJob& job, int) {
  const int64_t p = job.g.width;
  const Scratch<float> g(lesser(kPanelRows, job.B * job.T) * p);
  if (!job.accumulate) memset(job.sum, 0, p * job.a.width * sizeof(float));
  int64_t a_at[kPanelRows];
  int rows = 0;
  for (int64_t i = 0; i < job.B; ++i) {
    const float factor = job.factors[i];
    for (int64_t t = 0; factor != 0 && t < job.T; ++t) {
      float* scaled = g + rows * p;
      widen_into(scaled, job.g.data, i * job.g.sample_stride + t * job.g.row_stride, p,
                 job.g.stride);
      for (int64_t o = 0; o < p; ++o) scaled[o] *= factor;
      a_at[rows++] = i * job.a.sample_stride + t * job.a.row_stride;
      if (rows == kPanelRows) add_rows(job, g, a_at, rows), rows = 0;
    }
  }
  if (rows) add_rows(job, g, a_at, rows);
}

}  // namespace
}  // namespace fastdp::cpu
