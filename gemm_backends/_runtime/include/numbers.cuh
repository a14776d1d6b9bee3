// Conversions between the number formats.
#pragma once

#include "types.cuh"

enum Wide { kBfloat16, kFloat16, kFloat32 };

inline __device__ float from_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

inline __device__ float not_a_number() { return __uint_as_float(0x7FC00000); }

constexpr u32 kE8m0One = 127;

inline __device__ float power_of_two(u32 byte) { return __uint_as_float(byte << 23); }

// Bytes 0 (a subnormal) and 255 (NaN) need a mantissa bit.
inline __device__ float from_e8m0(u32 byte) { return __uint_as_float(byte << 23 | (byte - 1 >= 254) << 22); }

// Whether the first `count` bytes are all from 32 to 223, so that their top three bits differ. Any FP8 value times such
// a scale is exact in BF16.
inline __device__ bool are_moderate(u32 bytes, int count) {
  const u32 tops = 0x80808080 >> 8 * (4 - count);
  return (((bytes ^ bytes << 1) | (bytes ^ bytes << 2)) & tops) == tops;
}

inline __device__ float from_moderate_e8m0(u32 bytes, int which) {
  return __uint_as_float((which < 3 ? bytes << (23 - 8 * which) : bytes >> 1) & 0x7F800000);
}

inline __device__ u32 load_bits(const void* base, int type, i64 index) {
  return type == kFloat32 ? static_cast<const u32*>(base)[index] : static_cast<const u16*>(base)[index];
}

inline __device__ float from_bits(int type, u32 bits) {
  return type == kFloat16 ? from_float16(bits) : __uint_as_float(type == kFloat32 ? bits : bits << 16);
}

inline __device__ float load_wide(const void* base, int type, i64 index) {
  if (type == kFloat32) return static_cast<const float*>(base)[index];
  return from_bits(type, static_cast<const u16*>(base)[index]);
}

// Two values rounded to a 16-bit type, the first in the low half.
inline __device__ u32 pack(int type, float first, float second) {
  u32 pair;
  if (type == kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

inline __device__ void store_wide(void* base, int type, i64 index, float value) {
  if (type == kFloat32) {
    static_cast<float*>(base)[index] = value;
  } else {
    static_cast<u16*>(base)[index] = pack(type, value, 0);
  }
}

inline __device__ float2 unpack(int type, u32 pair) {
  if (type != kFloat16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  float2 v;
  asm("{ .reg .b16 x, y; mov.b32 {x, y}, %2; cvt.f32.f16 %0, x; cvt.f32.f16 %1, y; }"
      : "=f"(v.x), "=f"(v.y)
      : "r"(pair));
  return v;
}

// Two FP8 codes as a 16-bit type, exactly.
template <bool kE5m2, int kType>
inline __device__ u32 widen_pair(u16 codes) {
  u32 halves;
  if (kE5m2) {
    halves = __byte_perm(codes, 0, 0x1404);
  } else {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  }
  if (kType == kFloat16) return halves;
  return __byte_perm(__float_as_uint(from_float16(halves)), __float_as_uint(from_float16(halves >> 16)), 0x7632);
}

// Two BF16 values times a power of two.
inline __device__ u32 fold(u32 pair, float scale) {
  asm("{ .reg .b16 low, high; .reg .b32 both; mov.b32 {low, high}, %1; mov.b32 both, {high, high};"
      "  mul.rn.bf16x2 %0, %0, both; }"
      : "+r"(pair)
      : "r"(__float_as_uint(scale)));
  return pair;
}

// Two float16 values times two others.
inline __device__ u32 multiply_halves(u32 pair, u32 factors) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  return pair;
}

inline __device__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

inline __device__ bool is_normal(float value) { return fabsf(value) >= 0x1p-126f && fabsf(value) <= 0x1.fffffep127f; }

// A huge scale and a tiny one must cancel before they meet an accumulator; two huge or two tiny ones meet it in turn.
inline __device__ float apply_scales(float acc, float first, float second) {
  const float both = first * second;
  return is_normal(both) ? acc * both : acc * first * second;
}

// In a fixed order, so that a value near a limit always falls on the same side.
inline __device__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}
