// Runs the ops of sphere.h on a GPU, one block to a slice. There are no atomics, allocations or waits, so the
// launches are deterministic and can be captured in a CUDA graph.
#include <cuda_runtime.h>

#include <string>

#include "launch.h"

namespace isofast {
namespace {

constexpr int kThreads = 256;

__device__ Slice<kThreads> own_slice(int parts) {
  return {int64_t(blockIdx.x), int(blockIdx.y), parts, int(threadIdx.x)};
}

template <class Op>
__global__ void __launch_bounds__(kThreads) reduce_kernel(const Op op, const Partials sums) {
  __shared__ Sums lanes[kThreads];
  const Slice<kThreads> at = own_slice(sums.parts);
  lanes[at.lane] = op.reduce(at);
  for (int half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (at.lane < half) lanes[at.lane] = lanes[at.lane] + lanes[at.lane + half];
  }
  if (at.lane == 0) sums.data[at.sample * sums.parts + at.part] = lanes[0];
}

template <class Op>
__global__ void __launch_bounds__(kThreads) finish_kernel(const Op op, const Partials sums) {
  __shared__ Sums total;
  const Slice<kThreads> at = own_slice(sums.parts);
  if (at.lane == 0) total = sums.total(at.sample);
  __syncthreads();
  op.finish(Sums(total), at);
}

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(std::string("isofast._cuda: ") + cudaGetErrorString(error));
}

}  // namespace

template <class Op>
void CudaLauncher::run(const Op& op, Partials sums, Where where) {
  // Torch's device guard, which the caller holds, need not have bound a context to this thread yet.
  check(cudaSetDevice(where.first));
  const cudaStream_t stream = reinterpret_cast<cudaStream_t>(where.second);
  const dim3 grid(unsigned(sums.batch), unsigned(sums.parts));
  if constexpr (Op::kReduces) {
    reduce_kernel<<<grid, kThreads, 0, stream>>>(op, sums);
    check(cudaGetLastError());
  }
  finish_kernel<<<grid, kThreads, 0, stream>>>(op, sums);
  check(cudaGetLastError());
}

template void CudaLauncher::run(const Probe&, Partials, Where);
template void CudaLauncher::run(const Traces&, Partials, Where);
template void CudaLauncher::run(const TracesBackward&, Partials, Where);

const char* CudaLauncher::obstacle(int device) {
  cudaFuncAttributes attributes;
  cudaError_t error = cudaSetDevice(device);
  if (error == cudaSuccess) error = cudaFuncGetAttributes(&attributes, reduce_kernel<Probe>);
  cudaGetLastError();  // so that a later launch does not report it
  return error == cudaSuccess ? "" : cudaGetErrorString(error);
}

}  // namespace isofast
