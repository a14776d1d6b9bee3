// The parts of the CUDA driver's interface that launch.cpp uses. tests/_runtime/test_contracts.py checks them against
// cuda.h.
#pragma once

#include <cstdint>

namespace gb::driver {

inline constexpr int kMaxDynamicSharedBytes = 8, kPreferredSharedPercent = 9;
inline constexpr int kClusterDimension = 4, kProgrammaticStreamSerialization = 6;
inline constexpr int kUint8 = 0, kNoInterleave = 0, kSwizzle128 = 3, kPromoteTo256 = 3, kFillWithZeros = 0;

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

}  // namespace gb::driver
