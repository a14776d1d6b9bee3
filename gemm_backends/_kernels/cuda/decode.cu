// out[m, n] = gain x[m, k] w[n, k]^T + bias, for few rows of x ("tokens"): the time is that of reading the weight once.
//
// The weight is the matrix unit's 64-row operand. One warpgroup fetches tiles and scales into a ring of stages, and
// each of the others multiplies 64 rows. A cluster's blocks share one tile of the output and split K; their sums meet
// in shared memory in a fixed order, so the bits never vary, and there is no workspace.
//
// decode.py supplies the constants in capitals, and `mma` for their shape and types.

constexpr int kRows = 64 * GROUPS, kConsumers = 128 * GROUPS, kThreads = kConsumers + 128;
constexpr int kStageK = 128, kSteps = kStageK / SCALE_STEP;
constexpr int kTokenBytes = X_WIDE ? 2 : 1;
constexpr int kWeightTile = kRows * kStageK, kTokenBox = TOKENS * 128, kTiles = kWeightTile + kTokenBytes * kTokenBox;
// More fetching warps than stages could lap one another, which a barrier's parity would not show.
constexpr int kFetchers = STAGES < 4 ? STAGES : 4;
// Stages asked of the L2 cache while the kernel in front ends. With more tokens, that only gets in the way.
constexpr int kPrefetched = TOKENS <= 16 ? 4 : 0;
constexpr int kSums = TOKENS / 2;  // in each thread
constexpr int kPitch = kRows + 4;  // of the finished tile, which this keeps free of bank conflicts

struct Scales {
  i64 row_stride, k_stride, block_rows;
  int steps_per_block, is_e8m0;
};

struct Arguments {
  TensorMap x, w;
  const void *x_scale, *w_scale, *bias;
  void* out;
  Scales x_scales, w_scales;
  i64 out_m_stride, out_n_stride, bias_stride;
  int m, n, k, splits, out_type, bias_type, accumulate, out_in_fours;
  float gain;
};

struct Shared {
  union {
    u8 tiles[STAGES][kTiles];
    float sums[TOKENS][kPitch];
  };
  // If ALONG_K, the scales of each step: the weight's rows, then the tokens.
  float scales[ALONG_K ? STAGES : 1][kSteps][kRows + TOKENS];
  float last_scales[kRows + TOKENS], bias[kRows];
  Barrier full[STAGES], empty[STAGES];
  int folds[STAGES];  // whether all of a stage's scales do, exactly
};
static_assert(STAGES >= 2, "a stage is given back only once the next has landed");
static_assert(sizeof(Shared) <= SHARED_BYTES, "decode.py must allow for all of this");

// This block's share of the work.
struct Work {
  int row, token, rank, first_stage, stages;

  __device__ explicit Work(const Arguments& a) {
    const u32 tile = blockIdx.x / a.splits, token_tiles = (a.m - 1) / TOKENS + 1, all = (a.k - 1) / kStageK + 1;
    row = tile / token_tiles * kRows, token = tile % token_tiles * TOKENS, rank = blockIdx.x % a.splits;
    first_stage = all * rank / a.splits, stages = all * (rank + 1) / a.splits - first_stage;
  }
};

// Rows past the end read the last one's scales.
inline __device__ const u8* row_scales(const void* base, const Scales& scales, int row, int rows) {
  const i64 index = u32(min(row, rows - 1)) / u32(scales.block_rows) * scales.row_stride;
  return static_cast<const u8*>(base) + index * (scales.is_e8m0 ? 1 : 4);
}

inline __device__ u32 load_scale(const u8* row, const Scales& scales, i64 index) {
  return scales.is_e8m0 ? row[index] : reinterpret_cast<const u32*>(row)[index];
}

inline __device__ float scale_value(u32 loaded, const Scales& scales) {
  return scales.is_e8m0 ? from_e8m0(loaded) : __uint_as_float(loaded);
}

// Brings one operand's scales to shared memory, a warp at a time. kPacked: a stage's four are one aligned word.
template <int kCount, bool kPacked>
struct ScaleFetcher {
  static constexpr int kEach = (kCount + 31) / 32;
  const Scales& scales;
  const u8* rows[kEach];
  u32 loaded[kEach][kPacked ? 1 : kSteps];

  __device__ ScaleFetcher(const void* base, const Scales& scales, int first, int count) : scales(scales) {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      rows[i] = row_scales(base, scales, first + (32 * i + threadIdx.x % 32) % kCount, count);
  }

  __device__ void load(int stage, int k) {
#pragma unroll
    for (int step = 0; step < (kPacked ? 1 : kSteps); ++step) {
      const i64 index =
          u32(min(stage * kSteps + step, (k - 1) / SCALE_STEP)) / scales.steps_per_block * scales.k_stride;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        loaded[i][step] =
            kPacked ? load_ahead(reinterpret_cast<const u32*>(rows[i]) + stage) : load_scale(rows[i], scales, index);
      }
    }
  }

  // Returns whether this thread's scales fold exactly.
  __device__ bool store(float (&target)[kSteps][kRows + TOKENS], int offset) {
    bool folds = true;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int place = 32 * i + threadIdx.x % 32;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const float value = kPacked ? from_e8m0(loaded[i][0] >> 8 * step & 0xFF) : scale_value(loaded[i][step], scales);
        if (place < kCount) target[step][offset + place] = value;
        folds &= folds_exactly(value);
      }
    }
    return folds;
  }
};

inline __device__ void fetch_tiles(const Arguments& a, const Work& work, Shared& shared, int turn) {
  if (threadIdx.x % 32 != 0) return;
  const int stage = work.first_stage + turn;
  const u32 tiles = shared_address(shared.tiles[turn % STAGES]);
  Barrier& full = shared.full[turn % STAGES];
  full.arrive_expecting(kTiles);
  fetch(tiles, a.w, work.row, stage * kStageK, full);
#pragma unroll
  for (int box = 0; box < kTokenBytes; ++box) {
    fetch(tiles + kWeightTile + box * kTokenBox, a.x, work.token, (stage * kTokenBytes + box) * 128, full);
  }
}

// The warps take the stages in turn, so that several loads of scales are under way at once.
inline __device__ void fetch_stages(const Arguments& a, const Work& work, Shared& shared, int warp) {
  for (int turn = warp; turn < min(work.stages, STAGES); turn += kFetchers) fetch_tiles(a, work, shared, turn);
  __syncwarp();
  ScaleFetcher<kRows, W_PACKED> w_scales(a.w_scale, a.w_scales, work.row, a.n);
  ScaleFetcher<TOKENS, X_PACKED> x_scales(a.x_scale, a.x_scales, work.token, a.m);
  for (int turn = warp; turn < work.stages; turn += kFetchers) {
    const int slot = turn % STAGES;
    if (ALONG_K) w_scales.load(work.first_stage + turn, a.k);
    if (ALONG_K && !X_WIDE) x_scales.load(work.first_stage + turn, a.k);
    if (turn >= STAGES) {
      shared.empty[slot].wait((turn / STAGES - 1) % 2);
      fetch_tiles(a, work, shared, turn);
    }
    __syncwarp();
    if (ALONG_K) {
      const bool folds = w_scales.store(shared.scales[slot], 0);
      if (!X_WIDE) x_scales.store(shared.scales[slot], kRows);
      if (DIRECT) {
        const bool all_fold = __all_sync(~0u, folds);
        if (threadIdx.x % 32 == 0) shared.folds[slot] = all_fold;
      }
      shared.full[slot].arrive();
    }
  }
}

// The scales that do not change along K, and the bias, loaded while the first tiles are on their way.
inline __device__ void load_finishing(const Arguments& a, const Work& work, Shared& shared) {
  const int i = threadIdx.x;
  float w = 1, x = 1, bias = 0;
  if (i < kRows && a.bias && work.row + i < a.n) bias = load_wide(a.bias, a.bias_type, (work.row + i) * a.bias_stride);
  if (i < kRows && !ALONG_K) {
    w = scale_value(load_scale(row_scales(a.w_scale, a.w_scales, work.row + i, a.n), a.w_scales, 0), a.w_scales);
  }
  if (i < TOKENS && !ALONG_K && !X_WIDE) {
    x = scale_value(load_scale(row_scales(a.x_scale, a.x_scales, work.token + i, a.m), a.x_scales, 0), a.x_scales);
  }
  if (i < kRows) shared.last_scales[i] = w, shared.bias[i] = bias;
  if (i < TOKENS) shared.last_scales[kRows + i] = x;
}

// A thread's sums are for rows `row` and `row + 8`, and for two tokens in every eight, from `token` on.
struct Place {
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, token = threadIdx.x % 4 * 2;
};

// The matrix unit's sums are narrow, so a stage is cut into pieces, CHUNK of K by WIDTH tokens, whose partial sums join
// the float32 ones. DEPTH pieces are under way at once, so that one is multiplied while another is scaled.
struct Stage {
  static constexpr int kMmaK = 32 / kTokenBytes, kMmas = CHUNK / kMmaK;
  static constexpr int kAcross = TOKENS / WIDTH, kPieces = kStageK / CHUNK * kAcross;
  const Shared& shared;
  const int slot;
  const Place place;
  float partial[DEPTH][WIDTH / 2];
  u32 widened[DEPTH][kMmas][4];

  __device__ Stage(const Shared& shared, int slot) : shared(shared), slot(slot) {}

  __device__ void widen(int chunk, bool folded) {
    const float* scales = shared.scales[ALONG_K ? slot : 0][chunk * CHUNK / SCALE_STEP] + place.row;
#pragma unroll
    for (int i = 0; i < kMmas; ++i) {
      const u8* codes = shared.tiles[slot] + place.row * 128 + ((chunk * kMmas + i) ^ place.row % 8) * 16 + place.token;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        u32& pair = widened[chunk % DEPTH][i][j];
        pair = widen_pair<W_E5M2, X_TYPE>(*reinterpret_cast<const u16*>(codes + j % 2 * 8 * 128 + j / 2 * 8));
        if (folded) pair = fold(pair, scales[j % 2 * 8]);
        pin(pair);
      }
    }
  }

  // Each instruction takes 32 bytes of every token.
  __device__ u64 token_descriptor(int instruction) const {
    const u64 first = tile_descriptor(shared_address(shared.tiles[slot]) + kWeightTile);
    return first + (instruction / 4 * kTokenBox + instruction % 4 * 32) / 16;
  }

  __device__ void start(int piece) {
    const int chunk = piece / kAcross;
    if (X_WIDE && piece % kAcross == 0) widen(chunk, false);
    mma_begin();
#pragma unroll
    for (int i = 0; i < kMmas; ++i) {
      const u64 tokens = token_descriptor(chunk * kMmas + i) + piece % kAcross * WIDTH * 128 / 16;
#if X_WIDE
      mma(partial[piece % DEPTH], widened[chunk % DEPTH][i], tokens, i);
#else
      const u64 weights = tile_descriptor(shared_address(shared.tiles[slot]) + threadIdx.x / 128 * 64 * 128);
      mma(partial[piece % DEPTH], weights + (chunk * kMmas + i) * 32 / 16, tokens, i);
#endif
    }
    mma_commit();
  }

  __device__ void finish(int piece, float (&sums)[kSums]) {
    const float* scales = shared.scales[ALONG_K ? slot : 0][piece / kAcross * CHUNK / SCALE_STEP];
    const int first = piece % kAcross * WIDTH / 2;
    const float w[2] = {ALONG_K ? scales[place.row] : 1, ALONG_K ? scales[place.row + 8] : 1};
    float2 x[WIDTH / 8];
#pragma unroll
    for (int i = 0; i < WIDTH / 8; ++i) {
      const float* pair = scales + kRows + 2 * first + 8 * i + place.token;
      x[i] = ALONG_K && !X_WIDE ? *reinterpret_cast<const float2*>(pair) : make_float2(1, 1);
    }
    mma_wait(min(DEPTH, kPieces - piece) - 1);
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i) {
      pin(partial[piece % DEPTH][i]);
      sums[first + i] += partial[piece % DEPTH][i] * (w[i % 4 / 2] * (i % 2 ? x[i / 4].y : x[i / 4].x));
      pin(sums[first + i]);
    }
  }

#if DIRECT
  // 16-bit products are summed in float32, so where no scale is left to apply they go straight into the sums.
  __device__ void add_directly(float (&sums)[kSums]) {
#pragma unroll
    for (int chunk = 0; chunk < kStageK / CHUNK; ++chunk) {
      if (chunk >= DEPTH) mma_wait(DEPTH - 1);
      widen(chunk, ALONG_K);
      mma_begin();
#pragma unroll
      for (int i = 0; i < kMmas; ++i) mma(sums, widened[chunk % DEPTH][i], token_descriptor(chunk * kMmas + i), 1);
      mma_commit();
    }
    mma_wait(0);
#pragma unroll
    for (float& sum : sums) pin(sum);
  }
#endif

  __device__ void add_to(float (&sums)[kSums]) {
#if DIRECT
    if (!ALONG_K || __shfl_sync(~0u, shared.folds[slot], 0)) return add_directly(sums);
#endif
#pragma unroll
    for (int piece = 0; piece < kPieces + DEPTH - 1; ++piece) {
      if (piece < kPieces) start(piece);
      if (piece >= DEPTH - 1) finish(piece - (DEPTH - 1), sums);
    }
  }
};

// Adds up four neighbouring sums of every block in the cluster, finishes them, and rounds once.
inline __device__ void write_four(const Arguments& a, const Work& work, const Shared& shared, int token, int row) {
  float values[4] = {};
  const auto add = [&](float4 v) { values[0] += v.x, values[1] += v.y, values[2] += v.z, values[3] += v.w; };
  const float* own = &shared.sums[token][row];
  if (a.splits == 1) {
    add(*reinterpret_cast<const float4*>(own));
  } else {
    for (int rank = 0; rank < a.splits; rank += 2) {
      const float4 first = load_from_block(own, rank);
      const float4 second = rank + 1 < a.splits ? load_from_block(own, rank + 1) : make_float4(0, 0, 0, 0);
      add(first), add(second);
    }
  }

  const int count = a.n - work.row - row;
  const i64 first = (work.token + token) * a.out_m_stride + (work.row + row) * a.out_n_stride;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (!ALONG_K) values[i] = scale_total(values[i], shared.last_scales[kRows + token], shared.last_scales[row + i]);
    values[i] = values[i] * a.gain + shared.bias[row + i];
    if (a.accumulate && i < count) values[i] += load_wide(a.out, a.out_type, first + i * a.out_n_stride);
  }
  if (!a.out_in_fours || count < 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) store_wide(a.out, a.out_type, first + i * a.out_n_stride, values[i]);
    }
  } else if (a.out_type == kFloat32) {
    static_cast<float4*>(a.out)[first / 4] = make_float4(values[0], values[1], values[2], values[3]);
  } else {
    static_cast<uint2*>(a.out)[first / 4] =
        make_uint2(pack(a.out_type, values[0], values[1]), pack(a.out_type, values[2], values[3]));
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS) decode(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Work work(a);
  const int fetcher = __shfl_sync(~0u, int(threadIdx.x / 32), 0) - kConsumers / 32;

  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(ALONG_K ? 1 + 32 : 1);
    shared.empty[threadIdx.x].init(kConsumers);
    Barrier::publish();
  }
  if (threadIdx.x == kConsumers) {
    prefetch(a.x), prefetch(a.w);
    for (int turn = 0; turn < min(work.stages, kPrefetched); ++turn)
      prefetch(a.w, work.row, (work.first_stage + turn) * kStageK);
  }
  if (ALONG_K && threadIdx.x < kRows) {
    const i64 first = work.first_stage * kSteps / a.w_scales.steps_per_block * a.w_scales.k_stride;
    prefetch(row_scales(a.w_scale, a.w_scales, work.row + threadIdx.x, a.n) + first * (a.w_scales.is_e8m0 ? 1 : 4));
  }
  __syncthreads();
  wait_for_previous_kernel();

  float sums[kSums] = {};
  if (fetcher < 0) {
    load_finishing(a, work, shared);
    for (int turn = 0; turn < work.stages; ++turn) {
      shared.full[turn % STAGES].wait(turn / STAGES % 2);
      // Only now, so that the wait does not queue behind so many arrivals.
      if (turn > 0) shared.empty[(turn - 1) % STAGES].arrive();
      Stage(shared, turn % STAGES).add_to(sums);
    }
  } else if (fetcher < kFetchers) {
    fetch_stages(a, work, shared, fetcher);
  }
  let_next_kernel_start();
  __syncthreads();  // the sums take the place of the tiles
  if (fetcher < 0) {
    const Place place;
#pragma unroll
    for (int i = 0; i < kSums; ++i) shared.sums[i / 4 * 8 + place.token + i % 2][place.row + i % 4 / 2 * 8] = sums[i];
  }
  __syncthreads();
  if (a.splits > 1) cluster_sync();

  const int fours = min(TOKENS, a.m - work.token) * (kRows / 4);
  for (int i = work.rank * kThreads + threadIdx.x; i < fours; i += a.splits * kThreads) {
    write_four(a, work, shared, i / (kRows / 4), i % (kRows / 4) * 4);
  }
  __syncwarp();
  if (a.splits > 1) cluster_meet();  // a block's shared memory goes when it ends
}
