// GroupNorm(+SiLU) on channels-last tensors. isofast/ops/_group_norm derives the formulas.
//
// Every rule sums per channel, turns the sums into coefficients, and maps the elements. A sample is read as
// rows of whole pixels and whole vectors, so any channel count fills the lanes. Rows form chunks, whose
// bounds depend on the image's shape alone: the result has the same bits for every thread count and batch
// size.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cmath>
#include <numeric>
#include <type_traits>
#include <vector>

#include "rows.h"

namespace isofast {
namespace {

enum Parameter { kWeight, kBias, kOffset, kWeightDot, kBiasDot, kOffsetDot, kParameters };
enum Statistic { kCenter, kRest, kRstd, kMeanXhat, kShift, kSlope, kMeanP, kStatistics };

// One call. An address of 0 is an absent tensor.
struct Job {
  int dtype;
  int64_t batch, pixels, channels, groups;
  double eps;
  Streams streams;                                 // (batch, pixels, channels) of `dtype`
  std::array<uintptr_t, kParameters> parameters;   // float (batch, channels)
  std::array<int64_t, kParameters> batch_strides;  // of the parameters; 0 for a shared one
  float* stats;                                    // (batch, Statistic, channels)
  float* grads;                                    // (batch, kGrads, channels)

  int64_t size = pixels * channels;
  int64_t period = std::lcm(channels, int64_t(kLanes));
  int64_t width = std::min(period * ceil_div(128, period), ceil_div(size, kLanes) * kLanes);  // of a row
  int64_t vectors = width / kLanes;
  int64_t chunk = width * std::clamp<int64_t>(size / width / 16, 64, 512);
  int64_t chunks = ceil_div(size, chunk);
};

// The coefficients of one vector of a row, side by side so that one pointer reaches them all.
struct alignas(64) Lanes {
  using Field = float[kLanes];
  Field center, rest, rstd, shift, slope, w, b, w_dot, b_dot, k1, k2, n1, n2;
};

template <bool Pair, bool Backward, bool Silu>
class Sample {
  // Moments about zero need doubles to survive a large mean.
  using Sum = std::conditional_t<Backward, float, double>;
  static constexpr int kSums = Pair ? 4 : 2, kGrads = Pair ? kParameters : kWeightDot;
  struct alignas(64) Sums {
    Sum at[kSums][kLanes];
  };
  using Rows = std::array<float*, kStreams>;

 public:
  Sample(const Job& job, int64_t n)
      : job(job), n(n), table(job.vectors), partials(job.chunks * job.vectors) {}

  void run(int threads) {
    if (Backward) load_coefficients();
    parallel_for(job.chunks, threads, [&](int64_t chunk) { vectorised([&] { sum(chunk); }); });
    if (Backward) {
      finish_backward(totals());
    } else {
      finish_forward(totals());
      load_coefficients();
    }
    if (!job.streams[kOut] && !job.streams[kOutDot]) return;
    parallel_for(job.chunks, threads, [&](int64_t chunk) { vectorised([&] { map(chunk); }); });
  }

 private:
  const Job& job;
  const int64_t n;
  std::vector<Lanes> table;
  std::vector<Sums> partials;  // (chunks, vectors)

  struct Element {
    float xhat, p, y, y_dot, A, B;
  };

  static ISOFAST_INLINE Element element(const Lanes& k, int i, const Rows& rows, int64_t j) {
    const float xhat = (rows[kX][j] - k.center[i]) * k.rstd[i] + k.rest[i];
    const float p = Pair ? rows[kXDot][j] * k.rstd[i] + k.shift[i] - k.slope[i] * xhat : 0;
    const float z = k.w[i] * xhat + k.b[i];
    const float z_dot = Pair ? k.w[i] * p + (k.w_dot[i] * xhat + k.b_dot[i]) : 0;
    const float g = Backward ? rows[kGrad][j] : 0, h = Backward && Pair ? rows[kGradDot][j] : 0;
    if (!Silu) return {xhat, p, z, z_dot, g, h};
    const float e = clamped_exp(-z), s = 1 / (1 + e), ds = e * s * s;  // s(1 - s) would cancel for large z
    const float first = s + z * ds, second = ds * (2 + z * (1 - 2 * s));
    return {xhat, p, z * s, first * z_dot, Pair ? g * first + h * second * z_dot : g * first, h * first};
  }

  // Calls `body` on each row of a chunk, as floats. Whole float32 rows are used in place. The others go
  // through a buffer, where an absent input and the end of a short row are zero, and so add nothing to any
  // sum.
  template <class Body>
  ISOFAST_INLINE void for_rows(int64_t chunk, int streams, Body body) const {
    const int64_t width = job.width, end = std::min(job.size, (chunk + 1) * job.chunk);
    std::vector<float> buffers[kStreams];
    for (int64_t start = chunk * job.chunk; start < end; start += width) {
      const int64_t count = std::min(width, end - start), at = n * job.size + start;
      const bool in_place = job.dtype == kFloat32 && count == width;
      Rows rows{};
      for (int s = 0; s < streams; ++s) {
        if ((!Pair && s % 2) || (!Backward && (s == kGrad || s == kGradDot))) continue;
        if (job.streams[s] && in_place) {
          rows[s] = reinterpret_cast<float*>(job.streams[s]) + at;
          continue;
        }
        if (buffers[s].empty() || count < width) buffers[s] = std::vector<float>(width);
        rows[s] = buffers[s].data();
        if (job.streams[s] && s < kOut) widen(job.dtype, job.streams[s], at, count, rows[s]);
      }
      body(rows);
      for (int s = kOut; s < streams && !in_place; ++s) {
        if (job.streams[s]) narrow(job.dtype, job.streams[s], at, count, rows[s]);
      }
    }
  }

  ISOFAST_INLINE void sum(int64_t chunk) {
    Sums* const sums = &partials[chunk * job.vectors];
    for_rows(chunk, kOut, [&, lanes = table.data(), vectors = job.vectors](const Rows rows) {
      for (int64_t v = 0; v < vectors; ++v) {
        auto& to = sums[v].at;
#pragma omp simd
        for (int i = 0; i < kLanes; ++i) add_element(to, lanes[v], i, rows, v * kLanes + i);
      }
    });
  }

  static ISOFAST_INLINE void add_element(Sum (&to)[kSums][kLanes], const Lanes& k, int i, const Rows& rows,
                                         int64_t j) {
    if constexpr (Backward) {
      const Element e = element(k, i, rows, j);
      to[0][i] += e.A;
      to[1][i] += Pair ? e.A * e.xhat + e.B * e.p : e.A * e.xhat;
      if constexpr (Pair) to[2][i] += e.B, to[3][i] += e.B * e.xhat;
    } else {
      const double x = rows[kX][j];
      to[0][i] += x;
      to[1][i] += x * x;
      if constexpr (Pair) to[2][i] += rows[kXDot][j], to[3][i] += rows[kXDot][j] * x;
    }
  }

  ISOFAST_INLINE void map(int64_t chunk) const {
    for_rows(chunk, kStreams, [lanes = table.data(), vectors = job.vectors](const Rows rows) {
      for (int64_t v = 0; v < vectors; ++v) {
#pragma omp simd
        for (int i = 0; i < kLanes; ++i) map_element(lanes[v], i, rows, v * kLanes + i);
      }
    });
  }

  static ISOFAST_INLINE void map_element(const Lanes& k, int i, const Rows& rows, int64_t j) {
    const Element e = element(k, i, rows, j);
    float out = e.y, out_dot = e.y_dot;
    if (Backward) out = k.rstd[i] * (k.w[i] * e.A - k.k1[i] - e.xhat * k.k2[i]);
    if (Backward && Pair) {
      out_dot = k.rstd[i] * (k.w[i] * e.B - k.n1[i] - e.xhat * k.n2[i]);
      out += k.rstd[i] * (k.w_dot[i] * e.B - k.n2[i] * e.p) - k.slope[i] * out_dot;
    }
    rows[kOut][j] = out;
    if (Pair) rows[kOutDot][j] = out_dot;
  }

  // Each sum's mean over the pixels, per channel. Those that a rule lacks are zero.
  using Means = std::vector<std::array<double, 4>>;

  Means totals() const {
    Means means(job.channels);
    const double share = 1.0 / job.pixels;
    for (int64_t v = 0, c = 0; v < job.vectors; ++v) {
      double total[kSums][kLanes] = {};
      for (int64_t chunk = 0; chunk < job.chunks; ++chunk) {
        for (int s = 0; s < kSums; ++s) {
          for (int i = 0; i < kLanes; ++i) total[s][i] += partials[chunk * job.vectors + v].at[s][i];
        }
      }
      for (int i = 0; i < kLanes; ++i, c = c + 1 == job.channels ? 0 : c + 1) {
        for (int s = 0; s < kSums; ++s) means[c][s] += total[s][i] * share;
      }
    }
    return means;
  }

  void finish_forward(const Means& means) const {
    const int64_t members = job.channels / job.groups;
    for (int64_t first = 0; first < job.channels; first += members) {
      double mean = 0, square = 0, m1 = 0, cross = 0;
      for (int64_t c = first; c < first + members; ++c) {
        const auto [x, xx, u, ux] = means[c];
        const double o = parameter(kOffset, c), o_dot = parameter(kOffsetDot, c);
        mean += x + o, square += xx + o * (2 * x + o);
        m1 += u + o_dot, cross += ux + u * o + o_dot * (x + o);
      }
      mean /= members, m1 /= members;
      const double r = 1 / std::sqrt(std::max(square / members - mean * mean, 0.0) + job.eps);
      const double m2 = r * (cross / members - m1 * mean);
      for (int64_t c = first; c < first + members; ++c) {
        const double center = mean - parameter(kOffset, c), xhat = r * (means[c][0] - center);
        const double shift = r * (parameter(kOffsetDot, c) - m1);
        stat(kCenter, c) = center, stat(kRest, c) = r * (double(float(center)) - center);
        stat(kRstd, c) = r, stat(kMeanXhat, c) = xhat;
        if (!Pair) continue;
        stat(kShift, c) = shift, stat(kSlope, c) = r * m2;
        stat(kMeanP, c) = r * (means[c][2] - m2 * xhat) + shift;
      }
    }
  }

  void finish_backward(const Means& means) {
    const int64_t members = job.channels / job.groups;
    for (int64_t first = 0; first < job.channels; first += members) {
      double k1 = 0, k2 = 0, n1 = 0, n2 = 0;
      for (int64_t c = first; c < first + members; ++c) {
        const auto [d_b, d_w, d_b_dot, d_w_dot] = means[c];
        const double w = parameter(kWeight, c), w_dot = parameter(kWeightDot, c);
        k1 += w * d_b + w_dot * d_b_dot, k2 += w * d_w + w_dot * d_w_dot;
        n1 += w * d_b_dot, n2 += w * d_w_dot;
      }
      k1 /= members, k2 /= members, n1 /= members, n2 /= members;
      for (int64_t c = first; c < first + members; ++c) {
        for_lanes(c, [&](Lanes& k, int i) { k.k1[i] = k1, k.k2[i] = k2, k.n1[i] = n1, k.n2[i] = n2; });
        if (!job.grads) continue;
        const auto [d_b, d_w, d_b_dot, d_w_dot] = means[c];
        const double w = parameter(kWeight, c), r = stat(kRstd, c), xhat = stat(kMeanXhat, c);
        const double d_o_dot = r * (w * d_b_dot - n1 - xhat * n2);
        double d_o = r * (w * d_b - k1 - xhat * k2);
        if (Pair)
          d_o += r * (parameter(kWeightDot, c) * d_b_dot - n2 * stat(kMeanP, c)) - stat(kSlope, c) * d_o_dot;
        const double grads[] = {d_w, d_b, d_o, d_w_dot, d_b_dot, d_o_dot};
        for (int p = 0; p < kGrads; ++p)
          job.grads[(n * kGrads + p) * job.channels + c] = grads[p] * job.pixels;
      }
    }
  }

  void load_coefficients() {
    for (int64_t c = 0; c < job.channels; ++c) {
      for_lanes(c, [&](Lanes& k, int i) {
        k.center[i] = stat(kCenter, c), k.rest[i] = stat(kRest, c), k.rstd[i] = stat(kRstd, c);
        k.w[i] = parameter(kWeight, c), k.b[i] = parameter(kBias, c);
        if (!Pair) return;
        k.shift[i] = stat(kShift, c), k.slope[i] = stat(kSlope, c);
        k.w_dot[i] = parameter(kWeightDot, c), k.b_dot[i] = parameter(kBiasDot, c);
      });
    }
  }

  // Calls `body` on each lane of a row that holds channel `c`.
  template <class Body>
  void for_lanes(int64_t c, Body body) {
    for (size_t j = c; j < size_t(job.width); j += job.channels) body(table[j / kLanes], j % kLanes);
  }

  float& stat(Statistic which, int64_t c) const {
    return job.stats[(n * kStatistics + which) * job.channels + c];
  }

  float parameter(Parameter which, int64_t c) const {
    const auto* data = reinterpret_cast<const float*>(job.parameters[which]);
    return data ? data[n * job.batch_strides[which] + c] : which == kWeight;
  }
};

// A thread with a whole sample finds it in cache for the second pass. With too few samples, threads share
// each.
template <class Rule>
void run(const Job& job, int threads) {
  if (job.batch * job.size <= kSerialElements) threads = 1;
  const bool whole = ceil_div(job.batch, threads) * job.chunks <= job.batch * ceil_div(job.chunks, threads);
  parallel_for(job.batch, whole ? threads : 1, [&](int64_t n) { Rule(job, n).run(whole ? 1 : threads); });
}

void group_norm(int dtype, int64_t batch, int64_t pixels, int64_t channels, int64_t groups, double eps,
                Streams streams, std::array<uintptr_t, kParameters> parameters,
                std::array<int64_t, kParameters> batch_strides, uintptr_t stats, uintptr_t grads, bool pair,
                bool backward, bool silu, int threads) {
  dispatch(dtype, [](auto) {});  // an unknown dtype must throw here, outside the threads
  const Job job{dtype,
                batch,
                pixels,
                channels,
                groups,
                eps,
                streams,
                parameters,
                batch_strides,
                reinterpret_cast<float*>(stats),
                reinterpret_cast<float*>(grads)};
  with_flags([&](auto pair, auto backward, auto silu) { run<Sample<pair(), backward(), silu()>>(job, threads); },
             pair, backward, silu);
}

}  // namespace
}  // namespace isofast

void bind_group_norm(pybind11::module_& module) {
  module.def("group_norm", &isofast::group_norm, pybind11::call_guard<pybind11::gil_scoped_release>());
}
