// What the row-wise kernels share: six tensors of any dtype, seen a stretch at a time as floats.
#pragma once

#include <array>
#include <vector>

#include "simd.h"

namespace isofast {

enum Stream { kX, kXDot, kGrad, kGradDot, kOut, kOutDot, kStreams };
using Streams = std::array<uintptr_t, kStreams>;  // an address of 0 is an absent tensor

// One thread's view of the streams. Float32 is used in place. The rest goes through `slots` buffers of `size`
// floats, in which an absent input is zero and an absent result is dropped.
class Stretches {
 public:
  Stretches(int dtype, const Streams& streams, int64_t size, int slots)
      : dtype(dtype), streams(streams), size(size), buffers(size * (slots + 1)) {}

  const float* read(Stream stream, int slot, int64_t start, int64_t count) {
    if (!streams[stream]) return buffers.data();
    if (dtype != kFloat32) widen(dtype, streams[stream], start, count, at(stream, slot, start));
    return at(stream, slot, start);
  }

  // Where to write. `flush` must follow.
  float* at(Stream stream, int slot, int64_t start) {
    const bool in_place = streams[stream] && dtype == kFloat32;
    return in_place ? reinterpret_cast<float*>(streams[stream]) + start : &buffers[(slot + 1) * size];
  }

  void flush(Stream stream, int slot, int64_t start, int64_t count) {
    if (streams[stream] && dtype != kFloat32) narrow(dtype, streams[stream], start, count, at(stream, slot, 0));
  }

 private:
  const int dtype;
  const Streams& streams;
  const int64_t size;
  std::vector<float> buffers;  // the first stays zero
};

// Calls `body` with each flag as a compile-time constant.
template <class Body>
void with_flags(Body body) {
  body();
}

template <class Body, class... Rest>
void with_flags(Body body, bool flag, Rest... rest) {
  const auto fixed = [&](auto value) { with_flags([&](auto... others) { body(value, others...); }, rest...); };
  flag ? fixed(std::true_type()) : fixed(std::false_type());
}

}  // namespace isofast
