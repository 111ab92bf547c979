// Exact dot products of unsigned bytes and signed ones, in whatever instructions the processor has for them.
#pragma once

#include "simd.h"

namespace spec_exec {
namespace {

// A `ByteDot` holds `4 * Steps` codes from 0 to `Largest` for each lane. `times` returns each lane's dot product with
// the same inputs, which are from -127 to 127. It takes kSubtracted from every code first.

#if defined(__AVX512VNNI__)

template <int Largest, int Steps> struct ByteDot {
  static constexpr int kSubtracted = 0;
  Words codes[Steps];

  ALWAYS_INLINE void set(int step, Words four_codes) { codes[step] = four_codes; }

  ALWAYS_INLINE Ints times(const int8_t* inputs) const {
    __m512i sums{};
    UNROLL for (int step = 0; step < Steps; ++step)
      sums = _mm512_dpbusd_epi32(sums, (__m512i)codes[step], (__m512i)splat_word(load<uint32_t>(inputs + 4 * step)));
    return (Ints)sums;
  }
};

#else

using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));

// `multiply_pairs` multiplies signed bytes, and adds each two neighbouring products. `add_pairs` adds each two of those.
#if defined(__AVX2__)
template <bool MayBeNegative> ALWAYS_INLINE Shorts multiply_pairs(Words codes, Words inputs) {
  if (!MayBeNegative) return (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
  // The instruction's first operand is unsigned, so the codes hand their signs to the inputs.
  return (Shorts)_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)codes), _mm256_sign_epi8((__m256i)inputs, (__m256i)codes));
}
ALWAYS_INLINE Ints add_pairs(Shorts pairs) { return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1)); }
#else
template <bool MayBeNegative> ALWAYS_INLINE Shorts multiply_pairs(Words codes, Words inputs) {
  auto low = [](Words bytes) { return (Shorts)(bytes << 8) >> 8; };
  auto high = [](Words bytes) { return (Shorts)bytes >> 8; };
  return low(codes) * low(inputs) + high(codes) * high(inputs);
}
ALWAYS_INLINE Ints add_pairs(Shorts pairs) { return ((Ints)pairs >> 16) + ((Ints)((Words)pairs << 16) >> 16); }
#endif

// Products are added up in 16 bits for as long as they are sure to fit, since widening them costs a multiplication.
// That is a whole span of 4-bit codes. Two products of 8-bit codes fit only if the codes are centred on zero.
template <int Largest, int Steps> struct ByteDot {
  static constexpr int kSubtracted = Largest > 127 ? 128 : 0;
  static constexpr int kStepsThatFit = INT16_MAX / (2 * 127 * max(Largest - kSubtracted, kSubtracted));
  static constexpr int kShortSteps = min(Steps, kStepsThatFit >= 8 ? 8 : min(kStepsThatFit, 4));  // divides Steps
  Words codes[Steps];

  ALWAYS_INLINE void set(int step, Words four_codes) { codes[step] = four_codes ^ kSubtracted * 0x01010101u; }

  ALWAYS_INLINE Ints times(const int8_t* inputs) const {
    Ints sums{};
    UNROLL for (int first = 0; first < Steps; first += kShortSteps) {
      Shorts pairs{};
      UNROLL for (int step = first; step < first + kShortSteps; ++step)
        pairs += multiply_pairs<kSubtracted != 0>(codes[step], splat_word(load<uint32_t>(inputs + 4 * step)));
      sums += add_pairs(pairs);
    }
    return sums;
  }
};

#endif

}  // namespace
}  // namespace spec_exec
