// The packed kernel's producer warpgroup. Each ring has warps of its own, so that none waits for another's slots.
#pragma once

#include "e2m1.cuh"
#include "packed_shared.cuh"

constexpr int kPrefetched = 256 / kRows;  // stages asked of the L2 cache while the kernel in front ends
constexpr int kPaced = kPrefetched + 1 < W_STAGES ? kPrefetched + 1 : W_STAGES - 1;

// A cluster's tiles run down a stripe of tokens before they move on to the next rows of the weight, so that those under
// way at one time need little of either. With split-K or teams there is only one.
inline __device__ void schedule_tiles(const Arguments& a, Shared& shared) {
  constexpr u32 kStripe = 2048 / TOKENS;
  const u32 splits = a.split_k, rank = blockIdx.x % splits, stages = (a.k - 1) / kStageK + 1;
  const u32 across = (a.n - 1) / kRows + 1, clusters = gridDim.x / splits;
  const int first_stage = stages * rank / splits, end_stage = stages * (rank + 1) / splits;
  auto tiles_of = [&](const Group& each) { return each.m_tiles(TOKENS) * across; };
  Group group = {GROUPED ? -1 : 0, 0, GROUPED ? 0 : a.m};
  TileRing::Place at;
  for (int index = blockIdx.x / splits;; index += clusters, at.advance()) {  // among the group's tiles
#pragma unroll 1
    while (GROUPED && index >= tiles_of(group) && !a.stack.is_tail(group.index)) {
      index -= tiles_of(group);
      group = a.stack.seek<false>(a.m, group.index + 1, index, tiles_of);
    }
    Tile tile = {};
    if (index < tiles_of(group)) {
      const u32 down = group.m_tiles(TOKENS), top = down > kStripe ? index / (kStripe * across) * kStripe : 0;
      const u32 height = min(kStripe, down - top), place = index - top * across;
      const int column = height == 1 ? place : place / height;
      const int token = group.start + (top + place - column * height) * TOKENS;
      const bool is_tail = GROUPED && a.stack.is_tail(group.index);
      tile = {column * kRows, token,       min(TOKENS, group.end - token),
              group.index,    first_stage, is_tail ? first_stage : end_stage,
              down == 1};
    }
    shared.tile_ring.wait_until_empty(at);
#pragma unroll 1
    for (int i = threadIdx.x % 32; GROUPED && !X_WIDE && a.stack.is_tail(tile.group) && i < TOKENS; i += 32)
      shared.tile_scales[at.slot].x[i] = 0;
    if (elected()) shared.tiles[at.slot] = tile;
    shared.tile_ring.full[at.slot].arrive();
    if (tile.tokens == 0) return;
  }
}

// One tile's share of the weight and its scales, for a thread of the warps that load those.
struct WeightLoader {
  static constexpr int kPieces = kScaleBytes / SCALE_PIECE, kLanes = 32 * kScaleWarps;
  const Arguments& a;
  const Tile tile;
  const int own = threadIdx.x - kConsumers;
  const u8* const scales = static_cast<const u8*>(a.stack.scales(a.w_scale, tile.group));

  __device__ const u8* scales_of(int row) const { return scales + tile.valid_row(a, row) * a.w_scale_stride; }
  __device__ const u8* row_scale_of(int row) const {
    const i64 index = tile.group * a.row_scale_group_stride + tile.valid_row(a, row) * a.row_scale_stride;
    return static_cast<const u8*>(a.row_scale) + (NVFP4 ? 4 * index : index & ~3);
  }

  // Calls `visit(place in the tile, row among all the weights)` for each box of a stage, in one thread.
  template <typename Visit>
  __device__ void for_boxes(Visit visit) const {
#pragma unroll
    for (int row = 0; row < kRows; row += kRows / kHalves)
      visit(row, a.stack.first_row(tile.group) + tile.weight_row(a, row));
  }

  __device__ void prefetch_first_stages() const {
#pragma unroll 1
    for (int row = own; row < kRows; row += kLanes) {
      prefetch(scales_of(row) + tile.first_stage * kScaleBytes);
      if (NVFP4 || !X_WIDE) prefetch(row_scale_of(row));
    }
#pragma unroll 1
    for (int stage = tile.first_stage; own == 0 && stage < min(tile.end_stage, tile.first_stage + kPrefetched); ++stage)
      for_boxes([&](int, int row) { prefetch(a.w, row, stage * 128); });
  }

  __device__ void load_tile_scales(TileScales& target) const {
#pragma unroll 1
    for (int row = own; (NVFP4 || !X_WIDE) && row < kRows; row += kLanes)
      cp_async_word(&target.w[row], row_scale_of(row));
#pragma unroll 1
    for (int token = own; !X_WIDE && token < tile.tokens; token += kLanes)
      cp_async_word(&target.x[token], a.x_scale + tile.token + token);
  }

  // Past the end of K the codes are zeros, and the scales must not be NaN.
  __device__ void load_scales(int stage, u8 (&target)[kRows][kScaleBytes]) const {
    const int piece = own % kPieces * SCALE_PIECE, byte = stage * kScaleBytes + piece;
    const bool inside = byte * (kStageK / kScaleBytes) < a.k;
#pragma unroll(4)
    for (int first = 0; first < kRows; first += kLanes / kPieces) {
      const int row = first + own / kPieces;
      cp_async_or_zeros<SCALE_PIECE>(&target[row][piece], scales_of(row) + (inside ? byte : 0), inside);
    }
  }
};

inline __device__ void produce_weight(const Arguments& a, Shared& shared, int warp) {
  WeightRing::Place at;
  bool has_waited = GROUPED;
  u32 started = 0;  // stages
  for_tiles(shared, [&](const Tile& tile, int slot) {
    const WeightLoader loader{a, tile};
    if (!has_waited) loader.prefetch_first_stages(), wait_for_previous_kernel(), has_waited = true;
#pragma unroll 1
    for (int stage = loader.tile.first_stage; stage < loader.tile.end_stage; ++stage, at.advance()) {
      Barrier& full = shared.w_ring.full[at.slot];
      shared.w_ring.wait_until_empty(at);
      // What the first stage needs would queue behind the rest of the ring in the L2 cache.
      if (started++ == kPaced) shared.w_ring.wait_until_full({});
      if (warp == 0 && elected()) {
        full.arrive_expecting(kRows * 128);
        loader.for_boxes([&](int place, int row) {
          tma_load(shared_address(shared.w[at.slot]) + place * 128, a.w, row, stage * 128, full,
                   policy(loader.tile.is_alone));
        });
      }
      if (stage == loader.tile.first_stage) loader.load_tile_scales(shared.tile_scales[slot]);
      loader.load_scales(stage, shared.scales[at.slot]);
      full.arrive_after_cp_async();
    }
  });
}

// What a slot holds beyond the tile's tokens reaches only accumulators that are never written.
inline __device__ void produce_tokens(const Arguments& a, Shared& shared) {
  TokenRing::Place at;
  for_tiles(shared, [&](const Tile tile, int) {
    const int loads = (tile.tokens - 1) / a.box_tokens + 1;  // for each box
    wait_for_previous_kernel(), let_next_kernel_start();
#pragma unroll 1
    for (int box = tile.first_stage * kBoxes; box < tile.end_stage * kBoxes; box += SLOT_BOXES, at.advance()) {
      Barrier& full = shared.x_ring.full[at.slot];
      shared.x_ring.wait_until_empty(at);
      if (!elected()) continue;
      full.arrive_expecting(SLOT_BOXES * loads * a.box_tokens * 128);
#pragma unroll 1
      for (int first = 0; first < tile.tokens; first += a.box_tokens) {
#pragma unroll
        for (int i = 0; i < SLOT_BOXES; ++i)
          tma_load(shared_address(shared.x[at.slot][i]) + first * 128, a.x, tile.token + first, (box + i) * 128, full);
      }
    }
  });
}

#if ARRANGES
// For a warpgroup of its own, which puts each slot of tokens in order where it has landed. See `arranged_word`.
inline __device__ void arrange_in_place(Shared& shared) {
  static_assert(X_WIDE && SLOT_BOXES == kBoxes);
  const int share = threadIdx.x % 8, swap = share / 2 % 2;  // which halves the stores' bank conflicts
  TokenRing::Place at;
  for_tiles(shared, [&](const Tile tile, int) {
#pragma unroll 1
    for (int stage = tile.first_stage; stage < tile.end_stage; ++stage, at.advance()) {
      shared.x_ring.wait_until_full(at);
#pragma unroll 1
      for (int first = threadIdx.x % 128 / 32 * 4; first < tile.tokens; first += 16) {
        const int token = first + threadIdx.x % 32 / 8;
        auto piece = [&](int box, int index) {
          return shared.x[at.slot][box] + token * 128 + (index ^ token % 8) * 16;
        };
        Words<1> quarters[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) quarters[i].load(piece(i, share));
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          auto word = [&](int quarter) { return arranged_word(quarters[quarter].at, i / 2, i % 2 ^ swap); };
          *reinterpret_cast<uint4*>(piece(share / 2, share % 2 * 4 + (i ^ swap))) = {word(0), word(1), word(2),
                                                                                     word(3)};
        }
      }
      async_proxy_fence();
      shared.arranged[at.slot].arrive();
    }
  });
}
#endif
