// What lets one function body serve the CPU and the GPU.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

// Always inlined: the linker could otherwise hand an AVX-512 copy to baseline code.
#ifdef __CUDACC__
#define FASTDP_INLINE __host__ __device__ __forceinline__
#define FASTDP_UNROLL _Pragma("unroll")
#else
#define FASTDP_INLINE inline __attribute__((always_inline))
#define FASTDP_UNROLL _Pragma("GCC unroll 32")
#endif

namespace fastdp {

FASTDP_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
FASTDP_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
FASTDP_INLINE int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }

template <class To, class From>
FASTDP_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace fastdp
