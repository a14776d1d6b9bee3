// The prefill kernel's mainloop, in its consumer warpgroups.
//
// FP8 wgmma accumulates narrowly, and scales may change, so each piece is multiplied a step of K at a time, and that
// partial result is scaled and promoted to the float32 accumulators. While one warpgroup does that, another has the
// tensor cores. That hides one instruction for each accumulator. A second, as for a scale in each column, costs about
// two cycles however it is arranged.
#pragma once

#include "prefill_shared.cuh"
#include "wgmma.cuh"

using Accumulators = float[kPieces][kAcc];

// In each piece, a thread accumulates rows `row` and `row + 8`, and two columns in every eight, from `2 * pair` on.
struct ThreadCoords {
  const int warp = uniform(threadIdx.x / 32), own_column = warp / 4 * WIDTH;
  const int row = kept(threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4), pair = kept(threadIdx.x % 4);

  __device__ int first_row(int piece) const { return (STACKED ? warp / 4 : piece) * 64; }
  __device__ int across(int piece) const { return STACKED ? piece : warp / 4; }
  __device__ int first_column(int piece) const { return STACKED ? piece * WIDTH : own_column; }

  // The values of this thread's four columns among 16, from a list in the order of `column_slot`.
  __device__ Floats<4> columns(const float* list, int piece, int sixteen) const {
    return reinterpret_cast<const Floats<4>*>(list + first_column(piece))[4 * sixteen + pair];
  }
};

// Which of those four, and which of the two rows, an accumulator is for.
inline __device__ constexpr int column_of(int index) { return index % 8 / 4 * 2 + index % 2; }
inline __device__ constexpr int row_of(int index) { return index % 4 / 2; }

// Every thread arrives, since compute-sanitizer does not follow an arrival on behalf of a warp.
inline __device__ void release(Barrier& empty) {
  empty.arrive();
  if (CLUSTER > 1 && elected()) empty.arrive_at(blockIdx.x % CLUSTER ^ 1);
}

// For the first `kCount` pieces. `most_x` rises to the largest scale of the activations that they meet.
template <int kCount, typename P>
inline __device__ void add_stage(Shared<P>& shared, int slot, u32 first_tile, const ThreadCoords& thread,
                                 Accumulators& acc, float& most_x) {
  constexpr int kWgmmas = P::kStepK / 32, kHigh = STACKED ? 1 : kCount, kWide = STACKED ? kCount : 1;
  constexpr int kShared = P::kSpan > 1 ? WIDTH / P::kSpan : 1;  // scales of the weight, if columns share them
  // Sixteens of columns whose own scales are loaded while the wgmma runs: what the registers allow.
  constexpr int kSpare = P::kRegisters - (kPieces + 1) * kAcc, kNeeded = P::kSteps == 1 ? 40 : 60;
  constexpr int kEarly = kSpare >= kNeeded + WIDTH / 4 ? WIDTH / 16
                         : kSpare < 40 + GROUPED       ? 0
                         : P::kSteps == 1              ? 4
                                                       : 2;
  // Loading the scales during the first wgmma gains 1%, if a second piece is there to cover the wait for them.
  constexpr bool kLoadsLate = kPieces > 1 && P::kSpan != 1;
  const auto& scales = shared.scales[slot];
  const u32 tiles = first_tile + slot * (kTiles / 16), x_tile = tiles + thread.first_row(0) * 128 / 16;
  const u32 w_tile = tiles + (kXTile + thread.first_column(0) * 128) / 16;
#pragma unroll
  for (int step = 0; step < P::kSteps; ++step) {
    float x[2 * kHigh], w[kWide][kShared];
    Floats<4> own[WIDTH / 16];
    auto load_scales = [&] {
#pragma unroll
      for (int i = 0; i < 2 * kHigh; ++i)
        x[i] = P::kAlongK ? scales.x[step][thread.row + thread.first_row(i / 2) + i % 2 * 8] : 1;
#pragma unroll
      for (int i = 0; i < kWide * kShared; ++i)
        w[i / kShared][i % kShared] = P::kSpan > 1 ? scales.w[step][thread.across(0) * kShared + i] : 1;
    };
    if (!kLoadsLate) load_scales();
#pragma unroll
    for (int piece = 0; piece < kCount; ++piece) {
      const bool last = step == P::kSteps - 1 && piece == kCount - 1;
      const int down = piece % kHigh, across = piece % kWide;
      float partial[kAcc];
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kWgmmas; ++i) {
        const int along = (step * kWgmmas + i) * 32 / 16;
        wgmma(partial, x_tile + down * 64 * 128 / 16 + along, w_tile + across * WIDTH * 128 / 16 + along, i);
      }
      wgmma_commit();
      if (kLoadsLate && piece == 0) load_scales();
#pragma unroll
      for (int i = 0; P::kSpan == 1 && piece < kWide && i < kEarly; ++i)
        own[i] = thread.columns(scales.w[step], piece, i);
      if (P::kMayOverflow && piece < kHigh) most_x = fmaxf(most_x, fmaxf(fabsf(x[2 * down]), fabsf(x[2 * down + 1])));
      wgmma_wait(0);
      pin(partial);
      if (last && P::kSpan != 1) release(shared.empty[slot]);
#pragma unroll
      for (int i = 0; i < kAcc; ++i) {
        if (P::kSpan == 1 && i % 8 == 0 && i / 8 >= kEarly) own[i / 8] = thread.columns(scales.w[step], piece, i / 8);
        const float w_scale = P::kSpan == 1 ? own[i / 8].at[column_of(i)] : w[across][i / (kAcc / kShared)];
        acc[piece][i] += partial[i] * (x[2 * down + row_of(i)] * w_scale);
        pin(acc[piece][i]);
      }
      if (last && P::kSpan == 1) release(shared.empty[slot]);
    }
  }
}

// Multiplies a tile's stages. Returns the largest scale of this thread's activations, if the part `kMayOverflow`.
template <typename P>
inline __device__ float mainloop(const TileScheduler<P>& tile, Shared<P>& shared, const ThreadCoords& thread,
                                 PipelineState<P>& state, Accumulators& acc) {
  const u32 first_tile = tile_descriptor(shared.tiles, 0);
  int left = tile.is_tail() ? 0 : tile.end_stage - tile.first_stage;
  float most_x = 0;
  auto wait = [&] {
    shared.full[state.slot].wait(state.parity);
    if (GATHERS) async_proxy_fence();
  };
  // The last M-tile, or a group's, often has no rows for a warpgroup, or for the last of its pieces.
  constexpr int kFewer = STACKED ? 0 : kPieces - 1;
  if (P::kSteps == 1 && !GROUPED_K && tile.row + thread.first_row(kPieces - 1) >= tile.end_row()) {
#pragma unroll 1
    for (; left > 0; --left, state.advance()) {
      wait();
      if constexpr (kFewer == 0) release(shared.empty[state.slot]);
      if constexpr (kFewer > 0) add_stage<kFewer>(shared, state.slot, first_tile, thread, acc, most_x);
    }
  }
#pragma unroll(P::kSpan == 1 ? 1 : 4)
  for (; left > 0; --left, state.advance()) {
    wait();
    add_stage<kPieces>(shared, state.slot, first_tile, thread, acc, most_x);
  }
  return most_x;
}
