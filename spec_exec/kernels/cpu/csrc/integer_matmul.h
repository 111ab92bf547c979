// One panel's matmul in integer dot products, for every quantised weight but FP8.
//
// The columns are cut into *spans* of 32, or of 16 if the weight's groups are that small. Each input row is rounded to
// int8, with a scale for each span, so no scale is shared between rows. A span's dot product is exact, and is then
// scaled and added to its output's running sum. Spans are added in order, whatever the number of rows.
//
// As for floats, a panel is walked in *blocks* that stay in L1, and each *tile* of rows and outputs passes over a block
// with its sums in registers. A tile unpacks the codes anew, since that is cheaper than loading them unpacked.
#pragma once

#include "byte_dot.h"
#include "codes.h"

namespace spec_exec {
namespace {

template <class Codes, int Span> struct IntegerMatmul {
  static constexpr int kSpanSteps = Span / 4;
  static constexpr int kSpansPerRun = kRun / Span;
  static constexpr int kRunBytes = Codes::kBits * kStepBytes;
  static constexpr int kBlockSpans = SpanScales::kMaxSpans;
  static constexpr int kBlockRuns = kBlockSpans / kSpansPerRun;
  static constexpr int kPrefetchBytes = 3072;
  using Dot = ByteDot<Codes::kLargest, kSpanSteps>;

  static constexpr int kTileVectors = 2;
  static constexpr int kMaxTileRows = kRegisters >= 32 ? 6 : 5;  // as many as there are registers for

  // One span of one input row. The staged input is [blocks][rows][kBlockSpans] of these.
  struct Inputs {
    int8_t values[Span];
    float scale;
    float sum;  // of the inputs as rounded; times minus the zero point, if that is all the offset that there is
  };

  // One tile's pass over one block.
  struct Pass {
    const char* codes;  // the block's first run
    int runs;
    int first_vector;  // of the tile, within the panel
    const Inputs* inputs;
    const char* prefetch;
    int prefetch_bytes;  // for each run
  };

  static int64_t staged_bytes(const Linear& call) {
    return ceil_div(padded_columns(call.weight), kBlockSpans * Span) * call.rows * kBlockSpans * sizeof(Inputs);
  }

  // Returns what must be taken from each code, as `Dot` multiplies it, apart from a group's own zero point.
  static float shared_zero(const Weight& weight) { return weight.zero_point + Codes::kZero - Dot::kSubtracted; }

  static void stage(const Linear& call, const float* values, int64_t row, char* staged) {
    const float sum_factor = SpanScales::has_offsets(call.weight) ? 1 : -shared_zero(call.weight);
    for (int64_t span = 0; span < padded_columns(call.weight) / Span; ++span) {
      const int64_t at = (span / kBlockSpans * call.rows + row) * kBlockSpans + span % kBlockSpans;
      stage_span(values + span * Span, sum_factor, reinterpret_cast<Inputs*>(staged)[at]);
    }
  }

  static ALWAYS_INLINE void stage_span(const float* values, float sum_factor, Inputs& inputs) {
    Floats largest{};
    UNROLL for (int i = 0; i < Span; i += kLanes) largest = max_lanes(largest, abs_lanes(load<Floats>(values + i)));
    const float scale = max(reduce_max(largest) / 127, 1e-30f);
    const Floats inverse = splat(1 / scale);
    Ints total{};
    Floats nan_if_any{};  // a NaN has no int8, so the scale must carry it to the outputs
    UNROLL for (int i = 0; i < Span; i += kLanes) {
      const Floats x = load<Floats>(values + i);
      const Ints rounded = (Ints)((Words)fma(x, inverse, splat(kRoundingShift)) << 24) >> 24;
      store_low_bytes(inputs.values + i, rounded);
      total += rounded;
      nan_if_any += x - x;
    }
    inputs.scale = scale * Codes::kUnit + reduce_sum(nan_if_any);
    inputs.sum = reduce_sum(total) * sum_factor * inputs.scale;
  }

  // Adds the whole of one panel's matmul to `totals`, for every staged row.
  static void sum_panel(const Linear& call, int64_t panel, const char* staged, float (*totals)[kPanel]) {
    if (SpanScales::has_offsets(call.weight)) sum_blocks<true>(call, panel, staged, totals);
    else sum_blocks<false>(call, panel, staged, totals);
  }

  template <bool HasOffsets>
  static void sum_blocks(const Linear& call, int64_t panel, const char* staged, float (*totals)[kPanel]) {
    const int64_t runs = padded_columns(call.weight) / kRun;
    const int rows = call.rows;
    const int tiles = (rows + kMaxTileRows - 1) / kMaxTileRows;
    const int tile_rows = (rows + tiles - 1) / tiles;
    SpanScales tables(call.weight, panel, Span);
    Pass pass;
    pass.inputs = reinterpret_cast<const Inputs*>(staged);
    // The passes share the prefetching of a later block, so that memory streams at an even rate.
    pass.prefetch_bytes = ceil_div(kRunBytes / 64, tiles * kPanelVectors / kTileVectors) * 64;

    for (int64_t first_run = 0; first_run < runs; first_run += kBlockRuns) {
      pass.codes = call.weight.data + (panel * runs + first_run) * kRunBytes;
      pass.runs = min<int64_t>(kBlockRuns, runs - first_run);
      pass.prefetch = pass.codes + kPrefetchBytes;
      const char* prefetch_end = pass.prefetch + pass.runs * kRunBytes;
      tables.read_scales(pass.runs * kSpansPerRun);
      if (HasOffsets) tables.read_offsets(pass.runs * kSpansPerRun, shared_zero(call.weight));
      for (int row = 0; row < rows; row += tile_rows) {
        const int count = min(tile_rows, rows - row);
        for (pass.first_vector = 0; pass.first_vector < kPanelVectors; pass.first_vector += kTileVectors) {
          with_constant<kMaxTileRows>(count, [&](auto constant) {
            accumulate<HasOffsets, decltype(constant)::value>(pass, tables, totals + row);
          });
          pass.prefetch = min(pass.prefetch + pass.runs * pass.prefetch_bytes, prefetch_end);
        }
        pass.inputs += count * kBlockSpans;
      }
    }
  }

  // Adds one block's contribution to a tile of `totals`.
  template <bool HasOffsets, int Rows>
  static NEVER_INLINE void accumulate(const Pass& shared, const SpanScales& tables, float (*totals)[kPanel]) {
    const Pass pass = shared;
    if (pass.runs <= 0) __builtin_unreachable();  // or a second copy of the sums is kept for that case
    Floats* tile = reinterpret_cast<Floats*>(totals) + pass.first_vector;
    Floats sums[Rows][kTileVectors];
    UNROLL for (int row = 0; row < Rows; ++row)
      UNROLL for (int v = 0; v < kTileVectors; ++v) sums[row][v] = tile[row * kPanelVectors + v];

    for (int run = 0; run < pass.runs; ++run) {
      for (int at = 0; at < pass.prefetch_bytes; at += 64)
        __builtin_prefetch(pass.prefetch + run * pass.prefetch_bytes + at);
      const char* codes = pass.codes + run * kRunBytes + pass.first_vector * sizeof(Words);
      UNROLL for (int part = 0; part < kSpansPerRun; ++part) {
        const int span = run * kSpansPerRun + part;
        add_span<HasOffsets>(codes, part * kSpanSteps, pass.inputs + span, &tables.scales[span][pass.first_vector],
                             &tables.offsets[span][pass.first_vector], sums);
      }
    }

    UNROLL for (int row = 0; row < Rows; ++row)
      UNROLL for (int v = 0; v < kTileVectors; ++v) tile[row * kPanelVectors + v] = sums[row][v];
  }

  // Adds one span's contribution to a tile's sums. The rows of `inputs` are kBlockSpans apart.
  template <bool HasOffsets, int Rows>
  static ALWAYS_INLINE void add_span(const char* run, int first_step, const Inputs* inputs, const Floats* scales,
                                     const Floats* offsets, Floats (&sums)[Rows][kTileVectors]) {
    Dot dots[Rows][kTileVectors];
    UNROLL for (int index = 0; index < kSpanSteps; ++index) {
      // Steps i and i + 4 share their bytes, so they go together. The sum is exact in any order.
      const int step = kSpanSteps == 8 ? index / 2 + index % 2 * 4 : index;
      Words codes[kTileVectors];
      UNROLL for (int v = 0; v < kTileVectors; ++v)
        codes[v] = Dot::prepare(Codes::unpack(run + v * sizeof(Words), first_step + step));
      UNROLL for (int row = 0; row < Rows; ++row) {
        const Words four_inputs = load_splat(inputs[row * kBlockSpans].values + 4 * step);
        UNROLL for (int v = 0; v < kTileVectors; ++v) dots[row][v].add(index, codes[v], four_inputs);
      }
    }

    UNROLL for (int row = 0; row < Rows; ++row) {
      const Floats input_scale = (Floats)load_splat(&inputs[row * kBlockSpans].scale);
      const Floats input_sum = (Floats)load_splat(&inputs[row * kBlockSpans].sum);
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Floats dot = __builtin_convertvector(dots[row][v].sums, Floats);
        Floats& sum = sums[row][v];
        if (HasOffsets) sum = fma(dot * input_scale, scales[v], fma(input_sum, offsets[v], sum));
        else sum = fma(fma(dot, input_scale, input_sum), scales[v], sum);
      }
    }
  }
};

}  // namespace
}  // namespace spec_exec
