// The packed kernel's producer warpgroup. Each ring has warps of its own, so that none waits for another's slots.
#pragma once

#include "packed_shared.cuh"

// Calls `visit(place in the tile, row among all the weights)` for each box of a stage of the weight.
template <typename Visit>
inline __device__ void for_weight_boxes(const TileScheduler& tile, Visit visit) {
#pragma unroll
  for (int own = 0; own < kRows; own += kRows / kHalves)
    visit(own, tile.a.stack.first_row(tile.group.index) + tile.weight_row(own));
}

inline __device__ const u8* scales_of_row(const Arguments& a, const TileScheduler& tile, int own) {
  const u8* const first = static_cast<const u8*>(a.stack.scales(a.w_scale, tile.group.index));
  return first + min(tile.weight_row(own), a.n - 1) * a.w_scale_stride;
}

inline __device__ const u8* scale_of_row(const Arguments& a, int group, int row) {
  const i64 index = group * a.row_scale_group_stride + row * a.row_scale_stride;
  return static_cast<const u8*>(a.row_scale) + index * (NVFP4 ? 4 : 1);
}

// For all the producers, while the kernels in front still run. Those write a gated GEMM's offsets.
inline __device__ void prefetch_weight(const Arguments& a) {
  TileScheduler tile(a);
  if ((GROUPED && GATE) || !tile.next<true>() || tile.is_tail()) return;
  const int own = threadIdx.x - kConsumers;
#pragma unroll
  for (int row = own; row < kRows; row += 128) {
    prefetch(scales_of_row(a, tile, row) + tile.first_stage * kScaleBytes);
    if (NVFP4 || !X_WIDE) prefetch(scale_of_row(a, tile.group.index, min(tile.weight_row(row), a.n - 1)));
  }
  if (own != 0) return;
#pragma unroll 1
  for (int stage = tile.first_stage; stage < min(tile.last_stage, tile.first_stage + a.prefetched); ++stage)
    for_weight_boxes(tile, [&](int, int row) { prefetch(a.w, row, stage * 128); });
}

inline __device__ void produce_weight(const Arguments& a, Shared& shared, int warp) {
  constexpr int kPieces = kScaleBytes / SCALE_PIECE, kApart = 32 * kScaleWarps / kPieces;
  const int own = threadIdx.x - kConsumers, first_row = own / kPieces, piece = own % kPieces * SCALE_PIECE;
  WeightRing::Place at;
  for (TileScheduler tile(a); tile.next();) {
#pragma unroll 1
    for (int stage = tile.first_stage; stage < tile.end_stage(); ++stage, at.advance()) {
      Barrier& full = shared.w_ring.full[at.slot];
      shared.w_ring.wait_until_empty(at);
      // Past the end of K the codes are zeros, and the scales must not be NaN.
      const int byte = stage * kScaleBytes + piece;
      const bool inside = byte * (kStageK / kScaleBytes) < a.k;
#pragma unroll(4)
      for (int row = first_row; row < first_row + kRows; row += kApart) {
        const u8* const source = scales_of_row(a, tile, row) + (inside ? byte : 0);
        cp_async_or_zeros<SCALE_PIECE>(&shared.scales[at.slot][row][piece], source, inside);
      }
      full.arrive_after_cp_async();
      if (warp == 0 && elected()) {
        full.arrive_expecting(kRows * 128);
        for_weight_boxes(tile, [&](int place, int row) {
          tma_load(shared_address(shared.w[at.slot]) + place * 128, a.w, row, stage * 128, full,
                   policy(tile.is_alone()));
        });
      }
    }
  }
}

// What a slot holds beyond the tile's tokens reaches only accumulators that are never written.
inline __device__ void produce_tokens(const Arguments& a, Shared& shared) {
  TokenRing::Place at;
  for (TileScheduler tile(a); tile.next();) {
    const int loads = (tile.tokens() - 1) / a.box_tokens + 1;  // for each box
#pragma unroll 1
    for (int box = tile.first_stage * kBoxes; box < tile.end_stage() * kBoxes; box += SLOT_BOXES, at.advance()) {
      Barrier& full = shared.x_ring.full[at.slot];
      shared.x_ring.wait_until_empty(at);
      if (!elected()) continue;
      full.arrive_expecting(SLOT_BOXES * loads * a.box_tokens * 128);
#pragma unroll 1
      for (int first = 0; first < tile.tokens(); first += a.box_tokens) {
#pragma unroll
        for (int i = 0; i < SLOT_BOXES; ++i)
          tma_load(shared_address(shared.x[at.slot][i]) + first * 128, a.x, tile.token + first, (box + i) * 128, full);
      }
    }
  }
}

inline __device__ void produce_tiles(const Arguments& a, Shared& shared) {
  constexpr int kTokensEach = X_WIDE ? 0 : (TOKENS + 31) / 32;
  const int lane = threadIdx.x % 32;
  TileRing::Place at;
  for (TileScheduler tile(a);; at.advance()) {
    const bool exists = tile.next(), multiplies = exists && !tile.is_tail();
    float x[kTokensEach + 1] = {};
    u32 w[kRows / 32] = {}, bias[kRows / 32] = {};
#pragma unroll
    for (int i = 0; multiplies && i < kTokensEach; ++i) x[i] = a.x_scale[min(tile.token + 32 * i + lane, a.m - 1)];
#pragma unroll
    for (int i = 0; multiplies && i < kRows / 32; ++i) {
      const int row = min(tile.weight_row(32 * i + lane), a.n - 1);
      const u8* const scale = scale_of_row(a, tile.group.index, row);
      w[i] = NVFP4 ? *reinterpret_cast<const u32*>(scale) : X_WIDE ? kE8m0One : *scale;
      if ((!GROUPED || GROUP_BIAS) && a.bias)
        bias[i] = load_bits(a.bias, a.bias_type, tile.group.index * a.bias_group_stride + row * a.bias_stride);
    }
    shared.tile_ring.wait_until_empty(at);
    TileInputs& target = shared.tiles[at.slot];
#pragma unroll
    for (int i = 0; i < kTokensEach; ++i) {
      if (32 * i + lane < TOKENS) target.x[32 * i + lane] = x[i];
    }
#pragma unroll
    for (int i = 0; i < kRows / 32; ++i)
      target.w[32 * i + lane] = NVFP4 ? __uint_as_float(w[i]) : from_e8m0(w[i]),
                        target.bias[32 * i + lane] = from_bits(a.bias_type, bias[i]);
    if (lane == 0) {
      target.tokens = exists ? tile.tokens() : 0, target.stages = tile.end_stage() - tile.first_stage;
      if (exists) target.column = tile.row / kHalves, target.token = tile.token;
    }
    shared.tile_ring.full[at.slot].arrive();
    if (!exists) return;
  }
}
