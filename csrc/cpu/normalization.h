// Backward of y = xhat * weight + bias, with h = g * weight and means over a row or a group:
//   dx = (h - mean(h) - xhat * mean(h * xhat)) / std.
// The row or group is read three times, the last two from cache.
#pragma once

#include "common/jobs.h"
#include "cpu/convert.h"
#include "cpu/threads.h"

namespace fastdp::cpu {
namespace {

// The moments are taken of u = x - pivot, so that a large mean cancels before anything is squared.
inline float rough_mean(const float* x, int64_t n) {
  double total[1] = {};
  accurate_sums(n, total, [&](int64_t j, int lanes, Vec* sums) { sums[0] += load(x + j, lanes); });
  return float(total[0] / n);
}

enum Moment { kU, kUU, kH, kHU, kMoments };

template <class LoadH>
FASTDP_INLINE void add_moments(const float* x, int64_t n, float pivot, double (&moments)[kMoments],
                               const LoadH& load_h) {
  accurate_sums(n, moments, [&](int64_t j, int lanes, Vec* sums) {
    const Vec u = first_lanes(load(x + j, lanes) - pivot, lanes), h = load_h(j, lanes);
    sums[kU] += u;
    sums[kUU] += u * u;
    sums[kH] += h;
    sums[kHU] += h * u;
  });
}

struct Statistics {
  float pivot, mean_u, inverse_std, mean_h, mean_h_xhat;

  Statistics(float pivot, const double (&moments)[kMoments], int64_t n, double eps, bool centred)
      : pivot(pivot) {
    const double share = 1.0 / n, mean = centred ? moments[kU] * share : 0;
    const double variance = moments[kUU] * share - mean * mean;
    const double inverse = 1 / sqrt((variance < 0 ? 0 : variance) + eps);
    mean_u = float(mean);
    inverse_std = float(inverse);
    mean_h = centred ? float(moments[kH] * share) : 0;
    mean_h_xhat = float((moments[kHU] - mean * moments[kH]) * share * inverse);
  }

  FASTDP_INLINE Vec xhat(Vec x) const { return ((x - pivot) - mean_u) * inverse_std; }
  FASTDP_INLINE Vec dx(Vec h, Vec xhat) const {
    return (h - mean_h - xhat * mean_h_xhat) * inverse_std;
  }
};

// Writes one row's dx, and adds its g * xhat and g to the sums.
inline void backward_row(const RowNormJob& job, const float* x, const float* g, float* dx,
                         float* weight_sum, float* bias_sum) {
  const float* weight = job.weight;
  const float pivot = job.centred ? rough_mean(x, job.d) : 0;
  double moments[kMoments] = {};
  add_moments(x, job.d, pivot, moments,
              [&](int64_t j, int lanes) { return load(g + j, lanes) * load(weight + j, lanes); });
  const Statistics statistics(pivot, moments, job.d, job.eps, job.centred);
  for_vectors(0, job.d, [&](int64_t j, int lanes) {
    const Vec xhat = statistics.xhat(load(x + j, lanes)), grad = load(g + j, lanes);
    store(dx + j, statistics.dx(grad * load(weight + j, lanes), xhat), lanes);
    store(weight_sum + j, load(weight_sum + j, lanes) + grad * xhat, lanes);
    store(bias_sum + j, load(bias_sum + j, lanes) + grad, lanes);
  });
}

// LayerNorm and RMSNorm on [B,T,d]. A task is one part of one sample's rows.
void row_norm_backward(const RowNormJob& job, int threads) {
  constexpr int64_t kRowRun = 64;  // Rows are added in two levels, to keep long sums accurate.
  const int64_t d = job.d;
  parallel_for(job.B * job.parts, 4 * job.B * job.T * d, threads, [&](int64_t begin, int64_t end) {
    const Scratch<float> x(buffer_size(job.x, d)), g(buffer_size(job.g, d)), sums(2 * d);
    const Scratch<float> dx_buffer(buffer_size(job.dx, d));
    for (int64_t task = begin; task < end; ++task) {
      const int64_t i = task / job.parts, part = task % job.parts;
      const int64_t first = job.T * part / job.parts, last = job.T * (part + 1) / job.parts;
      float *weight_grad = job.weight_grads + task * d, *bias_grad = job.bias_grads + task * d;
      for (int64_t run = first; run < last; run += kRowRun) {
        memset(sums, 0, 2 * d * sizeof(float));
        for (int64_t t = run; t < lesser(last, run + kRowRun); ++t) {
          const int64_t at = (i * job.T + t) * d;
          float* dx = staging(job.dx, at, dx_buffer);
          backward_row(job, widened(job.x, at, d, x), widened(job.g, at, d, g), dx, sums, sums + d);
          write_back(job.dx, at, d, dx);
        }
        for (int64_t j = 0; j < d; ++j) {
          weight_grad[j] = (run == first ? 0 : weight_grad[j]) + sums[j];
          bias_grad[j] = (run == first ? 0 : bias_grad[j]) + sums[d + j];
        }
      }
    }
  });
}

// GroupNorm on [B,C,pixels]. A task is one group of one sample.
void group_norm_backward(const GroupNormJob& job, int threads) {
  const int64_t channels = job.C / job.groups, pixels = job.pixels, n = channels * pixels;
  const int64_t tasks = job.B * job.groups;
  parallel_for(tasks, 4 * tasks * n, threads, [&](int64_t begin, int64_t end) {
    const Scratch<float> x_buffer(buffer_size(job.x, n)), g_buffer(buffer_size(job.g, n));
    const Scratch<float> dx_buffer(buffer_size(job.dx, n));
    for (int64_t task = begin; task < end; ++task) {
      const float* x = widened(job.x, task * n, n, x_buffer);
      const float* g = widened(job.g, task * n, n, g_buffer);
      const float* weight = job.weight + task % job.groups * channels;
      float* dx = staging(job.dx, task * n, dx_buffer);
      float* weight_grad = job.weight_grads + task * channels;
      float* bias_grad = job.bias_grads + task * channels;
      const float pivot = rough_mean(x, n);
      double moments[kMoments] = {};
      for (int64_t c = 0; c < channels; ++c) {
        double own[kMoments] = {};
        add_moments(x + c * pixels, pixels, pivot, own,
                    [&](int64_t j, int lanes) { return load(g + c * pixels + j, lanes); });
        moments[kU] += own[kU];
        moments[kUU] += own[kUU];
        moments[kH] += own[kH] * weight[c];
        moments[kHU] += own[kHU] * weight[c];
        weight_grad[c] = float(own[kHU]);
        bias_grad[c] = float(own[kH]);
      }
      const Statistics statistics(pivot, moments, n, job.eps, true);
      for (int64_t c = 0; c < channels; ++c) {
        const float scale = weight[c];
        weight_grad[c] =
            (weight_grad[c] - statistics.mean_u * bias_grad[c]) * statistics.inverse_std;
        for_vectors(c * pixels, (c + 1) * pixels, [&](int64_t j, int lanes) {
          const Vec xhat = statistics.xhat(load(x + j, lanes));
          store(dx + j, statistics.dx(load(g + j, lanes) * scale, xhat), lanes);
        });
      }
      write_back(job.dx, task * n, n, dx);
    }
  });
}

}  // namespace
}  // namespace fastdp::cpu
