// Reads pairs of words and prints their normal values, from one lane and from a vector.
#include <stdio.h>

#include "cpu/noise.h"

int main() {
  using namespace fastdp;
  for (uint32_t words[2]; scanf("%u %u", words, words + 1) == 2;) {
    float z[2];
    box_muller<OneLane>(words, z);
    const cpu::WordVec wide_words[2] = {cpu::WordVec{} + words[0], cpu::WordVec{} + words[1]};
    cpu::Vec wide_z[2];
    box_muller<cpu::VectorLanes>(wide_words, wide_z);
    printf("%.9g %.9g %.9g %.9g\n", z[0], z[1], wide_z[0][1], wide_z[1][1]);
  }
}
