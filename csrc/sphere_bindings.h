// The Python face of sphere.h, the same in both modules.
#pragma once

#include <pybind11/pybind11.h>

#include <tuple>

#include "sphere.h"

namespace isofast {

// `Launcher::run(op, partials, where)` runs an op; `Launcher::Where` is the threads, or the device and stream.
template <class Launcher>
void bind_sphere_ops(pybind11::module_& module) {
  using Where = typename Launcher::Where;
  using RowsArg = std::tuple<uintptr_t, int, int64_t>;      // address, dtype, width
  using PartialsArg = std::tuple<uintptr_t, int64_t, int>;  // address, batch, parts
  using Unlocked = pybind11::call_guard<pybind11::gil_scoped_release>;
  static constexpr auto rows = [](RowsArg a) {
    return Rows{reinterpret_cast<void*>(std::get<0>(a)), std::get<1>(a), std::get<2>(a)};
  };
  static constexpr auto partials = [](PartialsArg a) {
    return Partials{reinterpret_cast<Sums*>(std::get<0>(a)), std::get<1>(a), std::get<2>(a)};
  };

  module.def(
      "probe",
      [](RowsArg x, RowsArg v, RowsArg u, PartialsArg sums, Where where) {
        Launcher::run(Probe{rows(x), rows(v), rows(u)}, partials(sums), where);
      },
      Unlocked());
  module.def(
      "traces",
      [](RowsArg x, RowsArg b, RowsArg c, int metric, uintptr_t out, PartialsArg sums, Where where) {
        const Traces op{rows(x), rows(b), rows(c), metric, reinterpret_cast<double*>(out), partials(sums).batch};
        Launcher::run(op, partials(sums), where);
      },
      Unlocked());
  module.def(
      "traces_backward",
      [](RowsArg x, RowsArg b, RowsArg c, int metric, uintptr_t grad, RowsArg grad_x, RowsArg grad_b,
         RowsArg grad_c, PartialsArg sums, Where where) {
        const TracesBackward op{rows(x), rows(b), rows(c), metric, reinterpret_cast<const double*>(grad),
                                partials(sums).batch, rows(grad_x), rows(grad_b), rows(grad_c)};
        Launcher::run(op, partials(sums), where);
      },
      Unlocked());
}

}  // namespace isofast
