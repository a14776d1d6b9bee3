// The prefill kernel's constants and arguments. prefill.py defines the macros in capitals.
#pragma once

#include "gates.cuh"
#include "groups.cuh"
#include "scales.cuh"

constexpr int kRows = TILE_ROWS, kColumns = TILE_COLUMNS;  // of a tile's accumulators
// The consumer warpgroups are STACKED, each with 64 rows, or two lie side by side, each with all the rows. A
// warpgroup's share is in pieces of 64 rows by WIDTH columns, which lie the other way.
constexpr int kWarpgroups = STACKED ? kRows / 64 : 2, kPieces = STACKED ? kColumns / WIDTH : kRows / 64;
constexpr int kAcc = WIDTH / 2;  // of a piece, in each thread
constexpr int kConsumers = 128 * kWarpgroups, kProducers = 128, kThreads = kConsumers + kProducers;
constexpr int kRowsEach = (kRows - 1) / kProducers + 1;  // of a producer thread
constexpr int kStageK = 128;
constexpr int kXTile = kRows * kStageK, kTiles = kXTile + kColumns * kStageK;
// A cluster's CTAs lie one above the other, and each loads a share of the weight for all. If ABREAST, it is of x.
constexpr int kDown = ABREAST ? 1 : CLUSTER, kAcross = CLUSTER / kDown;
constexpr int kXBox = kRows / kAcross, kShare = kColumns / kDown, kWeightBox = GATE ? kColumns / 2 : kShare;
constexpr int kBoxBytes = 16 * 128;           // a warp's rows, on their way out
constexpr int kOutBytes = OUT_BLOCK ? 1 : 2;  // of an element that leaves in a box
// Rows outside a tensor are slow for TMA, so the last box of each operand is cut to fit.
constexpr bool kCutsWeight = !GROUPED && !GROUPED_K && !GATE;
// Unless its tiles depend on what the kernel in front writes, a CTA finds its first before it waits for that.
constexpr bool kWaitsLate = !GROUPED && !GROUPED_K && !GATHERS;

static_assert(!GATE || STACKED, "a thread must have each gate beside its up value");
static_assert(!(GROUPED || GROUPED_K || GATHERS) || (kRows == 128 && !SPLITS && !ABREAST));
static_assert(!SPLITS || CLUSTER == 1, "a cluster either splits K or multicasts");

enum Rows { kAll, kUnflagged, kFlagged };

constexpr int pick(int index, int first, int second = 0) { return index ? second : first; }

// The constants for one part of the rows. Each of these macros lists a value for every part.
template <int kWhich>
struct Part {
  static constexpr int kIndex = kWhich, kTakes = pick(kIndex, ROWS), kStages = pick(kIndex, STAGES);
  // Whether any scale changes along K, and the length of a step, within which none does.
  static constexpr bool kAlongK = pick(kIndex, ALONG_K);
  static constexpr int kStepK = pick(kIndex, SCALE_STEP), kSteps = kStageK / kStepK;
  static constexpr int kXSteps = pick(kIndex, X_STEPS), kWSteps = pick(kIndex, W_STEPS);  // that one scale serves
  static constexpr bool kXE8m0 = pick(kIndex, X_E8M0), kXPacked = pick(kIndex, X_PACKED);
  static constexpr bool kWE8m0 = pick(kIndex, W_E8M0), kWPacked = pick(kIndex, W_PACKED);
  static constexpr bool kRefillable = pick(kIndex, W_REFILLABLE);
  // kSpan neighbouring columns share a scale. It is 0 if the weight's scales wait for the end of the tile.
  static constexpr int kSpan = pick(kIndex, W_SPAN), kSpans = kSpan ? kColumns / (kSpan ? kSpan : 1) : 0;
  static_assert(kSpan <= 1 || (kSpan % 8 == 0 && WIDTH % (kSpan ? kSpan : 1) == 0),
                "a thread's columns come in eights");
  // float32 scales and gathered rows are copied to shared memory, and E8M0 scales converted and stored.
  static constexpr bool kCopies = GATHERS || (kAlongK && (!kXE8m0 || (kSpan && !kWE8m0)));
  static constexpr bool kStoresScales = kAlongK && (kXE8m0 || (kSpan && kWE8m0));
  // The activations' scales meet the accumulators long before the weight's, which may be what keeps them in range.
  static constexpr bool kMayOverflow = kAlongK && !kSpan && kTakes == kAll;
  // If a stage's scales of x lie side by side, one warp can load all the scales. It leaves out the rows past the end.
  static constexpr bool kHasScaleWarp = pick(kIndex, X_IN_COLUMNS) && kSpans <= 32 && !kStoresScales && !kMayOverflow;
  // Of a thread. A producer has what the consumers leave, and needs more for four scales a stage.
  static constexpr int kRegisters = kWarpgroups == 3                        ? (WIDTH > 112 ? 160 : 152)
                                    : kSpan == 1 && kSteps == 1 && !GATHERS ? 240
                                                                            : 232;
  static constexpr int kProducerRegisters = (kWarpgroups == 3 ? 512 : 504) - kWarpgroups * kRegisters;
};

struct Arguments {
  // Each map is followed by one with shorter boxes: for x of `few_rows`, and for a weight of the rows that N ends with.
  TensorMap x[2], w[2 * PARTS];
#if TMA_STORE
  TensorMap out_map;
#endif
  const void *x_scale[PARTS], *w_scale[PARTS];
  Scales x_scales[PARTS], w_scales[PARTS];
  Stack stack;
  void* out;
  const void* bias;
  i64 out_m_stride, out_n_stride, bias_stride, bias_group_stride;
  int bias_type;
  float gain;
  int m, n, k, few_rows, split_k;
  const u8* flags;       // one for each row
  i64 out_group_stride;  // if GROUPED_K: from one matrix of the output to the next
  struct {
    const u8 *x, *w;
    i64 x_stride, w_stride;
  } codes;
  const int* rows;  // of x, if GATHERS
  struct {
    void* data;  // float32 if OUT_BLOCK is 128, and E8M0 if it is 32
    i64 row_stride, column_stride;
  } out_scale;

  __device__ int splits() const { return SPLITS ? split_k : 1; }
  __device__ int stages() const { return (k - 1) / kStageK + 1; }
  __device__ int out_columns() const { return n / kHalves; }
  __device__ bool has_bias() const { return (!GROUPED || GROUP_BIAS) && bias; }
  __device__ int x_row(int row) const { return GATHERS ? rows[min(row, m - 1)] : min(row, m - 1); }

  // `bits` are a float32's or a byte.
  __device__ void write_scale(int row, int column, u32 bits) const {
    const i64 index = row * out_scale.row_stride + column / (OUT_BLOCK ? OUT_BLOCK : 1) * out_scale.column_stride;
    if (OUT_BLOCK == 32) static_cast<u8*>(out_scale.data)[index] = bits;
    if (OUT_BLOCK == 128) static_cast<u32*>(out_scale.data)[index] = bits;
  }
  __device__ void write_nan(u32 row, u32 column) const {
    const i64 index = row * out_m_stride + column * out_n_stride;
    if (!OUT_BLOCK) return store_wide(out, OUT_TYPE, index, not_a_number());
    static_cast<u8*>(out)[index] = 0x7F;
    if (column % (OUT_BLOCK ? OUT_BLOCK : 1) == 0) write_scale(row, column, 0x7FFFFFFF);
  }
};
