// Compiled once for each instruction set, which FASTDP_ISA names. The kernels have internal linkage
// and use no standard templates, so the linker cannot mix up the copies.
#include "cpu/api.h"
#include "cpu/conv.h"
#include "cpu/conv_ghost.h"
#include "cpu/conv_sum.h"
#include "cpu/formed.h"
#include "cpu/ghost.h"
#include "cpu/kept.h"
#include "cpu/linear_sum.h"
#include "cpu/noise.h"
#include "cpu/normalization.h"
#include "cpu/segments.h"

#define FASTDP_TABLE_NAMED(isa) const Kernels kernels_##isa = table(#isa)
#define FASTDP_TABLE(isa) FASTDP_TABLE_NAMED(isa)

namespace fastdp::cpu {

static constexpr Kernels table(const char* isa) {
  return {isa,
          linear_ghost_norms,
          kept_norms,
          kept_clipped_sums,
          clip_factors,
          add_noise,
          row_norm_backward,
          group_norm_backward,
          conv_sample_grads,
          conv_ghost_norms,
          conv_clipped_sum,
          linear_clipped_sum,
          linear_formed,
          segment_norms,
          segment_products};
}

FASTDP_TABLE(FASTDP_ISA);

}  // namespace fastdp::cpu
