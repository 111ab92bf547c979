// Activations, and the elementwise formulas that `combinations.py` states.
#pragma once

#include "commands.h"
#include "simd.h"

namespace spec_exec {
namespace {

enum class Formula : int64_t { scale, soft_cap, add, multiply, sigmoid_gate, geglu, swiglu, shifted_swiglu };

// Returns `value * sigmoid(logit)`.
ALWAYS_INLINE Floats times_sigmoid(Floats value, Floats logit) {
  Floats decay = exp_negative(-abs_lanes(logit));
  return select(logit < 0.f, value * decay, value) / (1.f + decay);
}

ALWAYS_INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

// Returns the tanh approximation of GELU, since (1 + tanh(y)) / 2 is sigmoid(2y).
ALWAYS_INLINE Floats gelu(Floats x) { return times_sigmoid(x, 1.5957691216f * (x + 0.044715f * x * x * x)); }

// Near zero it takes the series, as 1 - e^-2|x| would lose its digits there.
ALWAYS_INLINE Floats tanh_lanes(Floats x) {
  Floats decay = exp_negative(-2.f * abs_lanes(x));
  Floats magnitude = (1.f - decay) / (1.f + decay);
  Floats square = x * x;
  Floats series = x * (1.f + square * (-1.f / 3 + square * (2.f / 15 - square * (17.f / 315))));
  return select(square < 0.03f, series, select(x < 0.f, -magnitude, magnitude));
}

ALWAYS_INLINE Floats apply(Formula formula, Floats a, Floats b, float constant) {
  switch (formula) {
    case Formula::scale: return constant * a;
    case Formula::soft_cap: return constant * tanh_lanes(a / constant);
    case Formula::add: return a + constant * b;
    case Formula::multiply: return a * b;
    case Formula::sigmoid_gate: return times_sigmoid(a, b);
    case Formula::geglu: return gelu(a) * b;
    default: break;
  }
  Floats gate = min_lanes(a, splat(constant));
  Floats up = max_lanes(min_lanes(b, splat(constant)), splat(-constant));
  return formula == Formula::swiglu ? silu(gate) * up : times_sigmoid(gate, 1.702f * gate) * (up + 1.f);
}

// Computes the columns from `begin` to `end` of one row.
void combine(const Combine& call, int64_t row, int64_t begin, int64_t end) {
  for (int64_t column = begin; column < end; column += kLanes) {
    const int64_t at = row * call.width + column;
    const int64_t left = end - column;
    Floats b{};
    if (call.b) b = call.b_width == call.width ? load_first(call.b + at, left) : splat(call.b[row]);
    store_first(call.output + at, apply(Formula(call.formula), load_first(call.a + at, left), b, call.constant), left);
  }
}

}  // namespace
}  // namespace spec_exec
