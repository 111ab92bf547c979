// One panel's matmul in floating point, for float and FP8 weights.
//
// Each output is one running sum over the inputs in order, whatever tile it falls in. A *tile* is the rows and outputs
// whose sums are in registers together. A panel is walked in *blocks* of kBlockSteps steps, which stay in L1 while
// every tile passes over them. Those passes prefetch later blocks at an even rate, so that memory keeps streaming
// during the arithmetic.
#pragma once

#include "codes.h"
#include "simd.h"

namespace spec_exec {
namespace {

constexpr int kBlockSteps = 64;
constexpr int kBlockBytes = kBlockSteps * kStepBytes;
constexpr int kMaxSums = kRegisters * 3 / 4;  // the rest hold weights and a broadcast input
// Zen 4 streams best if every other line is left to its own prefetcher. Zen 3 loses a third of its speed by that.
#if defined(__AVX512BF16__)
constexpr bool kSkipsLines = true;
#else
constexpr bool kSkipsLines = false;
#endif

// One tile's pass over one block.
struct Pass {
  const char* inputs;      // staged: [rows][Arithmetic::kRowBytes]
  const char* weights;     // the block's first step
  int64_t column;          // the tile's first output within the panel
  int64_t steps;
  const char* prefetch;
  int64_t prefetch_stride;  // bytes per step
  int64_t second_prefetch;  // bytes after the first

  ALWAYS_INLINE void prefetch_for(int64_t step) const {
    const char* line = prefetch + step * prefetch_stride;
    __builtin_prefetch(line, 0, 2);
    __builtin_prefetch(line + second_prefetch, 0, 2);
  }
};

// Each of the next two structs is one kind of arithmetic. Its `stage` converts a block of one input row, and its `run`
// accumulates a tile over a block.

// fp32 arithmetic on weights that are widened as they are read.
template <class Element> struct Widened {
  static constexpr int kStepInputs = 4 / sizeof(typename Element::Stored);
  static constexpr int kRowBytes = kBlockSteps * kStepInputs * 4;
  static constexpr int kMaxRows = kMaxSums / 2;

  static void stage(const float* values, int count, char* staged) { __builtin_memcpy(staged, values, count * 4); }

  // bf16 pairs are interleaved, as the dot-product instruction wants; fp16 pairs lie a half step apart.
  template <bool Crowded> static ALWAYS_INLINE Floats weights_of(const char* step, int64_t output, int input) {
    if constexpr (__is_same(Element, Bf16)) {
      Words pairs = load<Words>(step + output * 4);
      return (Floats)(input == 0 ? pairs << 16 : Crowded ? upper_halves(pairs) : pairs & 0xffff0000);
    } else {
      return Element::widen(step + (input * kPanel + output) * sizeof(typename Element::Stored));
    }
  }

  template <int Rows, int Vectors> static ALWAYS_INLINE void run(const Pass& pass, Floats (&sums)[Rows][Vectors]) {
    constexpr bool kCrowded = (Rows + 2) * Vectors + 2 >= kRegisters;
    for (int64_t step = 0; step < pass.steps; ++step) {
      pass.prefetch_for(step);
      UNROLL for (int input = 0; input < kStepInputs; ++input) {
        Floats weights[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v)
          weights[v] = weights_of<kCrowded>(pass.weights + step * kStepBytes, pass.column + v * kLanes, input);
        UNROLL for (int row = 0; row < Rows; ++row) {
          Floats x = splat(load<float>(pass.inputs + row * kRowBytes + (step * kStepInputs + input) * 4));
          UNROLL for (int v = 0; v < Vectors; ++v) add_product(sums[row][v], weights[v], x);
        }
        if (kCrowded) asm volatile("" ::: "memory");  // reload the pairs instead of spilling sums to keep them
      }
    }
  }
};

#if defined(__AVX512BF16__)
// bf16 inputs times bf16 weights, summed in fp32: two products per lane and instruction.
struct Bf16Dot {
  static constexpr int kStepInputs = 2;
  static constexpr int kRowBytes = kBlockSteps * 4;
  static constexpr int kMaxRows = kMaxSums / 2;

  static void stage(const float* values, int count, char* staged) {
    for (int i = 0; i < count; i += kLanes) store(staged + i * 2, _mm512_cvtneps_pbh(load<Floats>(values + i)));
  }

  template <int Rows, int Vectors> static ALWAYS_INLINE void run(const Pass& pass, Floats (&sums)[Rows][Vectors]) {
    for (int64_t step = 0; step < pass.steps; ++step) {
      pass.prefetch_for(step);
      Words weights[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v)
        weights[v] = load<Words>(pass.weights + step * kStepBytes + (pass.column + v * kLanes) * 4);
      UNROLL for (int row = 0; row < Rows; ++row) {
        Words x = splat_word(load<uint32_t>(pass.inputs + row * kRowBytes + step * 4));
        UNROLL for (int v = 0; v < Vectors; ++v)
          sums[row][v] = _mm512_dpbf16_ps(sums[row][v], (__m512bh)weights[v], (__m512bh)x);
      }
    }
  }
};
#endif

// Returns a tile's width in vectors. Few rows take wide tiles, or the latency of their few sums would be slower than
// memory.
template <class Arithmetic> constexpr int tile_vectors(int64_t rows) {
  return rows * 2 < Arithmetic::kMaxRows ? min(4, kPanelVectors) : 2;
}

// Adds one block's contribution to a tile of `totals`, holding the tile in registers meanwhile.
template <class Arithmetic, int Rows, int Vectors>
NEVER_INLINE void accumulate(const Pass& shared, float (*totals)[kPanel]) {
  const Pass pass = shared;
  if (pass.steps <= 0) __builtin_unreachable();  // or a second copy of the sums is kept for that case
  Floats* tile = reinterpret_cast<Floats*>(totals[0] + pass.column);
  Floats sums[Rows][Vectors];
  UNROLL for (int row = 0; row < Rows; ++row)
    UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = tile[row * kPanelVectors + v];
  Arithmetic::run(pass, sums);
  UNROLL for (int row = 0; row < Rows; ++row)
    UNROLL for (int v = 0; v < Vectors; ++v) tile[row * kPanelVectors + v] = sums[row][v];
}

// Adds one block to `totals`, for every row. `inputs` are staged for that block, and `later` is the block to prefetch.
template <class Arithmetic>
ALWAYS_INLINE void sum_block(const char* weights, int steps, const char* later, const char* inputs, int rows,
                             float (*totals)[kPanel]) {
  const int tiles = ceil_div(rows, Arithmetic::kMaxRows);
  const int tile_rows = ceil_div(rows, tiles);
  const int tile_columns = tile_vectors<Arithmetic>(tile_rows) * kLanes;
  Pass pass;
  pass.inputs = inputs;
  pass.weights = weights;
  pass.steps = steps;
  pass.prefetch = later;
  pass.prefetch_stride = ceil_div(kStepBytes, tiles * (kPanel / tile_columns));
  const bool memory_bound = pass.prefetch_stride == kStepBytes && rows <= 4;
  pass.second_prefetch = kSkipsLines && memory_bound ? 0 : pass.prefetch_stride / 2;
  for (int row = 0; row < rows; row += tile_rows) {
    const int count = min(tile_rows, rows - row);
    with_constant<Arithmetic::kMaxRows>(count, [&](auto constant) {
      constexpr int kRows = decltype(constant)::value;
      constexpr int kVectors = tile_vectors<Arithmetic>(kRows);
      for (pass.column = 0; pass.column < kPanel; pass.column += kVectors * kLanes) {
        accumulate<Arithmetic, kRows, kVectors>(pass, totals + row);
        pass.prefetch += pass.steps * pass.prefetch_stride;
      }
    });
    pass.inputs += count * Arithmetic::kRowBytes;
  }
}

// The matmul of float weights. The staged input is [blocks][rows][Arithmetic::kRowBytes].
template <class Arithmetic> struct FloatMatmul {
  static constexpr int kBlockColumns = kBlockSteps * Arithmetic::kStepInputs;

  static int64_t staged_bytes(const Linear& call) {
    return ceil_div(call.weight.columns, kBlockColumns) * call.rows * Arithmetic::kRowBytes;
  }

  static void stage(const Linear& call, const float* values, int64_t row, char* staged) {
    const int64_t columns = padded_columns(call.weight);
    for (int64_t block = 0; block * kBlockColumns < columns; ++block) {
      const int64_t first = block * kBlockColumns;
      char* destination = staged + (block * call.rows + row) * Arithmetic::kRowBytes;
      Arithmetic::stage(values + first, min<int64_t>(kBlockColumns, columns - first), destination);
    }
  }

  // Adds the whole of one panel's matmul to `totals`, for every staged row.
  static void sum_panel(const Linear& call, int64_t panel, const char* staged, float (*totals)[kPanel]) {
    const int steps = padded_columns(call.weight) / Arithmetic::kStepInputs;
    for (int step = 0; step < steps; step += kBlockSteps, staged += call.rows * Arithmetic::kRowBytes) {
      const char* block = call.weight.data + (panel * steps + step) * kStepBytes;
      sum_block<Arithmetic>(block, min(kBlockSteps, steps - step), block + kBlockBytes, staged, call.rows, totals);
    }
  }
};

// The matmul of FP8 weights, whose range is too wide for integers. Each block is dequantised to float32 in L1.
struct Fp8Matmul : FloatMatmul<Widened<F32>> {
  static constexpr int kSpan = 16;
  static constexpr int kPrefetchBytes = 4096;
  static_assert(kBlockColumns == kColumnAlignment);

  static void sum_panel(const Linear& call, int64_t panel, const char* staged, float (*totals)[kPanel]) {
    const int64_t columns = padded_columns(call.weight);
    const char* codes = call.weight.data + panel * columns * kPanel;
    SpanScales tables(call.weight, panel, kSpan);
    Floats block[kBlockColumns][kPanelVectors];
    for (int64_t first = 0; first < columns; first += kBlockColumns, staged += call.rows * Widened<F32>::kRowBytes) {
      tables.read_scales(kBlockColumns / kSpan);
      for (int span = 0; span < kBlockColumns / kSpan; ++span, codes += kSpan * kPanel)
        dequantise_span(codes, tables.scales[span], block + span * kSpan);
      const char* weights = reinterpret_cast<const char*>(block);
      sum_block<Widened<F32>>(weights, kBlockSteps, weights, staged, call.rows, totals);
    }
  }

  static ALWAYS_INLINE void dequantise_span(const char* codes, const Floats* scales, Floats (*weights)[kPanelVectors]) {
    UNROLL for (int at = 0; at < kSpan * kPanel; at += 64) __builtin_prefetch(codes + kPrefetchBytes + at);
    alignas(64) uint16_t halves[kSpan * kPanel];
    E4m3::to_halves(codes, halves);
    UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const Floats scale = scales[v] * E4m3::kFactor;
      UNROLL for (int column = 0; column < kSpan; ++column)
        weights[column][v] = F16::widen(halves + column * kPanel + v * kLanes) * scale;
    }
  }
};

}  // namespace
}  // namespace spec_exec
