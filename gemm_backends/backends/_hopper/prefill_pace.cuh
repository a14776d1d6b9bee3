// Keeps the CTAs of a long product in step.
//
// Those that share rows of an operand find them in the L2 cache only while they are within some fifty stages of each
// other. Over many long tiles they drift further apart than that, and the reads from memory then cost power, and so
// clock speed. So a CTA begins to load a tile only once the others have loaded their last. No result depends on this.
#pragma once

#include "hopper.cuh"
#include "prefill_arguments.cuh"

constexpr int kPacedStages = 64, kPacedCtas = 160;  // the fewest of a tile, and the most of a launch

// The tile that each CTA has come to, counted from 1, or 0 if it is not running. A variant's launches all share this.
// With several streams a CTA may wait for a stranger, but only ever for one that is running and has a lower count.
__device__ volatile u32 waves[kPacedCtas];

inline __device__ bool is_paced(const Arguments& a) {
  return !GROUPED && !GROUPED_K && a.stages() >= kPacedStages && a.splits() == 1 && gridDim.x <= kPacedCtas;
}

// For the warp that has loaded `done` tiles, and has another. It gives up after about as long as a tile takes.
inline __device__ void keep_pace(const Arguments& a, u32 done) {
  if (!is_paced(a)) return;
  if (elected()) waves[blockIdx.x] = done + 1;
#pragma unroll 1
  for (int tries = done ? a.stages() : 0; tries > 0; --tries) {
    bool leads = false;
#pragma unroll
    for (int first = 0; first < kPacedCtas; first += 32) leads |= waves[first + threadIdx.x % 32] == done;
    if (!__any_sync(~0u, leads)) return;
  }
}

inline __device__ void leave_waves(const Arguments& a) {
  if (is_paced(a) && elected()) waves[blockIdx.x] = 0;
}
