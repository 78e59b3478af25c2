#include "common.h"

// Each wave computes one tile of relu(a @ b.T), where a and b have the tile's count of rows, and 64 columns.
constexpr int K = 64;

template <int N, class T> DEVICE vec<T, N> load(const T *matrix, int size, int row, int column) {
  return *(const vec<T, N> *)&matrix[(item() / wave_size() * size + row) * K + column];
}

template <class T> DEVICE void store(T *out, int size, int row, T value) {
  out[(item() / wave_size() * size + row) * size + lane() % size] = value > 0 ? value : 0;
}

#if HAS(mfma_f32_16x16x16f16)
KERNEL matrix_f16(float *out, const half *a, const half *b) {
  vec<float, 4> sum = {};
  for (int k = lane() / 16 * 4, step = 0; step < K; step += 16)
    sum = __builtin_amdgcn_mfma_f32_16x16x16f16(load<4>(a, 16, lane() % 16, k + step), load<4>(b, 16, lane() % 16, k + step), sum, 0, 0, 0);
  for (int i = 0; i < 4; i++) store(out, 16, lane() / 16 * 4 + i, sum[i]);
}

KERNEL matrix_f16_32(float *out, const half *a, const half *b) {
  vec<float, 16> sum = {};
  for (int k = lane() / 32 * 4, step = 0; step < K; step += 8)
    sum = __builtin_amdgcn_mfma_f32_32x32x8f16(load<4>(a, 32, lane() % 32, k + step), load<4>(b, 32, lane() % 32, k + step), sum, 0, 0, 0);
  for (int i = 0; i < 16; i++) store(out, 32, i / 4 * 8 + lane() / 32 * 4 + i % 4, sum[i]);
}

KERNEL matrix_f32(float *out, const float *a, const float *b) {
  vec<float, 4> sum = {};
#pragma unroll 2
  for (int k = lane() / 16, step = 0; step < K; step += 4)
    sum = __builtin_amdgcn_mfma_f32_16x16x4f32(load<1>(a, 16, lane() % 16, k + step).x, load<1>(b, 16, lane() % 16, k + step).x, sum, 0, 0, 0);
  for (int i = 0; i < 4; i++) store(out, 16, lane() / 16 * 4 + i, sum[i]);
}
#endif

#if defined(__gfx942__) || defined(__gfx950__)
KERNEL matrix_i8(int *out, const char *a, const char *b) {
  vec<int, 4> sum = {};
  for (int k = lane() / 16 * 8, step = 0; step < K; step += 32)
    sum = __builtin_amdgcn_mfma_i32_16x16x32_i8(__builtin_bit_cast(int64, load<8>(a, 16, lane() % 16, k + step)), __builtin_bit_cast(int64, load<8>(b, 16, lane() % 16, k + step)), sum, 0, 0, 0);
  for (int i = 0; i < 4; i++) store(out, 16, lane() / 16 * 4 + i, sum[i]);
}
#endif

#if HAS(wmma_f32_16x16x32_f16)
KERNEL matrix_f16(float *out, const half *a, const half *b) {
  vec<float, 8> sum = {};
  for (int k = lane() / 16 * 16, step = 0; step < K; step += 32)
    sum = __builtin_amdgcn_wmma_f32_16x16x32_f16(false, load<16>(a, 16, lane() % 16, k + step), false, load<16>(b, 16, lane() % 16, k + step), 0, sum, false, false);
  for (int i = 0; i < 8; i++) store(out, 16, lane() / 16 * 8 + i, sum[i]);
}
#elif HAS(wmma_f32_16x16x16_f16_w32_gfx12)
KERNEL matrix_f16(float *out, const half *a, const half *b) {
  vec<float, 8> sum = {};
  for (int k = lane() / 16 * 8, step = 0; step < K; step += 16)
    sum = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(load<8>(a, 16, lane() % 16, k + step), load<8>(b, 16, lane() % 16, k + step), sum);
  for (int i = 0; i < 8; i++) store(out, 16, lane() / 16 * 8 + i, sum[i]);
}
#elif HAS(wmma_f32_16x16x16_f16_w32) && defined(__GFX11__)
KERNEL matrix_f16(float *out, const half *a, const half *b) {
  vec<float, 8> sum = {};
  for (int step = 0; step < K; step += 16)
    sum = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(load<16>(a, 16, lane() % 16, step), load<16>(b, 16, lane() % 16, step), sum);
  for (int i = 0; i < 8; i++) store(out, 16, 2 * i + lane() / 16, sum[i]);
}
#endif
