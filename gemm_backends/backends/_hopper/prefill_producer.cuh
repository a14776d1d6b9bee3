// The prefill kernel's producer warpgroup. Each of its instructions delays the consumer warp that shares its
// scheduler, and with it a whole warpgroup, so the work is spread evenly: a thread has up to two rows and two columns.
// Where the scales allow it, there is less work in all if one warp loads the tiles, one the scales, and two sleep.
#pragma once

#include "prefill_pace.cuh"
#include "prefill_scales.cuh"

// What is the same for all of a tile's loads. A narrow tile's stage is over too soon for working it out again.
// What is not loaded holds anything at all, which reaches only accumulators that are never written.
template <typename P>
struct TileLoader {
  static constexpr int kMaps = 2 * P::kIndex;
  const int own_x = blockIdx.x % kAcross * kXBox, own_w = blockIdx.x % kDown * kShare;
  int bytes, x_rows, w_rows;  // the last two of this CTA's share

  __device__ TileLoader(const Arguments& a, const TileScheduler<P>& tile) {
    const int left = min(max(tile.end_row() - tile.row, 0), kRows);
    const int rows = GATHERS ? 0 : !GROUPED ? left : left <= a.few_rows ? a.few_rows : kRows;
    const int columns = kCutsWeight ? min(max(a.n - tile.column, 0), kColumns) : kColumns;
    bytes = uniform((rows + columns) * kStageK);
    x_rows = GATHERS ? 0 : uniform(rows - own_x), w_rows = kCutsWeight ? uniform(columns - own_w) : kShare;
  }

  __device__ void load(const Arguments& a, const TileScheduler<P>& tile, int stage, Shared<P>& shared, int slot) const {
    const int byte = stage * kStageK, stacked = a.stack.first_row(tile.weight());
    const u32 x = shared_address(shared.tiles[slot]), w = x + kXTile;
    const TensorMap &x_map = a.x[x_rows < kXBox], &w_map = a.w[kMaps + (w_rows < kWeightBox)];
    Barrier& full = shared.full[slot];
    full.arrive_expecting(bytes);
    if (CLUSTER > 1 && !tile.abreast) {
      if (w_rows > 0)
        tma_load_multicast(w + own_w * kStageK, w_map, stacked + tile.weight_row(own_w), byte, full, CLUSTER);
    } else if (!ABREAST || w_rows > 0) {
#pragma unroll
      for (int own = 0; own < kColumns; own += kWeightBox)
        tma_load(w + own * kStageK, w_map, stacked + tile.weight_row(own), byte, full, policy(tile.is_alone()));
    }
    if (ABREAST && x_rows > 0) tma_load_multicast(x + own_x * kStageK, x_map, tile.row + own_x, byte, full, CLUSTER);
    if (!ABREAST && !GATHERS && (CLUSTER == 1 || x_rows > 0)) tma_load(x, x_map, tile.row, byte, full);
  }
};

// Each warp copies 32 rows, whose places in x its lanes hold, four at a time and swizzled as TMA would leave them.
inline __device__ void gather_tile(const Arguments& a, int x_row, int own, int stage, u32 tile) {
  const int piece = own % 8, first = own / 32 * 32 + own % 32 / 8, byte = stage * kStageK + 16 * piece;
  const u32 count = min(max(a.k - byte, 0), 16), target = tile + first * kStageK + (piece ^ first % 8) * 16;
  const u8* const source = a.codes.x + (count ? byte : 0);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u32 row = __shfl_sync(~0u, x_row, first + 4 * i);
    cp_async_piece((target ^ i % 2 * 64) + 4 * i * kStageK, source + u64{row} * u32(a.codes.x_stride), count);
  }
}

// A tile's stages, for the first warp of a part that has a scale warp.
template <typename P>
inline __device__ void produce_tiles(const Arguments& a, const TileScheduler<P>& tile, u32 done, Shared<P>& shared,
                                     PipelineState<P>& state) {
  const TileLoader<P> tiles(a, tile);
  if (kWaitsLate) wait_for_previous_kernel(), let_next_kernel_start();
  keep_pace(a, done);
#pragma unroll 1
  for (int stage = tile.first_stage; stage < tile.end_stage; ++stage, state.advance()) {
    shared.empty[state.slot].wait(state.parity ^ 1);
    if (elected()) tiles.load(a, tile, stage, shared, state.slot);
  }
}

// A tile's stages, for every thread of any other part.
template <typename P>
inline __device__ void produce_evenly(const Arguments& a, const TileScheduler<P>& tile, u32 done, int own,
                                      Shared<P>& shared, PipelineState<P>& state) {
  constexpr int kEach = (P::kSpans + kProducers - 1) / kProducers;
  const int warp = uniform(own / 32);
  // Columns that share scales are left to the last warp, as the first has the tiles.
  const int span = P::kSpan == 1 ? own : kProducers - 1 - own;
  const int span_slot = kept(P::kSpan == 1 ? column_slot(own) : span);
  const bool has_stages = P::kAlongK || GATHERS || warp == 0;
  const Scales &x_scales = a.x_scales[P::kIndex], &w_scales = a.w_scales[P::kIndex];
  const int end_stage = uniform(has_stages ? tile.end_stage : 0);
  const TileLoader<P> tiles(a, tile);
  int x_rows[kRowsEach];
  ScaleLoader<P, P::kXSteps, P::kXE8m0, P::kXPacked> x[kRowsEach];
#pragma unroll
  for (int i = 0; i < kRowsEach; ++i) {
    // Not another group's, whose scales could send this tile the slow way.
    x_rows[i] = a.x_row(min(tile.row + own + i * kProducers, tile.end_row() - 1));
    x[i].source = x_scales.of_row(a.x_scale[P::kIndex], x_rows[i]);
    if (GROUPED_K || SPLITS) x[i].skip(x_scales, tile.first_stage);
  }
  ScaleLoader<P, P::kWSteps, P::kWE8m0, P::kWPacked> w[2];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    w[i].source = w_scales.of_row(tile.weight_scales(), tile.weight_row((span + i * kProducers) * P::kSpan), a.n);
    if (GROUPED_K || SPLITS) w[i].skip(w_scales, tile.first_stage);
    if (P::kRefillable)
      w[i].repeat(*a.w_scales[0].of_row(a.stack.scales(a.w_scale[0], tile.weight()),
                                        tile.weight_row(span + i * kProducers), a.n));
  }
  if (kWaitsLate) wait_for_previous_kernel(), let_next_kernel_start();
  if (warp == 0) keep_pace(a, done);
#pragma unroll 1
  for (int stage = tile.first_stage; stage < end_stage; ++stage, state.advance()) {
    auto for_each_row = [&](auto visit) {
#pragma unroll
      for (int i = 0; P::kAlongK && i < kRowsEach; ++i) {
        if ((i + 1) * kProducers <= kRows || own + i * kProducers < kRows) visit(x[i], own + i * kProducers);
      }
    };
    auto for_each_column = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (span + i * kProducers < P::kSpans) visit(w[i], span_slot + i * kProducers);
      }
    };
    for_each_row([&](auto& row, int) { row.load(x_scales, stage, a.k); });
    for_each_column([&](auto& column, int) {
      if (!P::kRefillable || column.top == 255) column.load(w_scales, stage, a.k);
    });
    shared.empty[state.slot].wait(state.parity ^ 1);
    if (warp == 0 && elected()) tiles.load(a, tile, stage, shared, state.slot);
    if (GATHERS) gather_tile(a, x_rows[0], own, stage, shared_address(shared.tiles[state.slot]));
    if (P::kAlongK) {
      auto& target = shared.scales[state.slot];
      for_each_row([&](auto& row, int at) { row.store(x_scales, stage, a.k, target.x, at); });
      for_each_column([&](auto& column, int at) { column.store(w_scales, stage, a.k, target.w, at); });
    }
    if (P::kCopies) shared.full[state.slot].arrive_after_cp_async();
    if (P::kStoresScales) shared.full[state.slot].arrive();
  }
}

template <typename P>
inline __device__ void produce(const Arguments& a, TileScheduler<P> tile, Shared<P>& shared) {
  const int own = kept(threadIdx.x - kConsumers), warp = uniform(own / 32);
  PipelineState<P> state;
  u32 done = 0;  // tiles
  for (bool more = tile.first(shared); more && !tile.is_tail(); more = tile.next(shared), ++done) {
    if constexpr (P::kHasScaleWarp) {
      if (warp == 0) produce_tiles(a, tile, done, shared, state);
      if (warp == 1) produce_scales(a, tile, own % 32, shared, state);
      if (kWaitsLate) wait_for_previous_kernel();
    } else {
      produce_evenly(a, tile, done, own, shared, state);
    }
    if (needs_epilogue_inputs<P>(a)) {
      shared.epilogue_empty.wait(done % 2 ^ 1);
      load_epilogue_inputs(a, tile, own, shared.epilogue);
      shared.epilogue_full.arrive();
    }
    if (a.splits() > 1) cta_barrier(), cluster_sync(), cluster_barrier();  // the consumers', which count every thread
  }
  if (warp == 0) leave_waves(a);
  // The other CTAs must be done with this one's barriers before it goes on.
  for (int i = 0; CLUSTER > 1 && warp == 0 && i < P::kStages; ++i, state.advance()) {
    shared.empty[state.slot].wait(state.parity ^ 1);
  }
}
