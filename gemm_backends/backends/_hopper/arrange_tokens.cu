// Copies the tokens into the order along K in which the packed kernel's threads hold the weight, in whole stages of
// 256. On the way it may gather their rows, and quantise wide ones to rowwise e4m3. `lanes` threads share a row.
//
// A thread takes eight values from each quarter of a stage. Those are what four neighbouring threads of the GEMM
// have in one word each, and the GEMM wants a register's worth from each quarter in turn.

#include "e2m1.cuh"
#include "hopper.cuh"

constexpr int kBytes = X_WIDE ? 2 : 1, kRegisters = X_WIDE && !QUANTISES ? 4 : 2;  // the latter for eight values

struct Arguments {
  const u8* data;
  const float* scale;
  const int* rows;
  i64 stride_bytes, scale_stride;
  int m, k, lanes;
  uint4* arranged;
  float* new_scale;
};

struct Share {
  Words<1> quarters[4];

  __device__ Share(const Arguments& a, const u8* row, int index) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int start = index / 8 * 256 + i * 64 + index % 8 * 8;
      if (start >= a.k) continue;
      if (X_WIDE) {
        quarters[i].load(row + start * kBytes);
      } else {
        const uint2 codes = *reinterpret_cast<const uint2*>(row + start);
        quarters[i].at[0] = codes.x, quarters[i].at[1] = codes.y;
      }
    }
  }

  __device__ void observe(float& amax) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) observed(quarters[i / 8].value(X_TYPE, i % 8), amax);
  }

  __device__ u32 word(int quarter, int which, float inverse) const {
    const Words<1>& own = quarters[quarter];
    if (!X_WIDE) return own.at[which];
    if (!QUANTISES) return arranged_word(own.at, which / 2, which % 2);
    Floats<4> values;
    float ignored = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) values.at[i] = observed(own.value(X_TYPE, 4 * which + i), ignored);
    return narrow(values, inverse);
  }
};

inline __device__ float largest_in_row(float amax, u32 warps) {
  __shared__ u32 of_warps[32];
  const u32 own = __reduce_max_sync(~0u, __float_as_uint(amax)), lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  if (warps == 1) return __uint_as_float(own);
  if (lane == 0) of_warps[warp] = own;
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(~0u, lane < warps ? of_warps[warp / warps * warps + lane] : 0));
}

extern "C" __global__ void __launch_bounds__(1024) arrange_tokens(const __grid_constant__ Arguments a) {
  let_next_kernel_start();
  const int lane = threadIdx.x % a.lanes, row = blockIdx.x * (blockDim.x / a.lanes) + threadIdx.x / a.lanes;
  const int shares = ((a.k - 1) / 256 + 1) * 8;
  if (!GATHERS && row < a.m && 64 * lane < a.k * kBytes) prefetch(a.data + row * a.stride_bytes + 64 * lane);
  wait_for_previous_kernel();
  const int source = GATHERS ? a.rows[min(row, a.m - 1)] : min(row, a.m - 1);
  const u8* const data = a.data + source * a.stride_bytes;
  Share own(a, data, lane);
  float scale = X_WIDE ? 0 : a.scale[source * a.scale_stride];
  if (QUANTISES) {
    float amax = 0;
#pragma unroll 1
    for (int index = lane + a.lanes; index < shares; index += a.lanes) Share(a, data, index).observe(amax);
    own.observe(amax);
    scale = float32_scale(largest_in_row(amax, a.lanes / 32));
  }
  if (row >= a.m) return;
  if (kRegisters == 2 && lane == 0) a.new_scale[row] = scale;
  const float inverse = 1 / scale;
#pragma unroll 1
  for (int index = lane; index < shares; own = Share(a, data, index += a.lanes)) {
    uint4* const target = a.arranged + (i64{row} * shares + index) * kRegisters;
#pragma unroll
    for (int i = 0; i < kRegisters; ++i)
      target[i] = {own.word(0, i, inverse), own.word(1, i, inverse), own.word(2, i, inverse), own.word(3, i, inverse)};
  }
}
