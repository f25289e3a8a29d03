// Vector loops in a portable build: run-time choice of instructions, rows of any dtype as floats, and exp.
#pragma once

#include <algorithm>
#include <cstdint>

#include "scalar.h"

namespace isofast {

constexpr int kLanes = 16;                    // floats in the widest vector, and in a cache line
constexpr int64_t kSerialElements = 1 << 15;  // up to here, waking threads costs more than it saves

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

#ifdef __x86_64__
template <class Body>
__attribute__((flatten, target("avx512f,avx512bw,avx512dq,avx512vl,fma"))) void with_avx512(Body& body) {
  body();
}

template <class Body>
__attribute__((flatten, target("avx2,fma"))) void with_avx2(Body& body) {
  body();
}
#endif

// Runs `body`, compiled for the widest vectors of this processor. Unlike `target_clones`, this needs no
// support from the loader and works on templates in clang.
template <class Body>
void vectorised(Body body) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) return with_avx512(body);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return with_avx2(body);
#endif
  body();
}

template <class Body>
void parallel_for(int64_t count, int threads, Body body) {
  if (threads == 1 || count == 1) {
    for (int64_t i = 0; i < count; ++i) body(i);
    return;
  }
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t i = 0; i < count; ++i) body(i);
}

// Copies `count` elements of a tensor, from `start` on, to `floats`.
__attribute__((noinline)) inline void widen(int dtype, uintptr_t data, int64_t start, int64_t count,
                                            float* floats) {
  dispatch(dtype, [&](auto zero) {
    const auto* from = reinterpret_cast<const decltype(zero)*>(data) + start;
    vectorised([=] {
      const auto* in = from;
      float* out = floats;
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) out[i] = float(in[i]);
    });
  });
}

__attribute__((noinline)) inline void narrow(int dtype, uintptr_t data, int64_t start, int64_t count,
                                             const float* floats) {
  dispatch(dtype, [&](auto zero) {
    using T = decltype(zero);
    vectorised([=] {
      const float* in = floats;
      T* out = reinterpret_cast<T*>(data) + start;
      for (int64_t i = 0, end = count; i < end; ++i) out[i] = T(in[i]);
    });
  });
}

// exp(x) to a few ulps, free of branches and library calls. x is clamped to [-50, 50], NaN included, which
// keeps products of the result clear of infinities and of slow subnormal numbers.
ISOFAST_INLINE float clamped_exp(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  const int32_t size = std::min(int32_t(bits & 0x7fffffffu), bit_cast<int32_t>(50.0f));
  const float t = bit_cast<float>(uint32_t(size) | (bits & 0x80000000u));
  // exp(t) = 2^k exp(f) with |f| <= ln(2) / 2. Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  const float shifted = t * 1.44269504f + 0x1.8p23f;
  const float k = shifted - 0x1.8p23f;
  const float f = (t - k * 0.693359375f) + k * 2.12194440e-4f;
  const float series =
      1 + f * (1 + f * (1 / 2.f + f * (1 / 6.f + f * (1 / 24.f + f * (1 / 120.f + f * (1 / 720.f))))));
  return bit_cast<float>(bit_cast<uint32_t>(series) + (bit_cast<uint32_t>(shifted) << 23));
}

}  // namespace isofast
