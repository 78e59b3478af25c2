#include "common.h"

KERNEL reduce(float *sums, const float *in) {
  SHARED float partial[256];
  partial[thread()] = in[item()];
  for (int distance = 128; distance > 0; distance /= 2) {
    barrier();
    if (thread() < distance) partial[thread()] += partial[thread() + distance];
  }
  if (thread() == 0) sums[group()] = partial[0];
}

KERNEL transpose(short *out, const short *in, int rows, int columns) {
  SHARED short tile[32][33];
  int top = 32 * __builtin_amdgcn_workgroup_id_y(), left = 32 * group(), x = thread() % 32;
  for (int y = thread() / 32; y < 32; y += 8)
    if (top + y < rows && left + x < columns) tile[y][x] = in[(top + y) * columns + left + x];
  barrier();
  for (int y = thread() / 32; y < 32; y += 8)
    if (left + y < columns && top + x < rows) out[(left + y) * rows + top + x] = tile[x][y];
}

KERNEL reverse(vec<int, 4> *out, const vec<int, 4> *in) {
  SHARED vec<int, 4> all[256];
  all[thread()] = in[item()];
  barrier();
  out[item()] = all[255 - thread()].wzyx;
}

KERNEL histogram(unsigned *bins, int *largest, float *total, const unsigned char *in) {
  SHARED unsigned counts[256];
  counts[thread()] = 0;
  barrier();
  __scoped_atomic_fetch_add(&counts[in[item()]], 1, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
  barrier();
  __scoped_atomic_fetch_add(&bins[thread()], counts[thread()], __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
  __scoped_atomic_fetch_max(largest, (int)in[item()], __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
  if (thread() < 4) __scoped_atomic_fetch_add(total, (float)in[item()], __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

// Sums over each row of 16 lanes by DPP, and over each 32 by permutes.
KERNEL lanes(vec<int, 4> *out, const int *in) {
  int x = in[item()], scan = x;
  scan += __builtin_amdgcn_update_dpp(0, scan, 0x111, 15, 15, true);
  scan += __builtin_amdgcn_update_dpp(0, scan, 0x112, 15, 15, true);
  scan += __builtin_amdgcn_update_dpp(0, scan, 0x114, 15, 15, true);
  scan += __builtin_amdgcn_update_dpp(0, scan, 0x118, 15, 15, true);
  int sum = x + __builtin_amdgcn_ds_swizzle(x, 0x041F);
  for (int distance = 2; distance < 32; distance *= 2) sum += __builtin_amdgcn_ds_bpermute(4 * (lane() ^ distance), sum);
  int odd = __builtin_popcountll(__builtin_amdgcn_ballot_w64(x & 1));
  out[item()] = {scan, sum, odd, __builtin_amdgcn_readlane(x * 3, 5) + __builtin_amdgcn_readfirstlane(x + 1)};
}
