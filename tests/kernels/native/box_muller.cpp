// Reads pairs of words and prints their normal values, from one lane and from a vector.
#include <stdio.h>

#include "cpu/noise.h"

int main() {
  using namespace fastdp;
  for (uint32_t even, odd; scanf("%u %u", &even, &odd) == 2;) {
    float first, second;
    box_muller<OneLane>(even, odd, first, second);
    cpu::Vec firsts, seconds;
    box_muller<cpu::VectorLanes>(cpu::WordVec{} + even, cpu::WordVec{} + odd, firsts, seconds);
    printf("%.9g %.9g %.9g %.9g\n", first, second, firsts[1], seconds[1]);
  }
}
