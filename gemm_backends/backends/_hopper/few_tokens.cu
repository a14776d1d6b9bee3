// A whole expert layer for a few tokens, which seldom share an expert: two launches, with no sort and no combine.
//
// A slot is one of a token's choices. `gate_up` writes every slot's intermediate in float32, and `down` sums a token's
// slots in a fixed order. The time is that of reading the weights, which go straight to registers and meet one row
// each, so the tensor cores would be of no use. LANES threads share two rows, and take 16 bytes at a time, in batches
// of BATCH loads for each row that are under way together. A thread's share is small, so the layer's sizes are
// constants: working with them would take as many instructions as multiplying.

#include "codes.cuh"
#include "e2m1.cuh"
#include "gates.cuh"
#include "hopper.cuh"

constexpr int kPairs = 32 / LANES;                                  // of rows, in a warp
constexpr int kPiece = FOUR_BIT ? 32 : 16, kStep = LANES * kPiece;  // of K
constexpr bool kEven = DEPTH % (BATCH * kStep) == 0;

struct Strided {
  const void* data;
  i64 row_stride, column_stride;
  int type;

  __device__ float at(int row, int column) const {
    return load_wide(data, type, row * row_stride + column * column_stride);
  }
};

struct Arguments {
  const u8 *input, *codes, *scales;  // the strides of these three are in bytes
  i64 input_stride, row_stride, expert_stride, scale_row_stride, scale_expert_stride;
  Strided global_scale, ids, weights, bias;  // the ids' `type` is whether they have 64 bits
  void* out;
  i64 out_row_stride, out_column_stride;
  int out_type, experts;

  __device__ float bias_at(int expert, int column) const { return BIASED ? bias.at(expert, column) : 0; }
  __device__ i64 id(int token, int choice) const {
    const i64 index = token * ids.row_stride + choice * ids.column_stride;
    return ids.type ? static_cast<const i64*>(ids.data)[index] : static_cast<const int*>(ids.data)[index];
  }
};

// The intermediate lies so that the lanes of `down` load neighbours. A column is a step's, plus a lane's, plus the
// rest.
inline __device__ u32 place_between(u32 step, u32 own, u32 rest) {
  return step + (rest / 4 * DOWN_LANES + own / DOWN_PIECE) * 4 + rest % 4;
}

// This thread's share of two rows of one expert. A scale serves BLOCK_K of K.
struct RowPair {
  static constexpr bool kSameBlocks = kStep % BLOCK_K == 0;  // of each step, for a lane
  const int own = threadIdx.x % LANES * kPiece;
  const u8 *codes[2], *scales[2];
  uint4 loaded[BATCH][2];
  u32 loaded_scales[BATCH][2];
  float totals[2] = {}, global_scales[2];

  __device__ RowPair(const Arguments& a, int expert, int first, int second) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 row = i ? second : first;
      codes[i] = a.codes + expert * a.expert_stride + row * a.row_stride + threadIdx.x % LANES * 16;
      global_scales[i] = NVFP4 ? a.global_scale.at(expert, row) : 1;
      scales[i] = a.scales + expert * a.scale_expert_stride + row / BLOCK_ROWS * a.scale_row_stride;
      if (kSameBlocks) scales[i] += u32(own) / BLOCK_K * SCALE_K_STRIDE;
    }
  }

  __device__ void load(int start) {
#pragma unroll
    for (int piece = 0; piece < BATCH; ++piece) {
      const u32 k = start + piece * kStep;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (!kEven && k + own >= DEPTH) continue;
        loaded[piece][i] = load_streaming(codes[i] + k / (kPiece / 16));
        const u8* const scale = scales[i] + (kSameBlocks ? k : k + own) / BLOCK_K * SCALE_K_STRIDE;
        loaded_scales[piece][i] = E8M0    ? *scale
                                  : NVFP4 ? *reinterpret_cast<const u16*>(scale)
                                          : *reinterpret_cast<const u32*>(scale);
      }
    }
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

  __device__ void add(int start, const u8* input) {
    constexpr int kLoads = X_TYPE == kFloat32 ? 4 : 2, kSixteens = kPiece / 16;
#pragma unroll
    for (int part = 0; part < BATCH * kSixteens; ++part) {
      const int piece = part / kSixteens, sixteen = part % kSixteens;
      const u32 k = start + piece * kStep;
      if (!kEven && k + own >= DEPTH) continue;
      Words<kLoads> x;
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        const u32 first =
            GATE ? (own + k + 16 * sixteen) * kLoads + 16 * j : 4 * place_between(k, own, 16 * sixteen + 4 * j);
        reinterpret_cast<uint4*>(x.at)[j] = *reinterpret_cast<const uint4*>(input + first);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float sum = 0;
#pragma unroll
        for (int j = 0; j < 16; ++j) sum += code(loaded[piece][i], sixteen, j) * x.value(X_TYPE, j);
        totals[i] += sum * (FOUR_BIT ? 0x1p14f : 1) * scale(loaded_scales[piece][i], sixteen);
      }
    }
  }

  // After `load(0)`. Every lane gets the totals.
  __device__ void multiply(const u8* input) {
#pragma unroll(DEPTH <= 2 * BATCH * kStep ? 2 : 1)
    for (int start = 0; start < DEPTH; start += BATCH * kStep) {
      if (start) load(start);
      add(start, input);
    }
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
#pragma unroll
      for (float& total : totals) total += __shfl_xor_sync(~0u, total, distance);
    }
    totals[0] *= global_scales[0], totals[1] *= global_scales[1];
  }
};

#if GATE
extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM) gate_up(const __grid_constant__ Arguments a) {
  const u32 across = (COLUMNS - 1) / (THREADS / LANES) + 1, slot = blockIdx.x / across, token = slot / TOP_K;
  const int own = blockIdx.x % across * (THREADS / LANES) + threadIdx.x / LANES, column = min(own, COLUMNS - 1);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const i64 expert = a.id(token, slot % TOP_K);
  if (u64(expert) >= a.experts) return;
  RowPair rows(a, expert, column, COLUMNS + column);
  rows.load(0);
  const float gate = a.bias_at(expert, column), up = a.bias_at(expert, COLUMNS + column);
  rows.multiply(a.input + token * a.input_stride);
  const u32 in_step = own % (DOWN_LANES * DOWN_PIECE),
            place = place_between(own - in_step, in_step, in_step % DOWN_PIECE);
  if (threadIdx.x % LANES == 0 && own < COLUMNS)
    static_cast<float*>(a.out)[slot * a.out_row_stride + place] = gated(gate + rows.totals[0], up + rows.totals[1]);
}
#else
// CHOICES warps share their columns, and take the token's slots in turn. `gate_up` lets this kernel start only once it
// has itself waited, and writes nothing but the intermediate: so all else is read while it still runs.
extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM) down(const __grid_constant__ Arguments a) {
  constexpr int kColumns = THREADS / 32 / CHOICES * 2 * kPairs;
  __shared__ float sums[CHOICES][kColumns];
  let_next_kernel_start();
  const u32 across = (COLUMNS - 1) / kColumns + 1, token = blockIdx.x / across, warp = threadIdx.x / 32;
  const int first = blockIdx.x % across * kColumns, own = 2 * (warp / CHOICES * kPairs + threadIdx.x % 32 / LANES);
  const int columns[] = {min(first + own, COLUMNS - 1), min(first + own + 1, COLUMNS - 1)};
  float totals[2] = {};
#pragma unroll 1
  for (int choice = warp % CHOICES; choice < TOP_K; choice += CHOICES) {
    const i64 expert = a.id(token, choice);
    if (u64(expert) >= a.experts) {
      if (expert != -1 && expert != a.experts) totals[0] = totals[1] = not_a_number();
      continue;
    }
    RowPair rows(a, expert, columns[0], columns[1]);
    rows.load(0);
    const float weight = a.weights.at(token, choice);
    const float bias[] = {a.bias_at(expert, columns[0]), a.bias_at(expert, columns[1])};
    wait_for_previous_kernel();
    rows.multiply(a.input + (token * TOP_K + choice) * a.input_stride);
#pragma unroll
    for (int i = 0; i < 2; ++i) totals[i] += weight * (bias[i] + rows.totals[i]);
  }
  wait_for_previous_kernel();
  if (threadIdx.x % LANES < 2) sums[warp % CHOICES][own + threadIdx.x % 2] = threadIdx.x % 2 ? totals[1] : totals[0];
  __syncthreads();
  if (threadIdx.x >= kColumns || first + threadIdx.x >= COLUMNS) return;
  float total = 0;
#pragma unroll
  for (int i = 0; i < CHOICES; ++i) total += sums[i][threadIdx.x];
  store_wide(a.out, a.out_type, token * a.out_row_stride + (first + threadIdx.x) * a.out_column_stride, total);
}
#endif
