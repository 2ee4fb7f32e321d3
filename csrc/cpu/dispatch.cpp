// Finds out at run time what the CPU has: its instruction sets and its caches.
#include <atomic>
#include <stdexcept>
#include <string>

#include "cpu/api.h"

#ifdef __linux__
#include <unistd.h>
#endif

namespace fastdp::cpu {
namespace {

std::atomic<const Kernels*> selected{&kernels_baseline};

Caches find_caches() {
  // The smallest of any recent desktop or server CPU, for a system that does not tell.
  Caches found{32 << 10, 512 << 10};
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const long size = sysconf(_SC_LEVEL1_DCACHE_SIZE); size > 0) found.first = size;
  if (const long size = sysconf(_SC_LEVEL2_CACHE_SIZE); size > 0) found.second = size;
#endif
  return found;
}

}  // namespace

Caches caches = find_caches();

const Kernels& kernels() { return *selected; }

void limit_isa(const char* name) {
  const std::string limit = name;
  if (limit != "baseline" && limit != "avx2" && limit != "avx512") {
    throw std::invalid_argument("FASTDP_CPU_ISA must be baseline, avx2 or avx512; got " + limit);
  }
  const Kernels* best = &kernels_baseline;
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx2 && limit != "baseline") best = &kernels_avx2;
  if (avx2 && avx512 && limit == "avx512") best = &kernels_avx512;
#endif
  selected = best;
}

}  // namespace fastdp::cpu
