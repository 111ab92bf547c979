// Exact dot products of unsigned bytes and signed ones, in whatever instructions the processor has for them.
#pragma once

#include "simd.h"

namespace spec_exec {
namespace {

// A `ByteDot` is a running sum in each lane, over `Steps` steps. A step multiplies a lane's four codes, which are from
// 0 to `Largest`, by four inputs from -127 to 127. Codes must come from `prepare`, which subtracts kSubtracted.

#if defined(__AVX512VNNI__)

template <int Largest, int Steps> struct ByteDot {
  static constexpr int kSubtracted = 0;
  Ints sums{};

  static ALWAYS_INLINE Words prepare(Words codes) { return codes; }

  // GCC 12 copies the sums around the intrinsic.
  ALWAYS_INLINE void add(int, Words codes, Words inputs) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
  }
};

#else

using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));

// `multiply_pairs` multiplies bytes, and adds each two neighbouring products. `add_pairs` adds each two of those.
#if defined(__AVX512BW__)
template <bool MayBeNegative> ALWAYS_INLINE Shorts multiply_pairs(Words codes, Words inputs) {
  if (!MayBeNegative) return (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs);
  // The instruction's first operand is unsigned, so the codes hand their signs to the inputs.
  const __mmask64 negative = _mm512_movepi8_mask((__m512i)codes);
  const __m512i signed_inputs = _mm512_mask_sub_epi8((__m512i)inputs, negative, __m512i{}, (__m512i)inputs);
  return (Shorts)_mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)codes), signed_inputs);
}
ALWAYS_INLINE Ints add_pairs(Shorts pairs) { return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1)); }
#elif defined(__AVX2__)
template <bool MayBeNegative> ALWAYS_INLINE Shorts multiply_pairs(Words codes, Words inputs) {
  if (!MayBeNegative) return (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
  const __m256i signed_inputs = _mm256_sign_epi8((__m256i)inputs, (__m256i)codes);
  return (Shorts)_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)codes), signed_inputs);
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
  Ints sums{};
  Shorts pairs{};

  static ALWAYS_INLINE Words prepare(Words codes) { return codes ^ kSubtracted * 0x01010101u; }

  ALWAYS_INLINE void add(int step, Words codes, Words inputs) {
    pairs += multiply_pairs<kSubtracted != 0>(codes, inputs);
    if ((step + 1) % kShortSteps == 0) {
      sums += add_pairs(pairs);
      pairs = Shorts{};
    }
#if defined(__AVX2__)
    // This keeps GCC from making all the products first, and spilling them.
    if ((step + 1) % kShortSteps == 0) asm("" : "+v"(sums));
    else asm("" : "+v"(pairs));
#endif
  }
};

#endif

}  // namespace
}  // namespace spec_exec
