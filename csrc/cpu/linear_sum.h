// sum_i c_i G_i' A_i for a [B,T,d] and g [B,T,p]: one blocked GEMM over the rows of all samples
// whose factor is not zero. The factors are applied while G is packed. A thread takes a range of
// the outputs or of the columns, and the result does not depend on which.
#pragma once

#include "common/jobs.h"
#include "cpu/api.h"
#include "cpu/convert.h"
#include "cpu/panel.h"
#include "cpu/threads.h"

namespace fastdp::cpu {
namespace {

constexpr int kMostSumRows = 256, kMostSumOutputs = 192, kSumColumns = 1056;

// A panel of A stays in the L1 cache, a block of G in L2, and a block of panels in L3.
struct SumBlocking {
  int64_t rows, outputs;
};

// The shares of the caches leave room for what streams through them. They were best on a Zen 3.
inline SumBlocking sum_blocking() {
  const auto fitting = [](int64_t bytes, int64_t floats_each, int64_t least, int64_t most) {
    return lesser(greater(bytes / (4 * floats_each) / 8 * 8, least), most);
  };
  const int64_t rows = fitting(caches.first * 9 / 16, kPanelColumns, kPanelRows, kMostSumRows);
  return {rows, fitting(caches.second / 4, rows, 16, kMostSumOutputs)};
}

struct LiveRow {
  int64_t a_at, g_at;
  float factor;
};

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// panels[column / kPanelColumns][row][column % kPanelColumns], with zeros after the last column.
inline void pack_activations(const Rows& a, const LiveRow* rows, int count, Range columns,
                             float* panels) {
  alignas(64) float buffer[kSumColumns];
  const int64_t width = columns.size();
  for (int row = 0; row < count; ++row) {
    const int64_t at = rows[row].a_at + columns.begin * a.stride;
    const float* from = widened(a.data, at, width, buffer, a.stride);
    for_vectors(0, width, [&](int64_t j, int lanes) {
      const int64_t panel = j / kPanelColumns;
      store(panels + (panel * count + row - panel) * kPanelColumns + j, load(from + j, lanes));
    });
  }
}

// tiles[output / kTileOutputs][row][output % kTileOutputs], times the factors.
inline void pack_gradients(const Rows& g, const LiveRow* rows, int count, Range outputs,
                           float* tiles) {
  alignas(64) float scaled[kMostSumOutputs] = {};
  for (int row = 0; row < count; ++row) {
    const int64_t at = rows[row].g_at + outputs.begin * g.stride;
    if (row + 4 < count && g.stride == 1 && g.data.dtype == DType::kFloat32) {
      const float* later = g.data.floats() + rows[row + 4].g_at + outputs.begin;
      for (int64_t o = 0; o < outputs.size(); o += 16) __builtin_prefetch(later + o);
    }
    scale_into(scaled, g.data, at, outputs.size(), g.stride, rows[row].factor);
    for (int64_t o = 0; o < outputs.size(); o += kTileOutputs)
      memcpy(tiles + o * count + row * kTileOutputs, scaled + o, kTileOutputs * sizeof(float));
  }
}

template <int kVectors>
__attribute__((noinline)) void multiply_block(PanelProduct product, int vectors, int64_t outputs) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return multiply_block<kVectors - 1>(product, vectors, outputs);
  }
  product.g_output_stride = 1, product.g_row_stride = kTileOutputs;
  for (; outputs >= kTileOutputs; outputs -= kTileOutputs) {
    FASTDP_UNROLL
    for (int m = 0; m < kTileOutputs; ++m) {
      __builtin_prefetch(product.out + m * product.d, 1);
      __builtin_prefetch(product.out + m * product.d + (kVectors - 1) * kLanes, 1);
    }
    multiply_tile<kTileOutputs, kVectors, kPanelColumns>(product, 0);
    product.g += product.rows * kTileOutputs;
    product.out += kTileOutputs * product.d;
  }
  for (int64_t o = 0; o < outputs; ++o) multiply_tile<1, kVectors, kPanelColumns>(product, o);
}

inline void sum_range(const LinearSumJob& job, const LiveRow* rows, int64_t count, Range outputs,
                      Range all_columns) {
  const SumBlocking blocking = sum_blocking();
  const int64_t d = job.a.width, deepest = lesser(count, blocking.rows);
  const int64_t widest = ceil_div(lesser(all_columns.size(), kSumColumns), kPanelColumns);
  const Scratch<float> panels(deepest * widest * kPanelColumns);
  const Scratch<float> tiles(deepest * lesser(outputs.size() + kTileOutputs, blocking.outputs));
  for (int64_t left = all_columns.begin; left < all_columns.end; left += kSumColumns) {
    const Range columns{left, lesser(left + kSumColumns, all_columns.end)};
    for (int64_t first = 0; first < count; first += blocking.rows) {
      const int depth = lesser(blocking.rows, count - first);
      pack_activations(job.a, rows + first, depth, columns, panels);
      for (int64_t top = outputs.begin; top < outputs.end; top += blocking.outputs) {
        const Range block{top, lesser(top + blocking.outputs, outputs.end)};
        pack_gradients(job.g, rows + first, depth, block, tiles);
        for (int64_t j = 0; j < columns.size(); j += kPanelColumns) {
          const Columns panel{left + j, lesser(left + j + kPanelColumns, columns.end)};
          const PanelProduct product{panels + j * depth,
                                     tiles,
                                     0,
                                     0,
                                     job.sum + top * d + panel.begin,
                                     d,
                                     depth,
                                     panel.last_lanes(),
                                     job.accumulate || first > 0};
          multiply_block<kPanelVectors>(product, panel.vectors(), block.size());
        }
      }
    }
  }
}

// Lists the T rows of index i unless its factor is zero, and returns how many it has listed.
inline int64_t list_live_rows(const Rows& a, const Rows& g, int64_t i, int64_t T, float factor,
                              LiveRow* rows) {
  if (factor == 0) return 0;
  for (int64_t t = 0; t < T; ++t) {
    rows[t] = {i * a.sample_stride + t * a.row_stride, i * g.sample_stride + t * g.row_stride,
               factor};
  }
  return T;
}

// The sum over the listed rows. The job's B, T and factors are not read.
inline void sum_rows(const LinearSumJob& job, const LiveRow* rows, int64_t count, int threads) {
  const int64_t d = job.a.width, p = job.g.width;
  if (!count) {
    if (!job.accumulate) memset(job.sum, 0, p * d * sizeof(float));
    return;
  }
  // Whole cache lines, so that two threads do not write to one.
  constexpr int64_t kUnit = 16;
  const int64_t length = p >= d ? p : d, work = count * d * ceil_div(p, 8);
  parallel_for(ceil_div(length, kUnit), work, threads, [&](int64_t begin, int64_t end) {
    const Range own{begin * kUnit, lesser(end * kUnit, length)};
    sum_range(job, rows, count, p >= d ? own : Range{0, p}, p >= d ? Range{0, d} : own);
  });
}

void linear_clipped_sum(const LinearSumJob& job, int threads) {
  const Scratch<LiveRow> rows(job.B * job.T);
  int64_t count = 0;
  for (int64_t i = 0; i < job.B; ++i)
    count += list_live_rows(job.a, job.g, i, job.T, job.factors[i], rows + count);
  sum_rows(job, rows, count, threads);
}

}  // namespace
}  // namespace fastdp::cpu
