// Runs the ops of sphere.h on CPU threads, one slice at a time.
#include "sphere_bindings.h"

namespace {

using namespace isofast;

struct CpuLauncher {
  using Where = int;  // the number of threads

  template <class Op>
  static void run(const Op& op, Partials sums, [[maybe_unused]] int threads) {
    const int64_t slices = sums.batch * sums.parts;
    const auto slice = [&](int64_t i) { return Slice<1>{i / sums.parts, int(i % sums.parts), sums.parts, 0}; };
#pragma omp parallel num_threads(threads) if (sums.batch * op.x.width > 16384)
    {
      if constexpr (Op::kReduces) {
#pragma omp for schedule(static)
        for (int64_t i = 0; i < slices; ++i) sums.data[i] = op.reduce(slice(i));
      }
#pragma omp for schedule(static) nowait
      for (int64_t i = 0; i < slices; ++i) op.finish(sums.total(i / sums.parts), slice(i));
    }
  }
};

}  // namespace

void bind_sphere(pybind11::module_& module) { bind_sphere_ops<CpuLauncher>(module); }
