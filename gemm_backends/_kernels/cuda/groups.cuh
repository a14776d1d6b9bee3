// Grouped products: runs of rows, each with a weight of its own. The rows past the last offset are one more group, the
// tail. An offset counts as the largest so far, within 0 to m, so that no value can lead outside a tensor.
//
// The kernel in front may write the offsets, so they are read only after `wait_for_previous_kernel`.

struct Group {
  int index, start, end;

  __device__ u32 bands(int height) const { return u32(end - start + height - 1) / height; }
};

// The weights. Their data are one tall matrix.
struct Stack {
  i64 scale_bytes;  // from one weight's to the next's
  int groups, rows;

  __device__ bool is_tail(int group) const { return group == groups; }
  __device__ int first_row(int group) const { return GROUPED ? group * rows : 0; }
  // The tail has no scales, and gets an address that can be read.
  __device__ const void* scales(const void* first, int group) const {
    return GROUPED ? static_cast<const u8*>(first) + min(group, groups - 1) * scale_bytes : first;
  }

  static __device__ int end(const void* offsets, int group) { return static_cast<const int*>(offsets)[group]; }

  // The rest is for a whole warp.
  __device__ Group group(const void* offsets, int m, int index, int start) const {
    return {index, start, index < groups ? uniform(max(start, min(end(offsets, index), m))) : m};
  }

  __device__ int group_of_row(const void* offsets, int row) const {
    int first = groups;
    for (int index = threadIdx.x % 32; index < groups; index += 32)
      first = min(first, end(offsets, index) > row ? index : first);
    return __reduce_min_sync(~0u, first);
  }

  // With each group cut into bands of `height` rows: the one that has this band, or else the tail.
  __device__ Group group_of_band(const void* offsets, int m, int height, u32 band, u32& first_band) const {
    constexpr int kEach = 4;  // neighbouring groups in a lane, so that their loads are under way together
    int index = 0, start = 0;
    first_band = 0;
#pragma unroll 1
    for (int base = 0; index == base && base < groups; base += 32 * kEach) {
      const int own = base + threadIdx.x % 32 * kEach;
      int ends[kEach + 1] = {start};
#pragma unroll
      for (int i = 0; i < kEach; ++i) ends[i + 1] = max(ends[i], min(end(offsets, min(own + i, groups - 1)), m));
      ends[0] = in_lanes_before(ends[kEach], start, [](int a, int b) { return max(a, b); });
      int bands[kEach + 1] = {};
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        ends[i + 1] = max(ends[i + 1], ends[0]);
        bands[i + 1] = bands[i] + Group{0, ends[i], ends[i + 1]}.bands(height);
      }
      const u32 before = first_band + in_lanes_before(bands[kEach], 0, [](int a, int b) { return a + b; });
      int passed = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (own + i < groups && before + bands[i + 1] <= band)
          ++passed, start = ends[i + 1], first_band = before + bands[i + 1];
      }
      index += __reduce_add_sync(~0u, passed);
      start = __reduce_max_sync(~0u, start), first_band = __reduce_max_sync(~0u, first_band);
    }
    return group(offsets, m, index, start);
  }

  template <typename Join>
  static __device__ int in_lanes_before(int value, int none, Join join) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int other = __shfl_up_sync(~0u, value, distance);
      if (lane >= distance) value = join(value, other);
    }
    value = __shfl_up_sync(~0u, value, 1);
    return lane ? value : none;
  }
};
