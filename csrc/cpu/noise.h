// t <- (t + std * (z - correlation * z')) / divisor, where z' has the nonce before.
// A task is one tile of 256 values; a lane is one cipher block.
#pragma once

#include "common/gaussian.h"
#include "cpu/convert.h"
#include "cpu/threads.h"

namespace fastdp::cpu {
namespace {

struct VectorLanes {
  using Floats = Vec;
  using Ints = IntVec;
  static FASTDP_INLINE Vec to_floats(IntVec v) { return __builtin_convertvector(v, Vec); }
  static FASTDP_INLINE Vec sqrt(Vec v) { return square_root(v); }
};

inline void draw_tile(const NoiseStream& stream, uint64_t tile, float* z) {
  // With few registers, one state's rounds fill the waits for the other's spilled words.
  constexpr int kStates = kRegisters == 16 ? 2 : 1;
  for (int block = 0; block < kBlocksPerTile; block += kStates * kLanes) {
    WordVec words[16 * kStates];
    chacha20(stream, tile, WordVec(lane_numbers() + block), words);
    Vec values[16 * kStates];
    box_muller<VectorLanes>(words, values);
    FASTDP_UNROLL
    for (int w = 0; w < 16 * kStates; ++w) {
      store(z + w % 16 * kBlocksPerTile + block + w / 16 * kLanes, values[w]);
    }
  }
}

inline void noise_tile(const NoiseJob& job, const Noised& tensor, int64_t tile) {
  alignas(64) float z[kTile], buffer[kTile];
  draw_tile(job.stream, tensor.first_tile + tile, z);
  if (job.correlation != 0) {
    draw_tile(before(job.stream), tensor.first_tile + tile, buffer);
    for (int j = 0; j < kTile; j += kLanes) {
      store(z + j, load(z + j) - job.correlation * load(buffer + j));
    }
  }
  const int64_t at = tile * kTile, n = lesser(kTile, tensor.size - at);
  const float std = job.std, divisor = job.divisor;
  float* values = widened(tensor.data, at, n, buffer);
  for_vectors(0, n, [&](int64_t j, int lanes) {
    store(values + j, (load(values + j, lanes) + std * load(z + j)) / divisor, lanes);
  });
  write_back(tensor.data, at, n, values);
}

void add_noise(const NoiseJob& job, int threads) {
  constexpr int64_t kWorkPerValue = 8;
  int64_t tiles = 0;
  for (int64_t n = 0; n < job.N; ++n) tiles += ceil_div(job.tensors[n].size, kTile);
  parallel_for(tiles, tiles * kTile * kWorkPerValue, threads, [&](int64_t begin, int64_t end) {
    for (int64_t n = 0, first = 0; first < end; ++n) {
      const int64_t next = first + ceil_div(job.tensors[n].size, kTile);
      for (int64_t tile = greater(begin, first); tile < lesser(end, next); ++tile) {
        noise_tile(job, job.tensors[n], tile - first);
      }
      first = next;
    }
  });
}

}  // namespace
}  // namespace fastdp::cpu
