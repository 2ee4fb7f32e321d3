// The noise stream of fastdp/kernels/reference/noise.py: ChaCha20, then Box-Muller.
//
// `Lanes` names the types Floats, Ints and Words, which are vectors on a CPU and scalars on a GPU,
// and gives `to_floats` and `sqrt` for them. Each lane works on one cipher block.
#pragma once

#include "common/jobs.h"

namespace fastdp {

constexpr int kTile = 256, kBlocksPerTile = 16;

struct OneLane {
  using Floats = float;
  using Ints = int32_t;
  static FASTDP_INLINE float to_floats(int32_t value) { return float(value); }
  static FASTDP_INLINE float sqrt(float value) { return sqrtf(value); }
};

// The stream of the step before.
FASTDP_INLINE NoiseStream before(NoiseStream stream) {
  --stream.nonce;
  return stream;
}

template <int kBits, class Words>
FASTDP_INLINE Words rotate(Words words) {
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(__clang__)
  // AVX2 has no rotation, but whole bytes take one shuffle instead of two shifts and an or.
  if constexpr (sizeof(Words) == 32 && kBits % 8 == 0) {
    typedef uint8_t Bytes __attribute__((vector_size(32)));
    Bytes order{};
    for (int i = 0; i < 32; ++i) order[i] = i / 4 * 4 + (i + 4 - kBits / 8) % 4;
    return bit_cast<Words>(__builtin_shuffle(bit_cast<Bytes>(words), order));
  }
#endif
  return (words << kBits) | (words >> (32 - kBits));
}

template <int kBits, class Words>
FASTDP_INLINE void add_xor_rotate(Words& total, Words addend, Words& target) {
  total += addend;
  target ^= total;
  target = rotate<kBits>(target);
}

// Four quarter rounds, on columns or with kShift = 1 on diagonals. They are interleaved, which
// gives a CPU independent work.
template <int kShift, class Words>
FASTDP_INLINE void chacha_round(Words* x) {
  FASTDP_UNROLL
  for (int step = 0; step < 4; ++step) {
    FASTDP_UNROLL
    for (int i = 0; i < 4; ++i) {
      Words &a = x[i], &b = x[4 + (i + kShift) % 4];
      Words &c = x[8 + (i + 2 * kShift) % 4], &d = x[12 + (i + 3 * kShift) % 4];
      if (step == 0) add_xor_rotate<16>(a, b, d);
      if (step == 1) add_xor_rotate<12>(c, d, b);
      if (step == 2) add_xor_rotate<8>(a, b, d);
      if (step == 3) add_xor_rotate<7>(c, d, b);
    }
  }
}

// The keystream of the blocks numbered `block` (below 16) of a tile. Each further 16 words of `x`
// get that of the next blocks, one for each lane.
template <class Words, int kWords>
FASTDP_INLINE void chacha20(const NoiseStream& stream, uint64_t tile, Words block,
                            Words (&x)[kWords]) {
  const uint64_t counter = tile * kBlocksPerTile;
  const Words zero{};
  Words start[16] = {zero + 0x61707865u, zero + 0x3320646Eu, zero + 0x79622D32u,
                     zero + 0x6B206574u};
  FASTDP_UNROLL
  for (int w = 0; w < 8; ++w) start[4 + w] = zero + stream.key[w];
  start[12] = block + uint32_t(counter);
  start[13] = zero + uint32_t(counter >> 32);
  start[14] = zero + uint32_t(stream.nonce);
  start[15] = zero + uint32_t(stream.nonce >> 32);
  Words first[kWords];
  FASTDP_UNROLL
  for (int w = 0; w < kWords; ++w) {
    x[w] = first[w] = start[w % 16] + uint32_t(w % 16 == 12 ? w / 16 * sizeof(Words) / 4 : 0);
  }
  for (int round = 0; round < 20; round += 2) {
    FASTDP_UNROLL
    for (int w = 0; w < kWords; w += 16) chacha_round<0>(x + w);
    FASTDP_UNROLL
    for (int w = 0; w < kWords; w += 16) chacha_round<1>(x + w);
  }
  FASTDP_UNROLL
  for (int w = 0; w < kWords; ++w) x[w] += first[w];
}

// Standard normal values, two from each pair of words. The radius is sqrt(-2 ln u) for
// u = (n + 1/2) / 2^40, where n is the even word followed by the low byte of the odd one.
// Each stage goes over all pairs, since one pair's chain is too long for a CPU to see past.
template <class Lanes, class Words, class Floats, int kWords>
FASTDP_INLINE void box_muller(const Words (&words)[kWords], Floats (&z)[kWords]) {
  using Ints = typename Lanes::Ints;
  FASTDP_UNROLL
  for (int w = 0; w < kWords; w += 2) {
    const Words even = words[w], odd = words[w + 1];
    // Each half of n is exact in fp32, so u and u - 1 are both rounded once.
    const Floats high = Lanes::to_floats(Ints(even >> 12)) * 0x1p-20f;
    const Floats low =
        (Lanes::to_floats(Ints((even & 0xFFF) << 8 | (odd & 0xFF))) + 0.5f) * 0x1p-40f;
    // u = 2^e (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    const Ints bits = bit_cast<Ints>(high + low), e = (bits - 0x3F3504F3) >> 23;
    z[w] = e == 0 ? (high - 1.0f) + low : bit_cast<Floats>(bits - e * (1 << 23)) - 1.0f;
    z[w + 1] = Lanes::to_floats(e);
  }
  FASTDP_UNROLL
  for (int w = 0; w < kWords; w += 2) {
    // ln(1 + f) = 2 atanh(s), whose series is within 2^-28 after five terms.
    const Floats f = z[w], e = z[w + 1], s = f / (f + 2.0f), q = s * s;
    const Floats series = 1.0f + q * (1.0f / 3 + q * (1.0f / 5 + q * (1.0f / 7 + q * (1.0f / 9))));
    z[w] = Lanes::sqrt(e * -1.38629436112f - 4.0f * s * series);
  }
  FASTDP_UNROLL
  for (int w = 0; w < kWords; w += 2) {
    // Taking out the nearest quarter turn in integers keeps the values near zero accurate.
    const Ints m = Ints(words[w + 1] >> 8), quarter = (m + (1 << 21)) >> 22;
    const Floats x = (Lanes::to_floats(m - (quarter << 22)) + 0.5f) * (6.28318530718f * 0x1p-24f);
    const Floats q = x * x, radius = (quarter & 2) == 0 ? z[w] : -z[w];
    const Floats sine =
        x + x * q * (-1.0f / 6 + q * (1.0f / 120 + q * (-1.0f / 5040 + q * (1.0f / 362880))));
    const Floats cosine =
        1.0f + q * (-0.5f + q * (1.0f / 24 + q * (-1.0f / 720 + q * (1.0f / 40320))));
    z[w] = radius * ((quarter & 1) == 0 ? cosine : -sine);
    z[w + 1] = radius * ((quarter & 1) == 0 ? sine : cosine);
  }
}

}  // namespace fastdp
