// What the parts of the packed kernel agree on: its arguments, and the rings in its shared memory.
//
// packed.py defines the macros in capitals.
#pragma once

#include "gates.cuh"
#include "groups.cuh"
#include "hopper.cuh"

// A team is a warpgroup for every 64 rows. Teams take the stages in turn, and each has accumulators of its own.
constexpr int kRows = 64 * WARPGROUPS, kTeamThreads = 128 * WARPGROUPS;
constexpr int kConsumers = TEAMS * kTeamThreads, kThreads = kConsumers + 128 * (1 + ARRANGES);
constexpr int kStageK = 256;                              // which is 128 bytes of a row of the weight
constexpr int kScaleBytes = kStageK / (NVFP4 ? 16 : 32);  // of a row in a stage
constexpr int kBoxes = X_WIDE ? 4 : 2;                    // of the tokens in a stage, each 128 bytes wide
constexpr int kBoxBytes = TOKENS * 128;
// If there are OUT_STAGES, the output leaves in chunks of tokens, whose rows have 128 bytes and are swizzled.
constexpr int kChunkTokens = 64, kOutBoxTokens = 16;
constexpr int kScaleWarps = OUT_STAGES ? 1 : 2;

struct Arguments {
  TensorMap x, w;
#if OUT_STAGES
  TensorMap out_map;
#endif
  const float* x_scale;
  const u8* w_scale;
  const void* row_scale;  // NVFP4's global scale, or beside FP8 tokens the E8M0 scale under which a row is exact
  i64 w_scale_stride, row_scale_stride, row_scale_group_stride;
  Stack stack;
  void* out;
  const void* bias;
  i64 out_m_stride, out_n_stride, bias_stride, bias_group_stride;
  int bias_type;
  float gain;  // always one
  int m, n, k, box_tokens, split_k;

  __device__ int out_columns() const { return n / kHalves; }
  __device__ void write_nan(u32 row, u32 column) const {
    store_wide(out, OUT_TYPE, row * out_m_stride + column * out_n_stride, not_a_number());
  }
};

// The barriers of a ring of slots, and a thread's place in it, which runs on from tile to tile.
template <int kSlots>
struct Ring {
  Barrier full[kSlots], empty[kSlots];

  struct Place {
    u32 slot = 0, parity = 0;  // the latter of the lap

    __device__ void advance(int by = 1) {
      if ((slot += by) >= kSlots) slot -= kSlots, parity ^= 1;
    }
  };

  __device__ void set_up(int producers, int consumers) {
    static_assert(kSlots <= 32, "the first warp alone calls this");
    if (threadIdx.x < kSlots) full[threadIdx.x].init(producers), empty[threadIdx.x].init(consumers);
  }
  __device__ void wait_until_full(const Place& at) { full[at.slot].wait(at.parity); }
  __device__ void wait_until_empty(const Place& at) { empty[at.slot].wait(at.parity ^ 1); }
  __device__ void release(Place& at, int by) { empty[at.slot].arrive(), at.advance(by); }
};
using WeightRing = Ring<W_STAGES>;
using TokenRing = Ring<X_STAGES>;
using TileRing = Ring<TILE_STAGES>;
using OutRing = Ring<OUT_STAGES ? OUT_STAGES : 1>;

// After a CTA's last tile comes one with no tokens.
struct alignas(16) Tile {
  int row, token, tokens, group, first_stage, end_stage, is_alone;  // the last: in reading its rows of the weight

  __device__ int weight_row(const Arguments& a, int own) const { return row_of_weight(row, own, kRows, a.n); }
  __device__ int valid_row(const Arguments& a, int own) const { return min(weight_row(a, own), a.n - 1); }
};

// These land with a tile's first stage.
struct alignas(16) TileScales {
  float x[TOKENS];
  u32 w[kRows];  // the global scale, or the aligned word that has the row's byte
};

struct Shared {
  union {
    struct {
      u8 w[W_STAGES][kRows * 128];
      u8 x[X_STAGES][SLOT_BOXES][kBoxBytes];
    };
    float4 acc[TOKENS / 8][kConsumers];  // for split-K
  };
#if OUT_STAGES
  u8 out[OUT_STAGES][kChunkTokens * 128];
#endif
  u8 scales[W_STAGES][kRows][kScaleBytes];
  uint2 magnitudes[16];  // by binade
  Tile tiles[TILE_STAGES];
  TileScales tile_scales[TILE_STAGES];
  WeightRing w_ring;
  TokenRing x_ring;
  TileRing tile_ring;
  OutRing out_ring;
  Barrier arranged[X_STAGES];  // if the kernel ARRANGES its tokens itself
};
static_assert(W_STAGES % TEAMS == 0 && X_STAGES % TEAMS == 0 && (TEAMS == 1 || SLOT_BOXES == kBoxes),
              "a barrier's parity tells laps apart only for a team that sees every one");
static_assert(sizeof(Shared) <= SHARED_BYTES, "packed.py must allow for all of this");

// Calls `visit(tile, its slot)` for each of the CTA's tiles. It is for every warp but the one that schedules them.
template <typename Visit>
inline __device__ void for_tiles(Shared& shared, Visit visit) {
  for (TileRing::Place at;; shared.tile_ring.release(at, 1)) {
    shared.tile_ring.wait_until_full(at);
    const Tile& tile = shared.tiles[at.slot];
    if (uniform(tile.tokens) == 0) return;
    visit(tile, at.slot);
  }
}
