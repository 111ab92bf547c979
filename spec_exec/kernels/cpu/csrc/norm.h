// Sums over one row: its RMS norm, which the matmul and RoPE kernels use too, and a dot product.
#pragma once

#include "simd.h"

namespace spec_exec {
namespace {

// `gain` may be null, and the output may be the input.
void rms_norm(const float* input, const float* gain, int64_t width, float eps, float* output) {
  Floats squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    Floats x = load_first(input + i, width - i);
    squares = fma(x, x, squares);
  }
  float scale = 1.f / __builtin_sqrtf(reduce_sum(squares) / width + eps);
  if (gain) for (int64_t i = 0; i < width; ++i) output[i] = input[i] * scale * gain[i];
  else for (int64_t i = 0; i < width; ++i) output[i] = input[i] * scale;
}

// Returns the dot product of two vectors of floats.
float dot(const float* a, const float* b, int64_t width) {
  constexpr int kVectors = 4;
  Floats sums[kVectors] = {};
  int64_t i = 0;
  for (; i + kVectors * kLanes <= width; i += kVectors * kLanes)
    UNROLL for (int v = 0; v < kVectors; ++v)
      sums[v] = fma(load<Floats>(a + i + v * kLanes), load<Floats>(b + i + v * kLanes), sums[v]);
  for (; i < width; i += kLanes) sums[0] = fma(load_first(a + i, width - i), load_first(b + i, width - i), sums[0]);
  return reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

}  // namespace
}  // namespace spec_exec
