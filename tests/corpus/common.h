// What the kernels need of HIP, with none of its headers. Every kernel runs in groups of 256.
#pragma once

#define KERNEL extern "C" __attribute__((global, amdgpu_flat_work_group_size(256, 256))) void
#define DEVICE static __attribute__((device))
#define SHARED __attribute__((shared))
#define HAS(builtin) __has_builtin(__builtin_amdgcn_##builtin)

typedef _Float16 half;
typedef long long int64;
typedef unsigned long long uint64;
template <class T, int N> using vec = T __attribute__((ext_vector_type(N)));

DEVICE int thread() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE int group() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE int item() { return group() * 256 + thread(); }
DEVICE int wave_size() { return __builtin_amdgcn_wavefrontsize(); }
DEVICE int lane() { return thread() % wave_size(); }

DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
