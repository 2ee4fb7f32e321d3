// Turns addresses and sizes into jobs. fastdp/kernels/native/_C.pyi describes the arguments.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "common/gaussian.h"
#include "cpu/api.h"
#include "cpu/threads.h"
#include "cuda/api.h"

namespace fastdp {

const char* interface_digest();
const char* source_digest();

namespace {

using Address = uintptr_t;
using Addresses = std::vector<Address>;
using Sizes = std::vector<int64_t>;
using Triple = std::array<int64_t, 3>;
using PyData = std::tuple<Address, int>;
using PyRows = std::tuple<Address, int, Triple, Triple>;
using PySegments = std::tuple<PyRows, PyRows, Address, Address, int64_t>;
using PyGeometry = std::tuple<Sizes, Sizes, Sizes, Sizes, int64_t>;
using PyConv = std::tuple<PyData, Sizes, Sizes, PyRows, Sizes, PyGeometry>;
using Target = std::tuple<int, Address, int>;

#define FASTDP_RUN(name, job, target) run(job, target, cpu::kernels().name, cuda::kernels().name)

template <class Job>
struct Entry {
  using Cuda = void (*)(const Job&, cuda::Queue);
};

template <class Job>
void run(const Job& job, const Target& target, void (*on_cpu)(const Job&, int),
         typename Entry<Job>::Cuda on_cuda) {
  const auto [device, stream, threads] = target;
  if (device >= 0 && !on_cuda) throw std::runtime_error("this build has no such CUDA kernel");
  const pybind11::gil_scoped_release unlocked;
  if (device < 0) return on_cpu(job, threads);
  on_cuda(job, {device, reinterpret_cast<void*>(stream)});
}

float* floats(Address address) { return reinterpret_cast<float*>(address); }
Data data(Address address, int dtype) { return {reinterpret_cast<void*>(address), DType(dtype)}; }
Data data(const PyData& tensor) { return data(std::get<0>(tensor), std::get<1>(tensor)); }

Rows rows(const PyRows& tensor) {
  const auto& [address, dtype, shape, strides] = tensor;
  return {data(address, dtype), shape[2], strides[0], strides[1], strides[2]};
}

std::vector<Kept> kept(const Addresses& grads, int dtype, const Sizes& sizes,
                       const Addresses& sums) {
  std::vector<Kept> tensors(grads.size());
  for (size_t n = 0; n < grads.size(); ++n) {
    tensors[n] = {data(grads[n], dtype), sizes.at(n), sums.empty() ? nullptr : floats(sums.at(n))};
  }
  return tensors;
}

using Layers = std::vector<PyRows>;

void linear_ghost_norms(Target target, const Layers& a, const Layers& g, Address norms) {
  const auto plain = [](const Rows& x) { return x.data.dtype == DType::kFloat32 && x.stride == 1; };
  for (size_t n = 0; n < a.size(); ++n) {
    const Triple& shape = std::get<2>(a[n]);
    const GhostJob job{rows(a[n]), rows(g.at(n)), shape[0], shape[1], floats(norms) + n * shape[0]};
    if (job.T > kMaxGhostRows && !(std::get<0>(target) < 0 && plain(job.a) && plain(job.g)))
      throw std::invalid_argument("too many rows for the ghost kernel");
    FASTDP_RUN(linear_ghost_norms, job, target);
  }
}

void linear_clipped_sums(Target target, const Layers& a, const Layers& g, Address factors,
                         int64_t factors_stride, const Addresses& sums, bool accumulate) {
  for (size_t n = 0; n < a.size(); ++n) {
    const Triple& shape = std::get<2>(a[n]);
    const float* own = floats(factors) + n * factors_stride;
    const LinearSumJob job{rows(a[n]), rows(g.at(n)),      shape[0],  shape[1],
                           own,        floats(sums.at(n)), accumulate};
    run(job, target, cpu::kernels().linear_clipped_sum, nullptr);
  }
}

// It adds to the `sums`, each an address and two strides. With none, it writes `norms`.
void linear_formed(Target target, const Layers& a, const Layers& g, Address factors,
                   int64_t factors_stride, const std::vector<Triple>& sums, Address norms) {
  for (size_t n = 0; n < a.size(); ++n) {
    const Triple &shape = std::get<2>(a[n]), sum = sums.empty() ? Triple{} : sums.at(n);
    const float* own = floats(factors) + n * factors_stride;
    float* squares = sums.empty() ? floats(norms) + n * shape[0] : nullptr;
    const FormedJob job{rows(a[n]), rows(g.at(n)),  shape[0], shape[1], own,
                        squares,    floats(sum[0]), sum[1],   sum[2]};
    run(job, target, cpu::kernels().linear_formed, nullptr);
  }
}

// The indices are on the host, and are checked here, since Python would take far longer.
Segments segments(const PySegments& given) {
  const auto& [a, g, order, bounds, S] = given;
  const Triple& shape = std::get<2>(a);
  const auto indices = [](Address address) { return reinterpret_cast<const int64_t*>(address); };
  const Segments x{rows(a), rows(g), shape[1], S, indices(order), indices(bounds)};
  bool inside = x.bounds[0] >= 0 && x.bounds[S] <= shape[0];
  for (int64_t s = 0; s < S; ++s) inside &= x.bounds[s] <= x.bounds[s + 1];
  for (int64_t k = 0; k < shape[0]; ++k) inside &= x.order[k] >= 0 && x.order[k] < shape[0];
  if (!inside) throw std::invalid_argument("a segment reaches beyond the rows");
  return x;
}

void segment_norms(Target target, const PySegments& given, int64_t ghost_rows, Address norms) {
  const SegmentNormsJob job{segments(given), ghost_rows, floats(norms)};
  run(job, target, cpu::kernels().segment_norms, nullptr);
}

void segment_products(Target target, const PySegments& given, Address factors, Address products) {
  const SegmentProductsJob job{segments(given), floats(factors), floats(products)};
  run(job, target, cpu::kernels().segment_products, nullptr);
}

void kept_norms(Target target, const Addresses& grads, int dtype, const Sizes& sizes, int64_t B,
                Address norms) {
  const auto tensors = kept(grads, dtype, sizes, {});
  const KeptNormsJob job{tensors.data(), int64_t(tensors.size()), B, floats(norms)};
  FASTDP_RUN(kept_norms, job, target);
}

void kept_clipped_sums(Target target, const Addresses& grads, int dtype, const Sizes& sizes,
                       int64_t B, Address factors, int64_t factors_stride, const Addresses& sums,
                       bool accumulate) {
  const auto tensors = kept(grads, dtype, sizes, sums);
  const KeptSumsJob job{tensors.data(), int64_t(tensors.size()), B, floats(factors),
                        accumulate,     factors_stride};
  FASTDP_RUN(kept_clipped_sums, job, target);
}

void clip_factors(Target target, Address squares, int64_t N, int64_t B, float max_norm,
                  Address factors, Address norms) {
  const FactorsJob job{floats(squares), N, B, max_norm, floats(factors), floats(norms)};
  FASTDP_RUN(clip_factors, job, target);
}

void add_noise(Target target, const Addresses& addresses, int dtype, const Sizes& sizes, float std,
               float divisor, std::array<uint32_t, 8> key, uint64_t nonce, uint64_t tile,
               float correlation) {
  std::vector<Noised> tensors(addresses.size());
  for (size_t n = 0; n < tensors.size(); ++n) {
    tensors[n] = {data(addresses[n], dtype), sizes.at(n), tile};
    tile += ceil_div(sizes[n], kTile);
  }
  NoiseJob job{tensors.data(), int64_t(tensors.size()), std, divisor, correlation, {{}, nonce}};
  memcpy(job.stream.key, key.data(), sizeof job.stream.key);
  FASTDP_RUN(add_noise, job, target);
}

void row_norm_backward(Target target, PyData x, PyData g, PyData dx, Address weight, Triple shape,
                       int64_t parts, double eps, bool centred, Address weight_grads,
                       Address bias_grads) {
  const auto [B, T, d] = shape;
  const RowNormJob job{data(x),
                       data(g),
                       data(dx),
                       floats(weight),
                       B,
                       T,
                       d,
                       parts,
                       eps,
                       centred,
                       floats(weight_grads),
                       floats(bias_grads)};
  run(job, target, cpu::kernels().row_norm_backward, nullptr);
}

void group_norm_backward(Target target, PyData x, PyData g, PyData dx, Address weight, Triple shape,
                         int64_t groups, double eps, Address weight_grads, Address bias_grads) {
  const auto [B, C, pixels] = shape;
  const GroupNormJob job{data(x),
                         data(g),
                         data(dx),
                         floats(weight),
                         B,
                         C,
                         pixels,
                         groups,
                         eps,
                         floats(weight_grads),
                         floats(bias_grads)};
  run(job, target, cpu::kernels().group_norm_backward, nullptr);
}

ConvJob conv_job(const PyConv& conv, Address grads, Address norms) {
  const auto& [x, shape, strides, g, g_shape, geometry] = conv;
  const auto& [kernel_size, stride, padding, dilation, groups] = geometry;
  const int missing = 5 - int(shape.size());
  if (missing < 0 || missing > 2) throw std::invalid_argument("a convolution has 1 to 3 axes");
  ConvJob job{data(x),  strides[0],    strides[1],        rows(g),
              shape[0], groups,        shape[1] / groups, g_shape[1] / groups,
              {},       floats(grads), floats(norms)};
  for (int axis = 0; axis < 3; ++axis) {
    const int k = axis - missing;
    job.axes[axis] = k < 0 ? ConvAxis{1, 0, 1, 1, 1, 0, 1}
                           : ConvAxis{shape[2 + k], strides[2 + k], g_shape[2 + k], kernel_size[k],
                                      stride[k],    padding[k],     dilation[k]};
  }
  return job;
}

void conv_sample_grads(Target target, const PyConv& conv, Address grads, Address norms) {
  FASTDP_RUN(conv_sample_grads, conv_job(conv, grads, norms), target);
}

void conv_ghost_norms(Target target, const PyConv& conv, Address norms) {
  const ConvJob job = conv_job(conv, 0, norms);
  if (job.g.width > kMaxGhostPatches) throw std::invalid_argument("too many patches for ghost");
  run(job, target, cpu::kernels().conv_ghost_norms, nullptr);
}

void conv_clipped_sum(Target target, const PyConv& conv, Address factors, Address sum,
                      bool accumulate) {
  const ConvSumJob job{conv_job(conv, 0, 0), floats(factors), floats(sum), accumulate};
  run(job, target, cpu::kernels().conv_clipped_sum, nullptr);
}

const char* why_cuda_unusable(int device) {
  const auto ask = cuda::kernels().why_unusable;
  return ask ? ask(device) : "the extension was built without CUDA";
}

PYBIND11_MODULE(_C, module) {
  module.attr("INTERFACE_DIGEST") = interface_digest();
  module.attr("SOURCE_DIGEST") = source_digest();
  module.attr("OPENMP") = cpu::has_openmp();
  module.def("isa", [] { return cpu::kernels().isa; });
  module.def("limit_isa", cpu::limit_isa);
  module.def("caches", [] { return std::pair{cpu::caches.first, cpu::caches.second}; });
  module.def("assume_caches", [](int64_t first, int64_t second) { cpu::caches = {first, second}; });
  module.def("why_cuda_unusable", why_cuda_unusable);
  module.def("linear_ghost_norms", linear_ghost_norms);
  module.def("linear_clipped_sums", linear_clipped_sums);
  module.def("linear_formed", linear_formed);
  module.def("segment_norms", segment_norms);
  module.def("segment_products", segment_products);
  module.def("kept_norms", kept_norms);
  module.def("kept_clipped_sums", kept_clipped_sums);
  module.def("clip_factors", clip_factors);
  module.def("add_noise", add_noise);
  module.def("row_norm_backward", row_norm_backward);
  module.def("group_norm_backward", group_norm_backward);
  module.def("conv_ghost_norms", conv_ghost_norms);
  module.def("conv_clipped_sum", conv_clipped_sum);
  module.def("conv_sample_grads", conv_sample_grads);
}

}  // namespace
}  // namespace fastdp
