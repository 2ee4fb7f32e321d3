// The fp32 rules of fastdp/kernels/numerics.py.
#pragma once

#include "common/jobs.h"

namespace fastdp {

constexpr float kRoundoff = 0x1p-24f, kTiny = 0x1p-126f;
constexpr float kBaseRoundings = 4, kCancellation = 4, kStreamSlack = 64;
constexpr float kNegligible = kTiny * 0x1p62f;
constexpr int64_t kGramRun = 1024;

// A row's term of the diagonal, from the squared norms of its d activations and p gradients.
FASTDP_INLINE double diagonal_term(double a_square, double g_square, int64_t d, int64_t p) {
  constexpr double kFloor = kTiny / (kBaseRoundings * kRoundoff);
  return (a_square + double(d) * kFloor) * (g_square + double(p) * kFloor);
}

// Where entry (t, s), s <= t, lies in a Gram's packed lower triangle.
FASTDP_INLINE int triangle_index(int t, int s) { return t * (t + 1) / 2 + s; }

// A squared norm, and the diagonal that tells whether the rows cancel.
struct NormTerms {
  double square, diagonal;
};

FASTDP_INLINE NormTerms operator+(NormTerms left, NormTerms right) {
  return {left.square + right.square, left.diagonal + right.diagonal};
}

// The squared norm if it can be trusted, and else minus an upper bound.
FASTDP_INLINE float marked(NormTerms terms) {
  const float square = float(terms.square), least = float(terms.diagonal / kCancellation);
  if (!(square < INFINITY && least < INFINITY)) return -INFINITY;
  return least <= square ? square : least <= kNegligible ? least : -least;
}

// <AA', GG'> and its diagonal, from the packed Grams.
FASTDP_INLINE NormTerms ghost_terms(const double* a, const double* g, int T, int64_t d, int64_t p) {
  NormTerms terms{};
  for (int t = 0; t < T; ++t) {
    const int row = triangle_index(t, 0);
    for (int s = 0; s < t; ++s) terms.square += 2 * a[row + s] * g[row + s];
    terms.square += a[row + t] * g[row + t];
    terms.diagonal += diagonal_term(a[row + t], g[row + t], d, p);
  }
  return terms;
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
