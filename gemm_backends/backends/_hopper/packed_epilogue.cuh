// How a tile of the packed kernel reaches the output.
#pragma once

#include "packed_mainloop.cuh"

// Of a thread's two rows. It is asked for before the mainloop, and not looked at until after it.
struct Bias {
  u32 bits[2] = {};

  __device__ Bias(const Arguments& a, const Tile& tile, const ThreadCoords& thread) {
    if ((GROUPED && !GROUP_BIAS) || !a.bias || tile.first_stage == tile.end_stage) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const i64 index = tile.group * a.bias_group_stride + tile.valid_row(a, thread.row_of(i)) * a.bias_stride;
      bits[i] = load_bits(a.bias, a.bias_type, index);
    }
  }
};

// For a thread's accumulators of eight tokens: two neighbours of them, in each of its two rows.
struct Epilogue {
  const Arguments& a;
  const Tile& tile;
  const TileScales& scales;
  const ThreadCoords& thread;
  const Bias& given;
  const bool is_tail = GROUPED && tile.first_stage == tile.end_stage;  // which has no scales
  const float w[2] = {factor(0), factor(1)};
  const float bias[2] = {from_bits(a.bias_type, given.bits[0]), from_bits(a.bias_type, given.bits[1])};
  const int column = tile.row / kHalves + (IN_PAIRS ? thread.row & ~1 : 0), own = 2 * thread.quarter;
  const int tokens = IN_PAIRS && column >= a.n ? 0 : tile.tokens - own;
  const i64 first = (tile.token + own) * a.out_m_stride;

  __device__ float factor(int which) const {
    if (is_tail || (X_WIDE && !NVFP4)) return 1;
    return NVFP4 ? __uint_as_float(scales.w[thread.row_of(which)])
                 : from_e8m0(row_scale(a, tile, scales, thread.row_of(which)));
  }

  __device__ void store(i64 row, int place, float value) const {
    if (column + place >= a.out_columns()) return;
    const i64 index = row + (column + place) * a.out_n_stride;
    store_wide(a.out, OUT_TYPE, index, ACCUMULATE ? value + load_wide(a.out, OUT_TYPE, index) : value);
  }

  // For one of the two tokens. The row's scale is at most one beside FP8 tokens, so it comes first.
  __device__ float2 finish(int eight, int which, const Floats<4>& acc) const {
    const float x = X_WIDE ? kShortfall : reinterpret_cast<const Floats<2>*>(scales.x + 8 * eight + own)->at[which];
    return {fmaf(acc.at[which] * w[0], x, bias[0]), fmaf(acc.at[2 + which] * w[1], x, bias[1])};
  }

  __device__ void write(int eight, const Floats<4>& acc) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 rows = finish(eight, i, acc);
      const i64 row = first + (8 * eight + i) * a.out_m_stride;
      if (8 * eight + i >= tokens) continue;
      if (IN_PAIRS) {
        *reinterpret_cast<u32*>(static_cast<u16*>(a.out) + column + row) =
            permute_bytes(pack(OUT_TYPE, rows.x, rows.y), 0, thread.row % 2 ? 0x1032 : 0x3210);
      } else {
        store(row, thread.row, GATE ? gated(rows.x, rows.y) : rows.x);
        if (!GATE) store(row, thread.row_of(1), rows.y);
      }
    }
  }

  __device__ void stage(int eight, const Floats<4>& acc, u8* chunk) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 rows = finish(eight, i, acc);
      u8* const target = chunk + ((own + i) * 128 + (2 * thread.row ^ (own + i) * 16)) + 8 * eight % kChunkTokens * 128;
      *reinterpret_cast<u16*>(target) = pack(OUT_TYPE, gated(rows.x, rows.y), 0);
    }
  }
};

inline __device__ Floats<4> eight_of(const Accumulators& acc, int index) {
  return {acc[4 * index], acc[4 * index + 1], acc[4 * index + 2], acc[4 * index + 3]};
}

#if OUT_STAGES
static_assert(GATE && kRows == 128);

// After a gate a consumer warp has only 16 bytes of a token's row, and stores that small would take long. So a producer
// warp writes whole lines, while the next tile is under way. TMA would not stop at the end of a group: it copies those
// rows.
inline __device__ void store_chunks(const Arguments& a, Shared& shared) {
  OutRing::Place at;
  for_tiles(shared, [&](const Tile tile, int) {
#pragma unroll 1
    for (int first = 0; a.split_k == 1 && first < tile.tokens; first += kChunkTokens, shared.out_ring.release(at, 1)) {
      const int tokens = min(tile.tokens - first, kChunkTokens),
                whole = GROUPED ? tokens / kOutBoxTokens * kOutBoxTokens : tokens;
      shared.out_ring.wait_until_full(at);
      const u8* const staged = shared.out[at.slot];
      const int column = tile.row / 2, piece = threadIdx.x % 8;
#pragma unroll 1
      for (int row = 0; row < whole; row += kOutBoxTokens) {
        if (elected()) tma_store(a.out_map, tile.token + first + row, 2 * column, shared_address(staged + row * 128));
      }
#pragma unroll 1
      for (int row = whole + threadIdx.x % 32 / 8; row < tokens && column + 8 * piece < a.out_columns(); row += 4) {
        u16* const target = static_cast<u16*>(a.out) + (tile.token + first + row) * a.out_m_stride + column;
        reinterpret_cast<uint4*>(target)[piece] = reinterpret_cast<const uint4*>(staged)[8 * row + (piece ^ row % 8)];
      }
      tma_store_wait();
    }
  });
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
    async_proxy_fence();
    shared.out_ring.full[at.slot].arrive(), at.advance();
#else
#pragma unroll
    for (int i = first / 8; i < min(first + kChunkTokens, TOKENS) / 8; ++i) epilogue.write(i, eight_of(acc, i));
#endif
  }
}

// Whether teams or CTAs share K. A CTA then has one tile at most.
inline __device__ bool has_parts(const Arguments& a) { return TEAMS > 1 || (MAY_SPLIT && a.split_k > 1); }

inline __device__ void share_accumulators(Shared& shared, const Accumulators& acc) {
  cta_barrier();  // the accumulators take the place of the stages
#pragma unroll
  for (int i = 0; i < TOKENS / 8; ++i) reinterpret_cast<Floats<4>&>(shared.acc[i][threadIdx.x]) = eight_of(acc, i);
  cluster_sync();
}

// The CTAs and teams take the warps' eights in turn. A batch's loads are under way together.
inline __device__ void add_up_and_write(const Epilogue& epilogue, Shared& shared) {
  constexpr int kBatch = TOKENS <= 32 ? 1 : TOKENS / 16, kAtOnce = TOKENS <= 32 ? 8 : 3;
  const int splits = epilogue.a.split_k, eights = (epilogue.tile.tokens - 1) / 8 + 1;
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

// Those of the last two functions, for a producer. The hardware would count one that has ended, but racecheck does not.
inline __device__ void pass_barriers(const Shared& shared) {
  __syncwarp();
  if (uniform(shared.tiles[0].tokens)) cta_barrier(), cluster_sync(), cluster_barrier();
}
