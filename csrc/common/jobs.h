// The arguments of each kernel. Python has checked them and allocated the results.
#pragma once

#include "common/dtypes.h"

namespace fastdp {

constexpr int kMaxGhostRows = 16, kMaxGhostPatches = 64;

// [B, rows, width] with any strides.
struct Rows {
  Data data;
  int64_t width, sample_stride, row_stride, stride;
};

struct GhostJob {
  Rows a, g;
  int64_t B, T;
  float* norms;  // [B]
};

struct LinearSumJob {
  Rows a, g;
  int64_t B, T;
  const float* factors;  // [B]
  float* sum;            // [p, d]
  bool accumulate;
};

// One of `norms` and `sum` is null.
struct FormedJob {
  Rows a, g;
  int64_t B, T;
  const float* factors;  // [B]
  float* norms;          // [B]
  float* sum;            // [p, d], to be added to
  int64_t output_stride, column_stride;
};

// a [n,T,d] and g [n,T,p]. Segment s has the indices order[bounds[s]] to order[bounds[s+1] - 1].
struct Segments {
  Rows a, g;
  int64_t T, S;
  const int64_t *order, *bounds;
};

struct SegmentNormsJob {
  Segments segments;
  int64_t ghost_rows;
  float* norms;  // [S]
};

struct SegmentProductsJob {
  Segments segments;
  const float* factors;  // [n], or null for ones
  float* products;       // [S, p, d]
};

// Contiguous per-sample gradients [B, size], and where their clipped sum goes, if one is wanted.
struct Kept {
  Data grads;
  int64_t size;
  float* sum;
};

struct KeptNormsJob {
  const Kept* tensors;
  int64_t N, B;
  float* norms;  // [N, B]
};

struct KeptSumsJob {
  const Kept* tensors;
  int64_t N, B;
  const float* factors;  // [B] for each tensor, `factors_stride` apart
  bool accumulate;
  int64_t factors_stride = 0;
};

struct FactorsJob {
  const float* squares;  // [N, B]
  int64_t N, B;
  float max_norm;
  float *factors, *norms;  // [B]
};

struct NoiseStream {
  uint32_t key[8];
  uint64_t nonce;
};

struct Noised {
  Data data;
  int64_t size;
  uint64_t first_tile;
};

struct NoiseJob {
  const Noised* tensors;
  int64_t N;
  float std, divisor, correlation;
  NoiseStream stream;
};

// Contiguous x, g and dx [B, T, d]. Each sample's rows are summed in `parts` runs.
struct RowNormJob {
  Data x, g, dx;
  const float* weight;
  int64_t B, T, d, parts;
  double eps;
  bool centred;
  float *weight_grads, *bias_grads;  // [B, parts, d]
};

// Contiguous x, g and dx [B, C, pixels].
struct GroupNormJob {
  Data x, g, dx;
  const float* weight;
  int64_t B, C, pixels, groups;
  double eps;
  float *weight_grads, *bias_grads;  // [B, C]
};

struct ConvAxis {
  int64_t size, x_stride, output_size, kernel_size, stride, padding, dilation;
};

// Always three spatial axes: missing ones come first and have size 1.
struct ConvJob {
  Data x;
  int64_t x_sample_stride, x_channel_stride;
  Rows g;                          // [B, groups * p, T]
  int64_t B, groups, channels, p;  // `channels` and `p` are those of one group
  ConvAxis axes[3];
  float* grads;  // [B, groups * p, channels * taps]
  float* norms;  // [B]

  FASTDP_INLINE int64_t taps() const {
    return axes[0].kernel_size * axes[1].kernel_size * axes[2].kernel_size;
  }
};

struct ConvSumJob {
  ConvJob conv;          // Without `grads` and `norms`.
  const float* factors;  // [B]
  float* sum;            // [groups * p, channels * taps]
  bool accumulate;
};

}  // namespace fastdp
