// sum_i c_i G_i' A_i for a [B,T,d] and g [B,T,p]: one GEMM over the rows of all samples whose
// factor is not zero. A task is one panel of the d columns.
#pragma once

#include "common/jobs.h"
#include "cpu/convert.h"
#include "cpu/panel.h"
#include "cpu/threads.h"

namespace fastdp::cpu {
namespace {

struct LiveRow {
  int64_t a_at, g_at;
  float factor;
};

// `product` comes with the scaled output gradients of the `count` rows.
inline void sum_panel(const LinearSumJob& job, PanelProduct product, const LiveRow* rows,
                      int64_t count, Columns columns) {
  alignas(64) float panel[kPanelRows * kPanelStride];
  product.panel = panel;
  product.out = job.sum + columns.begin;
  product.last_lanes = columns.last_lanes();
  for (int64_t first = 0; first < count; first += kPanelRows) {
    product.rows = lesser(kPanelRows, count - first);
    for (int row = 0; row < product.rows; ++row) {
      float* to = panel + row * kPanelStride;
      store(to + (columns.vectors() - 1) * kLanes, Vec{});
      widen_into(to, job.a.data, rows[first + row].a_at + columns.begin * job.a.stride,
                 columns.end - columns.begin, job.a.stride);
    }
    multiply_panel<kPanelVectors>(product, columns.vectors(), job.g.width);
    product.g += product.rows * product.g_row_stride;
    product.accumulate = true;
  }
}

void linear_clipped_sum(const LinearSumJob& job, int threads) {
  const int64_t d = job.a.width, p = job.g.width;
  const Scratch<LiveRow> rows(job.B * job.T);
  int64_t count = 0;
  for (int64_t i = 0; i < job.B; ++i) {
    for (int64_t t = 0; job.factors[i] != 0 && t < job.T; ++t) {
      rows[count++] = {i * job.a.sample_stride + t * job.a.row_stride,
                       i * job.g.sample_stride + t * job.g.row_stride, job.factors[i]};
    }
  }
  if (!count && !job.accumulate) memset(job.sum, 0, p * d * sizeof(float));

  // An odd number of cache lines to a row, so that a column does not fall into one cache set.
  const int64_t pitch = (ceil_div(p, 16) | 1) * 16;
  const Scratch<float> g(count * pitch);
  parallel_for(count, count * p, threads, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      scale_into(g + row * pitch, job.g.data, rows[row].g_at, p, job.g.stride, rows[row].factor);
    }
  });
  const PanelProduct product{nullptr, g, 1, pitch, nullptr, d, 0, 0, job.accumulate};
  parallel_for(panel_count(d), count * d * ceil_div(p, 8), threads,
               [&](int64_t begin, int64_t end) {
                 for (int64_t panel = begin; panel < end; ++panel) {
                   sum_panel(job, product, rows, count, panel_columns(d, panel));
                 }
               });
}

}  // namespace
}  // namespace fastdp::cpu
