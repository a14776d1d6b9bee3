// What the parts of the packed kernel agree on: its arguments, its shared memory, and the order of the tiles.
//
// packed.py defines the macros in capitals.
#pragma once

#include "gates.cuh"
#include "groups.cuh"
#include "hopper.cuh"

// A team is a warpgroup for every 64 rows. Teams take the stages in turn, and each has accumulators of its own.
constexpr int kRows = 64 * WARPGROUPS, kTeamThreads = 128 * WARPGROUPS;
constexpr int kConsumers = TEAMS * kTeamThreads, kThreads = kConsumers + 128;
constexpr int kStageK = 256;                              // which is 128 bytes of a row of the weight
constexpr int kScaleBytes = kStageK / (NVFP4 ? 16 : 32);  // of a row in a stage
constexpr int kBoxes = X_WIDE ? 4 : 2;                    // of the tokens in a stage, each 128 bytes wide
constexpr int kBoxBytes = TOKENS * 128;
// The output leaves in chunks of tokens, if it has OUT_STAGES. The pitch keeps them free of bank conflicts.
constexpr int kChunkTokens = 64, kOutRowBytes = 2 * kRows / kHalves, kOutPitch = kOutRowBytes + 16;
constexpr int kScaleWarps = OUT_STAGES ? 1 : 2;

struct Arguments {
  TensorMap x, w;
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
  int m, n, k, box_tokens, split_k, prefetched;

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
    if (threadIdx.x < kSlots) full[threadIdx.x].init(producers), empty[threadIdx.x].init(consumers);
  }
  __device__ void wait_until_full(const Place& at) { full[at.slot].wait(at.parity); }
  __device__ void wait_until_empty(const Place& at) { empty[at.slot].wait(at.parity ^ 1); }
  __device__ void release(Place& at, int by) { empty[at.slot].arrive(), at.advance(by); }
};
using WeightRing = Ring<W_STAGES>;
using TokenRing = Ring<X_STAGES>;
using TileRing = Ring<2>;
using OutRing = Ring<OUT_STAGES ? OUT_STAGES : 1>;

// All that the consumers know of a tile. After a CTA's last comes one with no tokens.
struct alignas(16) TileInputs {
  float x[TOKENS], w[kRows], bias[kRows];
  int column, token, tokens, stages;
};

struct Shared {
  union {
    struct {
      u8 w[W_STAGES][kRows * 128];
      u8 x[X_STAGES][SLOT_BOXES][kBoxBytes];
    };
    float4 acc[TOKENS / 8][kConsumers];  // for split-K
  };
  u8 scales[W_STAGES][kRows][kScaleBytes];
  uint2 magnitudes[16];  // the eight of E2M1 in e4m3, times 2^(index - 8)
#if OUT_STAGES
  alignas(16) u8 out[OUT_STAGES][kChunkTokens][kOutPitch];
#endif
  TileInputs tiles[2];
  WeightRing w_ring;
  TokenRing x_ring;
  TileRing tile_ring;
  OutRing out_ring;
};
static_assert(W_STAGES % TEAMS == 0 && X_STAGES % TEAMS == 0 && (TEAMS == 1 || SLOT_BOXES == kBoxes),
              "a barrier's parity tells laps apart only for a team that sees every one");
static_assert(sizeof(Shared) <= SHARED_BYTES, "packed.py must allow for all of this");

// A cluster's tiles, one after another, for a whole warp. They run down a stripe of tokens before they move on to the
// next rows of the weight, so that those under way at one time need little of either. With split-K or teams there is
// only one.
struct TileScheduler {
  static constexpr int kStripe = 2048 / TOKENS;
  const Arguments& a;
  const int rank = blockIdx.x % a.split_k, clusters = gridDim.x / a.split_k, all = (a.k - 1) / kStageK + 1;
  const int first_stage = i64{all} * rank / a.split_k, last_stage = i64{all} * (rank + 1) / a.split_k;
  int index = int(blockIdx.x / a.split_k) - clusters;  // among the group's tiles
  Group group = {GROUPED ? -1 : 0, 0, GROUPED ? 0 : a.m};
  int row, token;

  __device__ explicit TileScheduler(const Arguments& a) : a(a) {}

  __device__ bool is_tail() const { return GROUPED && a.stack.is_tail(group.index); }
  __device__ int end_stage() const { return is_tail() ? first_stage : last_stage; }
  __device__ bool is_alone() const { return group.end - group.start <= TOKENS; }  // in reading its rows of the weight
  __device__ int tokens() const { return min(TOKENS, group.end - token); }
  __device__ int weight_row(int own) const { return row_of_weight(row, own, kRows, a.n); }

  template <bool kGuess = false>
  __device__ bool next() {
    const u32 across = (a.n - 1) / kRows + 1;
    auto tiles_of = [&](const Group& each) { return each.m_tiles(TOKENS) * across; };
    index += clusters;
#pragma unroll 1
    for (u32 count; index >= (count = tiles_of(group));) {
      if (!GROUPED || is_tail()) return false;
      group = a.stack.seek<kGuess>(a.m, group.index + 1, index -= count, tiles_of);
    }
    const u32 top = index / (kStripe * across) * kStripe, height = min(u32(kStripe), group.m_tiles(TOKENS) - top);
    const u32 place = index - top * across;
    token = group.start + (top + place % height) * TOKENS, row = place / height * kRows;
    return true;
  }
};
