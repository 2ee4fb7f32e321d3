// The CUDA kernels. Each call queues its work on the stream, and throws if a launch fails.
#pragma once

#include "common/jobs.h"

namespace fastdp::cuda {

struct Queue {
  int device;
  void* stream;
};

struct Kernels {
  // Why the kernels cannot run on a device, or null if they can.
  const char* (*why_unusable)(int device);
  void (*linear_ghost_norms)(const GhostJob&, Queue);
  void (*kept_norms)(const KeptNormsJob&, Queue);
  void (*kept_clipped_sums)(const KeptSumsJob&, Queue);
  void (*clip_factors)(const FactorsJob&, Queue);
  void (*add_noise)(const NoiseJob&, Queue);
  void (*conv_sample_grads)(const ConvJob&, Queue);
};

// All null in a build without CUDA.
const Kernels& kernels();

}  // namespace fastdp::cuda
