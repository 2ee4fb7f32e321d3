// g_i = G_i' A_i and |g_i|^2 for a convolution: [p,T] times [T,d] for each group, A the patches.
// A task is one group of one sample, or a block of its p outputs when the batch is small.
#pragma once

#include "cpu/depthwise.h"
#include "cpu/patches.h"

namespace fastdp::cpu {
namespace {

constexpr int kTileOutputs = 4;

// One panel times the matching columns of G.
struct PanelProduct {
  const float *panel, *g;
  int64_t g_output_stride, g_row_stride;
  float* out;
  int64_t d;
  int rows, last_lanes;
  bool accumulate;
};

// A register tile of kOutputs by kVectors, from output `o`. Returns the squares of what it stores.
template <int kOutputs, int kVectors>
FASTDP_INLINE Vec multiply_tile(const PanelProduct product, int64_t o) {
  Vec sums[kOutputs][kVectors] = {};
  const float *a = product.panel, *g = product.g + o * product.g_output_stride;
  int rows = product.rows;
  do {
    FASTDP_UNROLL
    for (int m = 0; m < kOutputs; ++m) {
      const float scale = g[m * product.g_output_stride];
      FASTDP_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[m][v] += scale * load(a + v * kLanes);
    }
    a += kPanelStride;
    g += product.g_row_stride;
  } while (--rows);
  Vec squares = {};
  FASTDP_UNROLL
  for (int m = 0; m < kOutputs; ++m) {
    Vec own = {};
    FASTDP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int lanes = v + 1 < kVectors ? kLanes : product.last_lanes;
      float* out = product.out + (o + m) * product.d + v * kLanes;
      Vec value = first_lanes(sums[m][v], lanes);
      if (product.accumulate) value += load(out, lanes);
      store(out, value, lanes);
      own += value * value;
    }
    squares += own;
  }
  return squares;
}

template <int kVectors>
__attribute__((noinline)) double multiply_panel(const PanelProduct& product, int vectors,
                                                int64_t outputs) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return multiply_panel<kVectors - 1>(product, vectors, outputs);
  }
  double squares = 0;
  int64_t o = 0;
  for (; o + kTileOutputs <= outputs; o += kTileOutputs)
    squares += sum_lanes(multiply_tile<kTileOutputs, kVectors>(product, o));
  for (; o < outputs; ++o) squares += sum_lanes(multiply_tile<1, kVectors>(product, o));
  return squares;
}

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
  // Even cuts along both axes: a thin last piece would run far below the peak.
  const int64_t vectors = ceil_div(d, kLanes), panels = ceil_div(vectors, kPanelVectors);
  const int64_t rows = ceil_div(T, ceil_div(T, kPanelRows));
  double total = 0;
  for (int64_t panel = 0; panel < panels; ++panel) {
    const int64_t begin = vectors * panel / panels * kLanes;
    const int64_t end = lesser(d, vectors * (panel + 1) / panels * kLanes);
    packer.select(x_at, begin, end);
    product.out = job.grads + ((i * job.groups + group) * job.p + first) * d + begin;
    product.last_lanes = (end - begin - 1) % kLanes + 1;
    double squares = 0;
    for (int64_t t = 0; t < T; t += rows) {
      product.rows = lesser(rows, T - t);
      product.panel = packer.pack(t, product.rows);
      product.g = g + t * product.g_row_stride;
      product.accumulate = t > 0;
      squares = multiply_panel<kPanelVectors>(product, ceil_div(end - begin, kLanes), outputs);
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
