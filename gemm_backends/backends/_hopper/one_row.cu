// out[1, n] = gain x[1, k] w[n, k]^T + bias, for a wide x. A pair of the weight's rows is a gate and its up row, or
// else two neighbours. Where there are few, several warps share one, and add their totals in a fixed order.

#include "gates.cuh"
#include "row_pair.cuh"

struct Arguments {
  const u8 *x, *w, *scale;
  const u8 *flag, *given_scale;  // if REFILLABLE. The latter, for every 32 of K, holds when the flag is set
  i64 w_stride, scale_stride, given_scale_stride;
  void* out;
  const void* bias;
  i64 out_stride, bias_stride;
  int out_type, bias_type, n;
  float gain;
};

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM) one_row(const __grid_constant__ Arguments a) {
  const int pair = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES, lane = threadIdx.x % LANES;
  const int own[] = {GATE ? pair : 2 * pair, GATE ? a.n / 2 + pair : 2 * pair + 1};
  const u32 valid[] = {u32(min(own[0], a.n - 1)), u32(min(own[1], a.n - 1))};
  let_next_kernel_start();
  if (lane < BATCH * LANES / 8 && lane * 128 < DEPTH) {
#pragma unroll
    for (u32 index : valid) prefetch(a.w + index * a.w_stride + lane * 128);
  }
  wait_for_previous_kernel();
  const bool is_as_given = REFILLABLE && *a.flag;
  auto row = [&](u32 index) {
    const u8* const scales =
        is_as_given ? a.given_scale + index * a.given_scale_stride : a.scale + index / BLOCK_ROWS * a.scale_stride;
    return Row{a.w + index * a.w_stride, scales, 1};
  };
  RowPair rows(row(valid[0]), row(valid[1]), REFILLABLE ? is_as_given : SCALE_K_STRIDE);
  rows.load(0);
  rows.multiply(in_order(a.x));

  if constexpr (LANES > 32) {
    __shared__ float2 of_warps[THREADS / 32];
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = {rows.totals[0], rows.totals[1]};
    __syncthreads();
#pragma unroll
    for (int i = 1; lane < 32 && i < LANES / 32; ++i)
      rows.totals[0] += of_warps[threadIdx.x / 32 + i].x, rows.totals[1] += of_warps[threadIdx.x / 32 + i].y;
  }
  const int column = lane ? own[1] : own[0];
  if (lane >= 2 / kHalves || column >= a.n / kHalves) return;
  auto finish = [&](int i) {
    const float bias = a.bias ? load_wide(a.bias, a.bias_type, (i ? own[1] : own[0]) * a.bias_stride) : 0;
    return (i ? rows.totals[1] : rows.totals[0]) * a.gain + bias;
  };
  store_wide(a.out, a.out_type, column * a.out_stride, GATE ? gated(finish(0), finish(1)) : finish(lane));
}
