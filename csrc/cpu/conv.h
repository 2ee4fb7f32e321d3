// g_i = G_i' A_i and |g_i|^2 for a convolution: [p,T] times [T,d] for each group, A the patches.
// A task is one group of one sample, or a block of its p outputs when the batch is small.
#pragma once

#include "cpu/depthwise.h"
#include "cpu/patches.h"

namespace fastdp::cpu {
namespace {

// Outputs [first, first + outputs) of one group of sample i. Returns their squared norm.
inline double block_gradient(const ConvJob& job, PatchPacker& packer, float* g_buffer, int64_t i,
                             int64_t group, int64_t first, int64_t outputs) {
  const int64_t T = job.g.width, d = job.channels * job.taps();
  const int64_t x_at = i * job.x_sample_stride + group * job.channels * job.x_channel_stride;
  const int64_t g_at = i * job.g.sample_stride + (group * job.p + first) * job.g.row_stride;
  const bool in_place = job.g.data.dtype == DType::kFloat32;
  for (int64_t o = 0; !in_place && o < outputs; ++o) {
    widen_into(g_buffer + o * T, job.g.data, g_at + o * job.g.row_stride, T, job.g.stride);
  }
  const float* g = in_place ? job.g.data.floats() + g_at : g_buffer;
  PanelProduct product{};
  product.g_output_stride = in_place ? job.g.row_stride : T;
  product.g_row_stride = in_place ? job.g.stride : 1;
  product.d = d;
  const int64_t rows = ceil_div(T, ceil_div(T, kPanelRows));
  double total = 0;
  for (int64_t panel = 0; panel < panel_count(d); ++panel) {
    const Columns columns = panel_columns(d, panel);
    packer.select(x_at, columns.begin, columns.end);
    product.out = job.grads + ((i * job.groups + group) * job.p + first) * d + columns.begin;
    product.last_lanes = columns.last_lanes();
    double squares = 0;
    for (int64_t t = 0; t < T; t += rows) {
      product.rows = lesser(rows, T - t);
      product.panel = packer.pack(t, product.rows);
      product.g = g + t * product.g_row_stride;
      product.accumulate = t > 0;
      squares = multiply_panel<kPanelVectors>(product, columns.vectors(), outputs);
    }
    total += squares;
  }
  return total;
}

void conv_sample_grads(const ConvJob& job, int threads) {
  if (is_depthwise(job)) return depthwise_sample_grads(job, threads);
  // Each block packs the patches anew, which fewer outputs than this would not repay.
  constexpr int64_t kFewestOutputs = 16;
  const int64_t T = job.g.width, units = job.B * job.groups;
  const int64_t wanted = units % threads == 0 ? 1 : ceil_div(2 * threads, units);
  const int64_t outputs = ceil_div(job.p, wanted * kFewestOutputs) * kFewestOutputs;
  const int64_t blocks = ceil_div(job.p, outputs);
  const int64_t work = units * T * job.channels * job.taps() * ceil_div(job.p, 8);
  const Scratch<double> squares(units * blocks);
  parallel_for(units * blocks, work, threads, [&](int64_t begin, int64_t end) {
    PatchPacker packer(job);
    const Scratch<float> g_buffer(buffer_size(job.g.data, lesser(outputs, job.p) * T));
    for (int64_t task = begin; task < end; ++task) {
      const int64_t unit = task / blocks, first = task % blocks * outputs;
      squares[task] = block_gradient(job, packer, g_buffer, unit / job.groups, unit % job.groups,
                                     first, lesser(outputs, job.p - first));
    }
  });
  add_up_rows(squares, job.B, job.groups * blocks, job.norms);
}

}  // namespace
}  // namespace fastdp::cpu
