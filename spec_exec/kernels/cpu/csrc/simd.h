// The vector type and the few operations that differ between instruction sets.
// The build turns contraction off, so `fma` below is the only fused arithmetic.
#pragma once

#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define NEVER_INLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

namespace spec_exec {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#else
// The tests override the width, to cover vectors that their processor does not have.
#ifndef SPEC_EXEC_GENERIC_LANES
#define SPEC_EXEC_GENERIC_LANES 4
#endif
constexpr int kLanes = SPEC_EXEC_GENERIC_LANES;
constexpr int kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
using LaneBytes = uint8_t __attribute__((vector_size(kLanes)));
using Bytes16 = uint8_t __attribute__((vector_size(16)));

constexpr float kInfinity = __builtin_inff();

template <class T> constexpr T min(T a, T b) { return b < a ? b : a; }
template <class T> constexpr T max(T a, T b) { return a < b ? b : a; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T> ALWAYS_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T> ALWAYS_INLINE void store(void* to, T value) { __builtin_memcpy(to, &value, sizeof value); }

// These two move the first `count` lanes, or all of them.
// Tails go through whole vectors too, so that an element's arithmetic never depends on its place.
ALWAYS_INLINE Floats load_first(const float* from, int64_t count) {
  if (count >= kLanes) return load<Floats>(from);
  Floats value{};
  __builtin_memcpy(&value, from, count * sizeof(float));
  return value;
}

ALWAYS_INLINE void store_first(float* to, Floats value, int64_t count) {
  if (count >= kLanes) return store(to, value);
  __builtin_memcpy(to, &value, count * sizeof(float));
}

ALWAYS_INLINE Floats splat(float value) { return value - Floats{}; }
ALWAYS_INLINE Words splat_word(uint32_t value) { return value + Words{}; }

// Returns the word at `from` in every lane. It is read as a float, for which x86 has a broadcast that is only a load.
ALWAYS_INLINE Words load_splat(const void* from) {
#if defined(__AVX512F__)
  return (Words)_mm512_set1_ps(load<float>(from));
#elif defined(__AVX2__)
  return (Words)_mm256_set1_ps(load<float>(from));
#else
  return splat_word(load<uint32_t>(from));
#endif
}

ALWAYS_INLINE Floats select(Ints mask, Floats yes, Floats no) {
  return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

ALWAYS_INLINE Floats max_lanes(Floats a, Floats b) { return a < b ? b : a; }
ALWAYS_INLINE Floats min_lanes(Floats a, Floats b) { return b < a ? b : a; }
ALWAYS_INLINE Floats abs_lanes(Floats values) { return (Floats)((Words)values & 0x7fffffff); }

// Combines all lanes into one value, by folding the upper half onto the lower again and again.
template <class Vector, class Combine> ALWAYS_INLINE auto fold(Vector values, Combine combine) {
  using Element = __typeof__(+values[0]);
  if constexpr (sizeof(Vector) == 2 * sizeof(Element)) {
    return combine(values[0], values[1]);
  } else {
    typedef Element Half __attribute__((vector_size(sizeof(Vector) / 2)));
    Half halves[2];
    store(halves, values);
    return fold(combine(halves[0], halves[1]), combine);
  }
}

ALWAYS_INLINE float reduce_max(Floats values) {
  return fold(values, [](auto a, auto b) { return a < b ? b : a; });
}

template <class Vector> ALWAYS_INLINE auto reduce_sum(Vector values) {
  return fold(values, [](auto a, auto b) { return a + b; });
}

ALWAYS_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__) && SPEC_EXEC_GENERIC_LANES == 4
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Does `sum += a * b` in place. With only 16 registers, GCC's own choice of operands spills a full tile's sums.
ALWAYS_INLINE void add_product(Floats& sum, Floats a, Floats b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  sum = fma(a, b, sum);
#endif
}

// Returns the upper half of each word. On AVX2 the mask stays in memory, as there is no register to spare.
ALWAYS_INLINE Words upper_halves(Words words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  static constexpr Words kMask = 0xffff0000 + Words{};
  asm("vpand %1, %0, %0" : "+x"(words) : "m"(kMask));
  return words;
#else
  return words & 0xffff0000;
#endif
}

// Adding this leaves a small float's nearest integer in the low bits of the sum.
constexpr float kRoundingShift = 0x1.8p23f;

// Returns e^x for x <= 0, to about 2 ulp. It is exactly 0 below -87, so that a masked score has no weight.
ALWAYS_INLINE Floats exp_negative(Floats x) {
  Floats shifted = fma(x, splat(1.44269504f), splat(kRoundingShift));
  Floats n = shifted - kRoundingShift;
  Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));  // x - n ln 2
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  Floats series = splat(1.f / 5040);
  UNROLL for (float coefficient : kTaylor) series = fma(series, r, splat(coefficient));
  Floats power_of_two = (Floats)(((Words)shifted + 127) << 23);
  return select(x < -87.f, Floats{}, series * power_of_two);
}

// Element types of weights and caches: `widen` reads a vector, `narrow` rounds one value.
struct F32 {
  using Stored = float;
  static ALWAYS_INLINE Floats widen(const void* from) { return load<Floats>(from); }
  static ALWAYS_INLINE Stored narrow(float value) { return value; }
};

struct Bf16 {
  using Stored = uint16_t;
  static ALWAYS_INLINE Floats widen(const void* from) {
#if defined(__AVX512F__)
    return (Floats)((Words)_mm512_cvtepu16_epi32(load<__m256i>(from)) << 16);
#elif defined(__AVX2__)
    return (Floats)((Words)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16);
#else
    return (Floats)(__builtin_convertvector(load<Halves>(from), Words) << 16);
#endif
  }
  static ALWAYS_INLINE Stored narrow(float value) {
    uint32_t bits = load<uint32_t>(&value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct F16 {
  using Stored = uint16_t;
  static ALWAYS_INLINE Floats widen(const void* from) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__) && SPEC_EXEC_GENERIC_LANES == 4
    return vcvt_f32_f16(load<float16x4_t>(from));
#else
    Words bits = __builtin_convertvector(load<Halves>(from), Words);
    Floats magnitude = (Floats)((bits & 0x7fff) << 13) * 0x1p112f;  // rebias; exact for subnormals too
    Words not_finite = (Words)(magnitude >= 65536.f) & 0x7f800000;
    return (Floats)((Words)magnitude | not_finite | (bits & 0x8000) << 16);
#endif
  }
  // It saturates: an infinite value in the cache would turn a zero attention weight into NaN.
  static ALWAYS_INLINE Stored narrow(float value) {
    if (value != value) return 0x7e00;
    uint32_t sign = load<uint32_t>(&value) >> 16 & 0x8000;
    float magnitude = min(__builtin_fabsf(value), 65504.f);
    if (magnitude < 0x1p-14f) {
      float aligned = magnitude + 0.5f;  // its last place is now a subnormal half's
      return sign | (load<uint32_t>(&aligned) & 0x7ff);
    }
    uint32_t bits = load<uint32_t>(&magnitude) - (112u << 23);
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
  }
};

// Returns kLanes unsigned bytes, one in each lane.
ALWAYS_INLINE Ints widen_bytes(const void* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepu8_epi32(load<__m128i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  return __builtin_convertvector(load<LaneBytes>(from), Ints);
#endif
}

// Writes kLanes signed bytes, from lanes that are within their range.
ALWAYS_INLINE void store_low_bytes(void* to, Ints values) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m128i upper = _mm256_extracti128_si256((__m256i)values, 1);
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), upper);
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
#else
  store(to, __builtin_convertvector(values, LaneBytes));
#endif
}

// Replaces each byte of `indices`, which must be below 16, by that entry of `table`.
ALWAYS_INLINE Words look_up_bytes(Bytes16 table, Words indices) {
#if defined(__AVX512F__)
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)indices);
#elif defined(__AVX2__)
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)indices);
#elif defined(__aarch64__) && SPEC_EXEC_GENERIC_LANES == 4
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
  uint8_t bytes[sizeof indices];
  store(bytes, indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<Words>(bytes);
#endif
}

// Calls `body(Constant<count>())` for a count in 1..Max that is known only at run time.
template <int N> struct Constant { static constexpr int value = N; };
template <int Max, class Body> ALWAYS_INLINE void with_constant(int64_t count, Body body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, body);
  }
  body(Constant<Max>());
}

}  // namespace
}  // namespace spec_exec
