// t <- (t + std * (z - correlation * z')) / divisor for flat tensors of one dtype, where z' has the
// nonce before.
// A block takes 16 tiles of one tensor, and a thread the 16 values of one cipher block.
#pragma once

#include "common/gaussian.h"
#include "cuda/launch.cuh"
#include "cuda/table.cuh"

namespace fastdp::cuda {
namespace {

constexpr int kTilesPerTask = kMaxThreads / kBlocksPerTile;

struct NoiseArguments {
  Table<Noised> table;
  float std, divisor, correlation;
  NoiseStream stream;
};

template <DType kType, bool kCorrelated>
__global__ void __launch_bounds__(kMaxThreads)
    noise_kernel(const __grid_constant__ NoiseArguments job) {
  const uint32_t block = threadIdx.x % kBlocksPerTile;
  for (int64_t task = blockIdx.x; task < job.table.tasks(); task += gridDim.x) {
    const int n = job.table.owner(task);
    const Noised& tensor = job.table.tensors[n];
    const Data data = typed<kType>(tensor.data);
    const int64_t tile =
        (task - job.table.first_task[n]) * kTilesPerTask + threadIdx.x / kBlocksPerTile;
    const int64_t at = tile * kTile + block;
    const int left = int(lesser(kTile, tensor.size - at));
    if (left <= 0) continue;
    // Loaded first, so that the cipher hides the wait.
    float values[16], z[16];
    FASTDP_UNROLL
    for (int w = 0; w < 16; ++w) {
      values[w] = w * kBlocksPerTile < left ? data.get(at + w * kBlocksPerTile) : 0;
    }
    uint32_t words[16];
    chacha20(job.stream, tensor.first_tile + tile, block, words);
    box_muller<OneLane>(words, z);
    if constexpr (kCorrelated) {
      chacha20(before(job.stream), tensor.first_tile + tile, block, words);
      float earlier[16];
      box_muller<OneLane>(words, earlier);
      FASTDP_UNROLL
      for (int w = 0; w < 16; ++w) z[w] -= job.correlation * earlier[w];
    }
    FASTDP_UNROLL
    for (int w = 0; w < 16; ++w) {
      if (w * kBlocksPerTile < left) {
        data.set(at + w * kBlocksPerTile, (values[w] + job.std * z[w]) / job.divisor);
      }
    }
  }
}

void add_noise(const NoiseJob& job, Queue queue) {
  const auto tasks_of = [](const Noised& tensor) {
    return ceil_div(tensor.size, kTilesPerTask * kTile);
  };
  for_tables(job.tensors, job.N, tasks_of, [&](const Table<Noised>& table, int64_t) {
    const NoiseArguments arguments{table, job.std, job.divisor, job.correlation, job.stream};
    with_dtype(table.tensors[0].data.dtype, [&](auto type) {
      constexpr DType kType = decltype(type)::value;
      launch("add_noise",
             job.correlation != 0 ? noise_kernel<kType, true> : noise_kernel<kType, false>,
             arguments, table.tasks(), kMaxThreads, queue);
    });
  });
}

}  // namespace
}  // namespace fastdp::cuda
