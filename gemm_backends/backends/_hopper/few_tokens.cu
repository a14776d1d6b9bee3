// A whole expert layer for a few tokens, which seldom share an expert: two launches, with no sort and no combine.
//
// A slot is one of a token's choices. `gate_up` writes every slot's intermediate in float32, and `down` sums a token's
// slots in a fixed order.

#include "gates.cuh"
#include "row_pair.cuh"

constexpr int kPairs = 32 / LANES;  // of rows, in a warp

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

inline __device__ RowPair rows_of(const Arguments& a, int expert, u32 first, u32 second) {
  auto row = [&](u32 index) {
    return Row{a.codes + expert * a.expert_stride + index * a.row_stride,
               a.scales + expert * a.scale_expert_stride + index / BLOCK_ROWS * a.scale_row_stride,
               NVFP4 ? a.global_scale.at(expert, index) : 1};
  };
  return {row(first), row(second), SCALE_K_STRIDE};
}

#if GATE
extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM) gate_up(const __grid_constant__ Arguments a) {
  const u32 across = (COLUMNS - 1) / (THREADS / LANES) + 1, slot = blockIdx.x / across, token = slot / TOP_K;
  const int own = blockIdx.x % across * (THREADS / LANES) + threadIdx.x / LANES, column = min(own, COLUMNS - 1);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const i64 expert = a.id(token, slot % TOP_K);
  if (u64(expert) >= a.experts) return;
  RowPair rows = rows_of(a, expert, column, COLUMNS + column);
  rows.load(0);
  const float gate = a.bias_at(expert, column), up = a.bias_at(expert, COLUMNS + column);
  rows.multiply(in_order(a.input + token * a.input_stride));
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
    RowPair rows = rows_of(a, expert, columns[0], columns[1]);
    rows.load(0);
    const float weight = a.weights.at(token, choice);
    const float bias[] = {a.bias_at(expert, columns[0]), a.bias_at(expert, columns[1])};
    wait_for_previous_kernel();
    const u8* const input = a.input + (token * TOP_K + choice) * a.input_stride;
    rows.multiply([&](u32 step, u32 own, u32 rest) { return input + 4 * place_between(step, own, rest); });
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
