// What sphere.cu offers to module.cpp. No CUDA header is needed here, and nvcc never sees pybind11.
#pragma once

#include <utility>

#include "../sphere.h"

namespace isofast {

struct CudaLauncher {
  using Where = std::pair<int, uintptr_t>;  // the device and the stream

  template <class Op>
  static void run(const Op& op, Partials sums, Where where);

  // Why the kernels cannot run on this device, such as a driver older than nvcc; empty if they can.
  static const char* obstacle(int device);
};

}  // namespace isofast
