// The storage types, and their conversions to and from fp32 (to nearest, ties to even).
#pragma once

#include "common/portable.h"

namespace fastdp {

enum class DType : int { kFloat32, kBFloat16, kFloat16 };

FASTDP_INLINE float from_bf16(uint16_t bits) { return bit_cast<float>(uint32_t(bits) << 16); }

FASTDP_INLINE uint16_t to_bf16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return value != value ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

FASTDP_INLINE float from_fp16(uint16_t bits) {
  const uint32_t size = bits & 0x7FFF, sign = uint32_t(bits & 0x8000) << 16;
  const uint32_t normal = (size << 13) + (size >= 0x7C00 ? 0x70000000 : 0x38000000);
  const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(size)) * 0x1p-24f);
  return bit_cast<float>(sign | (size < 0x400 ? subnormal : normal));
}

FASTDP_INLINE uint16_t to_fp16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t size = bits & 0x7FFFFFFF, sign = (bits >> 16) & 0x8000;
  if (size >= 0x47800000) return sign | (size > 0x7F800000 ? 0x7E00 : 0x7C00);
  // The last place of 0.5 is 2^-24, so the addition rounds as a subnormal does.
  if (size < 0x38800000) return sign | (bit_cast<uint32_t>(fabsf(value) + 0.5f) & 0x7FF);
  return sign | ((size - 0x38000000 + 0xFFF + ((size >> 13) & 1)) >> 13);
}

// A tensor's memory. Offsets are in elements.
struct Data {
  void* pointer;
  DType dtype;

  FASTDP_INLINE float* floats() const { return static_cast<float*>(pointer); }
  FASTDP_INLINE uint16_t* halves() const { return static_cast<uint16_t*>(pointer); }

  FASTDP_INLINE float get(int64_t at) const {
    if (dtype == DType::kFloat32) return floats()[at];
    return dtype == DType::kBFloat16 ? from_bf16(halves()[at]) : from_fp16(halves()[at]);
  }

  FASTDP_INLINE void set(int64_t at, float value) const {
    if (dtype == DType::kFloat32) {
      floats()[at] = value;
    } else {
      halves()[at] = dtype == DType::kBFloat16 ? to_bf16(value) : to_fp16(value);
    }
  }
};

}  // namespace fastdp
