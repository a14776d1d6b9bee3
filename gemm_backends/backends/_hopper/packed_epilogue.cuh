// How a tile of the packed kernel reaches the output.
#pragma once

#include "packed_mainloop.cuh"

// For a thread's accumulators of eight tokens: two neighbours of them, in each of its two rows.
struct Epilogue {
  const Arguments& a;
  const TileInputs& tile;
  const ThreadCoords& thread;
  const float w[2] = {tile.w[thread.row_of(0)], tile.w[thread.row_of(1)]};
  const float bias[2] = {tile.bias[thread.row_of(0)], tile.bias[thread.row_of(1)]};
  const int column = tile.column + (IN_PAIRS ? thread.row & ~1 : 0), own = 2 * thread.quarter;
  const int tokens = IN_PAIRS && column >= a.n ? 0 : tile.tokens - own;
  const i64 first = (tile.token + own) * a.out_m_stride;

  __device__ void store(i64 row, int place, float value) const {
    if (column + place >= a.out_columns()) return;
    const i64 index = row + (column + place) * a.out_n_stride;
    store_wide(a.out, OUT_TYPE, index, ACCUMULATE ? value + load_wide(a.out, OUT_TYPE, index) : value);
  }

  // For one of the two tokens. The row's scale is at most one beside FP8 tokens, so it comes first.
  __device__ float2 finish(int eight, int which, const Floats<4>& acc) const {
    const float x = X_WIDE ? kShortfall : reinterpret_cast<const Floats<2>*>(tile.x + 8 * eight + own)->at[which];
    return {fmaf(acc.at[which] * w[0], x, bias[0]), fmaf(acc.at[2 + which] * w[1], x, bias[1])};
  }

  __device__ u32 in_order(float2 rows) const {
    return permute_bytes(pack(OUT_TYPE, rows.x, rows.y), 0, thread.row % 2 ? 0x1032 : 0x3210);
  }

  __device__ void write(int eight, const Floats<4>& acc) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 rows = finish(eight, i, acc);
      const i64 row = first + (8 * eight + i) * a.out_m_stride;
      if (8 * eight + i >= tokens) continue;
      if (IN_PAIRS) {
        *reinterpret_cast<u32*>(static_cast<u16*>(a.out) + column + row) = in_order(rows);
      } else {
        store(row, thread.row, GATE ? gated(rows.x, rows.y) : rows.x);
        if (!GATE) store(row, thread.row_of(1), rows.y);
      }
    }
  }

  __device__ void stage(int eight, const Floats<4>& acc, u8 (&chunk)[kChunkTokens][kOutPitch]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 rows = finish(eight, i, acc);
      u8* const target =
          chunk[own] + (8 * eight % kChunkTokens + i) * kOutPitch + 2 * (GATE ? thread.row : thread.row & ~1);
      if (GATE) *reinterpret_cast<u16*>(target) = pack(OUT_TYPE, gated(rows.x, rows.y), 0);
      if (!GATE) *reinterpret_cast<u32*>(target) = in_order(rows);
    }
  }
};

inline __device__ Floats<4> eight_of(const Accumulators& acc, int index) {
  return {acc[4 * index], acc[4 * index + 1], acc[4 * index + 2], acc[4 * index + 3]};
}

#if OUT_STAGES
// A consumer warp has only 16 or 32 bytes of a token's row, and stores that small would take longer than a short tile's
// mainloop. So one producer warp writes whole lines, while the next tile is under way.
inline __device__ void store_chunks(const Arguments& a, Shared& shared) {
  constexpr int kAcross = kOutRowBytes / 16, kApart = 32 / kAcross, kBatch = 4;
  const int piece = threadIdx.x % kAcross, own = threadIdx.x % 32 / kAcross;
  OutRing::Place at;
  for (TileScheduler tile(a); tile.next();) {
    const int column = tile.row / kHalves + 8 * piece, tokens = column < a.out_columns() ? tile.tokens() - own : 0;
    u16* target = static_cast<u16*>(a.out) + (tile.token + own) * a.out_m_stride + column;
#pragma unroll 1
    for (int first = 0; first < tile.tokens(); first += kChunkTokens, shared.out_ring.release(at, 1)) {
      shared.out_ring.wait_until_full(at);
#pragma unroll 1
      for (int row = 0; row < kChunkTokens; row += kBatch * kApart) {
        uint4 pieces[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          pieces[i] = reinterpret_cast<const uint4*>(shared.out[at.slot][own + row + i * kApart])[piece];
#pragma unroll
        for (int i = 0; i < kBatch; ++i, target += kApart * a.out_m_stride) {
          if (first + row + i * kApart < tokens) *reinterpret_cast<uint4*>(target) = pieces[i];
        }
      }
    }
  }
}
#endif

inline __device__ void write_tile(const Epilogue& epilogue, Shared& shared, OutRing::Place& at,
                                  const Accumulators& acc) {
  const int tokens = uniform(epilogue.tile.tokens);
#pragma unroll
  for (int first = 0; first < TOKENS; first += kChunkTokens) {
    if (first >= tokens) break;
#if OUT_STAGES
    shared.out_ring.wait_until_empty(at);
#pragma unroll
    for (int i = first / 8; i < (first + kChunkTokens) / 8; ++i)
      epilogue.stage(i, eight_of(acc, i), shared.out[at.slot]);
    shared.out_ring.full[at.slot].arrive(), at.advance();
#else
#pragma unroll
    for (int i = first / 8; i < min(first + kChunkTokens, TOKENS) / 8; ++i) epilogue.write(i, eight_of(acc, i));
#endif
  }
}

// The CTAs and teams take the warps' eights in turn. The producers have ended, and so count as having passed each
// barrier.
inline __device__ void add_up_and_write(const Epilogue& epilogue, Shared& shared, const Accumulators& acc) {
  const int splits = epilogue.a.split_k, eights = (epilogue.tile.tokens - 1) / 8 + 1;
  cta_barrier();  // the accumulators take the place of the tiles
#pragma unroll
  for (int i = 0; i < TOKENS / 8; ++i) reinterpret_cast<Floats<4>&>(shared.acc[i][threadIdx.x]) = eight_of(acc, i);
  cluster_sync();
  constexpr int kBatch = TOKENS <= 32 ? 1 : 4, kAtOnce = TOKENS <= 32 ? 4 : 2;
  const int own = threadIdx.x % kTeamThreads, parts_in_all = splits * TEAMS;
  const int turn = (blockIdx.x + own / 32) % splits + threadIdx.x / kTeamThreads * splits;
#pragma unroll 1
  for (int first = turn; first < eights; first += kBatch * parts_in_all) {
    float4 totals[kBatch] = {};
#pragma unroll 1
    for (int start = 0; start < parts_in_all; start += kAtOnce) {
      float4 parts[kAtOnce * kBatch] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce * kBatch; ++i) {
        const int eight = first + i % kBatch * parts_in_all, part = start + i / kBatch;
        if (eight < eights && part < parts_in_all)
          parts[i] = load_from_cta(&shared.acc[eight][part % TEAMS * kTeamThreads + own].x, part / TEAMS);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * kBatch; ++i) totals[i % kBatch] = totals[i % kBatch] + parts[i];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * parts_in_all < eights)
        epilogue.write(first + i * parts_in_all, {totals[i].x, totals[i].y, totals[i].z, totals[i].w});
    }
  }
  __syncwarp();
  cluster_barrier();  // a CTA's shared memory goes when it ends
}
