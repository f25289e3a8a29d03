// The storage types of the kernels, for C++ and CUDA alike. Arithmetic is in float: `float(x)` widens and
// `T(value)` rounds to nearest even. The conversions select instead of branching, so loops over them vectorise.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>

#ifdef __CUDACC__
#define ISOFAST_INLINE __host__ __device__ __forceinline__
#else
#define ISOFAST_INLINE inline __attribute__((always_inline))
#endif

namespace isofast {

template <class To, class From>
ISOFAST_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// `condition ? a : b` as a mask, which compilers do not turn back into a branch.
ISOFAST_INLINE uint32_t select_bits(bool condition, uint32_t a, uint32_t b) {
  const uint32_t mask = 0u - uint32_t(condition);
  return (a & mask) | (b & ~mask);
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  ISOFAST_INLINE explicit BFloat16(float value) {
    const uint32_t wide = bit_cast<uint32_t>(value);
    const uint32_t rounded = wide + 0x7fffu + ((wide >> 16) & 1u);
    bits = uint16_t(select_bits(value != value, 0x7fc00000u, rounded) >> 16);
  }
  ISOFAST_INLINE operator float() const { return bit_cast<float>(uint32_t(bits) << 16); }
};

struct Half {
  uint16_t bits;

  Half() = default;
  ISOFAST_INLINE explicit Half(float value) {
    const uint32_t wide = bit_cast<uint32_t>(value);
    const int32_t size = int32_t(wide & 0x7fffffffu);
    // Floats near 0.5 are 2^-24 apart, like subnormal halves, so this addition does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3f000000u;
    const uint32_t normal = (uint32_t(size) - kRebias + 0xfffu + ((wide >> 13) & 1u)) >> 13;
    uint32_t narrow = select_bits(size < 0x38800000, subnormal, normal);  // below 2^-14
    narrow = select_bits(size >= 0x47800000, 0x7c00u, narrow);            // from 2^16: infinity
    narrow = select_bits(size > 0x7f800000, 0x7e00u, narrow);             // NaN
    bits = uint16_t(narrow | ((wide >> 16) & 0x8000u));
  }
  ISOFAST_INLINE operator float() const {
    const int32_t size = bits & 0x7fff;
    const uint32_t subnormal = bit_cast<uint32_t>(float(size) * 0x1p-24f);
    const uint32_t normal = (uint32_t(size) << 13) + select_bits(size >= 0x7c00, 2 * kRebias, kRebias);
    return bit_cast<float>(select_bits(size < 0x400, subnormal, normal) | (uint32_t(bits & 0x8000) << 16));
  }

 private:
  static constexpr uint32_t kRebias = (127u - 15u) << 23;
};

// The index of a dtype in `isofast.ops._backend.KERNEL_DTYPES`.
enum Dtype : int { kFloat32, kFloat16, kBFloat16 };

// Calls `body` with a value of the type: `dispatch(dtype, [&](auto zero) { using T = decltype(zero); ... })`.
template <class Body>
void dispatch(int dtype, Body&& body) {
  switch (dtype) {
    case kFloat32: body(float{}); return;
    case kFloat16: body(Half{}); return;
    case kBFloat16: body(BFloat16{}); return;
  }
  throw std::invalid_argument("the kernels take float32, float16 and bfloat16");
}

}  // namespace isofast
