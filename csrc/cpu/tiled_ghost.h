// |g_i|^2 = <A_i A_i', G_i G_i'> for fp32 rows at any T, from the lower triangles of the Grams. A
// task is one strip of a sample's triangle, so no T x T matrix is held.
#pragma once

#include "common/numerics.h"
#include "cpu/panel.h"
#include "cpu/threads.h"

namespace fastdp::cpu {
namespace {

// A strip is this many columns of a Gram. Its rows of A, transposed, fill most of the L1 cache.
constexpr int kStripVectors = kLanes == 16 ? 2 : 3, kStrip = kStripVectors * kLanes;
constexpr int kStripDepth = 192;

// Interleaves the halves of the vectors, which after log2(kLanes) rounds is a transposition.
FASTDP_INLINE void transpose(Vec (&rows)[kLanes]) {
  const IntVec lanes = lane_numbers(), low = lanes / 2 + lanes % 2 * kLanes;
  FASTDP_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Vec mixed[kLanes];
    FASTDP_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = pick(rows[i], rows[i + kLanes / 2], low);
      mixed[2 * i + 1] = pick(rows[i], rows[i + kLanes / 2], low + kLanes / 2);
    }
    FASTDP_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

// panel[k][t] = x[t][k], with zeros for the rows from `count` on.
inline void pack_transposed(float* panel, const float* x, int64_t row_stride, int count,
                            int depth) {
  for (int first = 0; first < count; first += kLanes) {
    for_vectors(0, depth, [&](int64_t k, int lanes) {
      Vec block[kLanes];
      FASTDP_UNROLL
      for (int t = 0; t < kLanes; ++t)
        block[t] = first + t < count ? load(x + (first + t) * row_stride + k, lanes) : Vec{};
      transpose(block);
      FASTDP_UNROLL
      for (int j = 0; j < kLanes; ++j) store(panel + (k + j) * kStrip + first, block[j]);
    });
  }
}

template <int kVectors>
__attribute__((noinline)) void multiply_strip(const PanelProduct& product, int vectors,
                                              int64_t begin, int64_t end) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return multiply_strip<kVectors - 1>(product, vectors, begin, end);
  }
  for (; begin + kTileOutputs <= end; begin += kTileOutputs)
    multiply_tile<kTileOutputs, kVectors, kStrip>(product, begin);
  for (; begin < end; ++begin) multiply_tile<1, kVectors, kStrip>(product, begin);
}

// gram[t][s] = <x[t], x[s]> for t < rows and s < kStrip, at least where s <= t.
inline void gram_strip(const Rows& operand, const float* x, int64_t rows, float* gram) {
  alignas(64) float panel[kStripDepth * kStrip];
  const int columns = lesser(rows, kStrip), vectors = ceil_div(columns, kLanes);
  for (int64_t k = 0; k < operand.width; k += kStripDepth) {
    const int depth = lesser(kStripDepth, operand.width - k);
    pack_transposed(panel, x + k, operand.row_stride, columns, depth);
    const PanelProduct product{panel,  x + k, operand.row_stride, 1, gram, kStrip, depth,
                               kLanes, k > 0};
    for (int v = 1; v <= vectors; ++v) {
      multiply_strip<kStripVectors>(product, v, (v - 1) * kLanes, v < vectors ? v * kLanes : rows);
    }
  }
}

inline NormTerms add_up_strip(const GhostJob& job, const float* a, const float* g, int64_t rows) {
  NormTerms sums{};
  double below[kStrip] = {};
  for (int64_t t = 0; t < rows; ++t, a += kStrip, g += kStrip) {
    if (t >= kStrip) {
      for (int s = 0; s < kStrip; ++s) below[s] += double(a[s]) * g[s];
      continue;
    }
    for (int s = 0; s < t; ++s) below[s] += double(a[s]) * g[s];
    sums.square += double(a[t]) * g[t];
    sums.diagonal += diagonal_term(a[t], g[t], job.a.width, job.g.width);
  }
  for (int s = 0; s < kStrip; ++s) sums.square += 2 * below[s];
  return sums;
}

inline void tiled_ghost_norms(const GhostJob& job, int threads) {
  const int64_t strips = ceil_div(job.T, kStrip), d = job.a.width, p = job.g.width;
  const Scratch<NormTerms> sums(job.B * strips);
  const int64_t work = job.B * job.T * (d + p) * ceil_div(job.T, 16);
  parallel_for(job.B * strips, work, threads, [&](int64_t begin, int64_t end) {
    const Scratch<float> a(job.T * kStrip), g(job.T * kStrip);
    for (int64_t task = begin; task < end; ++task) {
      // Long and short strips take turns, so that any range of tasks is an even share.
      const int64_t i = task / strips, turn = task % strips;
      const int64_t first = (turn % 2 ? strips - 1 - turn / 2 : turn / 2) * kStrip;
      const auto start = [&](const Rows& rows) {
        return rows.data.floats() + i * rows.sample_stride + first * rows.row_stride;
      };
      gram_strip(job.a, start(job.a), job.T - first, a);
      gram_strip(job.g, start(job.g), job.T - first, g);
      sums[task] = add_up_strip(job, a, g, job.T - first);
    }
  });
  for (int64_t i = 0; i < job.B; ++i) {
    NormTerms all{};
    for (int64_t k = i * strips; k < (i + 1) * strips; ++k) all = all + sums[k];
    job.norms[i] = marked(all);
  }
}

}  // namespace
}  // namespace fastdp::cpu
