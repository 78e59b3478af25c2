#include "common.h"

// Each lane loops for its own count of steps.
KERNEL collatz(int *steps, const unsigned *start) {
  int count = 0;
  for (unsigned n = start[item()]; n != 1; count++) n = n & 1 ? 3 * n + 1 : n / 2;
  steps[item()] = count;
}

// Each wave loops for its own count, on scalar loads.
KERNEL prefix(int *out, const int *__restrict values, const int *__restrict counts) {
  int count = counts[__builtin_amdgcn_readfirstlane(item() / 64)], sum = 0;
  for (int i = 0; i < count; i++) sum += values[i] * (thread() + i);
  out[item()] = sum;
}

KERNEL search(int *places, const int *sorted, const int *keys, int n) {
  int key = keys[item()], low = 0, high = n;
  while (low < high) {
    int middle = (low + high) / 2;
    if (sorted[middle] < key) low = middle + 1;
    else high = middle;
  }
  places[item()] = low;
}

static __attribute__((device, noinline)) int polynomial(int x, int c) { return (x * x + c) * x; }
static const __attribute__((device)) int primes[8] = {2, 3, 5, 7, 11, 13, 17, 19};

KERNEL calls(int *out, const int *in) {
  int x = in[item()];
  out[item()] = x & 1 ? polynomial(x, primes[x & 7]) : polynomial(x + 1, 1) - 1;
}

// An array that is indexed at run time lies in scratch memory.
KERNEL tally(int *out, const unsigned char *in) {
  int counts[96] = {};
  for (int i = 0; i < 8; i++) counts[in[8 * item() + i] % 96] += i + 1;
  out[item()] = counts[in[8 * item()] % 96];
}

// A short one lies in registers, which M0 indexes.
KERNEL pick(int *out, const vec<int, 16> *in, const int *__restrict places) {
  vec<int, 16> x = in[item()];
  int place = places[__builtin_amdgcn_readfirstlane(item() / 64)];
  x[place] = -1;
  out[item()] = x[place ^ 5] + x[3];
}
