// out[m, n] = x[m, k] w[n, k]^T + bias, for an MXFP4 or NVFP4 weight, which is converted in registers.
//
// The weight is wgmma's 64-row operand. Beside wide tokens it becomes their type, with its blocks' scales folded in.
// Beside FP8 tokens, an MXFP4 row becomes e4m3 under one scale. arrange_tokens.cu runs in front.
//
// CTAs stay on their SMs and work through the tiles. If there are too few for that, a cluster's CTAs share one
// (split-K), and their accumulators meet in shared memory in a fixed order.

#include "packed_mainloop.cuh"
#include "packed_producer.cuh"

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

  // The row's scale is at most one beside FP8 tokens, so it comes first.
  __device__ void write(int eight, const Floats<4>& acc) const {
    const Floats<2> x =
        X_WIDE ? Floats<2>{kShortfall, kShortfall} : *reinterpret_cast<const Floats<2>*>(tile.x + 8 * eight + own);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 8 * eight + i;
      const i64 row = first + token * a.out_m_stride;
      const float one = fmaf(acc.at[i] * w[0], x.at[i], bias[0]), two = fmaf(acc.at[2 + i] * w[1], x.at[i], bias[1]);
      if (IN_PAIRS) {
        const u32 pair = permute_bytes(pack(OUT_TYPE, one, two), 0, thread.row % 2 ? 0x1032 : 0x3210);
        if (token < tokens) *reinterpret_cast<u32*>(static_cast<u16*>(a.out) + column + row) = pair;
      } else {
        const float value = GATE ? gated(one, two) : one;
        if (token < tokens) store(row, thread.row, value);
        if (token < tokens && !GATE) store(row, thread.row_of(1), two);
      }
    }
  }
};

inline __device__ Floats<4> eight_of(const Accumulators& acc, int index) {
  const float* const own = acc[index / (WIDTH / 8)] + index % (WIDTH / 8) * 4;
  return {own[0], own[1], own[2], own[3]};
}

// The CTAs and teams take the warps' eights in turn. The producers have ended, and so count as having passed each barrier.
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

inline __device__ void consume(const Arguments& a, Shared& shared) {
  const ThreadCoords thread;
  Mainloop mainloop{shared, thread};
  for (TileRing::Place at;; shared.tile_ring.release(at, 1)) {
    shared.tile_ring.wait_until_full(at);
    const TileInputs& tile = shared.tiles[at.slot];
    if (uniform(tile.tokens) == 0) return;
    Accumulators acc = {};
    mainloop.run(tile, acc);
    const Epilogue epilogue{a, tile, thread};
    if (TEAMS > 1 || (MAY_SPLIT && a.split_k > 1)) return add_up_and_write(epilogue, shared, acc);
    const int tokens = uniform(tile.tokens);
#pragma unroll
    for (int i = 0; i < TOKENS / 8; ++i) {
      if (i % 8 == 0 && 8 * i >= tokens) break;
      epilogue.write(i, eight_of(acc, i));
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, CTAS_PER_SM) packed(const __grid_constant__ Arguments a) {
  Shared& shared = shared_memory<Shared>();
  const int producer = uniform(threadIdx.x / 32) - kConsumers / 32;
  shared.w_ring.set_up(1 + 32 * kScaleWarps, kTeamThreads), shared.x_ring.set_up(1, kTeamThreads);
  shared.tile_ring.set_up(32, kConsumers);
  if (threadIdx.x < 32) Barrier::publish();
  if (!X_WIDE && threadIdx.x < 16) {
    const float scale = power_of_two(kE8m0One - 8 + threadIdx.x);
    shared.magnitudes[threadIdx.x] = {narrow({0, 0.5f, 1, 1.5f}, scale), narrow({2, 3, 4, 6}, scale)};
  }
  if (threadIdx.x == kConsumers) prefetch(a.x), prefetch(a.w);
  if (producer >= 0) prefetch_weight(a);
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (GROUPED && refuse_bad_offsets<kThreads>(a)) return;

  if (producer < 0) {
    if constexpr (REGISTERS) grow_registers<REGISTERS>();
    consume(a, shared);
  } else {
    if constexpr (REGISTERS) shrink_registers<40>();
    if (producer < kScaleWarps) produce_weight(a, shared, producer);
    if (producer == kScaleWarps) produce_tokens(a, shared);
    if (producer == kScaleWarps + 1) produce_tiles(a, shared);
  }
}
