// isofast._cpu. The kernels take raw addresses: their Python callers check dtype, device and strides.
#include <pybind11/pybind11.h>

void bind_activation(pybind11::module_& module);
void bind_group_norm(pybind11::module_& module);
void bind_layer_norm(pybind11::module_& module);
void bind_sphere(pybind11::module_& module);

PYBIND11_MODULE(_cpu, module) {
  bind_activation(module);
  bind_group_norm(module);
  bind_layer_norm(module);
  bind_sphere(module);
#ifdef _OPENMP
  module.attr("openmp") = true;
#else
  module.attr("openmp") = false;
#endif
}
