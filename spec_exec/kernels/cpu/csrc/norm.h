// The RMS norm of one row, which the matmul and RoPE kernels use too.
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

}  // namespace
}  // namespace spec_exec
