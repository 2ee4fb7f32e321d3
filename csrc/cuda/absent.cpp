// Linked in place of kernels.cu, so that the bindings compile once for both kinds of build.
#include "cuda/api.h"

namespace fastdp::cuda {

const Kernels& kernels() {
  static constexpr Kernels none{};
  return none;
}

}  // namespace fastdp::cuda
