// Quantises a matrix as it lies (STRAIGHT), transposed (FLIPPED) or both ways from one read, to the bytes of
// quantize_torch.py. A CTA takes a tile of 128 by 128, and each thread a patch of 8 by 8.
//
// A line is a row of a result. A scale serves BLOCK values of a line, or for 0 all of it. If ONE_SCALE it serves as
// many lines too. A block that is larger than a tile needs `measure_tiles` first.

#include "codes.cuh"
#include "hopper.cuh"

constexpr int kTile = 128, kPatch = 8, kPatches = kTile / kPatch, kThreads = kPatches * kPatches;
constexpr int kLoads = X_TYPE == kFloat32 ? 2 : 1, kWords = 4 * kLoads, kBlocks = BLOCK ? kTile / BLOCK : 1;
constexpr int kCtas = kLoads == 2 ? 2 : STRAIGHT && FLIPPED ? 3 : 4;  // on an SM, with registers to spill none
constexpr int kPitch = kTile + 4;  // of maxima in shared memory, so that a warp's stores meet different banks

struct Result {
  u8* codes;
  void* scales;
  float* maxima;  // [parts, lines in whole tiles]
  i64 line_stride, block_stride;
  int lines, length, blocks, parts;  // past the input's end a line holds zeros

  template <typename Scale>
  __device__ void write_scale(int line, int block, Scale scale) const {
    static_cast<Scale*>(scales)[line * line_stride + block * block_stride] = scale;
  }
};

struct Arguments {
  const u8* x;
  i64 stride_bytes;
  int rows, columns, down, across;
  const void* found;  // for one scale in all: `count` maxima, or else that scale
  float* maxima;      // where `measure_tiles` leaves those
  int count, found_type, is_scale, band;
  Result results[2];
};

inline __device__ constexpr bool is_wanted(int side) { return side ? FLIPPED : STRAIGHT; }
inline __device__ int patch_row() { return threadIdx.x / kPatches; }
inline __device__ int patch_column() { return threadIdx.x % kPatches; }

// These work on the one or two values in a word of x. Infinity becomes NaN, which `larger` skips.
inline __device__ u32 finite_or_nan(u32 word) {
  if (X_TYPE == kFloat32) return __float_as_uint(fmaf(__uint_as_float(word), 0, __uint_as_float(word)));
  if (X_TYPE == kFloat16) asm("fma.rn.f16x2 %0, %0, %1, %0;" : "+r"(word) : "r"(0));
  if (X_TYPE == kBfloat16) asm("fma.rn.bf16x2 %0, %0, %1, %0;" : "+r"(word) : "r"(0));
  return word;
}
// In magnitude, with any sign.
inline __device__ u32 larger(u32 one, u32 other) {
  if (X_TYPE == kFloat32) return __float_as_uint(fmaxf(__uint_as_float(one), fabsf(__uint_as_float(other))));
  if (X_TYPE == kFloat16) asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(one) : "r"(other));
  if (X_TYPE == kBfloat16) asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(one) : "r"(other));
  return one;
}
inline __device__ float largest_in(u32 word) {
  if (X_TYPE == kFloat32) return __uint_as_float(word);
  return fmaxf(fabsf(unpack(X_TYPE, word).x), fabsf(unpack(X_TYPE, word).y));
}

struct Tile {
  int i, j;
  Words<kLoads> patch[kPatch];

  // Tiles go down the columns of a band, so that both results are written in long runs.
  __device__ Tile(const Arguments& a, u32 index) {
    const u32 top = index / (a.band * a.across) * a.band, height = min(a.band, a.down - int(top));
    const u32 own = index - top * a.across;
    i = top + own % height, j = own / height;
  }
  __device__ void load(const Arguments& a) {
    const int row = i * kTile + patch_row() * kPatch, column = j * kTile + patch_column() * kPatch;
    const u8* const first = a.x + row * a.stride_bytes + i64{column} * 2 * kLoads;
#pragma unroll
    for (int r = 0; r < kPatch; ++r) {
      if (row + r < a.rows && column < a.columns) patch[r].load(first + r * a.stride_bytes);
    }
#pragma unroll
    for (int i = 0; i < kPatch * kWords; ++i) patch[i / kWords].at[i % kWords] = finite_or_nan(word(i));
  }
  __device__ u32 word(int index) const { return patch[index / kWords].at[index % kWords]; }
  __device__ float at(int row, int column) const { return patch[row].value(X_TYPE, column); }
  __device__ float largest() const {
    u32 most = 0;
#pragma unroll
    for (int i = 0; i < kPatch * kWords; ++i) most = larger(most, word(i));
    return largest_in(most);
  }
  __device__ int first_line(int side) const { return (side ? j : i) * kTile; }
  __device__ int along(int side) const { return side ? i : j; }
};

inline __device__ float most_in_cta(float value) {
  __shared__ u32 of_warps[kThreads / 32];
  u32 bits = __reduce_max_sync(~0u, __float_as_uint(value));
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = bits;
  __syncthreads();
#pragma unroll
  for (const u32 other : of_warps) bits = max(bits, other);
  return __uint_as_float(bits);
}

// The maxima of one line's blocks in the tile. The first 128 threads get the rows', and the others the columns'.
inline __device__ void measure_lines(const Tile& tile, float (&amax)[kBlocks]) {
  __shared__ Floats<4> of_patches[2][kPatches][kPitch / 4];
  u32 of_rows[kPatch] = {};
  Words<kLoads> of_columns;
#pragma unroll
  for (int i = 0; i < kPatch * kWords; ++i) {
    of_rows[i / kWords] = larger(of_rows[i / kWords], tile.word(i));
    of_columns.at[i % kWords] = larger(of_columns.at[i % kWords], tile.word(i));
  }
  Floats<4> own[2][2];
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    own[0][i / 4].at[i % 4] = largest_in(of_rows[i]), own[1][i / 4].at[i % 4] = of_columns.value(X_TYPE, i);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (STRAIGHT) of_patches[0][patch_column()][2 * patch_row() + half] = own[0][half];
    if (FLIPPED) of_patches[1][patch_row()][2 * patch_column() + half] = own[1][half];
  }
  __syncthreads();
  const int side = threadIdx.x / kTile, line = threadIdx.x % kTile;
#pragma unroll
  for (int part = 0; part < kPatches; ++part) {
    float& block = amax[part * kBlocks / kPatches];
    if (is_wanted(side)) block = fmaxf(block, fabsf(of_patches[side][part][line / 4].at[line % 4]));
  }
}

// As an E8M0 byte for blocks of 32.
inline __device__ auto scale_for(float amax) {
#if BLOCK == 32
  return u8(max(int(__float_as_uint(amax) + 0x1FFFFF >> 23) - (E5M2 ? 15 : 8), 0));
#else
  return fmaxf(amax / (E5M2 ? 57344 : 448), 0x1p-126f);
#endif
}
inline __device__ float inverse_of(u8 scale) { return power_of_two(2 * kE8m0One - scale); }
inline __device__ float inverse_of(float scale) { return 1 / scale; }

// The factors for a patch's eight rows and eight columns.
using Inverses = Floats<4>[2][2];

#if ONE_SCALE
inline __device__ void choose_scales(const Arguments& a, const Tile& tile, Inverses& inverses) {
  float found = BLOCK ? tile.largest() : 0;
#pragma unroll 1
  for (int i = threadIdx.x; !BLOCK && i < a.count; i += kThreads) {
    found = fmaxf(found, load_wide(a.found, a.found_type, i));
  }
  found = most_in_cta(found);
  const float scale = a.is_scale ? found : scale_for(found), inverse = 1 / scale;
  const int side = threadIdx.x;
  if (side < 2 && is_wanted(side) && (BLOCK || blockIdx.x == 0)) {
    a.results[side].write_scale(tile.along(1 - side), tile.along(side), scale);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) inverses[i / 2][i % 2] = {inverse, inverse, inverse, inverse};
}
#else
inline __device__ void choose_scales(const Arguments& a, const Tile& tile, Inverses& inverses) {
  __shared__ Floats<4> of_lines[2][kBlocks][kPitch / 4];
  const int side = threadIdx.x / kTile, own = threadIdx.x % kTile, line = tile.first_line(side) + own;
  const Result& result = a.results[side];
  float amax[kBlocks] = {};
  if (BLOCK) measure_lines(tile, amax);
  const i64 pitch = i64{side ? a.across : a.down} * kTile;
#pragma unroll 4
  for (int part = 0; !BLOCK && part < result.parts; ++part)
    amax[0] = fmaxf(amax[0], result.maxima[part * pitch + line]);
  // Each store of a warp meets 32 sectors, so a tile's four E8M0 scales leave as one word where they can.
  const bool in_words = kBlocks == 4 && result.block_stride == 1 && result.line_stride % 4 == 0;
  const int first = tile.along(side) * kBlocks, count = line >= result.lines ? 0 : result.blocks - first;
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    const auto scale = scale_for(amax[i]);
    if (i < count && !in_words) result.write_scale(line, first + i, scale);
    of_lines[side][i][own / 4].at[own % 4] = inverse_of(scale);
    word |= u32(scale) << 8 * i;
  }
  if (count > 0 && in_words) static_cast<u32*>(result.scales)[(line * result.line_stride + first) / 4] = word;
  __syncthreads();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    inverses[0][half] = of_lines[0][patch_column() * kBlocks / kPatches][2 * patch_row() + half];
    inverses[1][half] = of_lines[1][patch_row() * kBlocks / kPatches][2 * patch_column() + half];
  }
}
#endif

// Of half of one of the patch's lines.
inline __device__ u32 codes_of(const Tile& tile, int side, int line, int half, const Inverses& inverses) {
  Floats<4> values;
#pragma unroll
  for (int i = 0; i < 4; ++i) values.at[i] = side ? tile.at(4 * half + i, line) : tile.at(line, 4 * half + i);
  return narrow(values, inverses[side][line / 4].at[line % 4]);
}

// A thread's share of a result: eight bytes of eight neighbouring lines.
struct Target {
  u8* first;
  int length, count;

  __device__ Target(const Result& result, const Tile& tile, int side) : length(result.length) {
    const int line = tile.first_line(side) + patch_row() * kPatch;
    const int start = tile.along(side) * kTile + patch_column() * kPatch;
    first = result.codes + i64{line} * length + start, count = start < length ? result.lines - line : 0;
  }
  __device__ void write(int line, uint2 codes) const {
    if (line < count) *reinterpret_cast<uint2*>(first + i64{line} * length) = codes;
  }
};

// The first pass over x starts with its last tiles, which whatever wrote it has left in the cache.
extern "C" __global__ void __launch_bounds__(kThreads, kCtas) cast_tiles(const __grid_constant__ Arguments a) {
  Tile tile(a, BLOCK ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  wait_for_previous_kernel();
  tile.load(a);
  Inverses inverses;
  choose_scales(a, tile, inverses);
  const Target straight(a.results[0], tile, 0);
  u32 columns[kPatch][2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {  // of the patch, so that only those values are in float32 at a time
#pragma unroll
    for (int i = 4 * half; STRAIGHT && i < 4 * half + 4; ++i) {
      straight.write(i, {codes_of(tile, 0, i, 0, inverses), codes_of(tile, 0, i, 1, inverses)});
    }
#pragma unroll
    for (int i = 0; FLIPPED && i < kPatch; ++i) columns[i][half] = codes_of(tile, 1, i, half, inverses);
  }
#if FLIPPED
  __shared__ uint2 turned[kTile][kPatches];
  const int slot = patch_row() ^ patch_column();
#pragma unroll
  for (int i = 0; i < kPatch; ++i) turned[patch_column() * kPatch + i][slot] = {columns[i][0], columns[i][1]};
  __syncthreads();
  const Target flipped(a.results[1], tile, 1);
#pragma unroll
  for (int i = 0; i < kPatch; ++i) flipped.write(i, turned[patch_row() * kPatch + i][slot]);
#endif
}

#if !BLOCK
// Leaves a maximum for each CTA if ONE_SCALE, and otherwise for each line of each tile.
extern "C" __global__ void __launch_bounds__(kThreads, 4 / kLoads) measure_tiles(const __grid_constant__ Arguments a) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int last = a.down * a.across - 1 - int(blockIdx.x);
  float amax[1] = {};
#if ONE_SCALE
#pragma unroll 1
  for (int index = last; index >= 0; index -= int(gridDim.x)) {
    Tile tile(a, index);
    tile.load(a);
    amax[0] = fmaxf(amax[0], tile.largest());
  }
  amax[0] = most_in_cta(amax[0]);
  if (threadIdx.x == 0) a.maxima[blockIdx.x] = amax[0];
#else
  Tile tile(a, last);
  tile.load(a);
  measure_lines(tile, amax);
  const int side = threadIdx.x / kTile;
  const i64 part = i64{tile.along(side)} * (side ? a.across : a.down) * kTile;
  if (is_wanted(side)) a.results[side].maxima[part + tile.first_line(side) + threadIdx.x % kTile] = amax[0];
#endif
}

// Leaves the largest of each line's maxima in its first part. A CTA takes a warp's width of lines.
extern "C" __global__ void __launch_bounds__(kThreads) join_maxima(const __grid_constant__ Arguments a) {
  __shared__ float of_warps[kThreads / 32][32];
  wait_for_previous_kernel();
  let_next_kernel_start();
  const i64 index = i64{blockIdx.x} * 32 + threadIdx.x % 32, rows = STRAIGHT * i64{a.down} * kTile;
  const int side = index >= rows, parts = side ? a.down : a.across;
  const i64 pitch = i64{side ? a.across : a.down} * kTile;
  float* const own = a.results[side].maxima + index - side * rows;
  float amax = 0;
#pragma unroll 8
  for (int part = threadIdx.x / 32; part < parts; part += kThreads / 32) amax = fmaxf(amax, own[part * pitch]);
  of_warps[threadIdx.x / 32][threadIdx.x % 32] = amax;
  __syncthreads();
#pragma unroll
  for (const auto& other : of_warps) amax = fmaxf(amax, other[threadIdx.x % 32]);
  if (threadIdx.x < 32) *own = amax;
}
#endif
