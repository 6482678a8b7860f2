// The instructions that kernels need and CUDA C++ lacks, one function each. All but one exist from sm_80 on.
// Those that end in .sync.aligned must be reached by every lane of the warp.
#pragma once

#include <cstdint>

namespace pb::cuda::ptx {

/// The most shared memory that a block may take: on Hopper, and on every card (sm_86, sm_89 and sm_120 have least).
inline constexpr int hopper_shared_bytes = 227 << 10, portable_shared_bytes = 99 << 10;

/// The block's dynamic shared memory. It must fit every card that the file is compiled for.
template <class Layout>
__device__ Layout& shared_memory() {
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
  static_assert(sizeof(Layout) <= portable_shared_bytes, "more shared memory than a block has on a consumer card");
#endif
  static_assert(sizeof(Layout) <= hopper_shared_bytes, "more shared memory than a block has on Hopper");
  extern __shared__ __align__(1024) unsigned char dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

/// threadIdx.x, read afresh. Otherwise the compiler hoists every address made from it out of the main loop, where they
/// fill the registers that the tiles need.
__device__ inline unsigned thread_in_block() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Starts to bring a line into L2. It keeps memory busy while a kernel computes, and takes no registers.
__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" : : "l"(address)); }

/// Starts to copy 16 aligned bytes from global to shared memory. Unless `valid`, it reads nothing and writes zeros.
__device__ inline void copy_async(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0)
               : "memory");
}

/// The same for 4 bytes.
__device__ inline void copy_word_async(void* to, const void* from, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from), "r"(valid ? 4 : 0)
               : "memory");
}

/// Waits for this thread's copies. Other threads see them after a barrier.
__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Closes a group of this thread's copies; waits for all groups but the last `Pending`.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending>
__device__ void wait_for_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Loads four 8 x 8 matrices of 16-bit values from shared memory. Lane l points to row l % 8 of matrix l / 8, and gets
/// row l / 4, columns 2 (l % 4) and the next, of each matrix or of its transpose.
template <bool Transposed>
__device__ void load_matrices(std::uint32_t (&to)[4], std::uint32_t row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  }
}

template <bool Transposed>
__device__ void load_matrices(std::uint32_t (&to)[4], const void* row) {
  load_matrices<Transposed>(to, shared_address(row));
}

/// The reverse of `load_matrices`, from sm_90 on.
template <bool Transposed>
__device__ void store_matrices(void* row, const std::uint32_t (&from)[4]) {
  if constexpr (Transposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
                 "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
                 "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
  }
}

/// A lane's share of the transpose of an 8 x 8 matrix, from its share of the matrix.
__device__ inline std::uint32_t transposed(std::uint32_t share) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(share));
  return share;
}

/// C += A B^T for bf16 A [16, 16] and B [8, 16], and fp32 C [16, 8]. Each register pair of C, and each register of A
/// and B, is a lane's share of an 8 x 8 matrix, as `load_matrices` gives it. A is top left, bottom left, top right,
/// bottom right; B is left, right; C is top (c0, c1), bottom (c2, c3).
__device__ inline void mma(float& c0, float& c1, float& c2, float& c3, const std::uint32_t (&a)[4], std::uint32_t b0,
                           std::uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace pb::cuda::ptx
