// The decode kernel's producer warpgroup, which keeps the ring of stages full.
#pragma once

#include "decode_shared.cuh"

constexpr int kProducerWarps = 4;
static_assert(STAGES >= kProducerWarps, "or the warps could lap one another, which a barrier's parity would not show");

// Loads one operand's scales for a warp's stage, a row to a lane. kPacked: a stage's four are one aligned word, or, if
// kRepeated, the row's only byte four times.
template <int kCount, bool kPacked, bool kRepeated = false>
struct ScaleLoader {
  static constexpr int kEach = (kCount + 31) / 32;
  const Scales& scales;
  const u8* rows[kEach];
  u32 loaded[kEach][kPacked ? 1 : kSteps];

  template <typename Place>
  __device__ ScaleLoader(const void* base, const Scales& scales, Place place, int count) : scales(scales) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      rows[i] = scales.of_row(base, place(row_of(i)), count);
      if (kRepeated) loaded[i][0] = 0x01010101u * *rows[i];
    }
  }

  static __device__ int row_of(int i) { return (32 * i + threadIdx.x % 32) % kCount; }
  static __device__ bool stores() { return threadIdx.x % 32 < kCount; }

  __device__ void load(int stage, int k) {
    if (kRepeated) return;
#pragma unroll
    for (int step = 0; step < (kPacked ? 1 : kSteps); ++step) {
      const i64 index = kPacked ? i64{stage} * kSteps * scales.k_stride
                                : scales.index(min(stage * kSteps + step, (k - 1) / SCALE_STEP));
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        loaded[i][step] =
            kPacked ? load_ahead(reinterpret_cast<const u32*>(rows[i] + index)) : scales.load(rows[i], index);
      }
    }
  }

  // For E8M0 scales, over the whole warp.
  __device__ bool all_moderate() const {
    bool all = true;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
#pragma unroll
      for (int step = 0; step < (kPacked ? 1 : kSteps); ++step) all &= are_moderate(loaded[i][step], kPacked ? 4 : 1);
    }
    return __all_sync(~0u, all);
  }

  __device__ bool all_one() const {
    bool all = kPacked;
#pragma unroll
    for (int i = 0; i < kEach; ++i) all &= loaded[i][0] == 0x01010101 * kE8m0One;
    return __all_sync(~0u, all);
  }

  // `moderate` is for packed scales, which then take much less work. This warp delays the consumers.
  __device__ void convert(Floats<kSteps> (&values)[kEach], bool moderate) const {
    if (kPacked && moderate) {
#pragma unroll
      for (int i = 0; i < kEach * kSteps; ++i) {
        values[i / kSteps].at[i % kSteps] = from_moderate_e8m0(loaded[i / kSteps][0], i % kSteps);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kEach * kSteps; ++i) {
        const u32(&words)[kPacked ? 1 : kSteps] = loaded[i / kSteps];
        const int step = i % kSteps;
        values[i / kSteps].at[step] = kPacked ? from_e8m0(words[0] >> 8 * step & 0xFF) : scales.value(words[step]);
      }
    }
  }
};

using WeightScales = ScaleLoader<W_UNIFORM ? 1 : kRows, W_PACKED, W_REPEATED>;
using TokenScales = ScaleLoader<TOKENS, X_PACKED>;

inline __device__ void store_scales(const WeightScales& w, const TokenScales& x, StageScales& target) {
  const bool moderate = (DIRECT || W_PACKED) && w.all_moderate();
  Floats<kSteps> w_values[WeightScales::kEach];
  w.convert(w_values, moderate);
#pragma unroll
  for (int i = 0; i < (W_UNIFORM ? 0 : WeightScales::kEach); ++i) target.w[w.row_of(i)] = w_values[i];

  const bool folds = DIRECT && moderate && (!X_SCALED || x.all_one());
  if (DIRECT && threadIdx.x % 32 == 0) target.folds = folds;
  if (!X_SCALED || folds) return;
  Floats<kSteps> x_values[TokenScales::kEach];
  x.convert(x_values, X_PACKED && x.all_moderate());
#pragma unroll
  for (int i = 0; i < TokenScales::kEach * kSteps; ++i) {
    const int step = i % kSteps;
    const float value = x_values[i / kSteps].at[step] * (W_UNIFORM ? w_values[0].at[step] : 1);
    if (x.stores()) target.x[step][column_slot(x.row_of(i / kSteps))] = value;
  }
}

// Both operands' scales, if they change along K.
struct StageLoader {
  WeightScales w;
  TokenScales x;

  __device__ StageLoader(const Arguments& a, const Work& work)
      : w(
            a.stack.scales(a.w_scale, work.group), a.w_scales, [&](int own) { return work.weight_row(a, own); }, a.n),
        x(
            a.x_scale, a.x_scales, [&](int own) { return work.token + own; }, a.m) {}

  __device__ void load(int stage, int k) {
    w.load(stage, k);
    if (X_SCALED) x.load(stage, k);
  }
  __device__ void store(Shared& shared, int slot) const {
    store_scales(w, x, shared.scales[slot]);
    shared.full[slot].arrive();
  }
};

inline __device__ void load_tiles(const Arguments& a, const Work& work, Shared& shared, int index, int slot) {
  if (threadIdx.x % 32 != 0) return;
  const int stage = work.first_stage + index;
  const u32 tiles = shared_address(shared.tiles[slot]);
  Barrier& full = shared.full[slot];
  full.arrive_expecting(kWeightTile + kTokenBytes * 128 * a.tile_tokens);
#pragma unroll
  for (int own = 0; own < kRows; own += kRows / kHalves) {
    tma_load(tiles + own * kStageK, a.w, a.stack.first_row(work.group) + work.weight_row(a, own), stage * kStageK, full,
             policy(work.is_alone));
  }
#pragma unroll
  for (int box = 0; box < kTokenBytes; ++box) {
    tma_load(tiles + kWeightTile + box * kTokenBox, a.x, work.token, (stage * kTokenBytes + box) * 128, full);
  }
}

// The scales that do not change along K, and the bias: a row's to a thread, and one or two tokens'. Nothing waits for
// the loads before `store`.
struct EpilogueLoader {
  static constexpr int kEach = (TOKENS + 127) / 128;
  const Arguments& a;
  const int own = threadIdx.x - kConsumers;
  const bool scaled;
  u32 w = 0, x[kEach] = {}, bias = 0;

  __device__ EpilogueLoader(const Arguments& a, const Work& work)
      : a(a), scaled(!ALONG_K && !(GROUPED && a.stack.is_tail(work.group))) {
    const int row = work.weight_row(a, own);
    if (own < kRows && scaled) {
      w = a.w_scales.load(a.w_scales.of_row(a.stack.scales(a.w_scale, work.group), row, a.n), 0);
    }
#pragma unroll
    for (int i = 0, token = own; i < kEach; ++i, token += 128) {
      if (token < TOKENS && scaled && X_SCALED)
        x[i] = a.x_scales.load(a.x_scales.of_row(a.x_scale, work.token + token, a.m), 0);
    }
    if (own < kRows && (!GROUPED || (GROUP_BIAS && !a.stack.is_tail(work.group))) && a.bias && row < a.n) {
      bias = load_bits(a.bias, a.bias_type, work.group * a.bias_group_stride + row * a.bias_stride);
    }
  }

  __device__ void store(Shared& shared) {
    pin(w);
#pragma unroll
    for (int i = 0; i < kEach; ++i) pin(x[i]);
    pin(bias);
    if (own < kRows) {
      shared.epilogue_w_scales[own / 4].at[own % 4] = scaled ? a.w_scales.value(w) : 1;
      shared.bias[own / 4].at[own % 4] = from_bits(a.bias_type, bias);
    }
#pragma unroll
    for (int i = 0, token = own; i < kEach; ++i, token += 128) {
      if (token < TOKENS) shared.epilogue_x_scales[token] = scaled && X_SCALED ? a.x_scales.value(x[i]) : 1;
    }
  }
};

// The warps take the stages in turn, so that several loads of scales are under way at once. A load waits behind every
// tile that was asked for before it, so the first lap's go out after one tile each, as far as the registers allow.
inline __device__ void produce(const Arguments& a, const Work& work, Shared& shared, int warp) {
  constexpr bool kFewWords = kSteps == 1 || (W_PACKED && (X_PACKED || !X_SCALED));
  constexpr int kEarly = !ALONG_K ? 0 : kFewWords ? (STAGES - 1) / kProducerWarps + 1 : 1;
  static_assert(kEarly <= 3, "decode.py allows no more stages");
  const int lap = min(work.stages, STAGES);
  if (warp < lap) load_tiles(a, work, shared, warp, warp);
  StageLoader scales(a, work), early[] = {scales, scales, scales};
#pragma unroll
  for (int i = 0; i < kEarly; ++i) {
    if (warp + i * kProducerWarps < lap) early[i].load(work.first_stage + warp + i * kProducerWarps, a.k);
  }
  EpilogueLoader epilogue(a, work);
#pragma unroll 1
  for (int i = warp + kProducerWarps; i < lap; i += kProducerWarps) load_tiles(a, work, shared, i, i);
  __syncwarp();

  PipelineState state(warp);
#pragma unroll
  for (int i = 0; i < kEarly; ++i) {
    if (state.index >= lap) break;
    early[i].store(shared, state.slot);
    state.advance(kProducerWarps);
  }
#pragma unroll 1
  for (; state.index < work.stages; state.advance(kProducerWarps)) {
    if (ALONG_K) scales.load(work.first_stage + state.index, a.k);
    if (state.index >= STAGES) {
      shared.empty[state.slot].wait(state.parity ^ 1);
      load_tiles(a, work, shared, state.index, state.slot);
    }
    __syncwarp();
    if (ALONG_K) scales.store(shared, state.slot);
  }
  epilogue.store(shared);
}
