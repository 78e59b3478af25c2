// Kernels that make LLVM meet as many hazards as it can. They are compiled and checked, never run.
#include "common.h"
#define B(name) __builtin_amdgcn_##name

KERNEL transcendentals(vec<float, 2> *x, half *h, double *d) {
  vec<float, 2> v = x[item()];
  float t = B(exp2f)(v.x) + 1;
  t = B(rcpf)(t) * B(sinf)(v.y);
  x[item()] = (v * B(rsqf)(B(logf)(t)) + v) * v;
  h[item()] = __builtin_elementwise_sqrt(h[item()]) * h[item() + 1] + (half)t;
  d[item()] = __builtin_sqrt(d[item()]) / d[0];
}

KERNEL selects(int64 *out, const int64 *in, int limit) {
  int64 a = in[item()], b = in[item() + 256];
  int64 sum = a > b ? a + b : a * b;
  out[item()] = (int)sum < limit ? sum - 3 : B(readfirstlane)((int)b + 1);
}

KERNEL crossing(int *out, const int *in, int *const *table) {
  int v = in[item()] + 1;
  v += B(update_dpp)(0, v, 0x111, 15, 15, false);
  v ^= B(mov_dpp)(v * 3, 0x1b, 15, 15, true);
  int picked = B(readlane)(v + 7, B(readfirstlane)(v) & 31);
  int *row = (int *)((uint64)(unsigned)B(readfirstlane)(v ^ 5) << 32 | (unsigned)B(readfirstlane)(v * 9));
  out[item()] = ((__attribute__((address_space(1))) int *)row)[thread()] + B(ds_swizzle)(picked + v, 0x1f);
#if HAS(permlane32_swap)
  vec<unsigned, 2> swapped = B(permlane32_swap)(v + 1, v * 5, false, false);
  out[item() + 256] = swapped.x * swapped.y;
#elif HAS(permlanex16)
  if (v > 4) out[item() + 256] = B(permlanex16)(v, v, 0x76543210, 0xfedcba98, false, false);
#endif
}

KERNEL wide_stores(vec<int, 4> *out, int n) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    out[item() * 4 + i] = vec<int, 4>{item() + i, item() * i, n ^ item(), item() << i};
    __builtin_nontemporal_store(vec<int, 4>{item() - i, item() & n, n | item(), item() >> i}, out + n * i + item());
  }
}

KERNEL signal(volatile int *flags) { flags[item()] = 1; }

KERNEL chase(int *out, const int *next, int *const *anywhere, int n) {
  int at = item(), sum = 0;
  for (int i = 0; i < n; i++) {
    at = next[at];
    if (at & 1) sum += *anywhere[at];
  }
  out[item()] = sum;
}

KERNEL indexing(float *out, const float *in, int n) {
  vec<float, 16> registers = ((const vec<float, 16> *)in)[item()];
  float stack[64];
  for (int i = 0; i < 64; i++) stack[i] = in[i * n];
  registers[n & 15] = stack[item() & 63];
  out[item()] = registers[(n >> 4) & 15];
}

#if HAS(fdot2)
KERNEL dots(float *out, const vec<half, 2> *in) {
  vec<half, 2> a = in[item()], b = in[item() + 256];
  out[item()] = B(fdot2)(a * b, a, B(fdot2)(a, b, out[0], true), true) * 3;
}
#endif

#if HAS(cvt_pk_fp8_f32)
KERNEL narrow(int *out, const vec<float, 4> *in) {
  vec<float, 4> v = in[item()];
  int codes = B(cvt_pk_fp8_f32)(v.z, v.w, B(cvt_pk_fp8_f32)(v.x, v.y, 0, false), true);
  out[item()] = B(cvt_sr_bf8_f32)(v.x, item(), codes + 1, 1) * 3;
}
#endif

#if HAS(global_load_lds)
KERNEL staged(int *out, int *in) {
  static SHARED int tile[256];
  B(global_load_lds)((__attribute__((address_space(1))) int *)in + item(), (__attribute__((address_space(3))) int *)tile, 4, 0, 0);
  B(s_waitcnt)(0);
  out[item()] = tile[lane()];
}
#endif

// A result that feeds the next product's C, then its A, then the VALU and a store.
#define CHAIN(name, A, C, step)                                      \
  KERNEL chain_##name(C *out, const A *in, int n) {                  \
    A a = in[item()], b = in[item() + 256];                          \
    C c = out[item()];                                               \
    for (int i = 0; i < n; i++) c = step;                            \
    C kept = c;                                                      \
    c = step;                                                        \
    __builtin_memcpy(&a, &c, sizeof a < sizeof c ? sizeof a : sizeof c); \
    c = step;                                                        \
    out[item()] = c + kept;                                          \
    c = step;                                                        \
    out[item() + 256] = c;                                           \
  }
#define MFMA(name, A, C) CHAIN(name, A, C, B(mfma_##name)(a, b, c, 0, 0, 0))
typedef vec<half, 4> h4;
typedef vec<half, 8> h8;
typedef vec<half, 16> h16;
typedef vec<float, 4> f4;
typedef vec<float, 8> f8;
typedef vec<float, 16> f16;
typedef vec<double, 4> d4;
typedef vec<int, 8> i8;

#if HAS(mfma_f32_4x4x4f16)
MFMA(f32_4x4x4f16, h4, f4)
MFMA(f32_16x16x16f16, h4, f4)
MFMA(f32_32x32x8f16, h4, f16)
MFMA(f32_16x16x4f32, float, f4)
#endif
#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
MFMA(f64_4x4x4f64, double, double)
MFMA(f64_16x16x4f64, double, d4)
#endif
#if defined(__gfx942__) || defined(__gfx950__)
CHAIN(sparse, h8, f4, B(smfmac_f32_16x16x32_f16)(a.lo, b, c, item(), 0, 0))
#endif
#ifdef __gfx950__
MFMA(f32_32x32x16_f16, h8, f16)
CHAIN(scaled, i8, f4, B(mfma_scale_f32_16x16x128_f8f6f4)(a, b, c, 0, 4, 0, item(), 0, n))
#endif
#if HAS(wmma_f32_16x16x32_f16)
CHAIN(wmma, h16, f8, B(wmma_f32_16x16x32_f16)(0, a, 0, b, 0, c, false, false))
CHAIN(wmma_f8, i8, f8, B(wmma_f32_16x16x64_fp8_fp8)(a, b, 0, c, false, false))
#elif HAS(wmma_f32_16x16x16_f16_w32_gfx12)
CHAIN(wmma, h8, f8, B(wmma_f32_16x16x16_f16_w32_gfx12)(a, b, c))
#elif HAS(wmma_f32_16x16x16_f16_w32)
CHAIN(wmma, h16, f8, B(wmma_f32_16x16x16_f16_w32)(a, b, c))
#endif
