// Packs a piece of one group's unfolded input [T,d] into a panel that stays in the L1 cache.
#pragma once

#include "common/jobs.h"
#include "cpu/convert.h"
#include "cpu/panel.h"
#include "cpu/threads.h"

namespace fastdp::cpu {
namespace {

class PatchPacker {
 public:
  explicit PatchPacker(const ConvJob& job)
      : job_(job),
        in_place_(job.x.dtype == DType::kFloat32 && !job.axes[0].padding && !job.axes[1].padding &&
                  !job.axes[2].padding),
        image_size_(in_place_ ? 0
                              : lesser(job.channels, kPanelColumns / job.taps() + 2) * padded(0) *
                                    padded(1) * padded(2)),
        image_(image_size_),
        positions_(job.g.width),
        panel_(kPanelGap + kPanelRows * kPanelStride) {
    // Later copies write the image's interior only, so the padding is zeroed once.
    if (!in_place_) memset(image_, 0, image_size_ * sizeof(float));
    memset(panel_, 0, (kPanelGap + kPanelRows * kPanelStride) * sizeof(float));
    int64_t volume = 1;
    for (int k = 2; k >= 0; volume *= padded(k--))
      strides_[k] = in_place_ ? job.axes[k].x_stride : volume;
    channel_stride_ = in_place_ ? job.x_channel_stride : volume;
    const auto& [z, y, x] = job.axes;
    run_ = x.dilation * strides_[2] == 1 ? lesser(kLongestRun, x.kernel_size) : 1;
    while (x.kernel_size % run_) --run_;
    int64_t* position = positions_;
    for (int64_t i = 0; i < z.output_size; ++i) {
      for (int64_t j = 0; j < y.output_size; ++j) {
        for (int64_t k = 0; k < x.output_size; ++k)
          *position++ = offset(i * z.stride, j * y.stride, k * x.stride);
      }
    }
  }

  // Chooses the columns [begin, end) of the group whose input starts at element `at`.
  void select(int64_t at, int64_t begin, int64_t end) {
    const int64_t taps = job_.taps(), first = begin / taps, last = (end - 1) / taps;
    at += first * job_.x_channel_stride;
    source_ = in_place_ ? job_.x.floats() + at : image_;
    for (int64_t c = 0; !in_place_ && c <= last - first; ++c) {
      pad_channel(at + c * job_.x_channel_stride, image_ + c * channel_stride_);
    }
    const auto& [z, y, x] = job_.axes;
    overhang_ = begin % run_;
    runs_ = ceil_div(end - begin + overhang_, run_);
    const int64_t tap = (begin - overhang_) % taps, line = tap / x.kernel_size;
    int64_t c = 0, i = line / y.kernel_size, j = line % y.kernel_size, k = tap % x.kernel_size;
    for (int run = 0; run < runs_; ++run) {
      run_offsets_[run] =
          c * channel_stride_ + offset(i * z.dilation, j * y.dilation, k * x.dilation);
      if ((k += run_) == x.kernel_size) k = 0, ++j;
      if (j == y.kernel_size) j = 0, ++i;
      if (i == z.kernel_size) i = 0, ++c;
    }
  }

  // The chosen columns of patches [t, t + rows), from row `first` of the panel on.
  const float* pack(int64_t t, int rows, int first = 0) {
    copy_runs<kLongestRun>(t, rows, first);
    return panel_ + kPanelGap;
  }

 private:
  int64_t padded(int k) const { return job_.axes[k].size + 2 * job_.axes[k].padding; }
  int64_t offset(int64_t i, int64_t j, int64_t k) const {
    return i * strides_[0] + j * strides_[1] + k * strides_[2];
  }

  void pad_channel(int64_t at, float* channel) const {
    const auto& [z, y, x] = job_.axes;
    for (int64_t i = 0; i < z.size; ++i) {
      for (int64_t j = 0; j < y.size; ++j) {
        widen_into(channel + offset(i + z.padding, j + y.padding, x.padding), job_.x,
                   at + i * z.x_stride + j * y.x_stride, x.size, x.x_stride);
      }
    }
  }

  // The run's length is a constant here, so each copy is one or two moves.
  template <int kRun>
  void copy_runs(int64_t t, int rows, int first) {
    if constexpr (kRun > 1) {
      if (run_ < kRun) return copy_runs<kRun - 1>(t, rows, first);
    }
    const int runs = runs_;
    for (int row = 0; row < rows; ++row) {
      const float* patch = source_ + positions_[t + row];
      float* to = panel_ + (kPanelGap + (first + row) * kPanelStride - overhang_);
#pragma GCC unroll 4
      for (int run = 0; run < runs; ++run)
        memcpy(to + run * kRun, patch + run_offsets_[run], kRun * sizeof(float));
    }
  }

  const ConvJob& job_;
  const bool in_place_;  // Unpadded fp32 is read where it lies; anything else from `image_`.
  const int64_t image_size_;
  const Scratch<float> image_;
  const Scratch<int64_t> positions_;
  const Scratch<float> panel_;
  const float* source_ = nullptr;
  int64_t strides_[3], channel_stride_, run_offsets_[kPanelColumns];
  int run_, runs_ = 0, overhang_ = 0;
};

}  // namespace
}  // namespace fastdp::cpu
