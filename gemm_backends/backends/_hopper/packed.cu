// out[m, n] = x[m, k] w[n, k]^T + bias, for an MXFP4 or NVFP4 weight, which is converted in registers.
//
// The weight is wgmma's 64-row operand. Beside wide tokens it becomes their type, with its blocks' scales folded in.
// Beside FP8 tokens, an MXFP4 row becomes e4m3 under one scale. arrange_tokens.cu runs in front, unless the
// tokens are few and wide: the kernel then ARRANGES them itself.
//
// CTAs stay on their SMs and work through the tiles. If there are too few for that, a cluster's CTAs share one
// (split-K), and their accumulators meet in shared memory in a fixed order.

#include "packed_epilogue.cuh"
#include "packed_producer.cuh"

inline __device__ void consume(const Arguments& a, Shared& shared) {
  const ThreadCoords thread;
  Mainloop mainloop{shared, thread};
  OutRing::Place out_at;
  wait_for_previous_kernel(), let_next_kernel_start();
  for_tiles(shared, [&](const Tile& tile, int slot) {
    Accumulators acc = {};
    const Bias bias(a, tile, thread);
    mainloop.run(a, tile, shared.tile_scales[slot], acc);
    if (has_parts(a)) {
      share_accumulators(shared, acc);
      add_up_and_write({a, tile, shared.tile_scales[slot], thread, bias}, shared);
    } else {
      write_tile({a, tile, shared.tile_scales[slot], thread, bias}, shared, out_at, acc);
    }
  });
}

extern "C" __global__ void __launch_bounds__(kThreads, CTAS_PER_SM) packed(const __grid_constant__ Arguments a) {
  Shared& shared = shared_memory<Shared>();
  const int producer = uniform(threadIdx.x / 32) - kConsumers / 32;
  // In a branch, since racecheck takes an `mbarrier.init` that another warp skips by a predicate for a write.
  if (threadIdx.x < 32) {
    shared.w_ring.set_up(1 + 32 * kScaleWarps, kTeamThreads), shared.x_ring.set_up(1, kTeamThreads);
    shared.tile_ring.set_up(32, kThreads - 32);
    if (OUT_STAGES) shared.out_ring.set_up(kConsumers, 32);
    if (ARRANGES && threadIdx.x < X_STAGES) shared.arranged[threadIdx.x].init(128);
    Barrier::publish();
  }
  if (!X_WIDE && threadIdx.x < 16) shared.magnitudes[threadIdx.x] = e2m1_magnitudes(threadIdx.x);
  if (threadIdx.x == kConsumers) prefetch(a.x), prefetch(a.w);
  __syncthreads();
  // Without groups the tiles are known at once, and each warp waits only before it touches global memory.
  if (GROUPED) wait_for_previous_kernel(), let_next_kernel_start();
  if (GROUPED && refuse_bad_offsets<kThreads>(a)) return;

  if (producer < 0) {
    if constexpr (REGISTERS) grow_registers<REGISTERS>();
    consume(a, shared);
  } else {
    if constexpr (REGISTERS) shrink_registers<PRODUCER_REGISTERS>();
    if (producer < kScaleWarps) produce_weight(a, shared, producer);
#if OUT_STAGES
    if (producer == 1) store_chunks(a, shared);
#endif
    if (producer == 2) produce_tokens(a, shared);
    if (producer == 3) schedule_tiles(a, shared);
#if ARRANGES
    if (producer >= 4) arrange_in_place(shared);
#endif
    if (has_parts(a)) pass_barriers(shared);
  }
}
