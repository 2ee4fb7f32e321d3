// The CPU kernels, as one table for each instruction set.
#pragma once

#include "common/jobs.h"

namespace fastdp::cpu {

struct Kernels {
  const char* isa;
  void (*linear_ghost_norms)(const GhostJob&, int threads);
  void (*kept_norms)(const KeptNormsJob&, int threads);
  void (*kept_clipped_sums)(const KeptSumsJob&, int threads);
  void (*clip_factors)(const FactorsJob&, int threads);
  void (*add_noise)(const NoiseJob&, int threads);
  void (*row_norm_backward)(const RowNormJob&, int threads);
  void (*group_norm_backward)(const GroupNormJob&, int threads);
  void (*conv_sample_grads)(const ConvJob&, int threads);
  void (*conv_ghost_norms)(const ConvJob&, int threads);
  void (*conv_clipped_sum)(const ConvSumJob&, int threads);
  void (*linear_clipped_sum)(const LinearSumJob&, int threads);
  void (*linear_formed)(const FormedJob&, int threads);
  void (*segment_norms)(const SegmentNormsJob&, int threads);
  void (*segment_products)(const SegmentProductsJob&, int threads);
};

extern const Kernels kernels_baseline, kernels_avx2, kernels_avx512;

const Kernels& kernels();

// Selects the widest instruction set that this CPU has, up to the one named.
void limit_isa(const char* name);

// The bytes of one core's data caches, from which the kernels take their blockings.
struct Caches {
  int64_t first, second;
};

// This CPU's, unless a test has assigned others.
extern Caches caches;

}  // namespace fastdp::cpu
