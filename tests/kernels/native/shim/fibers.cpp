// Runs a grid on the host. Built without sanitizers, since it switches stacks behind their back.
//
// A warp runs as far as it can before the next one starts, and the order of warps and of lanes
// turns around from one block to the next. So a missing barrier gives a wrong result.
#include <stdint.h>
#include <ucontext.h>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

// For the tests to read.
extern "C" {
int shim_device = 0, shim_launches = 0, shim_launch_device = -1;
uintptr_t shim_launch_stream = 0;
}

namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024;
constexpr int kDevices = 2;
constexpr uintptr_t kDestroyedStream = 0xDEAD;

enum State { kAtShuffle, kAtBarrier, kDone, kDiverged };

struct Fiber {
  void* resume[5];
  bool started;
  State state;
  int lanes;
  float offered, received;
  alignas(64) char stack[1 << 16];
} fibers[kMaxThreads];

void* scheduler[5];
void (*thread_body)(const void*);
const void* thread_context;

// Not `swapcontext`, which makes a system call each time. `noipa` keeps callers from assuming that
// any scratch register survives a switch.
__attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void wait_in(State state) {
  fibers[threadIdx.x].state = state;
  if (!__builtin_setjmp(fibers[threadIdx.x].resume)) jump(scheduler);
}

void fiber_main() {
  for (;;) {
    thread_body(thread_context);
    wait_in(kDone);
  }
}

__attribute__((noipa)) void start(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
  makecontext(&context, fiber_main, 0);
  fiber.started = true;
  setcontext(&context);
}

__attribute__((noipa)) void resume(unsigned thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  if (!fibers[thread].started) start(fibers[thread]);
  jump(fibers[thread].resume);
}

State run_warp(unsigned warp, bool backwards) {
  Fiber* lanes = fibers + warp * kWarp;
  for (;;) {
    for (unsigned k = 0; k < kWarp; ++k) resume(warp * kWarp + (backwards ? kWarp - 1 - k : k));
    for (unsigned k = 1; k < kWarp; ++k) {
      if (lanes[k].state != lanes[0].state) return kDiverged;
    }
    if (lanes[0].state != kAtShuffle) return lanes[0].state;
    for (unsigned k = 0; k < kWarp; ++k) lanes[k].received = lanes[k ^ lanes[k].lanes].offered;
  }
}

bool run_block(bool backwards) {
  const unsigned warps = blockDim.x / kWarp;
  for (;;) {
    unsigned count[kDiverged + 1] = {};
    for (unsigned k = 0; k < warps; ++k)
      ++count[run_warp(backwards ? warps - 1 - k : k, backwards)];
    if (count[kAtBarrier] != warps) return count[kDone] == warps;
  }
}

}  // namespace

void __syncthreads() { wait_in(kAtBarrier); }

float __shfl_xor_sync(unsigned mask, float value, int lanes) {
  Fiber& self = fibers[threadIdx.x];
  self.offered = value;
  self.lanes = lanes;
  wait_in(mask == ~0u ? kAtShuffle : kDiverged);
  return self.received;
}

cudaError_t cudaGetDevice(int* device) {
  *device = shim_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return "invalid device ordinal";
  shim_device = device;
  return cudaSuccess;
}

cudaError_t run_grid(void (*thread)(const void*), const void* context, dim3 grid, dim3 block,
                     cudaStream_t stream) {
  if (!grid.x || grid.x > INT32_MAX || !block.x || block.x > kMaxThreads || block.x % kWarp) {
    return "invalid configuration argument";
  }
  if (reinterpret_cast<uintptr_t>(stream) == kDestroyedStream) return "invalid resource handle";
  ++shim_launches;
  shim_launch_device = shim_device;
  shim_launch_stream = reinterpret_cast<uintptr_t>(stream);
  thread_body = thread, thread_context = context, gridDim = grid, blockDim = block;
  for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
    if (run_block(blockIdx.x % 2)) continue;
    for (Fiber& fiber : fibers) fiber.started = false;
    return "only some threads reached a barrier or a shuffle";
  }
  return cudaSuccess;
}
