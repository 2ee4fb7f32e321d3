// g_i[o, tap] = sum_t g[i, o, t] * x[i, o / p, patch t at that tap], for one input channel to a
// group: x [B,C,...] and g [B,C*p,T] give [B,C*p,taps]. A second launch takes the norms.
#pragma once

#include "cuda/kept.cuh"

namespace fastdp::cuda {
namespace {

constexpr int kTapsAtOnce = 9;

// Some taps of output o of sample i. Coordinates have 32 bits, and offsets 64.
template <DType kType>
class TapProducts {
 public:
  __device__ __forceinline__ TapProducts(const ConvJob& job, int64_t i, int64_t o, int first_tap)
      : job_(job),
        x_at_(i * job.x_sample_stride + o / job.p * job.x_channel_stride),
        g_at_(i * job.g.sample_stride + o * job.g.row_stride) {
    FASTDP_UNROLL
    for (int k = 0; k < kTapsAtOnce; ++k) {
      // Past the last tap this wraps around to the first, for sums that are not stored.
      unsigned rest = first_tap + k;
      tap_offsets_[k] = 0;
      FASTDP_UNROLL
      for (int n = 2; n >= 0; --n) {
        const ConvAxis& axis = job.axes[n];
        shifts_[k][n] = int(rest % unsigned(axis.kernel_size) * axis.dilation - axis.padding);
        tap_offsets_[k] += shifts_[k][n] * axis.x_stride;
        rest /= unsigned(axis.kernel_size);
      }
    }
  }

  // Adds patch t's term to each tap's sum.
  __device__ __forceinline__ void operator()(int64_t t, float* sums) const {
    const float g = typed<kType>(job_.g.data).get(g_at_ + t * job_.g.stride);
    unsigned rest = unsigned(t);
    int corner[3];
    int64_t at = x_at_;
    FASTDP_UNROLL
    for (int n = 2; n >= 0; --n) {
      const ConvAxis& axis = job_.axes[n];
      corner[n] = int((n ? rest % unsigned(axis.output_size) : rest) * unsigned(axis.stride));
      at += corner[n] * axis.x_stride;
      rest /= unsigned(axis.output_size);
    }
    FASTDP_UNROLL
    for (int k = 0; k < kTapsAtOnce; ++k) {
      bool inside = true;
      FASTDP_UNROLL
      for (int n = 0; n < 3; ++n) {
        inside &= unsigned(corner[n] + shifts_[k][n]) < unsigned(job_.axes[n].size);
      }
      sums[k] += g * (inside ? typed<kType>(job_.x).get(at + tap_offsets_[k]) : 0);
    }
  }

 private:
  const ConvJob& job_;
  const int64_t x_at_, g_at_;
  int shifts_[kTapsAtOnce][3];
  int64_t tap_offsets_[kTapsAtOnce];
};

// A block takes one output of one sample, and its threads share out the patches.
template <DType kType>
__global__ void __launch_bounds__(kMaxThreads)
    channels_first_kernel(const __grid_constant__ ConvJob job) {
  const int64_t outputs = job.groups * job.p, taps = job.taps();
  for (int64_t task = blockIdx.x; task < job.B * outputs; task += gridDim.x) {
    for (int first = 0; first < taps; first += kTapsAtOnce) {
      const TapProducts<kType> products(job, task / outputs, task % outputs, first);
      const double total = sums_over<kTapsAtOnce>(job.g.width, products);
      if (threadIdx.x < lesser(kTapsAtOnce, taps - first)) {
        job.grads[task * taps + first + threadIdx.x] = float(total);
      }
    }
  }
}

// A block takes 32 outputs of one sample, one to a lane, and its warps share out the patches.
template <DType kType>
__global__ void __launch_bounds__(kMaxThreads, 1)
    channels_last_kernel(const __grid_constant__ ConvJob job) {
  const int64_t outputs = job.groups * job.p, taps = job.taps(), T = job.g.width;
  const int64_t blocks = ceil_div(outputs, kWarpSize);
  const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
  for (int64_t task = blockIdx.x; task < job.B * blocks; task += gridDim.x) {
    const int64_t i = task / blocks, o = task % blocks * kWarpSize + threadIdx.x % kWarpSize;
    for (int first = 0; first < taps; first += kTapsAtOnce) {
      const TapProducts<kType> products(job, i, o, first);
      double totals[kTapsAtOnce] = {};
      for (int64_t begin = warp; o < outputs && begin < T; begin += kRun * warps) {
        const int count = int(lesser(T - begin, kRun * warps));
        float sums[kTapsAtOnce] = {};
        for (int t = 0; t < count; t += warps) products(begin + t, sums);
        FASTDP_UNROLL
        for (int k = 0; k < kTapsAtOnce; ++k) totals[k] += sums[k];
      }
      FASTDP_UNROLL
      for (int k = 0; k < kTapsAtOnce; ++k) {
        const float sum = column_sum(float(totals[k]), kWarpSize);
        if (warp == 0 && o < outputs && first + k < taps) {
          job.grads[(i * outputs + o) * taps + first + k] = sum;
        }
      }
    }
  }
}

void conv_sample_grads(const ConvJob& job, Queue queue) {
  if (job.channels != 1 || job.x.dtype != job.g.data.dtype) {
    throw std::invalid_argument("the CUDA conv kernel takes one channel to a group, of one dtype");
  }
  const int64_t outputs = job.groups * job.p, T = job.g.width;
  with_dtype(job.x.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    // Neighbouring lanes read neighbouring elements of x, which is read most.
    if (job.x_channel_stride == 1 && job.groups >= kWarpSize / 4) {
      launch("conv_sample_grads", channels_last_kernel<kType>, job,
             job.B * ceil_div(outputs, kWarpSize), threads_for(T * kWarpSize), queue);
    } else {
      launch("conv_sample_grads", channels_first_kernel<kType>, job, job.B * outputs,
             threads_for(T), queue);
    }
  });
  const Kept grads{{job.grads, DType::kFloat32}, outputs * job.taps(), nullptr};
  kept_norms({&grads, 1, job.B, job.norms}, queue);
}

}  // namespace
}  // namespace fastdp::cuda
