// Shifts MXFP8 activations under one scale for every 128 of K, and checks what that costs.
//
// The result is MXFP8 too, with the shared scales once more in float32. A CTA takes ROWS whole rows. If any of them
// would be harmed, it sets their flags and writes them all as they were. If X_WIDE, the input is quantised first, just
// as `quantize` would. If GROUPED, each row is checked against its own group's weight, and the tail is left out. If
// GATHERS, `rows` says which row of the input each one is.

#include "groups.cuh"
#include "rebase.cuh"
#include "scales.cuh"

constexpr int kSpan = THREADS * kCodes;    // of a row, for the CTA at one time
constexpr int kAhead = ROWS == 1 ? 4 : 1;  // spans that are asked of the L2 cache
constexpr int kLoads = !X_WIDE ? 1 : X_TYPE == kFloat32 ? 4 : 2;

struct Arguments {
  const u8 *data, *scale;
  i64 stride_bytes;
  Scales scales;
  int m, k;
  const u32* norms;
  uint4* codes;
  float* shared_scales;  // [K / 128, `shared_stride`], so that a stage of the GEMM finds its rows' in one run
  i64 shared_stride;
  u8 *scales_out, *flags;
  Stack stack;  // which steps from norms to norms
  const int* rows;

  __device__ int length() const { return (k + 127) / 128 * 128; }
  // The last rows come first, so that those which the GEMM starts with are still in the cache. Rows past the end
  // repeat the last one.
  __device__ int row(int i) const { return min(int(gridDim.x - 1 - blockIdx.x) * ROWS + i, m - 1); }
  __device__ int source_row(int i) const { return GATHERS ? rows[row(i)] : row(i); }
  __device__ const u8* source(int i, int start) const {
    return data + source_row(i) * stride_bytes + i64{start} * kLoads;
  }
};

inline __device__ Codes as_codes(const Words<kLoads>& loaded, u32& scale) {
  if (!X_WIDE) return {loaded.at[0], loaded.at[1], loaded.at[2], loaded.at[3]};
  Floats<4> values[4];
  float amax = 0;
#pragma unroll
  for (int i = 0; i < kCodes; ++i) values[i / 4].at[i % 4] = observed(loaded.value(X_TYPE, i), amax);
  amax = fmaxf(amax, __shfl_xor_sync(~0u, amax, 1));
  scale = e8m0_scale(amax);
  Codes codes;
#pragma unroll
  for (int i = 0; i < 4; ++i) codes.at[i] = narrow(values[i], power_of_two(2 * kE8m0One - scale));
  return codes;
}

// Adds to a row's bound on the error, and to the square of the norm that this is measured against.
inline __device__ void share_scale(Codes& codes, u32& scale, const float (&norms)[kCodes], float& error, float& size) {
  u32 top = !X_WIDE && are_zero(codes) && scale != 255 ? 0 : scale;  // other quantisers give zeros any scale
#pragma unroll
  for (int distance = X_WIDE ? 2 : 1; distance < 128 / kCodes; distance *= 2) {
    top = max(top, __shfl_xor_sync(~0u, top, distance));
  }
  top = max(top, LEAST_SHARED);
  float lost = 0, squares = 0;
  codes = shift(
      codes, scale, top, [&](int i, float value) { squares += (value * norms[i]) * (value * norms[i]); },
      [&](int i, float difference) { lost += fabsf(difference) * norms[i]; });
  const float unit = power_of_two(top > MOST_SHARED ? 255 : top);
  error += lost * unit, size += squares * unit * unit, scale = top;
}

inline __device__ void unpack_norms(const Words<2>& words, float (&norms)[kCodes]) {
#pragma unroll
  for (int i = 0; i < kCodes; i += 2) {
    const float2 both = unpack(kBfloat16, words.at[i / 2]);
    norms[i] = both.x, norms[i + 1] = both.y;
  }
}

// Each row's error and size, then the square of the weight's loss.
using Totals = float[2 * ROWS + 1];

// `last_norms` are those of the last row's weight.
template <bool kShares>
inline __device__ void write_rows(const Arguments& a, const u32* last_norms, Totals& totals) {
#pragma unroll 1
  for (int first = uniform(threadIdx.x * kCodes); first < a.k; first += kSpan) {
    const u32 start = first + threadIdx.x % 32 * kCodes;
    Words<kLoads> loaded[ROWS];
    Words<2> norm_words;
    u32 scales[ROWS] = {}, loss = 0;
    if (start < a.k) {
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        loaded[i].load(a.source(i, start));
        if (!X_WIDE) scales[i] = a.scale[a.source_row(i) * a.scales.row_stride + start / 32 * a.scales.k_stride];
        if (start + kAhead * kSpan < a.k) prefetch(a.source(i, start + kAhead * kSpan));
      }
      if (kShares) norm_words.load(a.norms + start / 2);
      // Only `prepare` re-bases a stack, and it has checked each weight's loss.
      if (kShares && !GROUPED) loss = load_bits(a.norms, kBfloat16, a.length() + start / 128);
    }
    float norms[kCodes];
    unpack_norms(norm_words, norms);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      if (GROUPED && kShares && i == ROWS - 1 && last_norms != a.norms && start < a.k) {
        norm_words.load(last_norms + start / 2);
        unpack_norms(norm_words, norms);
      }
      Codes codes = as_codes(loaded[i], scales[i]);
      if (kShares) share_scale(codes, scales[i], norms, totals[2 * i], totals[2 * i + 1]);
      if (start >= a.k) continue;
      const u64 place = i64{a.row(i)} * a.length() + start;
      a.codes[place / kCodes] = joined(codes);
      if (start % 32 == 0) a.scales_out[place / 32] = scales[i];
      if (kShares && start % 128 == 0)
        a.shared_scales[start / 128 * a.shared_stride + a.row(i)] = power_of_two(scales[i]);
    }
    pin(loss);  // so that nothing above waits for it
    if (start % 128 == 0) totals[2 * ROWS] += from_bits(kBfloat16, loss);
  }
}

// If this holds in every thread, then by Cauchy and Schwarz their sums are well within the limits.
inline __device__ bool is_clearly_safe(const Totals& own) {
  bool is_safe = own[2 * ROWS] <= MAX_WEIGHT_LOSS * MAX_WEIGHT_LOSS / THREADS;
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    const float least_norm = own[2 * i] * (sqrtf(2 * THREADS) / MAX_ROW_LOSS), size = own[2 * i + 1];
    is_safe &= (least_norm == 0 || least_norm * least_norm < size) && size <= 0x1p126f / THREADS;
  }
  return is_safe;
}

inline __device__ bool is_any_row_harmed(const Totals& totals) {
  if (!__syncthreads_or(!is_clearly_safe(totals))) return false;
  __shared__ Totals of_warps[THREADS / 32];
#pragma unroll
  for (int i = 0; i <= 2 * ROWS; ++i) {
    const float sum = warp_sum(totals[i]);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32][i] = sum;
  }
  __syncthreads();
  Totals all;
#pragma unroll
  for (int i = 0; i <= 2 * ROWS; ++i)
    all[i] = warp_sum(threadIdx.x % 32 < THREADS / 32 ? of_warps[threadIdx.x % 32][i] : 0);
  bool is_safe = sqrtf(all[2 * ROWS]) <= MAX_WEIGHT_LOSS;
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
    is_safe &= all[2 * i] <= MAX_ROW_LOSS * sqrtf(all[2 * i + 1]) && all[2 * i + 1] <= 0x1p127f;
  return !is_safe;
}

inline __device__ void rebase_rows(const Arguments& a, const u32* last_norms) {
  Totals totals = {};
  write_rows<true>(a, last_norms, totals);
  const bool harmed = is_any_row_harmed(totals);
  if (threadIdx.x < ROWS) a.flags[a.row(threadIdx.x)] = harmed;
  if (harmed) write_rows<false>(a, last_norms, totals);
}

#if GROUPED
inline __device__ void rebase_grouped_rows(Arguments a) {
  static_assert(ROWS == 2, "no row may lie between the first and the last");
  const int first = a.stack.group_of_row(a.row(0)), last = a.stack.group_of_row(a.row(1));
  if (threadIdx.x < ROWS && a.stack.is_tail(threadIdx.x ? last : first)) a.flags[a.row(threadIdx.x)] = 0;
  if (a.stack.is_tail(first)) return;
  if (a.stack.is_tail(last)) a.m = a.row(0) + 1;
  const auto* last_norms = static_cast<const u32*>(a.stack.scales(a.norms, a.stack.is_tail(last) ? first : last));
  a.norms = static_cast<const u32*>(a.stack.scales(a.norms, first));
  rebase_rows(a, last_norms);
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS, (kLoads == 4 && THREADS <= 256 ? 768 : 1024) / THREADS)
    rebase_tokens(const __grid_constant__ Arguments a) {
  let_next_kernel_start();
  if (GATHERS) wait_for_previous_kernel();
#pragma unroll
  for (int i = 0; i < ROWS * kAhead; ++i) {
    if (const int start = threadIdx.x * kCodes + i / ROWS * kSpan; start < a.k) prefetch(a.source(i % ROWS, start));
  }
  if (!GROUPED && ROWS == 1 && blockIdx.x < 8) {
    const int count = a.length() + a.length() / 128;
    for (int i = (blockIdx.x * THREADS + threadIdx.x) * 16; i < count; i += 8 * THREADS * 16)
      prefetch(reinterpret_cast<const u8*>(a.norms + i / 2));
  }
  if (!GATHERS) wait_for_previous_kernel();
#if GROUPED
  rebase_grouped_rows(a);
#else
  rebase_rows(a, a.norms);
#endif
}
