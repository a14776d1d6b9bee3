// What the prefill kernel's warpgroups agree on: their shared memory, and the order of the tiles.
//
// Here and in the warpgroups' code, P is a `Part`.
#pragma once

#include "hopper.cuh"
#include "prefill_arguments.cuh"

// What the epilogue applies to a tile's accumulators. The columns are in the order of `column_slot`.
struct alignas(16) EpilogueInputs {
  float x[kRowsEach * kProducers], w[2 * kProducers], bias[2 * kProducers];
  int moderate[kProducers / 32];  // whether the product of any two of these scales is a normal number
};

template <typename P>
inline __device__ bool needs_epilogue_inputs(const Arguments& a) {
  return !P::kSpan || a.has_bias() || a.gain != 1;
}

template <typename P>
struct Shared {
  union {
    u8 tiles[P::kStages][kTiles];
    float4 partial[SPLITS ? kPieces * kAcc / 4 : 1][kConsumers];  // the accumulators, for another CTA to add
  };
#if TMA_STORE
  u8 boxes[kConsumers / 32][kBoxBytes];
#endif
  struct alignas(16) {
    float x[P::kSteps][kRows], w[P::kSteps][P::kSpan == 1 ? kColumns : 16];
  } scales[P::kStages];
  EpilogueInputs epilogue;
  Barrier full[P::kStages], empty[P::kStages], epilogue_full, epilogue_empty, flags_read;
  int any_flag;

  __device__ void set_up() {
    static_assert(sizeof(Shared) <= SHARED_BYTES, "prefill.py must allow for all of this");
    if (threadIdx.x >= P::kStages) return;
    full[threadIdx.x].init(1 + (P::kHasScaleWarp ? 32 : (P::kCopies + P::kStoresScales) * kProducers));
    empty[threadIdx.x].init(kConsumers + (CLUSTER - 1) * kConsumers / 32);
    if (threadIdx.x == 0) epilogue_full.init(kProducers), epilogue_empty.init(kConsumers);
    if (threadIdx.x == 0 && P::kTakes == kUnflagged) flags_read.init(kConsumers), any_flag = 0;
    Barrier::publish();
  }
  __device__ void retire() {
    if (threadIdx.x >= P::kStages) return;
    full[threadIdx.x].retire(), empty[threadIdx.x].retire();
    if (threadIdx.x == 0) epilogue_full.retire(), epilogue_empty.retire(), flags_read.retire();
  }

  // For every consumer, once the kernel in front has ended.
  __device__ void read_flags(const Arguments& a) {
    const int sixteens = a.m / 16, last = 16 * sixteens + threadIdx.x;
    u32 found = last < a.m ? __ldcg(a.flags + last) : 0;
#pragma unroll 4
    for (int first = 0; first < sixteens; first += kConsumers) {  // as often in every thread, or later loops spill
      const uint4 some = __ldcg(reinterpret_cast<const uint4*>(a.flags) + min(first + int(threadIdx.x), sixteens - 1));
      found |= some.x | some.y | some.z | some.w;
    }
    if (found) any_flag = 1;
    flags_read.arrive();
  }
  __device__ bool has_any_flag() {
    if (P::kTakes != kUnflagged) return P::kTakes == kFlagged;
    flags_read.wait(0);
    return uniform(any_flag);  // or the loops that depend on it lose the warp's own registers, and spill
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
// every tile, and a run of the stages. So has each CTA of a cluster that splits K, which takes one tile and no more.
template <typename P>
struct TileScheduler {
  static constexpr int kTileM = kDown * kRows, kTileN = kAcross * kColumns, kStripe = 2048 / kTileM;
  const Arguments& a;
  const int clusters = gridDim.x / (CLUSTER * a.splits()), rank = blockIdx.x % a.splits();
  int index = int(blockIdx.x / (CLUSTER * a.splits())) - clusters;  // among the group's tiles
  int row, column, top;                                             // the last is the cluster's first row

  __device__ explicit TileScheduler(const Arguments& a) : a(a) {}

  __device__ int weight_row(int own) const { return row_of_weight(column, own, kColumns, a.n); }

#if GROUPED_K
  int matrix, first_stage, end_stage;
#else
  static constexpr int matrix = 0;
  const int first_stage = a.stages() * rank / a.splits(), end_stage = a.stages() * (rank + 1) / a.splits();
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
  __device__ bool advance() {
    const u32 across = (a.n - 1) / kColumns + 1;
    auto tiles_of = [&](const Group& each) { return (each.m_tiles(kRows) * across + CLUSTER - 1) / CLUSTER; };
    index += clusters;
#pragma unroll 1
    for (u32 count; index >= (count = tiles_of(group));) {
      if (is_tail()) return false;
      group = a.stack.seek<kGuess>(a.m, group.index + 1, index -= count, tiles_of);
    }
    const u32 down = group.m_tiles(kRows) / CLUSTER;
    abreast = CLUSTER > 1 && index >= down * across;
    // The last CTA's columns may all be past the end, and are then multiplied but never written.
    if (abreast)
      top = row = down * kTileM, column = ((index - down * across) * CLUSTER + blockIdx.x % CLUSTER) * kColumns;
    if (!abreast) move(index, down, across);
    row += group.start, top += group.start;
    return true;
  }
#else
  static constexpr bool abreast = ABREAST;

  __device__ int end_row() const { return a.m; }
  __device__ bool is_tail() const { return false; }
  __device__ int weight() const { return 0; }
  __device__ bool is_alone() const { return a.m <= kRows; }

  template <bool = false>
  __device__ bool advance() {
    const u32 down = (a.m - 1) / kTileM + 1, across = (a.n - 1) / kTileN + 1;
    if ((index += clusters) >= down * across * (GROUPED_K ? a.stack.groups : 1)) return false;
#if GROUPED_K
    matrix = index / (down * across);
    first_stage = uniform(max(a.stack.start_of(matrix), 0)) / kStageK;
    end_stage = (uniform(min(a.stack.end(matrix), a.k)) + kStageK - 1) / kStageK;
#endif
    move(index - matrix * down * across, down, across);
    return true;
  }
#endif

  __device__ const void* weight_scales() const { return a.stack.scales(a.w_scale[P::kIndex], weight()); }

  // To tile `index` of these many.
  __device__ void move(int index, u32 down, u32 across) {
    const u32 first = index / (kStripe * across) * kStripe, height = min(kStripe, down - first);
    const u32 place = index - first * across;
    top = (first + place % height) * kTileM, row = top + blockIdx.x % kDown * kRows;
    column = place / height * kTileN + blockIdx.x % kAcross * kColumns;
  }

  // Whether the tile belongs to this part.
  __device__ bool is_own(Shared<P>& shared) const {
    if (P::kTakes == kAll) return true;
    bool found = false;
    if (shared.has_any_flag() && !is_tail()) {
#pragma unroll 1
      for (int i = 0; i < kTileM; i += 32) found |= a.flags[min(top + i + int(threadIdx.x % 32), end_row() - 1)];
    }
    return __any_sync(~0u, found) == (P::kTakes == kFlagged);
  }

  // Flags are rare, so the first part begins its first tile before they have been read. That may not be its own.
  __device__ bool first(Shared<P>& shared) { return P::kTakes == kFlagged ? next(shared) : advance(); }
  __device__ bool next(Shared<P>& shared) {
    while (advance()) {
      if (is_own(shared)) return true;
    }
    return false;
  }
};
