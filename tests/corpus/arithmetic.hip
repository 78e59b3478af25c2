#include "common.h"

KERNEL saxpy(float *y, const float *x, float a, int n) {
  if (item() < n) y[item()] = a * x[item()] + y[item()];
}

// Transcendentals feed plain arithmetic, a comparison feeds a select, and a wide store's data is reused.
KERNEL gated(vec<float, 4> *out, const vec<float, 4> *in) {
  vec<float, 4> x = in[item()];
  for (int round = 0; round < 2; round++) {
    for (int i = 0; i < 4; i++) {
      float gate = __builtin_amdgcn_rcpf(1 + __builtin_amdgcn_exp2f(-x[i]));
      x[i] = x[i] > 1 ? __builtin_amdgcn_sqrtf(x[i]) + gate : x[i] * gate;
    }
    out[2 * item() + round] = x;
  }
}

KERNEL divide(float *quotient, double *wide, const float *a, const float *b) {
  quotient[item()] = a[item()] / b[item()];
  wide[item()] = (double)a[item()] / b[item()];
}

KERNEL integers(int64 *out, const int *a, const int *b, uint64 salt) {
  int x = a[item()], y = b[item()];
  int64 *mine = out + 6 * item();
  mine[0] = x / y;
  mine[1] = (unsigned)x % (unsigned)y;
  mine[2] = (int64)x * y + (salt >> (x & 63));
  mine[3] = __builtin_popcount(x) + 64 * __builtin_clz(y);
  mine[4] = __builtin_bswap32(x) ^ __builtin_bitreverse32(y);
  mine[5] = (salt * (unsigned)x) / (unsigned)y;
}

KERNEL halves(vec<half, 2> *out, float *wide, const vec<half, 2> *a, const vec<half, 2> *b) {
  vec<half, 2> x = a[item()], y = b[item()];
  out[item()] = __builtin_elementwise_max(__builtin_elementwise_fma(x, y.yx, x), y);
  wide[item()] = __builtin_fmaf(x.x, y.y, (float)(half)(x.y + y.x));
}

KERNEL bytes(unsigned char *out, short *wide, const signed char *a, const unsigned short *b) {
  int sum = a[item()] * 3 + (b[item()] >> 8);
  out[item()] = sum < 0 ? 0 : sum > 255 ? 255 : sum;
  wide[item()] = a[item()] - b[item()];
}

#if HAS(fdot2)
KERNEL dot(float *out, const vec<half, 2> *a, const vec<half, 2> *b) {
  float sum = 0;
  for (int i = 0; i < 4; i++) sum = __builtin_amdgcn_fdot2(a[4 * item() + i], b[4 * item() + i], sum, false);
  out[item()] = 2 * sum;
}
#endif

#if HAS(cvt_pk_fp8_f32)
KERNEL fp8(int *codes, float *back, const vec<float, 4> *in) {
  vec<float, 4> x = in[item()];
  int packed = __builtin_amdgcn_cvt_pk_fp8_f32(x.x, x.y, 0, false);
  packed = __builtin_amdgcn_cvt_pk_fp8_f32(x.z, x.w, packed, true);
  back[item()] = __builtin_amdgcn_cvt_f32_fp8(packed, 1) + __builtin_amdgcn_cvt_pk_f32_fp8(packed, true)[1];
  codes[item()] = packed;
}
#endif
