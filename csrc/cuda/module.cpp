// isofast._cuda. The kernels take raw addresses: their Python callers check dtype, device and strides.
#include "../sphere_bindings.h"
#include "launch.h"

PYBIND11_MODULE(_cuda, module) {
  isofast::bind_sphere_ops<isofast::CudaLauncher>(module);
  module.def("obstacle", &isofast::CudaLauncher::obstacle);
}
