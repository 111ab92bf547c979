// A matmul over a packed weight, with all that is fused around it. A row's result never depends on the other rows.
//
// The input rows are first *staged*: normalised, converted to what the arithmetic reads, and laid out in the order in
// which it reads them. Then each panel of outputs is a task of its own.
#pragma once

#include "combine.h"
#include "float_matmul.h"
#include "integer_matmul.h"
#include "isa.h"
#include "norm.h"

namespace spec_exec {
namespace {

// Calls `body` with the kind of matmul that suits the weight. Each kind has `staged_bytes`, `stage` and `sum_panel`.
template <class Body> ALWAYS_INLINE auto with_matmul(const Linear& call, Body body) {
  switch (call.weight.format) {
    case Format::f32: return body(FloatMatmul<Widened<F32>>());
    case Format::f16: return body(FloatMatmul<Widened<F16>>());
    case Format::bf16:
#if defined(__AVX512BF16__)
      if (call.bf16_activations) return body(FloatMatmul<Bf16Dot>());
#endif
      return body(FloatMatmul<Widened<Bf16>>());
    case Format::e4m3: return body(Fp8Matmul());
    default:
      return with_codes(call.weight, [&](auto codes) {
        if (call.weight.scales.columns_per_entry % 32) return body(IntegerMatmul<decltype(codes), 16>());
        return body(IntegerMatmul<decltype(codes), 32>());
      });
  }
}

int64_t staged_bytes(const Linear& call) {
  return with_matmul(call, [&](auto matmul) { return matmul.staged_bytes(call); });
}

// Stages one input row. `scratch` has room for the row, and then for the weight's padded columns.
void stage_row(const Linear& call, const float* input, int64_t row, float* scratch, char* staged) {
  const Weight& weight = call.weight;
  if (call.norm_gain) {
    rms_norm(input, call.norm_gain, call.in_features, call.norm_eps, scratch);
    input = scratch;
  }
  if (weight.input_order || padded_columns(weight) != call.in_features) {
    float* by_column = scratch + call.in_features;
    for (int64_t column = 0; column < weight.columns; ++column) {
      const int64_t source = weight.input_order ? weight.input_order[column] : column;
      by_column[column] = source < 0 ? 0 : input[source];
    }
    for (int64_t column = weight.columns; column < padded_columns(weight); ++column) by_column[column] = 0;
    input = by_column;
  }
  with_matmul(call, [&](auto matmul) { matmul.stage(call, input, row, staged); });
}

// Computes one panel's outputs for every staged row, with the bias, SwiGLU and residual.
// `output_rows`, if given, says where each staged row's result goes.
void multiply_panel(const Linear& call, int64_t panel, const char* staged, const int64_t* output_rows) {
  alignas(64) float totals[kMaxSlabRows][kPanel];
  for (int64_t row = 0; row < call.rows; ++row)
    for (int column = 0; column < kPanel; column += kLanes)
      store(&totals[row][column], call.bias ? load<Floats>(call.bias + panel * kPanel + column) : Floats{});

  with_matmul(call, [&](auto matmul) { matmul.sum_panel(call, call.weight.first_panel + panel, staged, totals); });

  const int64_t width = call.gated ? kPanel / 2 : kPanel;
  const int64_t columns = min(width, call.out_features - panel * width);
  for (int64_t row = 0; row < call.rows; ++row) {
    const int64_t output_row = output_rows ? output_rows[row] : row;
    for (int64_t column = 0; column < columns; column += kLanes) {
      const int64_t at = output_row * call.out_features + panel * width + column;
      Floats value = load<Floats>(&totals[row][column]);
      if (call.gated) value = silu(value) * load<Floats>(&totals[row][column + width]);
      if (call.residual) value += load_first(call.residual + at, columns - column);
      store_first(call.output + at, value, columns - column);
    }
  }
}

}  // namespace
}  // namespace spec_exec
