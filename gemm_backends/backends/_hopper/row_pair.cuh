// Two rows of a weight times one token. The time is that of reading the weight, which goes straight to registers and
// meets one row, so the tensor cores would be of no use.
//
// LANES threads share the two rows, and take 16 bytes at a time, in batches of BATCH loads for each row that are under
// way together. A thread's share is small, so the length, DEPTH, is a constant: working with it would take as many
// instructions as multiplying.
#pragma once

#include "e2m1.cuh"
#include "hopper.cuh"

constexpr int kPiece = FOUR_BIT ? 32 : 16, kStep = LANES * kPiece;  // of K
constexpr int kTokenBytes = X_TYPE == kFloat32 ? 4 : 2;
constexpr bool kEven = DEPTH % (BATCH * kStep) == 0;

struct Row {
  const u8 *codes, *scales;  // a scale serves BLOCK_K of K
  float global_scale;
};

// Where a token's value lies, by its place along K: a step's, plus a lane's, plus the rest.
inline __device__ auto in_order(const u8* token) {
  return [=](u32 step, u32 own, u32 rest) { return token + (step + own + rest) * kTokenBytes; };
}

// This thread's share.
struct RowPair {
  static constexpr bool kSameBlocks = kStep % BLOCK_K == 0;  // of each step, for a lane
  const int own = threadIdx.x % LANES * kPiece;
  Row rows[2];
  const u32 scale_stride;  // in bytes
  uint4 loaded[BATCH][2];
  u32 loaded_scales[BATCH][2];
  float totals[2] = {};

  __device__ RowPair(const Row& first, const Row& second, u32 scale_stride)
      : rows{first, second}, scale_stride(scale_stride) {
#pragma unroll
    for (Row& row : rows) {
      row.codes += threadIdx.x % LANES * 16;
      if (kSameBlocks) row.scales += u32(own) / BLOCK_K * scale_stride;
    }
  }

  template <typename Visit>
  __device__ void for_pieces(int start, Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * BATCH; ++i) {
      const u32 k = start + i / 2 * kStep;
      if (kEven || k + own < DEPTH) visit(i / 2, i % 2, k);
    }
  }

  __device__ void load(int start) {
    for_pieces(start,
               [&](int piece, int i, u32 k) { loaded[piece][i] = load_streaming(rows[i].codes + k / (kPiece / 16)); });
    for_pieces(start, [&](int piece, int i, u32 k) {
      const u8* const scale = rows[i].scales + (kSameBlocks ? k : k + own) / BLOCK_K * scale_stride;
      loaded_scales[piece][i] = E8M0    ? *scale
                                : NVFP4 ? *reinterpret_cast<const u16*>(scale)
                                        : *reinterpret_cast<const u32*>(scale);
    });
  }

  // Of a piece's sixteen values.
  static __device__ float code(const uint4& piece, int sixteen, int index) {
    const u32 words[] = {piece.x, piece.y, piece.z, piece.w};
    if (!FOUR_BIT) return as_floats(widen(words[index / 4])).at[index % 4];
    u32 pairs[4];
    widen_e2m1<kFloat16>(words[2 * sixteen + index / 8], pairs);
    const float2 both = unpack(kFloat16, pairs[index % 4]);
    return index % 8 < 4 ? both.x : both.y;
  }

  static __device__ float scale(u32 bits, int sixteen) {
    return E8M0 ? from_e8m0(bits) : NVFP4 ? as_floats(widen(bits)).at[sixteen] : __uint_as_float(bits);
  }

  template <typename Token>
  __device__ void add(int start, Token token) {
    constexpr int kLoads = kTokenBytes, kSixteens = kPiece / 16;
#pragma unroll
    for (int part = 0; part < BATCH * kSixteens; ++part) {
      const int piece = part / kSixteens, sixteen = part % kSixteens;
      const u32 k = start + piece * kStep;
      if (!kEven && k + own >= DEPTH) continue;
      Words<kLoads> x;
#pragma unroll
      for (int j = 0; j < kLoads; ++j)
        reinterpret_cast<uint4*>(x.at)[j] =
            *reinterpret_cast<const uint4*>(token(k, own, 16 * sixteen + 16 / kLoads * j));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float sum = 0;
#pragma unroll
        for (int j = 0; j < 16; ++j) sum += code(loaded[piece][i], sixteen, j) * x.value(X_TYPE, j);
        totals[i] += sum * (FOUR_BIT ? 0x1p14f : 1) * scale(loaded_scales[piece][i], sixteen);
      }
    }
  }

  // After `load(0)`. Every lane gets its warp's totals.
  template <typename Token>
  __device__ void multiply(Token token) {
#pragma unroll(DEPTH <= 2 * BATCH * kStep ? 2 : 1)
    for (int start = 0; start < DEPTH; start += BATCH * kStep) {
      if (start) load(start);
      add(start, token);
    }
#pragma unroll
    for (int distance = 1; distance < min(LANES, 32); distance *= 2) {
#pragma unroll
      for (float& total : totals) total += __shfl_xor_sync(~0u, total, distance);
    }
    totals[0] *= rows[0].global_scale, totals[1] *= rows[1].global_scale;
  }
};
