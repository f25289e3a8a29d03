// LayerNorm and RMSNorm on contiguous rows. isofast/ops/_group_norm derives the formulas.
//
// A task is a fixed share of one sample's rows, so the result has the same bits for every thread count.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cmath>

#include "rows.h"

namespace isofast {
namespace {

enum Operand { kWeight, kBias, kWeightDot, kBiasDot, kOperands };
using Operands = std::array<const float*, kOperands>;

// One row. `sums` gathers the gradients of the operands.
template <bool Pair, bool Backward>
ISOFAST_INLINE void row(Stretches& io, int64_t at, int64_t width, const Operands& operands, float* sums,
                        double eps, bool rms) {
  const float *x = io.read(kX, 0, at, width), *x_dot = io.read(kXDot, 1, at, width);
  const float *w = operands[kWeight], *b = operands[kBias];
  const float *w_dot = operands[kWeightDot], *b_dot = operands[kBiasDot];
  float *out = io.at(kOut, 4, at), *out_dot = io.at(kOutDot, 5, at);
  const double share = 1.0 / width, centering = rms ? 0 : share;

  double s0 = 0, s1 = 0, s2 = 0, s3 = 0;  // moments about zero need doubles to survive a large mean
#pragma omp simd reduction(+ : s0, s1, s2, s3)
  for (int64_t i = 0; i < width; ++i) {
    s0 += x[i], s1 += double(x[i]) * x[i];
    if (Pair) s2 += x_dot[i], s3 += double(x_dot[i]) * x[i];
  }
  const double mean = s0 * centering, m1 = s2 * centering;
  const double exact_r = 1 / std::sqrt(std::max(s1 * share - mean * mean, 0.0) + eps);
  const float r = exact_r, center = mean, rest = exact_r * (center - mean);
  const float shift = -exact_r * m1, slope = exact_r * exact_r * (s3 * share - m1 * mean);

  if (!Backward) {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) {
      const float xhat = (x[i] - center) * r + rest;
      out[i] = w[i] * xhat + b[i];
      if (Pair) out_dot[i] = w[i] * (x_dot[i] * r + shift - slope * xhat) + (w_dot[i] * xhat + b_dot[i]);
    }
  } else {
    const float *g = io.read(kGrad, 2, at, width), *h = io.read(kGradDot, 3, at, width);
    float k1 = 0, k2 = 0, n1 = 0, n2 = 0;
#pragma omp simd reduction(+ : k1, k2, n1, n2)
    for (int64_t i = 0; i < width; ++i) {
      const float xhat = (x[i] - center) * r + rest, p = Pair ? x_dot[i] * r + shift - slope * xhat : 0;
      const float for_xhat = Pair ? w[i] * g[i] + w_dot[i] * h[i] : w[i] * g[i], for_p = w[i] * h[i];
      k1 += for_xhat, k2 += Pair ? for_xhat * xhat + for_p * p : for_xhat * xhat;
      sums[i] += Pair ? g[i] * xhat + h[i] * p : g[i] * xhat, sums[width + i] += g[i];
      if (Pair) n1 += for_p, n2 += for_p * xhat, sums[2 * width + i] += h[i] * xhat, sums[3 * width + i] += h[i];
    }
    const float mean_k1 = k1 * centering, mean_k2 = k2 * share, mean_n1 = n1 * centering, mean_n2 = n2 * share;
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) {
      const float xhat = (x[i] - center) * r + rest;
      float d_x = r * (w[i] * g[i] - mean_k1 - xhat * mean_k2);
      if (Pair) {
        const float p = x_dot[i] * r + shift - slope * xhat, d_x_dot = r * (w[i] * h[i] - mean_n1 - xhat * mean_n2);
        d_x += r * (w_dot[i] * h[i] - mean_n2 * p) - slope * d_x_dot, out_dot[i] = d_x_dot;
      }
      out[i] = d_x;
    }
  }
  io.flush(kOut, 4, at, width), io.flush(kOutDot, 5, at, width);
}

// Each of the `samples` has `rows` rows, in parts of `share`. An operand is float, and moves on by its step from
// one sample to the next. `grads` is float (samples, parts, 2 or 4, width), or absent.
void layer_norm(int dtype, int64_t samples, int64_t rows, int64_t width, int64_t share, double eps,
                Streams streams, std::array<uintptr_t, kOperands> addresses, std::array<int64_t, kOperands> steps,
                uintptr_t grads, bool rms, bool pair, bool backward, int threads) {
  dispatch(dtype, [](auto) {});  // an unknown dtype must throw here, outside the threads
  const int64_t parts = ceil_div(rows, share), count = backward ? (pair ? 4 : 2) * width : 0;
  const std::vector<float> ones(width, 1), zeros(width);
  const auto run = [&](auto pair, auto backward) {
    parallel_for(samples * parts, samples * rows * width <= kSerialElements ? 1 : threads, [&](int64_t task) {
      const int64_t sample = task / parts, first = task % parts * share, last = std::min(rows, first + share);
      Operands operands;
      for (int i = 0; i < kOperands; ++i) {
        const float* absent = i == kWeight ? ones.data() : zeros.data();
        operands[i] = addresses[i] ? reinterpret_cast<const float*>(addresses[i]) + sample * steps[i] : absent;
      }
      Stretches io(dtype, streams, width, 6);
      std::vector<float> sums(count);
      vectorised([&] {
        for (int64_t i = first; i < last; ++i) {
          row<pair(), backward()>(io, (sample * rows + i) * width, width, operands, sums.data(), eps, rms);
        }
      });
      if (grads) std::copy(sums.begin(), sums.end(), reinterpret_cast<float*>(grads) + task * count);
    });
  };
  with_flags(run, pair, backward);
}

}  // namespace
}  // namespace isofast

void bind_layer_norm(pybind11::module_& module) {
  module.def("layer_norm", &isofast::layer_norm, pybind11::call_guard<pybind11::gil_scoped_release>());
}
