// The register-tiled product G' A, for a panel of A that stays in the L1 cache.
#pragma once

#include "cpu/simd.h"

namespace fastdp::cpu {
namespace {

constexpr int kPanelRows = 64, kPanelVectors = kRegisters == 32 ? 6 : 3;
constexpr int kPanelColumns = kPanelVectors * kLanes;
// Taps that are neighbours in the image are copied as one run, which may overhang the panel's
// columns on either side. The gap between rows takes both overhangs.
constexpr int kLongestRun = 8, kPanelGap = 16, kPanelStride = kPanelColumns + kPanelGap;

constexpr int kTileOutputs = 4;

// The columns [begin, end) of A that one panel holds.
struct Columns {
  int64_t begin, end;
  int vectors() const { return ceil_div(end - begin, kLanes); }
  int last_lanes() const { return (end - begin - 1) % kLanes + 1; }
};

inline int64_t panel_count(int64_t d) { return ceil_div(d, kPanelColumns); }

// The cuts are even: a thin last panel would run far below the peak.
inline Columns panel_columns(int64_t d, int64_t panel) {
  const int64_t vectors = ceil_div(d, kLanes), panels = panel_count(d);
  return {vectors * panel / panels * kLanes, lesser(d, vectors * (panel + 1) / panels * kLanes)};
}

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
template <int kOutputs, int kVectors, int kStride = kPanelStride>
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
    a += kStride;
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

}  // namespace
}  // namespace fastdp::cpu
