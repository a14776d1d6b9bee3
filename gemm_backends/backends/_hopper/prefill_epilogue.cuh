// The prefill kernel's epilogue, and its consumers' loop over the tiles.
#pragma once

#include "prefill_huge_scales.cuh"
#include "prefill_output.cuh"

// Applies the scales that do not change along K, unless the accumulators `have_scales`, the gain and the bias.
template <typename P>
inline __device__ void apply_epilogue(const Arguments& a, const EpilogueInputs& with, const ThreadCoords& thread,
                                      bool have_scales, Accumulators& acc) {
  auto for_each = [&](const float* list, auto change) {
#pragma unroll
    for (int i = 0; i < kPieces * kAcc; ++i) {
      const int piece = i % kPieces, index = i / kPieces;
      const float x = with.x[thread.row + thread.first_row(piece) + 8 * row_of(index)];
      acc[piece][index] = change(acc[piece][index], x, thread.columns(list, piece, index / 8).at[column_of(index)]);
    }
  };
  if (P::kAlongK) {
    if (!P::kSpan && !have_scales) for_each(with.w, [](float value, float, float w) { return value * w; });
  } else if (with.moderate[0] & with.moderate[1] & with.moderate[2] & with.moderate[3]) {
    for_each(with.w, [](float value, float x, float w) { return value * (x * w); });
  } else {
    for_each(with.w, apply_scales);
  }
  if (a.has_bias() || a.gain != 1)
    for_each(with.bias, [&](float value, float, float bias) { return value * a.gain + bias; });
}

// Split-K. The cluster's CTAs share out the warps, and each adds the others' accumulators to those of its own warps, in
// a fixed order, so that the bits never vary. Returns whether this warp is one of those.
template <typename P>
inline __device__ bool add_splits(const Arguments& a, const TileScheduler<P>& tile, Shared<P>& shared,
                                  const ThreadCoords& thread, Accumulators& acc) {
  static_assert(sizeof(shared.partial) <= sizeof(shared.tiles));
  const bool has_rows = tile.row + thread.first_row(0) + thread.warp % 4 * 16 < tile.end_row();
  const bool is_own = thread.warp % a.split_k == tile.rank;
  auto for_each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kPieces * kAcc / 4; ++i)
      visit(acc[4 * i / kAcc] + 4 * i % kAcc, shared.partial[i][threadIdx.x]);
  };
  cta_barrier();
  if (has_rows && !is_own) for_each([](float* own, float4& place) { place = {own[0], own[1], own[2], own[3]}; });
  cluster_sync();
  if (!has_rows || !is_own) return false;
#pragma unroll 1
  for (int other = tile.rank + 1; other < tile.rank + a.split_k; ++other) {
    for_each([&](float* own, float4& place) {
      const float4 part = load_from_cta(&place.x, other < a.split_k ? other : other - a.split_k);
      own[0] += part.x, own[1] += part.y, own[2] += part.z, own[3] += part.w;
    });
  }
  return true;
}

template <typename P>
inline __device__ void consume(const Arguments& a, TileScheduler<P> tile, Shared<P>& shared) {
  const ThreadCoords thread;
  PipelineState<P> state;
  bool more = tile.first(shared);
  if (kWaitsLate) wait_for_previous_kernel(), let_next_kernel_start();
  if (P::kTakes == kUnflagged) shared.read_flags(a);
  for (u32 parity = 0; more; more = tile.next(shared), parity ^= 1) {
    Accumulators acc = {};
    const float most_x = mainloop(tile, shared, thread, state, acc);
    const bool again = P::kMayOverflow && __any_sync(~0u, most_x > kMostSafeScale);
    if (again) multiply_again(a, tile, thread, acc);
    if (needs_epilogue_inputs<P>(a) && !tile.is_tail()) {
      shared.epilogue_full.wait(parity);
      // An empty run of K may have scales that were never written.
      if (!GROUPED_K || tile.first_stage < tile.end_stage) apply_epilogue<P>(a, shared.epilogue, thread, again, acc);
      shared.epilogue_empty.arrive();
    }
    const bool writes = a.splits() == 1 || add_splits(a, tile, shared, thread, acc);
    if (writes && (P::kTakes != kUnflagged || tile.is_own(shared))) {
#pragma unroll
      for (int i = 0; GATE && i < kOutAcc; ++i) acc[0][i] = gated(acc[0][i], acc[kPieces - 1][kAcc - kOutAcc + i]);
      write(a, tile, shared, thread, acc);
    }
    if (a.splits() > 1) __syncwarp(), cluster_barrier();  // a CTA's shared memory goes when it ends
  }
  if (TMA_STORE) tma_store_wait();
}
