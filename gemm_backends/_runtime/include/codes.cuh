// Loading and converting FP8 codes a word at a time, in the encoding that E5M2 picks.
#pragma once

#include "numbers.cuh"

template <int kCount>
struct Words {
  alignas(16) u32 at[4 * kCount] = {};

  __device__ void load(const void* source) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint4 four = static_cast<const uint4*>(source)[i];
      at[4 * i] = four.x, at[4 * i + 1] = four.y, at[4 * i + 2] = four.z, at[4 * i + 3] = four.w;
    }
  }
  // If they hold values of this wide type.
  __device__ float value(int type, int index) const {
    if (type == kFloat32) return __uint_as_float(at[index % (4 * kCount)]);
    return index % 2 ? unpack(type, at[index / 2]).y : unpack(type, at[index / 2]).x;
  }
};

// Returns a value as it is to be quantised, and raises `amax` to it. Infinity becomes NaN, which the maximum skips.
inline __device__ float observed(float value, float& amax) {
  value = fmaf(value, 0, value);
  amax = fmaxf(amax, fabsf(value));
  return value;
}

// The scale of e4m3 codes whose values reach `amax`: in float32, or as an E8M0 byte (448 is 1.75 times 2^8).
inline __device__ float float32_scale(float amax) { return fmaxf(amax / 448, 0x1p-126f); }
inline __device__ u32 e8m0_scale(float amax) { return max(int(__float_as_uint(amax) + 0x1FFFFF >> 23) - 8, 0); }

#if E5M2
#define FP8_PAIR "e5m2x2"
#else
#define FP8_PAIR "e4m3x2"
#endif

// A word's four codes as two pairs of float16, and back. Spelled a word at a time, these need no shifts.
inline __device__ uint2 widen(u32 codes) {
  uint2 pairs;
  asm("{ .reg .b16 x, y; mov.b32 {x, y}, %2; cvt.rn.f16x2." FP8_PAIR " %0, x; cvt.rn.f16x2." FP8_PAIR " %1, y; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
  return pairs;
}
inline __device__ u32 narrow(uint2 pairs) {
  u32 codes;
  asm("{ .reg .b16 x, y; cvt.rn.satfinite." FP8_PAIR ".f16x2 x, %1; cvt.rn.satfinite." FP8_PAIR
      ".f16x2 y, %2;"
      "  mov.b32 %0, {x, y}; }"
      : "=r"(codes)
      : "r"(pairs.x), "r"(pairs.y));
  return codes;
}
inline __device__ u32 narrow(const Floats<4>& values, float factor) {
  u32 codes;
  asm("{ .reg .b16 x, y; cvt.rn.satfinite." FP8_PAIR ".f32 x, %2, %1; cvt.rn.satfinite." FP8_PAIR
      ".f32 y, %4, %3;"
      "  mov.b32 %0, {x, y}; }"
      : "=r"(codes)
      : "f"(values.at[0] * factor), "f"(values.at[1] * factor), "f"(values.at[2] * factor), "f"(values.at[3] * factor));
  return codes;
}
inline __device__ Floats<4> as_floats(uint2 pairs) {
  const float2 x = unpack(kFloat16, pairs.x), y = unpack(kFloat16, pairs.y);
  return {x.x, x.y, y.x, y.y};
}
