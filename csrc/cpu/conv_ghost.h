// |g_i|^2 = sum over groups of <A A', G G'> for a convolution with few patches A. A task is one
// group of one sample, which is unfolded into the thread's own buffer.
#pragma once

#include "cpu/ghost.h"
#include "cpu/patches.h"

namespace fastdp::cpu {
namespace {

inline void unfold(PatchPacker& packer, int64_t at, int T, int64_t d, float* patches) {
  for (int64_t index = 0; index < panel_count(d); ++index) {
    const Columns columns = panel_columns(d, index);
    packer.select(at, columns.begin, columns.end);
    const Data panel{const_cast<float*>(packer.pack(0, T)), DType::kFloat32};
    for (int t = 0; t < T; ++t) {
      widen_into(patches + t * d + columns.begin, panel, t * kPanelStride,
                 columns.end - columns.begin);
    }
  }
}

void conv_ghost_norms(const ConvJob& job, int threads) {
  static_assert(kMaxGhostPatches <= kPanelRows);
  const int64_t T = job.g.width, d = job.channels * job.taps(), units = job.B * job.groups;
  // The output gradients lie [p, T], so their strides swap.
  const Rows g{job.g.data, job.p, job.g.sample_stride, job.g.stride, job.g.row_stride};
  const Scratch<NormTerms> terms(units);
  parallel_for(
      units, units * T * (d + job.p) * ceil_div(T, 4), threads, [&](int64_t begin, int64_t end) {
        PatchPacker packer(job);
        const Scratch<float> patches(T * d), buffer(T * kGramRun);
        const Scratch<double> a_gram(triangle_index(T, 0)), g_gram(triangle_index(T, 0));
        for (int64_t unit = begin; unit < end; ++unit) {
          const int64_t i = unit / job.groups, group = unit % job.groups;
          unfold(packer, i * job.x_sample_stride + group * job.channels * job.x_channel_stride, T,
                 d, patches);
          gram(Rows{{patches, DType::kFloat32}, d, 0, d, 1}, 0, T, buffer, a_gram);
          gram(g, i * job.g.sample_stride + group * job.p * job.g.row_stride, T, buffer, g_gram);
          terms[unit] = ghost_terms(&a_gram[0], &g_gram[0], T, d, job.p);
        }
      });
  for (int64_t i = 0; i < job.B; ++i) {
    NormTerms all{};
    for (int64_t group = 0; group < job.groups; ++group) all = all + terms[i * job.groups + group];
    job.norms[i] = marked(all);
  }
}

}  // namespace
}  // namespace fastdp::cpu
