// Kernels compute on contiguous fp32. Other dtypes and strides pass through a small buffer.
#pragma once

#include "common/dtypes.h"
#include "cpu/simd.h"

namespace fastdp::cpu {
namespace {

inline void widen_into(float* to, Data from, int64_t at, int64_t n, int64_t stride = 1) {
  int64_t i = 0;
  if (stride == 1 && from.dtype == DType::kFloat32) {
    const float* source = from.floats() + at;
    return for_vectors(
        0, n, [&](int64_t j, int lanes) { store(to + j, load(source + j, lanes), lanes); });
  }
  if (stride == 1 && from.dtype == DType::kBFloat16) {
    for (; i < n; ++i) to[i] = from_bf16(from.halves()[at + i]);
  }
#ifdef __F16C__
  if (stride == 1 && from.dtype == DType::kFloat16) {
    for (; i + 8 <= n; i += 8) {
      const auto* source = reinterpret_cast<const __m128i*>(from.halves() + at + i);
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(source)));
    }
  }
#endif
  for (; i < n; ++i) to[i] = from.get(at + i * stride);
}

inline void scale_into(float* to, Data from, int64_t at, int64_t n, int64_t stride, float factor) {
  const bool plain = from.dtype == DType::kFloat32 && stride == 1;
  if (!plain) widen_into(to, from, at, n, stride);
  const float* source = plain ? from.floats() + at : to;
  for_vectors(
      0, n, [&](int64_t j, int lanes) { store(to + j, load(source + j, lanes) * factor, lanes); });
}

// `n` elements as contiguous fp32: in place if they are that already, or else in `buffer`.
FASTDP_INLINE float* widened(Data from, int64_t at, int64_t n, float* buffer, int64_t stride = 1) {
  if (from.dtype == DType::kFloat32 && stride == 1) return from.floats() + at;
  widen_into(buffer, from, at, n, stride);
  return buffer;
}

// Where to compute results that `write_back` then completes.
FASTDP_INLINE float* staging(Data to, int64_t at, float* buffer) {
  return to.dtype == DType::kFloat32 ? to.floats() + at : buffer;
}

inline void write_back(Data to, int64_t at, int64_t n, const float* staged) {
  int64_t i = 0;
  if (to.dtype == DType::kBFloat16) {
    for (; i < n; ++i) to.halves()[at + i] = to_bf16(staged[i]);
  } else if (to.dtype == DType::kFloat16) {
#ifdef __F16C__
    for (; i + 8 <= n; i += 8) {
      const __m128i halves =
          _mm256_cvtps_ph(_mm256_loadu_ps(staged + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to.halves() + at + i), halves);
    }
#endif
    for (; i < n; ++i) to.halves()[at + i] = to_fp16(staged[i]);
  }
}

// The size of the buffer that `n` contiguous elements need.
FASTDP_INLINE int64_t buffer_size(Data data, int64_t n) {
  return data.dtype == DType::kFloat32 ? 0 : n;
}

}  // namespace
}  // namespace fastdp::cpu
