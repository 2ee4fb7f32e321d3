// Chooses the instruction set at run time.
#include <atomic>
#include <stdexcept>
#include <string>

#include "cpu/api.h"

namespace fastdp::cpu {
namespace {

std::atomic<const Kernels*> selected{&kernels_baseline};

}  // namespace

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
