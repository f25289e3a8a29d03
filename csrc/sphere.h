// The probe and the traces of the isometry loss: all of their arithmetic, for C++ and CUDA alike.
//
// A sample x = (y, l) is cut into `parts` slices. An op's `reduce` sums over one slice; its `finish` gets the
// sample's totals and writes one slice. A slice is walked by `Lanes` threads: one on a CPU, a block on a GPU.
// Sums are in double, which holds the square of any float, so no size of x needs special care.
#pragma once

#include <cmath>

#include "scalar.h"

#ifdef __CUDACC__
#define ISOFAST_SIMD_SUM(...)
#else
#define ISOFAST_PRAGMA(...) _Pragma(#__VA_ARGS__)
#define ISOFAST_SIMD_SUM(...) ISOFAST_PRAGMA(omp simd reduction(+ : __VA_ARGS__))
#endif

namespace isofast {

// The order of `METRICS` in isofast/ops/_sphere.py.
enum Metric : int { kSphere, kChart, kAmbient };

// `POLE_GAP` in isofast/ops/_sphere.py.
constexpr double kPoleGap = 0x1p-80;

// A dense (batch, width) matrix. An output that is not wanted has no data.
struct Rows {
  void* data;
  int dtype;
  int64_t width;

  template <class Body>
  ISOFAST_INLINE void with(int64_t row, Body body) const {
    if (dtype == kFloat32) body(static_cast<float*>(data) + row * width);
    if (dtype == kFloat16) body(static_cast<Half*>(data) + row * width);
    if (dtype == kBFloat16) body(static_cast<BFloat16*>(data) + row * width);
  }
  ISOFAST_INLINE double last(int64_t row) const {
    const int64_t i = width - 1;
    float value = 0;
    with(row, [&](auto* p) { value = float(p[i]); });
    return value;
  }
};

template <class T>
ISOFAST_INLINE double load(const T* p, int64_t i) {
  return float(p[i]);
}

template <class T>
ISOFAST_INLINE void store(T* p, int64_t i, double value) {
  p[i] = T(float(value));
}

// One thread's share of a sample: of `n` entries, those from `begin(n)` to `end(n)` in steps of `Lanes`.
template <int Lanes>
struct Slice {
  int64_t sample;
  int part, parts, lane;

  ISOFAST_INLINE int64_t begin(int64_t n) const { return n * part / parts + lane; }
  ISOFAST_INLINE int64_t end(int64_t n) const { return n * (part + 1) / parts; }
  ISOFAST_INLINE bool leads() const { return part == 0 && lane == 0; }
};

// With w the probe or c: ‖y‖², y·w and ‖w‖² without the last entry, and ‖b‖².
struct Sums {
  double yy, yw, ww, bb;

  ISOFAST_INLINE Sums operator+(const Sums& o) const { return {yy + o.yy, yw + o.yw, ww + o.ww, bb + o.bb}; }
};

// The sums of every slice, (batch, parts). They are added in one fixed order, so results repeat bit for bit.
struct Partials {
  Sums* data;
  int64_t batch;
  int parts;

  ISOFAST_INLINE Sums total(int64_t sample) const {
    Sums sum{};
    for (int part = 0; part < parts; ++part) sum = sum + data[sample * parts + part];
    return sum;
  }
};

template <int Lanes>
ISOFAST_INLINE Sums products(const Rows& x, const Rows& w, const Slice<Lanes>& at) {
  const int64_t begin = at.begin(x.width - 1), end = at.end(x.width - 1);
  Sums sums{};
  x.with(at.sample, [&](auto* xs) {
    w.with(at.sample, [&](auto* ws) {
      double yy = 0, yw = 0, ww = 0;
      ISOFAST_SIMD_SUM(yy, yw, ww)
      for (int64_t i = begin; i < end; i += Lanes) {
        const double y_i = load(xs, i), w_i = load(ws, i);
        yy += y_i * y_i;
        yw += y_i * w_i;
        ww += w_i * w_i;
      }
      sums = Sums{yy, yw, ww, 0};
    });
  });
  return sums;
}

// out = p·a + q·b on all but the last entry, which becomes `last`. `a` may be one entry short.
template <int Lanes>
ISOFAST_INLINE void combine(const Rows& out, double p, const Rows& a, double q, const Rows& b, double last,
                            const Slice<Lanes>& at) {
  const int64_t n = out.width - 1, begin = at.begin(n), end = at.end(n);
  const bool leads = at.leads();
  out.with(at.sample, [&](auto* outs) {
    a.with(at.sample, [&](auto* as) {
      b.with(at.sample, [&](auto* bs) {
        for (int64_t i = begin; i < end; i += Lanes) store(outs, i, p * load(as, i) + q * load(bs, i));
      });
    });
    if (leads) store(outs, n, last);
  });
}

// Where a sample lies. `r` and `gap` = 1 − l/r are NaN for a zero or non-finite sample.
struct Point {
  double l, r, gap;

  ISOFAST_INLINE Point(double yy, double last) : l(last), r(sqrt(yy + last * last)) {
    r *= r / r;
    gap = l > 0 ? yy / (r * (r + l)) : 1 - l / r;
  }
};

// u = (v, 0) − (x̂ − e_n)(ŷ·v) / gap.
struct Probe {
  static constexpr bool kReduces = true;
  Rows x, v, u;

  template <int Lanes>
  ISOFAST_INLINE Sums reduce(const Slice<Lanes>& at) const {
    return products(x, v, at);
  }

  template <int Lanes>
  ISOFAST_INLINE void finish(const Sums& sums, const Slice<Lanes>& at) const {
    const Point point(sums.yy, x.last(at.sample));
    const bool at_pole = point.gap < kPoleGap;
    const double last = at_pole ? 0 : sums.yw / point.r;
    combine(u, 1, v, at_pole ? 0 : -last / (point.r * point.gap), x, last, at);
  }
};

// What the two traces of a sample are made of: they are g·‖b‖² and g²·‖c − k·x‖².
struct TraceTerms {
  Point point;
  double c_last, k, g, cc;

  ISOFAST_INLINE TraceTerms(const Sums& sums, double x_last, double c_last_, int metric)
      : point(sums.yy, x_last), c_last(c_last_) {
    const double xc = sums.yw + x_last * c_last;
    k = metric == kAmbient ? 0 : xc / (point.r * point.r);
    g = metric == kChart ? point.gap * point.gap : 1;
    g += 0 * (metric == kAmbient ? sums.yy + x_last : point.r);  // NaN for a sample outside the domain
    cc = sums.ww + c_last * c_last - k * xc;
    if (cc < 0) cc = 0;
  }
};

struct Traces {
  static constexpr bool kReduces = true;
  Rows x, b, c;
  int metric;
  double* out;  // (2, batch). Near the pole, g² underflows a float.
  int64_t batch;

  template <int Lanes>
  ISOFAST_INLINE Sums reduce(const Slice<Lanes>& at) const {
    const int64_t begin = at.begin(b.width), end = at.end(b.width);
    Sums sums = products(x, c, at);
    b.with(at.sample, [&](auto* bs) {
      double bb = 0;
      ISOFAST_SIMD_SUM(bb)
      for (int64_t i = begin; i < end; i += Lanes) bb += load(bs, i) * load(bs, i);
      sums.bb = bb;
    });
    return sums;
  }

  template <int Lanes>
  ISOFAST_INLINE void finish(const Sums& sums, const Slice<Lanes>& at) const {
    if (!at.leads()) return;
    const TraceTerms t(sums, x.last(at.sample), c.last(at.sample), metric);
    out[at.sample] = t.g * sums.bb;
    out[batch + at.sample] = t.g * t.g * t.cc;
  }
};

// Reads the sums that `Traces` left. With p = c − k·x, ‖p‖² has the gradients 2p for c and −2k·p for x,
// and the gap has (l·y, −‖y‖²) / r³.
struct TracesBackward {
  static constexpr bool kReduces = false;
  Rows x, b, c;
  int metric;
  const double* grad;  // (2, batch)
  int64_t batch;
  Rows grad_x, grad_b, grad_c;

  template <int Lanes>
  ISOFAST_INLINE void finish(const Sums& sums, const Slice<Lanes>& at) const {
    const TraceTerms t(sums, x.last(at.sample), c.last(at.sample), metric);
    const double first = grad[at.sample], second = grad[batch + at.sample];
    const double along_b = 2 * first * t.g, along_p = 2 * second * t.g * t.g;
    const double p_last = t.c_last - t.k * t.point.l;
    if (grad_b.data) combine(grad_b, along_b, b, 0, b, along_b * b.last(at.sample), at);
    if (grad_c.data) combine(grad_c, along_p, c, -along_p * t.k, x, along_p * p_last, at);
    if (grad_x.data) {
      const double r = t.point.r, for_g = first * sums.bb + 2 * second * t.g * t.cc;
      const double for_gap = metric == kChart ? for_g * 2 * t.point.gap / (r * r * r) : 0;
      const double s = -along_p * t.k;
      combine(grad_x, s, c, for_gap * t.point.l - s * t.k, x, s * p_last - for_gap * sums.yy, at);
    }
  }
};

}  // namespace isofast
