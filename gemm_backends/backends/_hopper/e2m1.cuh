// Converts a word of eight E2M1 codes, exactly, with no instruction for it.
#pragma once

#include "codes.cuh"

// Bits of `first` where `mask` has ones, and of `second` elsewhere. Left to itself the compiler takes more steps.
inline __device__ u32 select_bits(u32 mask, u32 first, u32 second) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(bits) : "r"(mask), "r"(first), "r"(second));
  return bits;
}

// Pair i has codes i and i + 4. A code's exponent and mantissa go to the foot of the wide type's exponent and the head
// of its mantissa, which makes it 2^126 too small in BF16 and 2^14 in float16. One selection serves two pairs.
template <int kType>
inline __device__ void widen_e2m1(u32 codes, u32 (&pairs)[4]) {
  if (kType == kBfloat16) {
    const u32 low = select_bits(0x88008800, codes << 8, codes << 2), high = select_bits(0x88008800, codes, codes >> 6);
    pairs[0] = low << 4, pairs[1] = low, pairs[2] = high << 4, pairs[3] = high;
  } else {
    const u32 even = select_bits(0x80808080, codes << 4, codes << 1), odd = select_bits(0x80808080, codes, codes >> 3);
    pairs[0] = even << 8, pairs[1] = odd << 8, pairs[2] = even, pairs[3] = odd;
  }
#pragma unroll
  for (u32& pair : pairs) pair &= kType == kBfloat16 ? 0x81C081C0 : 0x8E008E00;
}

// As __byte_perm, which spends an instruction on clearing each selector's top bit.
inline __device__ u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

// Of eight 16-bit values, the two that meet pair `2 * high + low` of `widen_e2m1`.
inline __device__ u32 arranged_word(const u32 (&eight)[4], int high, int low) {
  return permute_bytes(eight[high], eight[2 + high], low ? 0x7632 : 0x5410);
}

// The eight as e4m3 bytes, times 2^(binade - 8). They are exact up to binade 14. Zero stays zero in any, so a block of
// zeros may have any scale.
inline __device__ uint2 e2m1_magnitudes(u32 binade) {
  const float scale = power_of_two(kE8m0One - 8 + binade);
  return {narrow({0, 0.5f, 1, 1.5f}, scale), narrow({2, 3, 4, 6}, scale)};
}

// To e4m3, in order.
inline __device__ uint2 e2m1_as_e4m3(u32 codes, uint2 magnitudes) {
  const u32 sizes = codes & 0x77777777, even = codes << 4;
  return {permute_bytes(magnitudes.x, magnitudes.y, sizes) | (__byte_perm(even, codes, 0x5140) & 0x80808080),
          permute_bytes(magnitudes.x, magnitudes.y, sizes >> 16) | (__byte_perm(even, codes, 0x7362) & 0x80808080)};
}
