// Vectors as wide as the instruction set that this translation unit is compiled for.
#pragma once

#include "common/portable.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace fastdp::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t IntVec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t WordVec __attribute__((vector_size(4 * kLanes)));

FASTDP_INLINE IntVec lane_numbers() {
  IntVec numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// Lane i is lane `index[i]` of `first` and `second` laid end to end.
FASTDP_INLINE Vec pick(Vec first, Vec second, IntVec index) {
#ifdef __clang__
  Vec picked;
  for (int i = 0; i < kLanes; ++i)
    picked[i] = index[i] < kLanes ? first[index[i]] : second[index[i] - kLanes];
  return picked;
#else
  return __builtin_shuffle(first, second, index);
#endif
}

// Zeroes the lanes from `n` on, whatever they hold.
FASTDP_INLINE Vec first_lanes(Vec v, int n) {
  return n == kLanes ? v : (lane_numbers() < n ? v : Vec{});
}

// Touches only the first `n` elements; the other lanes are zero.
FASTDP_INLINE Vec load(const float* from, int n = kLanes) {
  Vec v{};
  if (n == kLanes) {
    memcpy(&v, from, sizeof v);
    return v;
  }
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << n) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, __m256i(lane_numbers() < n));
#else
  for (int i = 0; i < kLanes - 1; ++i) v[i] = i < n ? from[i] : 0;
  return v;
#endif
}

FASTDP_INLINE void store(float* to, Vec v, int n = kLanes) {
  if (n == kLanes) {
    memcpy(to, &v, sizeof v);
    return;
  }
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << n) - 1, v);
#elif defined(__AVX2__)
  _mm256_maskstore_ps(to, __m256i(lane_numbers() < n), v);
#else
  for (int i = 0; i < kLanes - 1; ++i) {
    if (i < n) to[i] = v[i];
  }
#endif
}

FASTDP_INLINE Vec square_root(Vec v) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xFFFF, v);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(v);
#elif defined(__x86_64__)
  return _mm_sqrt_ps(v);
#elif defined(__aarch64__)
  return vsqrtq_f32(v);
#else
  for (int i = 0; i < kLanes; ++i) v[i] = sqrtf(v[i]);
  return v;
#endif
}

FASTDP_INLINE float sum_lanes(Vec v) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  memcpy(quads, &v, sizeof v);
  for (int n = kLanes / 8; n > 0; n /= 2) {
    for (int i = 0; i < n; ++i) quads[i] += quads[i + n];
  }
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

// Calls body(offset, lanes) over [begin, end); `lanes` is a constant in all but the last call.
template <class Body>
FASTDP_INLINE void for_vectors(int64_t begin, int64_t end, const Body& body) {
  for (; begin + kLanes <= end; begin += kLanes) body(begin, kLanes);
  if (begin < end) body(begin, int(end - begin));
}

// N sums over [0, n), to which body(offset, lanes, sums) adds. A lane moves on to double after 32
// terms, so the error does not grow with n.
template <int N, class Body>
FASTDP_INLINE void accurate_sums(int64_t n, double (&totals)[N], const Body& body) {
  for (int64_t begin = 0; begin < n; begin += 32 * kLanes) {
    Vec sums[N] = {};
    for_vectors(begin, lesser(n, begin + 32 * kLanes),
                [&](int64_t i, int lanes) { body(i, lanes, sums); });
    FASTDP_UNROLL
    for (int k = 0; k < N; ++k) totals[k] += sum_lanes(sums[k]);
  }
}

inline double dot(const float* x, const float* y, int64_t n) {
  constexpr int kChains = 4, kStep = kChains * kLanes;
  double total = 0;
  for (int64_t i = 0; i < n;) {
    const int64_t end = lesser(n, i + 16 * kStep);
    Vec sums[kChains] = {};
    for (; i + kStep <= end; i += kStep) {
      FASTDP_UNROLL
      for (int k = 0; k < kChains; ++k)
        sums[k] += load(x + i + k * kLanes) * load(y + i + k * kLanes);
    }
    for_vectors(i, end,
                [&](int64_t j, int lanes) { sums[0] += load(x + j, lanes) * load(y + j, lanes); });
    total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    i = end;
  }
  return total;
}

inline void add_up_rows(const double* parts, int64_t rows, int64_t width, float* totals) {
  for (int64_t i = 0; i < rows; ++i) {
    double total = 0;
    for (int64_t k = 0; k < width; ++k) total += parts[i * width + k];
    totals[i] = float(total);
  }
}

}  // namespace
}  // namespace fastdp::cpu
