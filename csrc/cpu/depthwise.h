// g_i[o, tap] = sum_t g[i, o, t] * x[i, o / p, patch t at that tap], for one input channel to a
// group. A task is one vector of outputs of one sample: a lane is an output, so the vectors are
// full at any stride and image size.
#pragma once

#include "common/jobs.h"
#include "cpu/convert.h"
#include "cpu/threads.h"

namespace fastdp::cpu {
namespace {

// With more outputs to a channel, or too few in all, the general kernel wastes less.
inline bool is_depthwise(const ConvJob& job) {
  return job.channels == 1 && job.p <= 4 && job.groups * job.p >= 4;
}

// Where the pixels of each lane's channel start.
struct LaneStarts {
  int64_t at[kLanes];
  int lanes;
  bool adjacent;
};

class DepthwiseTask {
 public:
  explicit DepthwiseTask(const ConvJob& job)
      : job_(job),
        pitches_{padded(1) * padded(2) * kLanes, padded(2) * kLanes, kLanes},
        image_(padded(0) * pitches_[0]),
        g_(kPatchRun * kLanes),
        totals_(ceil_div(job.taps(), kTapsAtOnce) * kTapsAtOnce * kLanes),
        positions_(job.g.width),
        tap_offsets_(job.taps()) {
    // Later copies write the image's interior only, so the padding is zeroed once.
    memset(image_, 0, padded(0) * pitches_[0] * sizeof(float));
    memset(g_, 0, kPatchRun * sizeof(Vec));
    list_offsets(positions_, &ConvAxis::output_size, &ConvAxis::stride);
    list_offsets(tap_offsets_, &ConvAxis::kernel_size, &ConvAxis::dilation);
  }

  // Outputs [first, first + lanes) of sample i. Returns their squared norm.
  double run(int64_t i, int64_t first, int lanes) const {
    const int64_t T = job_.g.width, taps = job_.taps();
    LaneStarts x{{}, lanes, job_.x_channel_stride == 1 && job_.p == 1};
    LaneStarts g{{}, lanes, job_.g.row_stride == 1};
    for (int lane = 0; lane < lanes; ++lane) {
      x.at[lane] = i * job_.x_sample_stride + (first + lane) / job_.p * job_.x_channel_stride;
      g.at[lane] = i * job_.g.sample_stride + (first + lane) * job_.g.row_stride;
    }
    pad_image(x);
    memset(totals_, 0, ceil_div(taps, kTapsAtOnce) * kTapsAtOnce * sizeof(Vec));
    for (int64_t t = 0; t < T; t += kPatchRun) {
      const int64_t patches = lesser(kPatchRun, T - t);
      interleave(g_, job_.g.data, g, t * job_.g.stride, patches, job_.g.stride);
      for (int64_t tap = 0; tap < taps; tap += kTapsAtOnce) add_products(t, patches, tap);
    }
    float* out = job_.grads + (i * job_.groups * job_.p + first) * taps;
    for (int lane = 0; lane < lanes; ++lane) {
      for (int64_t tap = 0; tap < taps; ++tap)
        out[lane * taps + tap] = totals_[tap * kLanes + lane];
    }
    return dot(out, out, lanes * taps);
  }

 private:
  static constexpr int kTapsAtOnce = 9, kPatchRun = 256;

  int64_t padded(int k) const { return job_.axes[k].size + 2 * job_.axes[k].padding; }
  int64_t offset(int64_t i, int64_t j, int64_t k) const {
    return i * pitches_[0] + j * pitches_[1] + k * pitches_[2];
  }

  void list_offsets(int64_t* to, int64_t ConvAxis::* count, int64_t ConvAxis::* step) const {
    const auto& [z, y, x] = job_.axes;
    for (int64_t i = 0; i < z.*count; ++i) {
      for (int64_t j = 0; j < y.*count; ++j) {
        for (int64_t k = 0; k < x.*count; ++k) {
          *to++ = offset(i * z.*step, j * y.*step, k * x.*step);
        }
      }
    }
  }

  // `n` pixels of each lane's channel, as one vector to a pixel.
  static void interleave(float* to, Data from, const LaneStarts& starts, int64_t at, int64_t n,
                         int64_t stride) {
    if (starts.adjacent) {
      for (int64_t k = 0; k < n; ++k) {
        widen_into(to + k * kLanes, from, starts.at[0] + at + k * stride, starts.lanes);
      }
      return;
    }
    float buffer[kPatchRun];
    for (int64_t begin = 0; begin < n; begin += kPatchRun) {
      const int64_t count = lesser(kPatchRun, n - begin);
      for (int lane = 0; lane < starts.lanes; ++lane) {
        const int64_t start = starts.at[lane] + at + begin * stride;
        const float* line = widened(from, start, count, buffer, stride);
        for (int64_t k = 0; k < count; ++k) to[(begin + k) * kLanes + lane] = line[k];
      }
    }
  }

  void pad_image(const LaneStarts& starts) const {
    const auto& [z, y, x] = job_.axes;
    for (int64_t i = 0; i < z.size; ++i) {
      for (int64_t j = 0; j < y.size; ++j) {
        interleave(image_ + offset(i + z.padding, j + y.padding, x.padding), job_.x, starts,
                   i * z.x_stride + j * y.x_stride, x.size, x.x_stride);
      }
    }
  }

  // Adds patches [t, t + patches) to the taps from `first` on. Spare sums repeat the last tap.
  __attribute__((noinline)) void add_products(int64_t t, int64_t patches, int64_t first) const {
    const float* shifted[kTapsAtOnce];
    FASTDP_UNROLL
    for (int k = 0; k < kTapsAtOnce; ++k) {
      shifted[k] = image_ + tap_offsets_[lesser(first + k, job_.taps() - 1)];
    }
    Vec sums[kTapsAtOnce] = {};
    for (int64_t row = 0; row < patches; ++row) {
      const Vec g = load(g_ + row * kLanes);
      FASTDP_UNROLL
      for (int k = 0; k < kTapsAtOnce; ++k) sums[k] += g * load(shifted[k] + positions_[t + row]);
    }
    float* totals = totals_ + first * kLanes;
    FASTDP_UNROLL
    for (int k = 0; k < kTapsAtOnce; ++k) {
      store(totals + k * kLanes, load(totals + k * kLanes) + sums[k]);
    }
  }

  const ConvJob& job_;
  const int64_t pitches_[3];
  const Scratch<float> image_, g_, totals_;
  const Scratch<int64_t> positions_, tap_offsets_;
};

inline void depthwise_sample_grads(const ConvJob& job, int threads) {
  const int64_t outputs = job.groups * job.p, blocks = ceil_div(outputs, kLanes);
  const Scratch<double> squares(job.B * blocks);
  const int64_t work = 4 * job.B * outputs * job.g.width;
  parallel_for(job.B * blocks, work, threads, [&](int64_t begin, int64_t end) {
    const DepthwiseTask worker(job);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % blocks * kLanes;
      squares[task] = worker.run(task / blocks, first, lesser(kLanes, outputs - first));
    }
  });
  add_up_rows(squares, job.B, blocks, job.norms);
}

}  // namespace
}  // namespace fastdp::cpu
