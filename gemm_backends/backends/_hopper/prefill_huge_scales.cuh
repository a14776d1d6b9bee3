// The prefill kernel's way out when a part that `kMayOverflow` meets huge activations: in e4m3, from about 1e27. A
// thread works its accumulators out again from global memory, with both operands' scales. That takes milliseconds.
#pragma once

#include "prefill_mainloop.cuh"

// Up to this scale, no row of codes that a launch can have takes an accumulator past 2^127.
constexpr float kMostSafeScale = 0x1p127f / 0x1p29f / (X_E5M2 ? 0x1p16f : 0x1p9f) / (W_E5M2 ? 0x1p16f : 0x1p9f);

template <bool kE5m2>
inline __device__ float value_of(u8 code) {
  return from_float16(widen_pair<kE5m2, kFloat16>(code));
}

template <typename P>
inline __device__ float scaled_product(const Arguments& a, const TileScheduler<P>& tile, int x_row, int w_row) {
  const Scales &x_scales = a.x_scales[P::kIndex], &w_scales = a.w_scales[P::kIndex];
  const u8 *x = a.codes.x + x_row * a.codes.x_stride, *of_x = x_scales.of_row(a.x_scale[P::kIndex], x_row);
  const u8* w = a.codes.w + (a.stack.first_row(tile.weight()) + w_row) * a.codes.w_stride;
  const float w_scale = w_scales.value(w_scales.load(w_scales.of_row(tile.weight_scales(), w_row), 0));
  float total = 0;
#pragma unroll 1
  for (int stage = tile.first_stage; stage < tile.end_stage; ++stage) {
    float sum = 0;
#pragma unroll 1
    for (int k = stage * kStageK; k < min((stage + 1) * kStageK, a.k); ++k)
      sum += value_of<X_E5M2>(x[k]) * value_of<W_E5M2>(w[k]);
    total += apply_scales(sum, x_scales.value(x_scales.load(of_x, x_scales.index(stage))), w_scale);
  }
  return total;
}

// Registers cannot be indexed, so each value enters at the end, and those before it move down.
template <typename P>
inline __device__ void multiply_again(const Arguments& a, const TileScheduler<P>& tile, const ThreadCoords& thread,
                                      Accumulators& acc) {
#pragma unroll 1
  for (int done = 0; done < kPieces * kAcc; ++done) {
#pragma unroll
    for (int i = 1; i < kPieces * kAcc; ++i) acc[(i - 1) / kAcc][(i - 1) % kAcc] = acc[i / kAcc][i % kAcc];
    const int piece = done / kAcc, index = done % kAcc;
    const int row = tile.row + thread.first_row(piece) + thread.row + 8 * row_of(index);
    const int w_row = tile.weight_row(thread.first_column(piece) + index / 4 * 8 + 2 * thread.pair + index % 2);
    acc[kPieces - 1][kAcc - 1] = row < tile.end_row() && w_row < a.n ? scaled_product(a, tile, a.x_row(row), w_row) : 0;
  }
}
