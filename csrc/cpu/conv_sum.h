// sum_i c_i G_i' A_i for a convolution, A the patches: one GEMM for each group, over the rows of
// all samples whose factor is not zero. A task is one panel of a group's d columns.
#pragma once

#include "cpu/patches.h"

namespace fastdp::cpu {
namespace {

// `g` holds the group's scaled output gradients, [p, count * T], for the samples in `live`.
inline void sum_panel(const ConvSumJob& job, PatchPacker& packer, const float* g,
                      const int64_t* live, int64_t count, int64_t group, Columns columns) {
  const ConvJob& conv = job.conv;
  const int64_t T = conv.g.width, d = conv.channels * conv.taps(), total = count * T;
  float* out = job.sum + group * conv.p * d + columns.begin;
  PanelProduct product{nullptr, g, total, 1, out, d, 0, columns.last_lanes(), job.accumulate};
  for (int64_t row = 0; row < total;) {
    const int64_t t = row % T, rows = lesser(T - t, kPanelRows - product.rows);
    if (t == 0) {
      const int64_t channel = group * conv.channels;
      packer.select(live[row / T] * conv.x_sample_stride + channel * conv.x_channel_stride,
                    columns.begin, columns.end);
    }
    product.panel = packer.pack(t, rows, product.rows);
    product.rows += rows;
    row += rows;
    if (product.rows == kPanelRows || row == total) {
      multiply_panel<kPanelVectors>(product, columns.vectors(), conv.p);
      product.g += product.rows;
      product.rows = 0;
      product.accumulate = true;
    }
  }
}

void conv_clipped_sum(const ConvSumJob& job, int threads) {
  const ConvJob& conv = job.conv;
  const int64_t T = conv.g.width, d = conv.channels * conv.taps(), outputs = conv.groups * conv.p;
  const Scratch<int64_t> live(conv.B);
  int64_t count = 0;
  for (int64_t i = 0; i < conv.B; ++i) {
    if (job.factors[i] != 0) live[count++] = i;
  }
  if (!count && !job.accumulate) memset(job.sum, 0, outputs * d * sizeof(float));
  if (!count) return;

  const Scratch<float> g(outputs * count * T);
  parallel_for(outputs, outputs * count * T, threads, [&](int64_t begin, int64_t end) {
    for (int64_t o = begin; o < end; ++o) {
      for (int64_t k = 0; k < count; ++k) {
        const int64_t at = live[k] * conv.g.sample_stride + o * conv.g.row_stride;
        scale_into(g + (o * count + k) * T, conv.g.data, at, T, conv.g.stride,
                   job.factors[live[k]]);
      }
    }
  });
  const int64_t panels = panel_count(d), work = count * T * d * ceil_div(outputs, 8);
  parallel_for(conv.groups * panels, work, threads, [&](int64_t begin, int64_t end) {
    PatchPacker packer(conv);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t group = task / panels;
      sum_panel(job, packer, g + group * conv.p * count * T, live, count, group,
                panel_columns(d, task % panels));
    }
  });
}

}  // namespace
}  // namespace fastdp::cpu
