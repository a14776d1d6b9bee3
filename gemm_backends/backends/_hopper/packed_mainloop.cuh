// The packed kernel's mainloop. A thread converts 64 neighbouring codes of two rows in each stage, so that it needs few
// loads and few scales. That is not the order along K in which wgmma takes them, so the tokens come rearranged to
// match.
#pragma once

#include "codes.cuh"
#include "e2m1.cuh"
#include "packed_shared.cuh"
#include "wgmma.cuh"

using Accumulators = float[TOKENS / 2];
// The converted weight is this much too small, since the factor for NVFP4's largest scale must be a 16-bit number.
constexpr float kShortfall = NVFP4 ? 0x1p8f : 1;

// A thread's two rows are a gate and its up row, or else neighbours, which it writes as one word. Every other thread
// has those the wrong way round, which keeps the loads free of bank conflicts.
struct ThreadCoords {
  const int group = threadIdx.x % kTeamThreads / 4, row = kept(GATE ? group : 2 * group + group % 2);
  const u32 quarter = kept(threadIdx.x % 4), team = TEAMS == 1 ? 0 : uniform(threadIdx.x / kTeamThreads);

  __device__ int row_of(int which) const { return !which ? row : GATE ? row + kRows / 2 : row ^ 1; }
};

inline __device__ u32 row_scale(const Arguments& a, const Tile& tile, const TileScales& scales, int row) {
  return scales.w[row] >> tile.valid_row(a, row) % 4 * 8 & 0xFF;
}

// A stage of the weight, as one thread sees it. Each box of the tokens meets four registers in each of four wgmmas.
struct WeightStage {
  const Shared& shared;
  const ThreadCoords& thread;
  const u32 offsets;  // from a row's scales to their `magnitudes`, in each byte
  u32 slot, scales[2], codes[2][4];
  uint2 magnitudes[2];
  bool is_large = false;

  __device__ void begin(u32 landed) {
    slot = landed;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u8* const own = shared.scales[slot][thread.row_of(i)] + thread.quarter * (kScaleBytes / 4);
      scales[i] = NVFP4 ? *reinterpret_cast<const u32*>(own) : *reinterpret_cast<const u16*>(own);
    }
    if (NVFP4) return;
    scales[0] |= scales[1] << 16;
    if (X_WIDE) is_large = __any_sync(~0u, scales[0] & 0x80808080);
    if (!X_WIDE) scales[0] = ((scales[0] & 0x0F0F0F0F) + offsets) * 8 & 0x78787878;
  }

  __device__ u32 byte_of(int which, int half) const { return __byte_perm(scales[0], 0, 0x4440 + 2 * which + half); }

  __device__ void load(int half) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = thread.row_of(i), piece = (2 * thread.quarter + half) ^ row % 8;
      const uint4 four = *reinterpret_cast<const uint4*>(shared.w[slot] + row * 128 + piece * 16);
      codes[i][0] = four.x, codes[i][1] = four.y, codes[i][2] = four.z, codes[i][3] = four.w;
      const u8* const entry = reinterpret_cast<const u8*>(shared.magnitudes) + byte_of(i, half);
      if (!X_WIDE) magnitudes[i] = *reinterpret_cast<const uint2*>(entry);
    }
  }

#if X_WIDE
  __device__ u32 times_scale(u32 pair, int which, int box) const {
    if (!NVFP4) return fold(pair, power_of_two(min(byte_of(which, box / 2), kE8m0One) + 126));
    const uint2 halves = widen(scales[which]);
    if (X_TYPE == kBfloat16) return fold(pair, as_floats(halves).at[box] * (0x1p126f / kShortfall));
    const u32 both = __byte_perm(box < 2 ? halves.x : halves.y, 0, box % 2 ? 0x3232 : 0x1010);
    return multiply_halves(pair, multiply_halves(both, 0x54005400));  // 2^14 / kShortfall
  }

  __device__ void convert(int box, u32 (&left)[4][4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int which = i % 2, word = i / 2;
      u32 pairs[4];
      widen_e2m1<X_TYPE>(codes[which][box % 2 * 2 + word], pairs);
#pragma unroll
      for (int j = 0; j < 4; ++j) left[2 * word + j / 2][j % 2 * 2 + which] = times_scale(pairs[j], which, box);
    }
    if (NVFP4 || !is_large) return;
      // The factor for a scale above one has no BF16, so it comes in two steps.
#pragma unroll
    for (int i = 0; i < 16; ++i)
      left[i / 4][i % 4] = fold(left[i / 4][i % 4], from_e8m0(max(byte_of(i % 2, box / 2), kE8m0One)));
  }
#else
  __device__ void convert(int, u32 (&left)[4][4]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const uint2 eight = e2m1_as_e4m3(codes[i][word], magnitudes[i]);
        left[word][i] = eight.x, left[word][2 + i] = eight.y;
      }
    }
  }
#endif
};

struct Mainloop {
  Shared& shared;
  const ThreadCoords& thread;
  const u32 first_box = uniform(tile_descriptor(shared.x, 0));
  WeightRing::Place w_at{thread.team};
  TokenRing::Place x_at{thread.team};

  // 16-bit wgmma accumulates in float32. FP8 wgmma does not, so its results are promoted at every 128 of K.
  template <int kAcc>
  __device__ void multiply(int box, int piece, bool is_last, const u32 (&left)[4][4], float (&acc)[kAcc]) {
    if (box % SLOT_BOXES == 0 && piece == 0)
      (ARRANGES ? shared.arranged : shared.x_ring.full)[x_at.slot].wait(x_at.parity);
    const u32 tokens = first_box + (x_at.slot * SLOT_BOXES + box % SLOT_BOXES) * (kBoxBytes / 16) + piece * kAcc * 16;
    float partial[kAcc];
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) wgmma(X_WIDE ? acc : partial, left[i], tokens + i * 32 / 16, X_WIDE || i);
    wgmma_commit();
    wgmma_wait(0);
    // An arrival can overtake a load from shared memory, so a slot is given back only once its last has been used.
    if (piece == 0 && box == kBoxes / 2) shared.w_ring.release(w_at, TEAMS);
    if (is_last && box % SLOT_BOXES == SLOT_BOXES - 1) shared.x_ring.release(x_at, TEAMS);
    pin(X_WIDE ? acc : partial);
#pragma unroll
    for (int i = 0; !X_WIDE && i < kAcc; ++i) acc[i] += partial[i], pin(acc[i]);
  }

  __device__ void load(int box, WeightStage& weight) {
    if (box == 0) shared.w_ring.wait_until_full(w_at), weight.begin(w_at.slot);
    if (box % (kBoxes / 2) == 0) weight.load(box / (kBoxes / 2));
  }

  // For the first `kTokens`. Beside wide tokens a box is loaded while the one before it is multiplied. Converting
  // ahead gains nothing, since the tensor cores share the registers' ports with every other instruction.
  template <int kTokens>
  __device__ void add_stages(int stages, WeightStage& weight, Accumulators& all) {
    constexpr int kAcc = (kTokens < WIDTH ? kTokens : WIDTH) / 2, kPieces = kTokens / 2 / kAcc;
    auto& acc = reinterpret_cast<float(&)[kPieces][kAcc]>(all);
    if (X_WIDE) load(0, weight);
#pragma unroll 1
    for (; stages > 0; --stages) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        u32 left[4][4];
        if (!X_WIDE) load(box, weight);
        weight.convert(box, left);
#pragma unroll
        for (int i = 0; i < 16; ++i) pin(left[i / 4][i % 4]);
        if (X_WIDE && (box + 1 < kBoxes || stages > 1)) load((box + 1) % kBoxes, weight);
#pragma unroll
        for (int piece = 0; piece < kPieces; ++piece) multiply(box, piece, piece == kPieces - 1, left, acc[piece]);
      }
    }
  }

  __device__ void run(const Arguments& a, const Tile& tile, const TileScales& scales, Accumulators& acc) {
    const int stages = (uniform(tile.end_stage - tile.first_stage) + TEAMS - 1 - thread.team) / TEAMS;
    if (stages == 0) return;
    u32 offsets = 0;
    if (!X_WIDE) shared.w_ring.wait_until_full(w_at);
#pragma unroll
    for (int i = 0; !X_WIDE && i < 2; ++i)
      offsets |= (8 - row_scale(a, tile, scales, thread.row_of(i)) & 15) * (0x0101 << 16 * i);
    WeightStage weight{shared, thread, offsets};
    if constexpr (TOKENS == 256) {
      const int tokens = uniform(tile.tokens);
      if (GROUPED && tokens <= 64) return add_stages<64>(stages, weight, acc);
      if (tokens <= 128) return add_stages<128>(stages, weight, acc);
    }
    add_stages<TOKENS>(stages, weight, acc);
  }
};
