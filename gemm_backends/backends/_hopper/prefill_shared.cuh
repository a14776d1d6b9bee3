// What the prefill kernel's warpgroups agree on: their shared memory, and the order of the tiles.
//
// Here and in the warpgroups' code, P is a `Part`.
#pragma once

#include "hopper.cuh"
#include "prefill_arguments.cuh"

// What the epilogue applies to a tile's accumulators. The columns are in the order of `column_slot`.
struct alignas(16) EpilogueInputs {
  float x[kRows], w[2 * kProducers], bias[2 * kProducers];
  int moderate[kProducers / 32];  // whether the product of any two of these scales is a normal number
};

template <typename P>
inline __device__ bool needs_epilogue_inputs(const Arguments& a) {
  return !P::kSpan || a.has_bias() || a.gain != 1;
}

template <typename P>
struct Shared {
  u8 tiles[P::kStages][kTiles];
#if TMA_STORE
  u8 boxes[kConsumers / 32][kBoxBytes];
#endif
  struct alignas(16) {
    float x[P::kSteps][kRows], w[P::kSteps][P::kSpan == 1 ? kColumns : 16];
  } scales[P::kStages];
  EpilogueInputs epilogue;
  Barrier full[P::kStages], empty[P::kStages], epilogue_full, epilogue_empty;

  __device__ void set_up() {
    static_assert(sizeof(Shared) <= SHARED_BYTES, "prefill.py must allow for all of this");
    if (threadIdx.x >= P::kStages) return;
    full[threadIdx.x].init(1 + (P::kCopies + P::kStoresScales) * kProducers);
    empty[threadIdx.x].init(kConsumers + (CLUSTER - 1) * kConsumers / 32);
    if (threadIdx.x == 0) epilogue_full.init(kProducers), epilogue_empty.init(kConsumers);
    Barrier::publish();
  }
  __device__ void retire() {
    if (threadIdx.x >= P::kStages) return;
    full[threadIdx.x].retire(), empty[threadIdx.x].retire();
    if (threadIdx.x == 0) epilogue_full.retire(), epilogue_empty.retire();
  }
};

// A place in the ring of stages, which runs on from tile to tile.
template <typename P>
struct PipelineState {
  int slot = 0;
  u32 parity = 0;  // of the lap

  __device__ void advance() {
    if (++slot == P::kStages) slot = 0, parity ^= 1;
  }
};

// A CTA's tiles, one after another. Every warp keeps its own copy, and all that they know of a tile is here.
//
// A cluster takes an M-tile, and its CTAs share the weight. Tiles run down a stripe of M-tiles before they move on
// to the next columns, so that those under way at one time need few rows of either operand. If GROUPED, one group's
// tiles follow another's, and its M-tiles begin at its own first row. Where its last rows would leave the second CTA
// idle, the two go abreast instead: the same rows, and neighbouring columns. If GROUPED_K, each group has
// every tile, and a run of the stages.
template <typename P>
struct TileScheduler {
  static constexpr int kTileM = CLUSTER * kRows, kStripe = 2048 / kTileM;
  const Arguments& a;
  const bool any_flag;
  int index = int(blockIdx.x / CLUSTER) - int(gridDim.x / CLUSTER);  // among the group's tiles
  int row, column;

  __device__ TileScheduler(const Arguments& a, bool any_flag) : a(a), any_flag(any_flag) {}

  __device__ int weight_row(int own) const { return row_of_weight(column, own, kColumns, a.n); }

#if GROUPED_K
  int matrix, first_stage, end_stage;
#else
  static constexpr int matrix = 0, first_stage = 0;
  const int end_stage = a.stages();
#endif
  __device__ i64 out_index(int own) const { return matrix * a.out_group_stride + own * a.out_m_stride; }

#if GROUPED
  Group group = {-1, 0, 0};
  bool abreast = false;

  __device__ int end_row() const { return group.end; }
  __device__ bool is_tail() const { return a.stack.is_tail(group.index); }
  __device__ int weight() const { return group.index; }
  __device__ bool is_alone() const { return group.end - group.start <= kRows; }  // in reading its rows of the weight

  template <bool kGuess = false>
  __device__ bool next() {
    const u32 across = (a.n - 1) / kColumns + 1;
    auto tiles_of = [&](const Group& each) { return (each.m_tiles(kRows) * across + CLUSTER - 1) / CLUSTER; };
    while (true) {
      index += gridDim.x / CLUSTER;
#pragma unroll 1
      for (u32 count; index >= (count = tiles_of(group));) {
        if (is_tail()) return false;
        group = a.stack.seek<kGuess>(a.m, group.index + 1, index -= count, tiles_of);
      }
      const u32 down = group.m_tiles(kRows) / CLUSTER;
      abreast = CLUSTER > 1 && index >= down * across;
      // The last CTA's columns may all be past the end, and are then multiplied but never written.
      if (abreast) row = down * kTileM, column = ((index - down * across) * CLUSTER + blockIdx.x % CLUSTER) * kColumns;
      const int first = group.start + (abreast ? down : move(index, down, across)) * kTileM;
      row += group.start;
      // A group may begin among the rows of a flag, and its M-tiles then reach into one more.
      const int last = (min(first + kTileM, group.end) - 1) / FLAG_ROWS;
      if (P::kTakes == kAll || (!is_tail() && is_flagged(first / FLAG_ROWS, last)) == (P::kTakes == kFlagged))
        return true;
    }
  }
#else
  static constexpr bool abreast = false;

  __device__ int end_row() const { return a.m; }
  __device__ bool is_tail() const { return false; }
  __device__ int weight() const { return 0; }
  __device__ bool is_alone() const { return a.m <= kRows; }

  template <bool = false>
  __device__ bool next() {
    const u32 down = (a.m - 1) / kTileM + 1, across = (a.n - 1) / kColumns + 1;
#if GROUPED_K
    if ((index += gridDim.x / CLUSTER) >= down * across * a.stack.groups) return false;
    matrix = index / (down * across);
    move(index - matrix * down * across, down, across);
    first_stage = uniform(max(a.stack.start_of(matrix), 0)) / kStageK;
    end_stage = (uniform(min(a.stack.end(matrix), a.k)) + kStageK - 1) / kStageK;
    return true;
#endif
    while ((index += gridDim.x / CLUSTER) < down * across) {
      const int m_tile = move(index, down, across);
      if (P::kTakes == kAll || is_flagged(m_tile * (kTileM / FLAG_ROWS), a.flag_count() - 1) == (P::kTakes == kFlagged))
        return true;
    }
    return false;
  }
#endif

  __device__ const void* weight_scales() const { return a.stack.scales(a.w_scale[P::kIndex], weight()); }

  // To tile `index` of these many. Returns its M-tile.
  __device__ u32 move(int index, u32 down, u32 across) {
    const u32 top = index / (kStripe * across) * kStripe, height = min(kStripe, down - top);
    const u32 place = index - top * across, m_tile = top + place % height;
    row = m_tile * kTileM + blockIdx.x % CLUSTER * kRows, column = place / height * kColumns;
    return m_tile;
  }

  __device__ bool is_flagged(int first, int last) const {
    if (!any_flag) return false;
    bool found = false;
#pragma unroll
    for (int i = 0; i < kTileM / FLAG_ROWS + GROUPED; i += 32)
      found |= a.flags[min(first + i + int(threadIdx.x % 32), last)];
    return __any_sync(~0u, found);
  }
};
