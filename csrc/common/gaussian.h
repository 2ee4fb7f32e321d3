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

// Four quarter rounds, on columns or with kShift = 1 on diagonals. Those of a pair are interleaved,
// which gives a CPU independent work and still fits 16 registers.
template <int kShift, class Words>
FASTDP_INLINE void chacha_round(Words (&x)[16]) {
  FASTDP_UNROLL
  for (int first = 0; first < 4; first += 2) {
    FASTDP_UNROLL
    for (int step = 0; step < 4; ++step) {
      FASTDP_UNROLL
      for (int i = first; i < first + 2; ++i) {
        Words &a = x[i], &b = x[4 + (i + kShift) % 4];
        Words &c = x[8 + (i + 2 * kShift) % 4], &d = x[12 + (i + 3 * kShift) % 4];
        if (step == 0) add_xor_rotate<16>(a, b, d);
        if (step == 1) add_xor_rotate<12>(c, d, b);
        if (step == 2) add_xor_rotate<8>(a, b, d);
        if (step == 3) add_xor_rotate<7>(c, d, b);
      }
    }
  }
}

// The keystream of the blocks numbered `block` (below 16) of a tile.
template <class Words>
FASTDP_INLINE void chacha20(const NoiseStream& stream, uint64_t tile, Words block, Words (&x)[16]) {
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
  FASTDP_UNROLL
  for (int w = 0; w < 16; ++w) x[w] = start[w];
  for (int round = 0; round < 20; round += 2) {
    chacha_round<0>(x);
    chacha_round<1>(x);
  }
  FASTDP_UNROLL
  for (int w = 0; w < 16; ++w) x[w] += start[w];
}

// sqrt(-2 ln u) for u = (n + 1/2) / 2^40, where n is `even` followed by the low byte of `odd`.
template <class Lanes, class Words>
FASTDP_INLINE typename Lanes::Floats radius(Words even, Words odd) {
  using Floats = typename Lanes::Floats;
  using Ints = typename Lanes::Ints;
  // Each half of n is exact in fp32, so u and u - 1 are both rounded once.
  const Floats high = Lanes::to_floats(Ints(even >> 12)) * 0x1p-20f;
  const Floats low = (Lanes::to_floats(Ints((even & 0xFFF) << 8 | (odd & 0xFF))) + 0.5f) * 0x1p-40f;
  // u = 2^e (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  const Ints bits = bit_cast<Ints>(high + low), e = (bits - 0x3F3504F3) >> 23;
  const Floats f = e == 0 ? (high - 1.0f) + low : bit_cast<Floats>(bits - e * (1 << 23)) - 1.0f;
  // ln(1 + f) = 2 atanh(s), whose series is within 2^-28 after five terms.
  const Floats s = f / (f + 2.0f), q = s * s;
  const Floats series = 1.0f + q * (1.0f / 3 + q * (1.0f / 5 + q * (1.0f / 7 + q * (1.0f / 9))));
  return Lanes::sqrt(Lanes::to_floats(e) * -1.38629436112f - 4.0f * s * series);
}

// Two independent standard normal values from two words.
template <class Lanes, class Words, class Floats>
FASTDP_INLINE void box_muller(Words even, Words odd, Floats& first, Floats& second) {
  using Ints = typename Lanes::Ints;
  // Taking out the nearest quarter turn in integers keeps the values near zero accurate.
  const Ints m = Ints(odd >> 8), quarter = (m + (1 << 21)) >> 22;
  const Floats x = (Lanes::to_floats(m - (quarter << 22)) + 0.5f) * (6.28318530718f * 0x1p-24f);
  const Floats q = x * x, r = radius<Lanes>(even, odd);
  const Floats sine =
      x + x * q * (-1.0f / 6 + q * (1.0f / 120 + q * (-1.0f / 5040 + q * (1.0f / 362880))));
  const Floats cosine =
      1.0f + q * (-0.5f + q * (1.0f / 24 + q * (-1.0f / 720 + q * (1.0f / 40320))));
  const Floats along = (quarter & 1) == 0 ? cosine : -sine;
  const Floats across = (quarter & 1) == 0 ? sine : cosine;
  const Floats signed_r = (quarter & 2) == 0 ? r : -r;
  first = signed_r * along;
  second = signed_r * across;
}

}  // namespace fastdp
