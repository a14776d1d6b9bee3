// What the parts of the decode kernel agree on: its arguments, its shared memory, and each CTA's share of the work.
//
// decode.py defines the macros in capitals.
#pragma once

#include "gates.cuh"
#include "groups.cuh"
#include "hopper.cuh"
#include "scales.cuh"

// A team is a warpgroup for every 64 rows. Teams take the stages in turn, and each has accumulators of its own.
constexpr int kRows = 64 * WARPGROUPS, kTeamThreads = 128 * WARPGROUPS;
constexpr int kConsumers = TEAMS * kTeamThreads, kThreads = kConsumers + 128;
constexpr int kStageK = 128, kSteps = kStageK / SCALE_STEP;
constexpr int kTokenBytes = X_WIDE ? 2 : 1;
constexpr int kWeightTile = kRows * kStageK, kTokenBox = TOKENS * 128, kTiles = kWeightTile + kTokenBytes * kTokenBox;
constexpr int kAcc = TOKENS / 2;   // in each thread
constexpr int kPitch = kRows + 4;  // of the accumulator tile, which this keeps free of bank conflicts

struct Arguments {
  TensorMap x, w;
  const void *x_scale, *w_scale;
  Scales x_scales, w_scales;
  Stack stack;
  void* out;
  const void* bias;
  i64 out_m_stride, out_n_stride, bias_stride, bias_group_stride;
  int bias_type;
  float gain;
  int m, n, k, tile_tokens, split_k, out_type, accumulate, out_in_fours;
#if REFILLABLE
  struct {
    const u8 *flag, *x, *w, *scale;  // the last is the weight's, for every 32 of K
    i64 x_stride, w_stride, scale_stride;
  } given;
#endif

  __device__ int out_columns() const { return n / kHalves; }
  __device__ void write_nan(u32 row, u32 column) const {
    store_wide(out, out_type, row * out_m_stride + column * out_n_stride, not_a_number());
  }
};

// A stage's scales, if they change along K. If W_UNIFORM, the weight's are multiplied into the tokens'.
struct alignas(16) StageScales {
  Floats<kSteps> w[kRows];
  float x[kSteps][X_SCALED ? TOKENS : 4];
  int folds;  // whether the tokens' are all one, and the weight's fold into it exactly
};

struct Shared {
  union {
    u8 tiles[STAGES][kTiles];
    float acc[TEAMS][TOKENS][kPitch];
  };
  StageScales scales[ALONG_K ? STAGES : 1];
  Floats<4> epilogue_w_scales[kRows / 4], bias[kRows / 4];
  float epilogue_x_scales[TOKENS];
  Barrier full[STAGES], empty[STAGES];
};
static_assert(STAGES >= 2 * TEAMS, "a stage may be given back only once the team's next has landed");
static_assert(STAGES % TEAMS == 0, "a barrier's parity tells laps apart only for a team that sees every one");
static_assert(sizeof(Shared) <= SHARED_BYTES, "decode.py must allow for all of this");

// A tile has only `tile_tokens`, since rows outside a tensor are slow for TMA. The rest of its shared memory holds
// anything at all, which reaches only accumulators that are never written.
struct Work {
  int row, token, tokens, rank, first_stage, stages, group = 0;
  bool is_alone;  // in reading its rows of the weight

  __device__ explicit Work(const Arguments& a) {
#if GROUPED
    const u32 across = (a.n - 1) / kRows + 1;
    u32 first_m_tile;
    const Group own = a.stack.group_of_m_tile(a.m, TOKENS, blockIdx.x / a.split_k / across, first_m_tile);
    const u32 tile = blockIdx.x / a.split_k - first_m_tile * across, token_tiles = max(own.m_tiles(TOKENS), 1);
    const u32 all = a.stack.is_tail(own.index) ? 0 : (a.k - 1) / kStageK + 1;
    group = own.index, row = tile / token_tiles * kRows, token = own.start + tile % token_tiles * a.tile_tokens;
    // There are CTAs for the most M-tiles that any offsets can make. The spare ones get no tokens.
    tokens = tile < token_tiles * across ? min(a.tile_tokens, own.end - token) : 0, rank = blockIdx.x % a.split_k;
#else
    const u32 tile = blockIdx.x / a.split_k, token_tiles = (a.m - 1) / a.tile_tokens + 1, all = (a.k - 1) / kStageK + 1;
    row = tile / token_tiles * kRows, token = tile % token_tiles * a.tile_tokens;
    tokens = min(a.tile_tokens, a.m - token), rank = blockIdx.x % a.split_k;
#endif
    is_alone = token_tiles == 1;
    first_stage = all * rank / a.split_k, stages = all * (rank + 1) / a.split_k - first_stage;
  }

  __device__ int weight_row(const Arguments& a, int own) const { return row_of_weight(row, own, kRows, a.n); }
};

// One of the CTA's stages, and where it is in the ring.
struct PipelineState {
  int index, slot;
  u32 parity = 0;  // of the lap

  __device__ explicit PipelineState(int first) : index(first), slot(first) {}
  __device__ void advance(int by) {
    index += by, slot += by;
    if (slot >= STAGES) slot -= STAGES, parity ^= 1;
  }
};
