// The sm_90 instructions that the kernels use. Addresses in shared memory are 32-bit offsets.
#pragma once

#include "types.cuh"

inline __device__ u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

inline __device__ u32 address_in_cta(const void* local, u32 rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(local)), "r"(rank));
  return remote;
}

// True in one thread of the warp, always the same.
inline __device__ bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// Moves registers between a CTA's warpgroups.
template <int kCount>
inline __device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
inline __device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Keeps the compiler from working a value out again in a loop, where it would wait for special registers.
inline __device__ int kept(int value) { return __shfl_sync(~0u, value, threadIdx.x); }
// The same, and shows it that the whole warp has this value.
inline __device__ int uniform(int value) { return __shfl_sync(~0u, value, 0); }

template <typename Layout>
inline __device__ Layout& shared_memory() {
  extern __shared__ __align__(1024) u8 memory[];
  return *static_cast<Layout*>(__cvta_shared_to_generic(u32(uniform(shared_address(memory)))));
}

// A kernel may start before the one in front of it has ended, and must wait here before it touches global memory.
inline __device__ void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
inline __device__ void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

struct Barrier {
  u64 state;

  __device__ void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  // Before its memory is put to any other use.
  __device__ void retire() {
    asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  static __device__ void publish() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Arrives when this thread's `cp_async` copies have landed.
  __device__ void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // At the same barrier of a CTA of the cluster.
  __device__ void arrive_at(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_cta(this, rank)) : "memory");
  }
  __device__ void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Until the phase of this parity is over.
  __device__ void wait(u32 parity) {
    u32 done;
    do {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done)
                   : "r"(shared_address(this)), "r"(parity)
                   : "memory");
    } while (!done);
  }
};

// Policies of the L2 cache. What is read only once should be the first to go, so that it pushes out nothing else.
constexpr u64 kEvictNormally = 0x1000000000000000, kEvictFirst = 0x12F0000000000000;
inline __device__ u64 policy(bool is_read_once) { return is_read_once ? kEvictFirst : kEvictNormally; }

// Copies the box at (`row`, `byte`) to shared memory, with zeros for what lies outside the tensor.
inline __device__ void tma_load(u32 target, const TensorMap& map, int row, int byte, Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :
               : "r"(target), "l"(&map), "r"(byte), "r"(row), "r"(shared_address(&landed))
               : "memory");
}
inline __device__ void tma_load(u32 target, const TensorMap& map, int row, int byte, Barrier& landed, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;"
      :
      : "r"(target), "l"(&map), "r"(byte), "r"(row), "r"(shared_address(&landed)), "l"(policy)
      : "memory");
}
// The same, to this place and this barrier in each of the cluster's first `ctas`.
inline __device__ void tma_load_multicast(u32 target, const TensorMap& map, int row, int byte, Barrier& landed,
                                          int ctas) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;"
      :
      : "r"(target), "l"(&map), "r"(byte), "r"(row), "r"(shared_address(&landed)), "h"(u16((1 << ctas) - 1))
      : "memory");
}
// Only as far as the L2 cache, which stays coherent, so that this may come before `wait_for_previous_kernel`.
inline __device__ void prefetch(const TensorMap& map, int row, int byte) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(byte), "r"(row));
}
inline __device__ void prefetch(const u8* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
inline __device__ void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

inline __device__ void cp_async_word(u32 target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}
inline __device__ void cp_async_word(void* target, const void* source) {
  cp_async_word(shared_address(target), source);
}

// 4, 8 or 16 bytes, whose whole line comes to the L2 cache. `source` must be valid even if they are not wanted.
template <int kBytes>
inline __device__ void cp_async_or_zeros(void* target, const void* source, bool wanted) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;"
               :
               : "r"(shared_address(target)), "l"(source), "n"(kBytes), "r"(wanted ? kBytes : 0)
               : "memory");
}

// 16 bytes, of which those past `count` are zeros. wgmma's readers must `async_proxy_fence` once they have landed.
inline __device__ void cp_async_piece(u32 target, const void* source, u32 count) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(count) : "memory");
}

// Copies a box the other way, without what lies outside the tensor. Each of its writers must `async_proxy_fence` first.
inline __device__ void tma_store(const TensorMap& map, int row, int byte, u32 source) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;"
               :
               : "l"(&map), "r"(byte), "r"(row), "r"(source)
               : "memory");
}
inline __device__ void async_proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// Until this thread's boxes have been read.
inline __device__ void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// A warp stores 16 rows of 32 bytes, as wgmma holds them. Lane i names half i / 16 of row i % 16.
inline __device__ void stmatrix(u32 target, const u32 (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(target), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Brings the whole line into the L2 cache, for a caller that will soon want the words that follow.
inline __device__ u32 load_ahead(const u32* address) {
  u32 word;
  asm volatile("ld.global.L2::128B.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}

// For what is read once.
inline __device__ uint4 load_streaming(const void* address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address)
               : "memory");
  return v;
}

// Keeps the compiler from moving a use of the value across this point.
inline __device__ void pin(float& value) { asm volatile("" : "+f"(value)); }
inline __device__ void pin(u32& value) { asm volatile("" : "+r"(value)); }
template <int kCount>
inline __device__ void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(values[i]);
}

// As __syncthreads, for warps that are in different branches.
inline __device__ void cta_barrier() { asm volatile("barrier.sync 0;" ::: "memory"); }
// Until every thread of the cluster has come this far.
inline __device__ void cluster_barrier() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}
// The same, and what each CTA stored in its shared memory can then be read by the others.
inline __device__ void cluster_sync() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_barrier();
#else  // this also waits for global memory
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
}
inline __device__ float4 load_from_cta(const float* local, u32 rank) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(address_in_cta(local, rank))
               : "memory");
  return v;
}
