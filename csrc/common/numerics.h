// The fp32 margins of fastdp/kernels/numerics.py.
#pragma once

#include "common/jobs.h"

namespace fastdp {

constexpr float kRoundoff = 0x1p-24f, kTiny = 0x1p-126f;
constexpr float kBaseRoundings = 4, kCancellation = 4;
constexpr int64_t kGramRun = 1024;

// NaN stays NaN, which `fmaxf` would not grant.
FASTDP_INLINE float at_least_zero(float value) { return value < 0 ? 0 : value; }

FASTDP_INLINE float row_norm(float square, int64_t width) {
  return sqrtf(square + float(width) * (kTiny / (kBaseRoundings * kRoundoff)));
}

FASTDP_INLINE float gram_roundings(int64_t width) {
  return float(lesser(width, kGramRun) + width / kGramRun) / 2;
}

// Where entry (t, s), s <= t, lies in a Gram's packed lower triangle.
FASTDP_INLINE int triangle_index(int t, int s) { return t * (t + 1) / 2 + s; }

// Raises <AA', GG'> by what rounding may have taken from it. `magnitude` is S.
FASTDP_INLINE float with_ghost_margin(double total, double magnitude, int64_t T, int64_t d,
                                      int64_t p) {
  const float squares = at_least_zero(float(total)), s_squared = float(magnitude * magnitude);
  const float cancelled = at_least_zero(s_squared - kCancellation * T * squares);
  const float gram_error = (gram_roundings(d) + gram_roundings(p)) * kRoundoff;
  return squares + kBaseRoundings * kRoundoff * s_squared + gram_error * cancelled;
}

// <AA', GG'> with the ghost margin, from the packed Grams.
FASTDP_INLINE float ghost_norm(const double* a, const double* g, int T, int64_t d, int64_t p) {
  double total = 0, magnitude = 0;
  for (int t = 0; t < T; ++t) {
    const int row = triangle_index(t, 0);
    for (int s = 0; s < t; ++s) total += 2 * a[row + s] * g[row + s];
    total += a[row + t] * g[row + t];
    magnitude += double(row_norm(float(a[row + t]), d)) * row_norm(float(g[row + t]), p);
  }
  return with_ghost_margin(total, magnitude, T, d, p);
}

// Sample i's norm and min(1, C / norm); the factor is zero unless the square is finite and >= 0.
FASTDP_INLINE void clip_sample(const FactorsJob& job, int64_t i) {
  double sum = 0;
  for (int64_t n = 0; n < job.N; ++n) sum += job.squares[n * job.B + i];
  const float total = float(sum), factor = job.max_norm / sqrtf(total + kTiny * 0x1p36f);
  // A subnormal factor may have been rounded up by as much as its own size.
  const bool usable = total >= 0 && total < INFINITY && factor >= kTiny;
  job.factors[i] = usable ? (factor < 1 ? factor : 1) : 0;
  job.norms[i] = sqrtf(total);
}

}  // namespace fastdp
