// Matmuls over packed weights.
//
// Each output is one running sum over the inputs in order, whatever tile it falls in, so a row's
// result does not depend on the other rows. A panel is walked in blocks that stay in L1 while every
// tile of rows passes over them; those passes prefetch later blocks at an even rate, so that memory
// keeps streaming during the arithmetic.
//
// A *panel* is the weights of kPanel outputs, and a *step* is 4 bytes of each of them (see commands.h). A *block* is
// kBlockSteps steps. A *tile* is the rows and outputs whose sums are in registers together. Inputs are first *staged*:
// normalised, converted to what the arithmetic reads, and laid out block by block.
#pragma once

#include "isa.h"
#include "norm.h"
#include "simd.h"

namespace spec_exec {
namespace {

constexpr int kBlockSteps = 64;
constexpr int kBlockBytes = kBlockSteps * kStepBytes;
constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kMaxSums = kRegisters * 3 / 4;  // the rest hold weights and a broadcast input
// Zen 4 streams best if every other line is left to its own prefetcher. Zen 3 loses a third of its speed by that.
#if defined(__AVX512BF16__)
constexpr bool kSkipsLines = true;
#else
constexpr bool kSkipsLines = false;
#endif

// One tile's pass over one block.
struct Pass {
  const char* inputs;      // staged: [rows][Matmul::kRowBytes]
  const char* weights;     // the block's first step
  const uint16_t* scales;  // the block's first group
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

// Each of the next three structs is one kind of matmul. Its `stage` converts a block of one input row, and its `run`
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

// Integer dot products. Inputs are quantised per row and group, so a scale never spans rows.
struct Int8Dot {
  static constexpr int kStepInputs = 4;
  static constexpr int kGroupSteps = kGroup / kStepInputs;
  struct Group {
    int8_t values[kGroup];
    float scale;
    int32_t initial_sum;  // cancels kWeightOffset
  };
  static constexpr int kRowBytes = kBlockSteps / kGroupSteps * sizeof(Group);
  static constexpr int kMaxRows = kRegisters / 4;

  static void stage(const float* values, int count, char* staged) {
    using Bytes = int8_t __attribute__((vector_size(kLanes)));
    for (Group* group = reinterpret_cast<Group*>(staged); count > 0; count -= kGroup, values += kGroup, ++group) {
      Floats largest{};
      for (int i = 0; i < kGroup; i += kLanes)
        largest = max_lanes(largest, (Floats)(load<Words>(values + i) & 0x7fffffff));
      group->scale = max(reduce_max(largest) / 127, 1e-30f);
      float inverse = 1 / group->scale;
      Ints total{};
      for (int i = 0; i < kGroup; i += kLanes) {
        Floats shifted = fma(load<Floats>(values + i), splat(inverse), splat(kRoundingShift));
        Ints rounded = (Ints)((Words)shifted << 24) >> 24;
        store(group->values + i, __builtin_convertvector(rounded, Bytes));
        total += rounded;
      }
      group->initial_sum = -kWeightOffset * reduce_sum(total);
    }
  }

  template <int Rows, int Vectors> static ALWAYS_INLINE void run(const Pass& pass, Floats (&sums)[Rows][Vectors]) {
    for (int64_t index = 0; index < pass.steps / kGroupSteps; ++index) {
      auto group = [&](int row) { return reinterpret_cast<const Group*>(pass.inputs + row * kRowBytes) + index; };
      const uint16_t* scales = pass.scales + index * kPanel + pass.column;
      __builtin_prefetch(scales + 8 * kPanel, 0, 3);
      Ints dots[Rows][Vectors];
      UNROLL for (int row = 0; row < Rows; ++row)
        UNROLL for (int v = 0; v < Vectors; ++v) dots[row][v] = group(row)->initial_sum + Ints{};
      _Pragma("GCC unroll 2") for (int64_t i = 0; i < kGroupSteps; ++i) {
        int64_t step = index * kGroupSteps + i;
        pass.prefetch_for(step);
        UNROLL for (int v = 0; v < Vectors; ++v) {
          Words weights = load<Words>(pass.weights + step * kStepBytes + (pass.column + v * kLanes) * 4);
          UNROLL for (int row = 0; row < Rows; ++row)
            dots[row][v] = dot_bytes(dots[row][v], weights, splat_word(load<uint32_t>(group(row)->values + i * 4)));
        }
      }
      UNROLL for (int v = 0; v < Vectors; ++v) {
        Floats scale = Bf16::widen(scales + v * kLanes);
        UNROLL for (int row = 0; row < Rows; ++row)
          sums[row][v] = fma(__builtin_convertvector(dots[row][v], Floats), scale * group(row)->scale, sums[row][v]);
      }
    }
  }
};

// Calls `body` with the kind of matmul that suits the weight's format.
template <class Body> ALWAYS_INLINE auto with_matmul(const Linear& call, Body body) {
  switch (call.format) {
    case Format::f32: return body(Widened<F32>());
    case Format::f16: return body(Widened<F16>());
    case Format::int8: return body(Int8Dot());
    default:
#if defined(__AVX512BF16__)
      if (call.bf16_activations) return body(Bf16Dot());
#endif
      return body(Widened<Bf16>());
  }
}

constexpr int64_t padded_inputs(const Linear& call) { return ceil_div(call.in_features, kGroup) * kGroup; }

// Returns a tile's width in vectors. Few rows take wide tiles, or the latency of their few sums would be slower than
// memory.
template <class Matmul> constexpr int tile_vectors(int64_t rows) {
  return rows * 2 < Matmul::kMaxRows ? min(4, kPanelVectors) : 2;
}

// Adds one block's contribution to a tile of `totals`, holding the tile in registers meanwhile.
template <class Matmul, int Rows, int Vectors>
__attribute__((noinline)) void accumulate(const Pass& shared, float (*totals)[kPanel]) {
  const Pass pass = shared;
  if (pass.steps <= 0) __builtin_unreachable();  // or a second copy of the sums is kept for that case
  Floats* tile = reinterpret_cast<Floats*>(totals[0] + pass.column);
  Floats sums[Rows][Vectors];
  UNROLL for (int row = 0; row < Rows; ++row)
    UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = tile[row * kPanelVectors + v];
  Matmul::run(pass, sums);
  UNROLL for (int row = 0; row < Rows; ++row)
    UNROLL for (int v = 0; v < Vectors; ++v) tile[row * kPanelVectors + v] = sums[row][v];
}

// Adds the whole of one panel's matmul to `totals`, for every staged row.
template <class Matmul>
void sum_panel(const Linear& call, int64_t panel, const char* staged, float (*totals)[kPanel]) {
  const int steps = padded_inputs(call) / Matmul::kStepInputs;
  const int rows = call.rows;
  const int tiles = ceil_div(rows, Matmul::kMaxRows);
  const int tile_rows = ceil_div(rows, tiles);
  const int tile_columns = tile_vectors<Matmul>(tile_rows) * kLanes;
  Pass pass;
  pass.inputs = staged;
  pass.prefetch_stride = ceil_div(kStepBytes, tiles * (kPanel / tile_columns));
  const bool memory_bound = pass.prefetch_stride == kStepBytes && rows <= 4;
  pass.second_prefetch = kSkipsLines && memory_bound ? 0 : pass.prefetch_stride / 2;
  for (int step = 0; step < steps; step += kBlockSteps) {
    const int64_t first_step = panel * steps + step;
    pass.steps = min<int64_t>(kBlockSteps, steps - step);
    pass.weights = call.weight + first_step * kStepBytes;
    pass.scales = call.scales ? call.scales + first_step / Int8Dot::kGroupSteps * kPanel : nullptr;
    pass.prefetch = pass.weights + kBlockBytes;
    for (int row = 0; row < rows; row += tile_rows) {
      const int count = min(tile_rows, rows - row);
      with_constant<Matmul::kMaxRows>(count, [&](auto constant) {
        constexpr int kRows = decltype(constant)::value;
        constexpr int kVectors = tile_vectors<Matmul>(kRows);
        for (pass.column = 0; pass.column < kPanel; pass.column += kVectors * kLanes) {
          accumulate<Matmul, kRows, kVectors>(pass, totals + row);
          pass.prefetch += pass.steps * pass.prefetch_stride;
        }
      });
      pass.inputs += count * Matmul::kRowBytes;
    }
  }
}

ALWAYS_INLINE Floats silu(Floats x) {
  Floats decay = exp_negative((Floats)((Words)x | 0x80000000));  // e^-|x|
  return select(x < 0.f, x * decay, x) / (1.f + decay);
}

// Returns the size of the staged input, which is [blocks][rows][Matmul::kRowBytes].
int64_t staged_bytes(const Linear& call) {
  return with_matmul(call, [&](auto matmul) {
    return ceil_div(call.in_features, kBlockSteps * matmul.kStepInputs) * call.rows * matmul.kRowBytes;
  });
}

// Normalises, pads and stages one input row. `scratch` holds the padded row.
void stage_row(const Linear& call, const float* input, int64_t row, float* scratch, char* staged) {
  const int64_t padded = padded_inputs(call);
  if (call.norm_gain || padded != call.in_features) {
    if (call.norm_gain) rms_norm(input, call.norm_gain, call.in_features, call.norm_eps, scratch);
    else __builtin_memcpy(scratch, input, call.in_features * sizeof(float));
    for (int64_t i = call.in_features; i < padded; ++i) scratch[i] = 0;
    input = scratch;
  }
  with_matmul(call, [&](auto matmul) {
    const int64_t width = kBlockSteps * matmul.kStepInputs;
    for (int64_t block = 0; block * width < padded; ++block)
      matmul.stage(input + block * width, min(width, padded - block * width),
                    staged + (block * call.rows + row) * matmul.kRowBytes);
  });
}

// Computes one panel's outputs for every staged row, with the bias, SwiGLU and residual.
// `output_rows`, if given, says where each staged row's result goes.
void multiply_panel(const Linear& call, int64_t panel, const char* staged, const int64_t* output_rows) {
  alignas(64) float totals[kMaxSlabRows][kPanel];
  for (int64_t row = 0; row < call.rows; ++row)
    for (int column = 0; column < kPanel; column += kLanes)
      store(&totals[row][column], call.bias ? load<Floats>(call.bias + panel * kPanel + column) : Floats{});

  with_matmul(call, [&](auto matmul) { sum_panel<decltype(matmul)>(call, panel, staged, totals); });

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
