// An MXFP4 weight that is exact by rows, as e4m3 codes under those rows' scales, for the prefill kernel.
//
// The last rows go first, so that those with which the GEMM starts are still in the L2 cache.

#include "codes.cuh"
#include "e2m1.cuh"
#include "groups.cuh"

struct Arguments {
  const u8 *data, *scale, *row_scale;
  i64 stride_bytes, scale_stride, row_scale_stride, row_scale_group_stride;
  Stack stack;
  int n, pieces, pitch;  // a row's pieces of sixteen codes, and those from one expanded row to the next
  uint4* expanded;
};

extern "C" __global__ void __launch_bounds__(THREADS) expand_weight(const __grid_constant__ Arguments a) {
  let_next_kernel_start();
  const u32 count = a.n * a.pieces, ctas = (count - 1) / (THREADS * EACH) + 1, index = gridDim.x - 1 - blockIdx.x;
  const u32 group = index / ctas, first = index % ctas * (THREADS * EACH) + threadIdx.x;
  const u8* const scales = static_cast<const u8*>(a.stack.scales(a.scale, group));
  wait_for_previous_kernel();
  if (GROUPED && a.stack.start_of(group) == a.stack.end(group)) return;

  uint2 codes[EACH];
  u32 own[EACH], of_row[EACH], target[EACH];
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const u32 place = min(first + i * THREADS, count - 1), row = place / a.pieces, piece = place % a.pieces;
    codes[i] = reinterpret_cast<const uint2*>(a.data + (a.stack.first_row(group) + row) * a.stride_bytes)[piece];
    target[i] = row * a.pitch + piece;
    own[i] = scales[row * a.scale_stride + piece / 2];
    of_row[i] = a.row_scale[group * a.row_scale_group_stride + row * a.row_scale_stride];
  }
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const uint2 magnitudes = e2m1_magnitudes(own[i] - of_row[i] + 8 & 15);
    const uint2 low = e2m1_as_e4m3(codes[i].x, magnitudes), high = e2m1_as_e4m3(codes[i].y, magnitudes);
    if (first + i * THREADS < count)
      a.expanded[i64{group} * a.n * a.pitch + target[i]] = {low.x, low.y, high.x, high.y};
  }
}
