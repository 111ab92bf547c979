// One panel's matmul in integer dot products, for every quantised weight but FP8.
//
// The columns are cut into *spans* of 32, or of 16 if the weight's groups are that small. Each input row is rounded to
// int8, with a scale for each span, so no scale is shared between rows. A span's dot product is exact, and is then
// scaled and added to its output's running sum. Spans are added in order, whatever the number of rows.
//
// A span's codes are unpacked into registers once, and all the rows then pass over them. So the weights are read once
// and at an even rate, and each further row costs the same.
#pragma once

#include "byte_dot.h"
#include "codes.h"

namespace spec_exec {
namespace {

template <class Codes, int Span> struct IntegerMatmul {
  static constexpr int kSpanSteps = Span / 4;
  static constexpr int kSpansPerRun = kRun / Span;
  static constexpr int kRunBytes = Codes::kBits * kStepBytes;
  static constexpr int kVectors = kRegisters >= 32 ? 2 : 1;  // of outputs, whose codes are in registers together
  static constexpr int kPrefetchBytes = 3072;
  using Dot = ByteDot<Codes::kLargest, kSpanSteps>;

  // One span of one input row. The staged input is [spans][rows] of these.
  struct Inputs {
    int8_t values[Span];
    float scale;
    float sum;  // of the inputs as rounded; times minus the zero point, if that is all the offset that there is
  };

  static int64_t staged_bytes(const Linear& call) {
    return padded_columns(call.weight) / Span * call.rows * sizeof(Inputs);
  }

  // Returns what must be taken from each code, as `Dot` multiplies it, apart from a group's own zero point.
  static float shared_zero(const Weight& weight) { return weight.zero_point + Codes::kZero - Dot::kSubtracted; }

  static void stage(const Linear& call, const float* values, int64_t row, char* staged) {
    const float sum_factor = SpanScales::has_offsets(call.weight) ? 1 : -shared_zero(call.weight);
    Inputs* inputs = reinterpret_cast<Inputs*>(staged) + row;
    for (int64_t column = 0; column < padded_columns(call.weight); column += Span, inputs += call.rows) {
      Floats largest{};
      UNROLL for (int i = 0; i < Span; i += kLanes) largest = max_lanes(largest, abs_lanes(load<Floats>(values + column + i)));
      const float scale = max(reduce_max(largest) / 127, 1e-30f);
      const Floats inverse = splat(1 / scale);
      Ints total{};
      Floats nan_if_any{};  // a NaN has no int8, so the scale must carry it to the outputs
      UNROLL for (int i = 0; i < Span; i += kLanes) {
        const Floats x = load<Floats>(values + column + i);
        const Ints rounded = (Ints)((Words)fma(x, inverse, splat(kRoundingShift)) << 24) >> 24;
        store_low_bytes(inputs->values + i, rounded);
        total += rounded;
        nan_if_any += x - x;
      }
      inputs->scale = scale * Codes::kUnit + reduce_sum(nan_if_any);
      inputs->sum = reduce_sum(total) * sum_factor * inputs->scale;
    }
  }

  // Adds the whole of one panel's matmul to `totals`, for every staged row.
  static void sum_panel(const Linear& call, int64_t panel, const char* staged, float (*totals)[kPanel]) {
    if (SpanScales::has_offsets(call.weight)) sum_runs<true>(call, panel, staged, totals);
    else sum_runs<false>(call, panel, staged, totals);
  }

  template <bool HasOffsets>
  static void sum_runs(const Linear& call, int64_t panel, const char* staged, float (*totals)[kPanel]) {
    constexpr int kBlockRuns = SpanScales::kMaxSpans / kSpansPerRun;
    const int64_t runs = padded_columns(call.weight) / kRun;
    const int64_t rows = call.rows;
    const char* run = call.weight.data + panel * runs * kRunBytes;
    const Inputs* inputs = reinterpret_cast<const Inputs*>(staged);
    SpanScales tables(call.weight, panel, Span);

    for (int64_t first = 0; first < runs; first += kBlockRuns) {
      const int spans = min<int64_t>(kBlockRuns, runs - first) * kSpansPerRun;
      tables.read_scales(spans);
      if (HasOffsets) tables.read_offsets(spans, shared_zero(call.weight));
      for (int span = 0; span < spans; span += kSpansPerRun, run += kRunBytes) {
        UNROLL for (int part = 0; part < kSpansPerRun; ++part, inputs += rows) {
          for (int v = 0; v < kPanelVectors; v += kVectors) {
            prefetch_share(run, part * kPanelVectors + v);
            add_span<HasOffsets>(run + v * sizeof(Words), part * kSpanSteps, &tables.scales[span + part][v],
                                 &tables.offsets[span + part][v], inputs, rows, totals[0] + v * kLanes);
          }
        }
      }
    }
  }

  // Prefetches the share of a later run that falls to one call of `add_span`.
  static ALWAYS_INLINE void prefetch_share(const char* run, int vectors_done) {
    constexpr int kBytesPerVector = kRunBytes / (kSpansPerRun * kPanelVectors);
    UNROLL for (int at = 0; at < kVectors * kBytesPerVector; at += 64)
      __builtin_prefetch(run + kPrefetchBytes + vectors_done * kBytesPerVector + at, 0, 3);
  }

  // Adds one span's contribution to kVectors vectors of outputs, in every row. `totals` has a stride of kPanel.
  template <bool HasOffsets>
  static ALWAYS_INLINE void add_span(const char* run, int first_step, const Floats* span_scales,
                                     const Floats* span_offsets, const Inputs* inputs, int64_t rows, float* totals) {
    Dot dots[kVectors];
    Floats scales[kVectors];
    Floats offsets[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      UNROLL for (int step = 0; step < kSpanSteps; ++step)
        dots[v].set(step, Codes::unpack(run + v * sizeof(Words), first_step + step));
      scales[v] = span_scales[v];
      if (HasOffsets) offsets[v] = span_offsets[v];
    }

    const Inputs* end = inputs + rows;
    do {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats dot = __builtin_convertvector(dots[v].times(inputs->values), Floats);
        Floats& total = reinterpret_cast<Floats*>(totals)[v];
        if (HasOffsets) total = fma(dot * inputs->scale, scales[v], fma(splat(inputs->sum), offsets[v], total));
        else total = fma(fma(dot, splat(inputs->scale), splat(inputs->sum)), scales[v], total);
      }
      totals += kPanel;
    } while (++inputs < end);
  }
};

}  // namespace
}  // namespace spec_exec
