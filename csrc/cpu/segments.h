// Norms and products G_s' A_s over segments of the rows of a [n,T,d] and g [n,T,p]. Threads take
// short segments whole, and share each long one.
#pragma once

#include "common/numerics.h"
#include "cpu/ghost.h"
#include "cpu/linear_sum.h"

namespace fastdp::cpu {
namespace {

constexpr int64_t kLongSegment = 256;
// A streamed gradient is formed this many outputs at a time.
constexpr int64_t kStreamOutputs = 4 * kMostSumOutputs;

inline int64_t rows_in(const Segments& x, int64_t s) {
  return (x.bounds[s + 1] - x.bounds[s]) * x.T;
}

// Lists the rows of segment s whose factor is not zero, and returns how many there are.
inline int64_t list_rows(const Segments& x, int64_t s, const float* factors, LiveRow* rows) {
  int64_t count = 0;
  for (int64_t k = x.bounds[s]; k < x.bounds[s + 1]; ++k) {
    count +=
        list_live_rows(x.a, x.g, x.order[k], x.T, factors ? factors[x.order[k]] : 1, rows + count);
  }
  return count;
}

// Calls body(s, threads) for each segment. `work` is that of one row.
template <class Body>
void for_segments(const Segments& x, int64_t work, int threads, const Body& body) {
  const int64_t rows = (x.bounds[x.S] - x.bounds[0]) * x.T;
  parallel_for(x.S, rows * work, threads, [&](int64_t begin, int64_t end) {
    for (int64_t s = begin; s < end; ++s) {
      if (rows_in(x, s) <= kLongSegment) body(s, 1);
    }
  });
  for (int64_t s = 0; s < x.S; ++s) {
    if (rows_in(x, s) > kLongSegment) body(s, threads);
  }
}

inline float ghost_norm_of(const Segments& x, const LiveRow* rows, int64_t count, int threads) {
  const int64_t d = x.a.width, p = x.g.width;
  const Scratch<float> a(count * d), g(count * p);
  for (int64_t t = 0; t < count; ++t) {
    widen_into(a + t * d, x.a.data, rows[t].a_at, d, x.a.stride);
    widen_into(g + t * p, x.g.data, rows[t].g_at, p, x.g.stride);
  }
  float norm;
  const Rows own_a{{a, DType::kFloat32}, d, 0, d, 1}, own_g{{g, DType::kFloat32}, p, 0, p, 1};
  linear_ghost_norms({own_a, own_g, 1, count, &norm}, threads);
  return norm;
}

inline double square_of_row(const Rows& x, int64_t at, float* buffer) {
  const float* row = widened(x.data, at, x.width, buffer, x.stride);
  return dot(row, row, x.width);
}

// Changes `rows`.
inline float stream_norm_of(const Segments& x, LiveRow* rows, int64_t count, int threads) {
  const int64_t d = x.a.width, p = x.g.width;
  const Scratch<float> buffer(d + p), block(lesser(p, kStreamOutputs) * d);
  double squares = 0, diagonal = 0;
  for (int64_t t = 0; t < count; ++t) {
    const double a_square = square_of_row(x.a, rows[t].a_at, buffer);
    diagonal += diagonal_term(a_square, square_of_row(x.g, rows[t].g_at, buffer), d, p);
  }
  for (int64_t top = 0; top < p; top += kStreamOutputs) {
    Rows g = x.g;
    g.width = lesser(kStreamOutputs, p - top);
    sum_rows({x.a, g, 0, 0, nullptr, block, false}, rows, count, threads);
    squares += dot(block, block, g.width * d);
    for (int64_t t = 0; t < count; ++t) rows[t].g_at += g.width * g.stride;
  }
  return marked({squares, diagonal / kStreamSlack});
}

void segment_norms(const SegmentNormsJob& job, int threads) {
  const Segments& x = job.segments;
  for_segments(x, 4 * (x.a.width + x.g.width), threads, [&](int64_t s, int own_threads) {
    const Scratch<LiveRow> rows(rows_in(x, s));
    const int64_t count = list_rows(x, s, nullptr, rows);
    job.norms[s] = !count                    ? 0
                   : count <= job.ghost_rows ? ghost_norm_of(x, rows, count, own_threads)
                                             : stream_norm_of(x, rows, count, own_threads);
  });
}

void segment_products(const SegmentProductsJob& job, int threads) {
  const Segments& x = job.segments;
  const int64_t size = x.a.width * x.g.width;
  for_segments(x, ceil_div(size, 8), threads, [&](int64_t s, int own_threads) {
    const Scratch<LiveRow> rows(rows_in(x, s));
    const int64_t count = list_rows(x, s, job.factors, rows);
    sum_rows({x.a, x.g, 0, 0, nullptr, job.products + s * size, false}, rows, count, own_threads);
  });
}

}  // namespace
}  // namespace fastdp::cpu
