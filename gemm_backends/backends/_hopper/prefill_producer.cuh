// The prefill kernel's producer warpgroup. Each of its instructions delays the consumer warp that shares its
// scheduler, and with it a whole warpgroup, so the work is spread evenly: a thread has one row and two columns.
#pragma once

#include "prefill_shared.cuh"

template <typename P>
inline __device__ void load_tiles(const Arguments& a, const TileScheduler<P>& tile, int stage, Shared<P>& shared,
                                  int slot) {
  const int first = blockIdx.x % CLUSTER * kShare, byte = stage * kStageK;
  const u32 x = shared_address(shared.tiles[slot]), w = x + kXTile;
  Barrier& full = shared.full[slot];
  const int stacked = a.stack.first_row(tile.weight());
  // The tile's other rows then hold anything at all, which reaches only accumulators that are never written.
  const bool few = GROUPED && tile.row + FEW_ROWS >= tile.end_row();
  full.arrive_expecting(kTiles - kXTile + (GATHERS ? 0 : few ? FEW_ROWS * kStageK : kXTile));
  if (!GATHERS) tma_load(x, a.x_map(few), tile.row, byte, full);
  if (CLUSTER > 1 && !tile.abreast) {
    tma_load_multicast(w + first * kStageK, a.w[P::kIndex], stacked + tile.weight_row(first), byte, full, CLUSTER);
  } else {
#pragma unroll
    for (int row = 0; row < kColumns; row += kWeightBox)
      tma_load(w + row * kStageK, a.w[P::kIndex], stacked + tile.weight_row(row), byte, full, policy(tile.is_alone()));
  }
}

// Each warp copies 32 rows, whose places in x its lanes hold, four at a time and swizzled as TMA would leave them.
inline __device__ void gather_tile(const Arguments& a, int x_row, int own, int stage, u32 tile) {
  const int piece = own % 8, first = own / 32 * 32 + own % 32 / 8, byte = stage * kStageK + 16 * piece;
  const u32 count = min(max(a.k - byte, 0), 16), target = tile + first * kStageK + (piece ^ first % 8) * 16;
  const u8* const source = a.gathered.data + (count ? byte : 0);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u32 row = __shfl_sync(~0u, x_row, first + 4 * i);
    cp_async_piece((target ^ i % 2 * 64) + 4 * i * kStageK, source + u64{row} * u32(a.gathered.stride), count);
  }
}

// One row's scales, of which each serves kStepsEach steps. float32 ones are copied with no wait and no register.
// kPacked: a stage's four E8M0 scales are one aligned word.
template <typename P, int kStepsEach, bool kE8m0, bool kPacked>
struct ScaleLoader {
  const u8* source;
  u32 bytes[kPacked ? 1 : P::kSteps];
  u32 top;

  // A refillable weight's codes are under their row's one scale, unless that is NaN: then under those at `source`.
  __device__ void repeat(u32 row_scale) {
    top = row_scale;
#pragma unroll
    for (u32& each : bytes) each = kPacked ? 0x01010101 * top : top;
  }

  __device__ void skip(const Scales& scales, int stages) {
    if (!kPacked) source += stages * P::kSteps / kStepsEach * scales.k_stride * (kE8m0 ? 1 : 4);
  }

  // Steps past the end of K read the last one's scale.
  __device__ const u8* take(const Scales& scales, int stage, int step, int k) {
    const u8* now = source;
    const u32 next = stage * P::kSteps + step + 1;
    if (next % kStepsEach == 0 && (P::kSteps == 1 || next * P::kStepK < k)) source += scales.k_stride * (kE8m0 ? 1 : 4);
    return now;
  }

  __device__ void load(const Scales& scales, int stage, int k) {
    if (kPacked) bytes[0] = reinterpret_cast<const u32*>(source)[stage];
#pragma unroll
    for (int step = 0; kE8m0 && !kPacked && step < P::kSteps; ++step) bytes[step] = *take(scales, stage, step, k);
  }

  template <int kRoom>
  __device__ void store(const Scales& scales, int stage, int k, float (&target)[P::kSteps][kRoom], int slot) {
#pragma unroll
    for (int step = 0; step < P::kSteps; ++step) {
      if (kE8m0) {
        target[step][slot] = from_e8m0(kPacked ? bytes[0] >> 8 * step & 0xFF : bytes[step]);
      } else {
        cp_async_word(&target[step][slot], take(scales, stage, step, k));
      }
    }
  }
};

template <typename P>
inline __device__ void load_epilogue_inputs(const Arguments& a, const TileScheduler<P>& tile, int own, int x_row,
                                            EpilogueInputs& target) {
  bool moderate = true;
  auto scale = [&](const void* base, const Scales& scales, int row) {
    const float value = scales.value(scales.load(scales.of_row(base, row), 0));
    moderate &= fabsf(value) >= 0x1p-63f && fabsf(value) <= 0x1p63f;
    return value;
  };
  const float x = P::kAlongK ? 1 : scale(a.x_scale[P::kIndex], a.x_scales[P::kIndex], x_row);
  float w[2], bias[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int column = min(tile.weight_row(own + i * kProducers), a.n - 1);
    w[i] = P::kSpan ? 1 : scale(tile.weight_scales(), a.w_scales[P::kIndex], column);
    bias[i] =
        a.has_bias() ? load_wide(a.bias, a.bias_type, tile.weight() * a.bias_group_stride + column * a.bias_stride) : 0;
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int slot = column_slot(own) + i * kProducers;
    target.w[slot] = w[i], target.bias[slot] = bias[i];
  }
  target.x[own] = x;
  moderate = __all_sync(~0u, moderate);
  if (own % 32 == 0) target.moderate[own / 32] = moderate;
}

template <typename P>
inline __device__ void produce(const Arguments& a, TileScheduler<P> tile, Shared<P>& shared) {
  constexpr int kEach = (P::kSpans + kProducers - 1) / kProducers;
  const int own = kept(threadIdx.x - kConsumers), warp = uniform(own / 32);
  // Columns that share scales are left to the last warp, as the first has the tiles.
  const int span = P::kSpan == 1 ? own : kProducers - 1 - own;
  const int span_slot = kept(P::kSpan == 1 ? column_slot(own) : span);
  const bool has_stages = P::kAlongK || GATHERS || warp == 0;
  const Scales &x_scales = a.x_scales[P::kIndex], &w_scales = a.w_scales[P::kIndex];
  PipelineState<P> state;
  for (u32 parity = 0; tile.next() && !(GROUPED && tile.is_tail()); parity ^= 1) {
    const int x_row = a.x_row(tile.row + own), end_stage = uniform(has_stages ? tile.end_stage : 0);
    ScaleLoader<P, P::kXSteps, P::kXE8m0, P::kXPacked> x{x_scales.of_row(a.x_scale[P::kIndex], x_row)};
    if (GROUPED_K) x.skip(x_scales, tile.first_stage);
    ScaleLoader<P, P::kWSteps, P::kWE8m0, P::kWPacked> w[2];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      w[i].source = w_scales.of_row(tile.weight_scales(), tile.weight_row((span + i * kProducers) * P::kSpan), a.n);
      if (GROUPED_K) w[i].skip(w_scales, tile.first_stage);
      if (P::kRefillable)
        w[i].repeat(*a.w_scales[0].of_row(a.stack.scales(a.w_scale[0], tile.weight()),
                                          tile.weight_row(span + i * kProducers), a.n));
    }
#pragma unroll 1
    for (int stage = tile.first_stage; stage < end_stage; ++stage, state.advance()) {
      auto for_each = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          if (span + i * kProducers < P::kSpans) visit(w[i], span_slot + i * kProducers);
        }
      };
      if (P::kAlongK) x.load(x_scales, stage, a.k);
      for_each([&](auto& column, int) {
        if (!P::kRefillable || column.top == 255) column.load(w_scales, stage, a.k);
      });
      shared.empty[state.slot].wait(state.parity ^ 1);
      if (warp == 0 && elected()) load_tiles(a, tile, stage, shared, state.slot);
      if (GATHERS) gather_tile(a, x_row, own, stage, shared_address(shared.tiles[state.slot]));
      if (P::kAlongK) {
        auto& target = shared.scales[state.slot];
        x.store(x_scales, stage, a.k, target.x, own);
        for_each([&](auto& column, int at) { column.store(w_scales, stage, a.k, target.w, at); });
      }
      if (P::kCopies) shared.full[state.slot].arrive_after_cp_async();
      if (P::kStoresScales) shared.full[state.slot].arrive();
    }
    if (needs_epilogue_inputs<P>(a)) {
      shared.epilogue_empty.wait(parity ^ 1);
      load_epilogue_inputs(a, tile, own, x_row, shared.epilogue);
      shared.epilogue_full.arrive();
    }
  }
  // The other CTAs must be done with this one's barriers before it goes on.
  for (int i = 0; CLUSTER > 1 && warp == 0 && i < P::kStages; ++i, state.advance()) {
    shared.empty[state.slot].wait(state.parity ^ 1);
  }
}
