// out[m, n] = gain x[m, k] w[n, k]^T + bias, for many rows of x: the time is that of the tensor cores.
//
// One CTA stays on each SM and works through tiles of the output. A producer warpgroup keeps a ring of stages full,
// across the ends of tiles, and two or three consumers multiply. A finished tile leaves by TMA while the next one is
// under way. With too few tiles for the SMs, a cluster takes each, and SPLITS K.
//
// After re-basing there are two PARTS, each with scales of its own: the M-tiles that have no flag, and then any
// that have one. See rebase_tokens.cu. They share a launch, since a second would cost every call its host time.
// If GROUPED, a tile may reach into the next group's rows, and those are multiplied but never written.
// The epilogue may also apply a GATE, and quantise the output in blocks of OUT_BLOCK columns.

#include "prefill_epilogue.cuh"
#include "prefill_producer.cuh"

using First = Part<0>;
using Second = Part<1>;
constexpr int kPrefetched = 3;  // stages of the weight asked of the L2 cache while the kernel in front ends

#if PARTS > 1
static_assert(First::kRegisters == Second::kRegisters, "registers are dealt out once");

// For every thread of the cluster, once it is through with the first part. The two layouts share their memory.
inline __device__ Shared<Second>& change_parts() {
  Shared<Second>& shared = shared_memory<Shared<Second>>();
  async_proxy_fence();
  cta_barrier();
  shared_memory<Shared<First>>().retire();
  __syncwarp();
  shared.set_up();
  cta_barrier();
  if (CLUSTER > 1) cluster_barrier();
  return shared;
}
#endif

extern "C" __global__ void __launch_bounds__(kThreads, 1) prefill(const __grid_constant__ Arguments a) {
  Shared<First>& shared = shared_memory<Shared<First>>();
  const int producer = uniform(threadIdx.x / 32) - kConsumers / 32;
  shared.set_up();
  if (producer == 0) {
    if (elected()) prefetch(a.x[0]), prefetch(a.x[1]), prefetch(a.w[0]), prefetch(a.w[1]);
    // An expert layer's offsets are still being written in front of its gated GEMM, and are final in front of the next.
    TileScheduler<First> first(a);
    if (!GROUPED_K && !(GROUPED && GATE) && first.advance<true>() && !first.is_tail() && elected()) {
      const int row = a.stack.first_row(first.weight()), own = first.abreast ? 0 : blockIdx.x % CLUSTER * kShare;
      // The weight's first stages come to the L2 cache while the kernel in front ends.
      for (int stage = first.first_stage; stage < min(first.end_stage, first.first_stage + kPrefetched); ++stage) {
#pragma unroll
        for (int box = 0; box < kShare; box += kWeightBox)
          prefetch(a.w[0], row + first.weight_row(own + box), stage * kStageK);
      }
    }
  }
  __syncthreads();
  if (CLUSTER > 1) cluster_barrier();
  if (!kWaitsLate) wait_for_previous_kernel(), let_next_kernel_start();
  if (GROUPED && refuse_bad_offsets<kThreads>(a)) return;

  if (producer < 0) {
    grow_registers<First::kRegisters>();
    consume<First>(a, TileScheduler<First>(a), shared);
#if PARTS > 1
    if (shared.has_any_flag()) consume<Second>(a, TileScheduler<Second>(a), change_parts());
#endif
  } else {
    shrink_registers<First::kProducerRegisters>();
    produce<First>(a, TileScheduler<First>(a), shared);
#if PARTS > 1
    if (shared.has_any_flag()) produce<Second>(a, TileScheduler<Second>(a), change_parts());
#endif
  }
}
