// How the prefill kernel's producers bring scales to shared memory.
#pragma once

#include "prefill_shared.cuh"

// One row's scales, of which each serves kStepsEach steps. float32 ones are copied with no wait and no register.
// kPacked: a stage's four E8M0 scales are one aligned word.
template <typename P, int kStepsEach, bool kE8m0, bool kPacked>
struct ScaleLoader {
  const u8* source;
  u32 bytes[kPacked ? 1 : P::kSteps];
  u32 top;

  // A refillable weight's codes are under their row's one scale, unless that is NaN: then under those at `source`.
  __device__ void repeat(u32 row_scale) {
    top = row_scale;
#pragma unroll
    for (u32& each : bytes) each = kPacked ? 0x01010101 * top : top;
  }

  __device__ void skip(const Scales& scales, int stages) {
    if (!kPacked) source += stages * P::kSteps / kStepsEach * scales.k_stride * (kE8m0 ? 1 : 4);
  }

  // Steps past the end of K read the last one's scale.
  __device__ const u8* take(const Scales& scales, int stage, int step, int k) {
    const u8* now = source;
    const u32 next = stage * P::kSteps + step + 1;
    if (next % kStepsEach == 0 && (P::kSteps == 1 || next * P::kStepK < k)) source += scales.k_stride * (kE8m0 ? 1 : 4);
    return now;
  }

  __device__ void load(const Scales& scales, int stage, int k) {
    if (kPacked) bytes[0] = reinterpret_cast<const u32*>(source)[stage];
#pragma unroll
    for (int step = 0; kE8m0 && !kPacked && step < P::kSteps; ++step) bytes[step] = *take(scales, stage, step, k);
  }

  template <int kRoom>
  __device__ void store(const Scales& scales, int stage, int k, float (&target)[P::kSteps][kRoom], int slot) {
#pragma unroll
    for (int step = 0; step < P::kSteps; ++step) {
      if (kE8m0) {
        target[step][slot] = from_e8m0(kPacked ? bytes[0] >> 8 * step & 0xFF : bytes[step]);
      } else {
        cp_async_word(&target[step][slot], take(scales, stage, step, k));
      }
    }
  }
};

// A tile's stages, for a part's scale warp. The loop has to be short, or a narrow tile waits for it.
template <typename P>
inline __device__ void produce_scales(const Arguments& a, const TileScheduler<P>& tile, int lane, Shared<P>& shared,
                                      PipelineState<P>& state) {
  const Scales& w_scales = a.w_scales[P::kIndex];
  ScaleLoader<P, P::kWSteps, false, false> w;
  w.source = w_scales.of_row(tile.weight_scales(), tile.weight_row(lane * P::kSpan), a.n);
  if (GROUPED_K || SPLITS) w.skip(w_scales, tile.first_stage);
  const i64 stride = a.x_scales[P::kIndex].k_stride;
  const float* x = static_cast<const float*>(a.x_scale[P::kIndex]) + tile.row + lane + tile.first_stage * stride;
  const int rows = tile.end_row() - tile.row;
  if (kWaitsLate) wait_for_previous_kernel();
#pragma unroll 1
  for (int stage = tile.first_stage; stage < tile.end_stage; ++stage, state.advance(), x += stride) {
    auto& target = shared.scales[state.slot];
    u32 own = shared_address(target.x[0] + lane);
    pin(own);  // or each copy works it out again
    shared.empty[state.slot].wait(state.parity ^ 1);
#pragma unroll
    for (int row = 0; row < kRows; row += 32) {
      if (row + lane < rows) cp_async_word(own + 4 * row, x + row);
    }
    if (lane < P::kSpans) w.store(w_scales, stage, a.k, target.w, lane);
    shared.full[state.slot].arrive_after_cp_async();
  }
}

template <typename P>
inline __device__ void load_epilogue_inputs(const Arguments& a, const TileScheduler<P>& tile, int own,
                                            EpilogueInputs& target) {
  bool moderate = true;
  auto scale = [&](const void* base, const Scales& scales, int row) {
    const float value = scales.value(scales.load(scales.of_row(base, row), 0));
    moderate &= fabsf(value) >= 0x1p-63f && fabsf(value) <= 0x1p63f;
    return value;
  };
  float x[kRowsEach], w[2], bias[2];
#pragma unroll
  for (int i = 0; i < kRowsEach; ++i)
    x[i] =
        P::kAlongK ? 1 : scale(a.x_scale[P::kIndex], a.x_scales[P::kIndex], a.x_row(tile.row + own + i * kProducers));
  const bool has_bias = a.has_bias() && tile.rank == 0;
#pragma unroll
  for (int i = 0; i * kProducers < kColumns; ++i) {
    const int column = min(tile.weight_row(own + i * kProducers), a.n - 1);
    w[i] = P::kSpan ? 1 : scale(tile.weight_scales(), a.w_scales[P::kIndex], column);
    bias[i] =
        has_bias ? load_wide(a.bias, a.bias_type, tile.weight() * a.bias_group_stride + column * a.bias_stride) : 0;
  }
#pragma unroll
  for (int i = 0; i * kProducers < kColumns; ++i) {
    const int slot = column_slot(own) + i * kProducers;
    target.w[slot] = w[i], target.bias[slot] = bias[i];
  }
#pragma unroll
  for (int i = 0; i < kRowsEach; ++i) target.x[own + i * kProducers] = x[i];
  moderate = __all_sync(~0u, moderate);
  if (own % 32 == 0) target.moderate[own / 32] = moderate;
}
