// The CUDA kernels. Each call queues its work on the stream, and throws if a launch fails.
#pragma once

#include "common/jobs.h"

namespace fastdp::cuda {

struct Queue {
  int device;
  void* stream;
};

void linear_ghost_norms(const GhostJob& job, Queue queue);
void kept_norms(const KeptNormsJob& job, Queue queue);
void kept_clipped_sums(const KeptSumsJob& job, Queue queue);
void clip_factors(const FactorsJob& job, Queue queue);
void add_noise(const NoiseJob& job, Queue queue);
// Only for one input channel to a group.
void conv_sample_grads(const ConvJob& job, Queue queue);

// Why the kernels cannot run on a device, or null if they can.
const char* why_unusable(int device);

}  // namespace fastdp::cuda
