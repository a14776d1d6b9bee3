// The decode kernel's fetching warpgroup, which keeps the ring of stages full.

// More fetching warps than stages could lap one another, which a barrier's parity would not show.
constexpr int kFetchers = STAGES < 4 ? STAGES : 4;

// Loads one operand's scales for a warp's stage, a row to a lane. kPacked: a stage's four are one aligned word, or, if
// kRepeated, the row's only byte four times.
template <int kCount, bool kPacked, bool kRepeated = false>
struct ScaleFetcher {
  static constexpr int kEach = (kCount + 31) / 32;
  const Scales& scales;
  const u8* rows[kEach];
  u32 loaded[kEach][kPacked ? 1 : kSteps];

  __device__ ScaleFetcher(const void* base, const Scales& scales, int first, int count) : scales(scales) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      rows[i] = scales.of_row(base, first + place(i), count);
      if (kRepeated) loaded[i][0] = 0x01010101u * *rows[i];
    }
  }

  static __device__ int place(int i) { return (32 * i + threadIdx.x % 32) % kCount; }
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

  // `moderate` is for packed scales, which then take much less work. This warp delays the multiplying ones.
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

using WeightScales = ScaleFetcher<W_UNIFORM ? 1 : kRows, W_PACKED, W_REPEATED>;
using TokenScales = ScaleFetcher<TOKENS, X_PACKED>;

inline __device__ void store_scales(const WeightScales& w, const TokenScales& x, StageScales& target) {
  const bool moderate = (DIRECT || W_PACKED) && w.all_moderate();
  Floats<kSteps> w_values[WeightScales::kEach];
  w.convert(w_values, moderate);
#pragma unroll
  for (int i = 0; i < (W_UNIFORM ? 0 : WeightScales::kEach); ++i) target.w[w.place(i)] = w_values[i];

  const bool folds = DIRECT && moderate && (!X_SCALED || x.all_one());
  if (DIRECT && threadIdx.x % 32 == 0) target.folds = folds;
  if (!X_SCALED || folds) return;
  Floats<kSteps> x_values[TokenScales::kEach];
  x.convert(x_values, X_PACKED && x.all_moderate());
#pragma unroll
  for (int i = 0; i < TokenScales::kEach * kSteps; ++i) {
    const int step = i % kSteps;
    const float value = x_values[i / kSteps].at[step] * (W_UNIFORM ? w_values[0].at[step] : 1);
    if (x.stores()) target.x[step][column_place(x.place(i / kSteps))] = value;
  }
}

inline __device__ void fetch_tiles(const Arguments& a, const Work& work, Shared& shared, int turn, int slot) {
  if (threadIdx.x % 32 != 0) return;
  const int stage = work.first_stage + turn;
  const u32 tiles = shared_address(shared.tiles[slot]);
  Barrier& full = shared.full[slot];
  full.arrive_expecting(kWeightTile + kTokenBytes * 128 * a.tile_tokens);
  fetch(tiles, a.w, a.stack.first_row(work.group) + work.row, stage * kStageK, full);
#pragma unroll
  for (int box = 0; box < kTokenBytes; ++box) {
    fetch(tiles + kWeightTile + box * kTokenBox, a.x, work.token, (stage * kTokenBytes + box) * 128, full);
  }
}

// The warps take the stages in turn, so that several loads of scales are under way at once.
inline __device__ void fetch_stages(const Arguments& a, const Work& work, Shared& shared, int warp) {
#pragma unroll 1
  for (int turn = warp; turn < min(work.stages, STAGES); turn += kFetchers) fetch_tiles(a, work, shared, turn, turn);
  __syncwarp();
  WeightScales w_scales(a.stack.scales(a.w_scale, work.group), a.w_scales, work.row, a.n);
  TokenScales x_scales(a.x_scale, a.x_scales, work.token, a.m);
#pragma unroll 1
  for (Turn turn(warp); turn.index < work.stages; turn.advance(kFetchers)) {
    if (ALONG_K) w_scales.load(work.first_stage + turn.index, a.k);
    if (ALONG_K && X_SCALED) x_scales.load(work.first_stage + turn.index, a.k);
    if (turn.index >= STAGES) {
      shared.empty[turn.slot].wait(turn.parity ^ 1);
      fetch_tiles(a, work, shared, turn.index, turn.slot);
    }
    __syncwarp();
    if (ALONG_K) {
      store_scales(w_scales, x_scales, shared.scales[turn.slot]);
      shared.full[turn.slot].arrive();
    }
  }
}
