// How a tile of the prefill kernel reaches the output. After a GATE only a thread's first kOutAcc are left.
#pragma once

#include "codes.cuh"
#include "prefill_mainloop.cuh"

constexpr int kOutPieces = GATE ? 1 : kPieces, kOutWidth = GATE ? kColumns / 2 : WIDTH, kOutAcc = kOutWidth / 2;
static_assert(GATE || !STACKED || kPieces == 1, "the pieces that are written lie one above the other");

#if TMA_STORE
// TMA would not stop at the end of a group, so a warp copies such a box itself.
inline __device__ void copy_box(const Arguments& a, const u8* staged, i64 row_index, int rows, int column) {
  const int place = threadIdx.x % 8, own = column + 16 / kOutBytes * place;
  u8* const first = static_cast<u8*>(a.out) + (row_index + own) * kOutBytes;
#pragma unroll 1
  for (int i = threadIdx.x % 32 / 8; i < rows && own < a.out_columns(); i += 4) {
    *reinterpret_cast<uint4*>(first + i * a.out_m_stride * kOutBytes) =
        reinterpret_cast<const uint4*>(staged)[8 * i + (place ^ i % 8)];
  }
}

// Each warp stores its own rows, so that it waits for no other. `fill` writes them to its box, swizzled.
template <typename P, typename Fill>
inline __device__ void write_box(const Arguments& a, const TileScheduler<P>& tile, u8* box, int row, int column,
                                 Fill fill) {
  if (row >= tile.end_row()) return;
  tma_store_wait();
  __syncwarp();
  fill();
  async_proxy_fence();
  __syncwarp();
  if ((GROUPED || GROUPED_K) && row + 16 > tile.end_row()) {
    copy_box(a, box, tile.out_index(row), tile.end_row() - row, column);
  } else if (elected()) {
    tma_store(a.out_map, tile.matrix * a.stack.rows + row, kOutBytes * column, shared_address(box));
  }
}
#endif

#if OUT_BLOCK
static_assert(WIDTH == 128 && kOutWidth == 128 && TMA_STORE, "a piece's codes are one box");

// Writes the scales of a piece's blocks, each of which lies in four neighbouring lanes, and returns its codes: a word
// for every eight columns, with a pair for each of the thread's rows.
inline __device__ void quantise(const Arguments& a, int row, int end_row, int column, int pair, float (&acc)[kAcc],
                                u32 (&codes)[kAcc / 4]) {
  constexpr int kEach = OUT_BLOCK / 2;     // accumulators, for two rows
  if (column + WIDTH > a.out_columns()) {  // what lies beyond may come from other rows of weights
#pragma unroll
    for (int i = 0; i < kAcc; ++i) acc[i] = column + i / 4 * 8 < a.out_columns() ? acc[i] : 0;
  }
#pragma unroll
  for (int first = 0; first < kAcc; first += kEach) {
    float amax[2] = {}, inverse[2];
#pragma unroll
    for (int i = first; i < first + kEach; ++i) acc[i] = observed(acc[i], amax[row_of(i)]);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      amax[j] = fmaxf(amax[j], __shfl_xor_sync(~0u, amax[j], 1));
      amax[j] = fmaxf(amax[j], __shfl_xor_sync(~0u, amax[j], 2));
      const u32 scale = OUT_BLOCK == 32 ? e8m0_scale(amax[j]) : __float_as_uint(float32_scale(amax[j]));
      inverse[j] = OUT_BLOCK == 32 ? power_of_two(2 * kE8m0One - scale) : 1 / __uint_as_float(scale);
      if (pair == j && row + 8 * j < end_row && column + 2 * first < a.out_columns())
        a.write_scale(row + 8 * j, column + 2 * first, scale);
    }
#pragma unroll
    for (int i = first; i < first + kEach; i += 4) {
      codes[i / 4] =
          narrow({acc[i] * inverse[0], acc[i + 1] * inverse[0], acc[i + 2] * inverse[1], acc[i + 3] * inverse[1]}, 1);
    }
  }
}

template <typename P>
inline __device__ void write(const Arguments& a, const TileScheduler<P>& tile, Shared<P>& shared,
                             const ThreadCoords& thread, Accumulators& acc) {
  const int column = tile.column / kHalves + thread.first_column(0), own = thread.row % 8;
#pragma unroll
  for (int piece = 0; piece < kOutPieces; ++piece) {
    const int row = tile.row + thread.first_row(piece);
    if (row + thread.warp % 4 * 16 >= tile.end_row()) return;
    u8* const box = shared.boxes[thread.warp];
    u32 codes[kAcc / 4];
    quantise(a, row + thread.row, tile.end_row(), column, thread.pair, acc[piece], codes);
    write_box(a, tile, box, row + thread.warp % 4 * 16, column, [&] {
#pragma unroll
      for (int i = 0; i < kAcc / 4; ++i) {
        u16* const target = reinterpret_cast<u16*>(box + own * 128 + (i / 2 ^ own) * 16 + i % 2 * 8) + thread.pair;
        target[0] = codes[i], target[8 * 128 / 2] = codes[i] >> 16;
      }
    });
  }
}
#elif TMA_STORE
// Boxes of 64 span a piece's columns, and the last overlaps the one before if it must.
template <typename P>
inline __device__ void write(const Arguments& a, const TileScheduler<P>& tile, Shared<P>& shared,
                             const ThreadCoords& thread, const Accumulators& acc) {
  constexpr int kBoxes = (kOutWidth - 1) / 64 + 1;
  static_assert(kOutWidth >= 64);
  // What this lane names of the first fragment in swizzled rows. XOR 32 * i leads to fragment i.
  const u32 fragment = threadIdx.x % 16 * 128 + (threadIdx.x % 32 / 16 ^ threadIdx.x % 8) * 16;
#pragma unroll
  for (int box = 0; box < kBoxes * kOutPieces; ++box) {
    const int piece = box / kBoxes, first = min(box % kBoxes * 64, kOutWidth - 64);
    const int row = tile.row + thread.first_row(piece) + thread.warp % 4 * 16;
    u8* const own = shared.boxes[thread.warp];
    write_box(a, tile, own, row, tile.column / kHalves + thread.first_column(0) + first, [&] {
      const u32 staged = shared_address(own);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        auto pair = [&](int j) {
          return pack(OUT_TYPE, acc[piece][first / 2 + 8 * i + j], acc[piece][first / 2 + 8 * i + j + 1]);
        };
        stmatrix(staged + (fragment ^ 32 * i), {pair(0), pair(2), pair(4), pair(6)});
      }
    });
  }
}
#else
// Any other output, from the registers. IN_PAIRS: it is float32, and two neighbours are one aligned pair.
template <typename P>
inline __device__ void write(const Arguments& a, const TileScheduler<P>& tile, Shared<P>&, const ThreadCoords& thread,
                             Accumulators& acc) {
  const int column = tile.column / kHalves + thread.first_column(0) + 2 * thread.pair;
  const i64 across = IN_PAIRS ? 1 : a.out_n_stride;
  auto for_each = [&](auto visit) {
#pragma unroll
    for (int j = 0; j < 2 * kOutPieces; ++j) {
      const int row = tile.row + thread.row + thread.first_row(j / 2) + j % 2 * 8;
      const int count = row < tile.end_row() ? a.out_columns() - column : 0;
      const i64 first = tile.out_index(row) + column * across;
#pragma unroll
      for (int i = 0; i < kOutAcc / 2; i += 1 + IN_PAIRS) {
        const int offset = i / 2 * 8 + i % 2;
        if (offset < count) visit(acc[j / 2] + i / 2 * 4 + j % 2 * 2 + i % 2, first + offset * across);
      }
    }
  };
  auto pair = [&](i64 index) -> float2& { return *reinterpret_cast<float2*>(static_cast<float*>(a.out) + index); };
  if (ACCUMULATE) {
    for_each([&](float* own, i64 index) {
      const float2 old = IN_PAIRS ? pair(index) : float2{load_wide(a.out, OUT_TYPE, index)};
      own[0] += old.x;
      if (IN_PAIRS) own[1] += old.y;
    });
  }
  for_each([&](float* own, i64 index) {
    if (IN_PAIRS) {
      pair(index) = {own[0], own[1]};
    } else {
      store_wide(a.out, OUT_TYPE, index, own[0]);
    }
  });
}
#endif
