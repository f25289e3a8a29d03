// GELU and SiLU, alone or as a gate. isofast/ops/_activation derives the formulas.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cmath>

#include "rows.h"

namespace isofast {
namespace {

enum Kind { kGelu, kGeluTanh, kSilu };
constexpr int64_t kStretch = 512, kTask = 1 << 14;  // elements

struct Derivatives {
  float f, first, second;
};

// Far from zero S' vanishes, so z is clamped where it would overflow beside it. The clamp keeps a NaN.
template <bool Normal>
ISOFAST_INLINE Derivatives derivatives(float z, float limit, float linear, float cubic) {
  const float near = z > limit ? limit : z < -limit ? -limit : z;
  float s, slope, curve;
  if (Normal) {
    // The tail from Abramowitz and Stegun's 26.2.17, within 7.5e-8. It shares the density's exponential.
    slope = 0.39894228f * clamped_exp(-0.5f * near * near);
    const float t = 1 / (1 + 0.2316419f * std::fabs(near));
    const float series = 0.31938153f + t * (-0.35656378f + t * (1.7814779f + t * (-1.821256f + t * 1.3302745f)));
    s = near < 0 ? slope * t * series : 1 - slope * t * series, curve = -near * slope;
  } else {
    const float e = clamped_exp(-near * (linear + cubic * near * near)), rate = linear + 3 * cubic * near * near;
    s = 1 / (1 + e);
    const float ds = e * s * s;  // s(1 - s) would cancel for large z
    slope = ds * rate, curve = ds * ((1 - 2 * s) * rate * rate + 6 * cubic * near);
  }
  return {z < -limit ? 0 : z * s, s + near * slope, 2 * slope + near * curve};
}

// `count` elements of y from `at` on, which lie in one row.
template <bool Normal, bool Gated, bool Pair, bool Backward>
ISOFAST_INLINE void stretch(Stretches& io, int kind, int64_t at, int64_t count, int64_t width) {
  const int64_t a_at = at + at / width * width, z_at = Gated ? a_at + width : at, out_at = Backward ? z_at : at;
  const float *z = io.read(kX, 0, z_at, count), *z_dot = io.read(kXDot, 1, z_at, count);
  const float *a = Gated ? io.read(kX, 2, a_at, count) : z, *a_dot = Gated ? io.read(kXDot, 3, a_at, count) : z;
  const float *g = io.read(kGrad, 4, at, count), *h = io.read(kGradDot, 5, at, count);
  float *out = io.at(kOut, 6, out_at), *out_dot = io.at(kOutDot, 7, out_at);
  float *d_a = Gated && Backward ? io.at(kOut, 8, a_at) : out;
  float *d_a_dot = Gated && Backward ? io.at(kOutDot, 9, a_at) : out;
  const bool silu = kind == kSilu;
  const float limit = silu ? 50 : 10, linear = silu ? 1 : 1.5957691f, cubic = silu ? 0 : 0.071354816f;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const Derivatives d = derivatives<Normal>(z[i], limit, linear, cubic);
    const float slope = Gated ? a[i] * d.first : d.first;
    if (!Backward) {
      out[i] = Gated ? a[i] * d.f : d.f;
      if (Pair) out_dot[i] = slope * z_dot[i] + (Gated ? a_dot[i] * d.f : 0);
    } else if (!Pair) {
      out[i] = g[i] * slope;
      if (Gated) d_a[i] = g[i] * d.f;
    } else {
      const float bend = Gated ? a_dot[i] * d.first + a[i] * d.second * z_dot[i] : d.second * z_dot[i];
      out[i] = g[i] * slope + h[i] * bend, out_dot[i] = h[i] * slope;
      if (Gated) d_a[i] = g[i] * d.f + h[i] * d.first * z_dot[i], d_a_dot[i] = h[i] * d.f;
    }
  }
  io.flush(kOut, 6, out_at, count), io.flush(kOutDot, 7, out_at, count);
  if (Gated && Backward) io.flush(kOut, 8, a_at, count), io.flush(kOutDot, 9, a_at, count);
}

// y has `size` elements, in rows of `width`.
void activation(int dtype, int64_t size, int64_t width, Streams streams, int kind, bool gated, bool pair,
                bool backward, int threads) {
  dispatch(dtype, [](auto) {});  // an unknown dtype must throw here, outside the threads
  const auto run = [&](auto normal, auto gated, auto pair, auto backward) {
    parallel_for(ceil_div(size, kTask), size <= kSerialElements ? 1 : threads, [&](int64_t task) {
      Stretches io(dtype, streams, kStretch, 10);
      vectorised([&] {
        for (int64_t at = task * kTask, end = std::min(size, at + kTask), count; at < end; at += count) {
          count = std::min({kStretch, end - at, width - at % width});
          stretch<normal(), gated(), pair(), backward()>(io, kind, at, count, width);
        }
      });
    });
  };
  with_flags(run, kind == kGelu, gated, pair, backward);
}

}  // namespace
}  // namespace isofast

void bind_activation(pybind11::module_& module) {
  module.def("activation", &isofast::activation, pybind11::call_guard<pybind11::gil_scoped_release>());
}
