// Reads one output's weights back from a packed matrix, so that an embedding and a tied head can be one matrix.
#pragma once

#include "codes.h"

namespace spec_exec {
namespace {

// Writes the float weights of the output at `lane` of `panel`.
template <class Element> void read_floats(const Weight& weight, int64_t panel, int64_t lane, float* output) {
  constexpr int kSize = sizeof(typename Element::Stored);
  const char* steps = weight.data + panel * padded_columns(weight) * kPanel * kSize;
  typename Element::Stored gathered[kLanes];
  for (int64_t first = 0; first < weight.columns; first += kLanes) {
    for (int64_t i = 0, column = first; i < kLanes; ++i, ++column) {
      // A pair of bfloat16 weights is one word. Otherwise a column's weights lie together.
      const int64_t in_pairs = (column / 2 * kPanel + lane) * 2 + column % 2;
      const int64_t at = __is_same(Element, Bf16) ? in_pairs : column * kPanel + lane;
      gathered[i] = load<typename Element::Stored>(steps + at * kSize);
    }
    store_first(output + first, Element::widen(gathered), weight.columns - first);
  }
}

// Does the same for a quantised weight. `values_of(run, step, values)` writes the values of four of its codes.
template <int Bits, class ValuesOf>
void read_codes(const Weight& weight, int64_t panel, int64_t lane, float* output, ValuesOf values_of) {
  constexpr int kSpan = 16;
  constexpr int kSpansPerRun = kRun / kSpan;
  const char* run = weight.data + panel * padded_columns(weight) / kRun * Bits * kStepBytes;
  SpanScales tables(weight, panel, kSpan);
  for (int64_t first = 0; first < weight.columns; first += kRun, run += Bits * kStepBytes) {
    tables.read_scales(kSpansPerRun);
    tables.read_offsets(kSpansPerRun, 0);
    float values[kRun];
    UNROLL for (int step = 0; step < kRunSteps; ++step) values_of(run, step, values + 4 * step);
    for (int64_t i = 0; i < min<int64_t>(kRun, weight.columns - first); ++i) {
      const float scale = tables.scales[i / kSpan][lane / kLanes][lane % kLanes];
      const float offset = tables.offsets[i / kSpan][lane / kLanes][lane % kLanes];
      const int64_t input = weight.input_order ? weight.input_order[first + i] : first + i;
      if (input >= 0) output[input] = scale * (values[i] - weight.zero_point) + offset;
    }
  }
}

void embed_row(const Weight& weight, int64_t row, float* output) {
  const int64_t panel = row / kPanel;
  const int64_t lane = row % kPanel;
  const int64_t vector_offset = lane / kLanes * sizeof(Words);
  switch (weight.format) {
    case Format::f32: return read_floats<F32>(weight, panel, lane, output);
    case Format::bf16: return read_floats<Bf16>(weight, panel, lane, output);
    case Format::f16: return read_floats<F16>(weight, panel, lane, output);
    case Format::e4m3:
      return read_codes<8>(weight, panel, lane, output, [&](const char* run, int step, float* values) {
        const char* codes = run + step * kStepBytes + lane / kLanes * kLanes;
        UNROLL for (int i = 0; i < 4; ++i) values[i] = E4m3::widen(codes + i * kPanel)[lane % kLanes];
      });
    default:
      with_codes(weight, [&](auto type) {
        read_codes<type.kBits>(weight, panel, lane, output, [&](const char* run, int step, float* values) {
          const uint32_t codes = type.unpack(run + vector_offset, step)[lane % kLanes];
          UNROLL for (int i = 0; i < 4; ++i) values[i] = (int(codes >> 8 * i & 255) - type.kZero) * type.kUnit;
        });
      });
  }
}

}  // namespace
}  // namespace spec_exec
