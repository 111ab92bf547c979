// Vectorised passes over long arrays, such as a row of logits.
#pragma once

#include "commands.h"
#include "simd.h"

namespace spec_exec {
namespace {

// Returns the largest value, or NaN if any value is NaN.
float maximum(const float* values, int64_t count) {
  Floats best = splat(-kInfinity);
  Ints unordered{};
  auto take = [&](Floats lanes) {
    best = max_lanes(best, lanes);
    unordered |= lanes != lanes;
  };
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) take(load<Floats>(values + i));
  for (; i < count; ++i) take(splat(values[i]));
  return reduce_sum(unordered) ? __builtin_nanf("") : reduce_max(best);
}

// Returns the sum of e^(value - top), where no value is above `top`.
float sum_exp(const float* values, int64_t count, float top) {
  Floats sums{};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) sums += exp_negative(load<Floats>(values + i) - top);
  float sum = reduce_sum(sums);
  for (; i < count; ++i) sum += exp_negative(splat(values[i] - top))[0];
  return sum;
}

// Returns the first index in [begin, end) whose value reaches the threshold, else `end`.
int64_t find_at_least(const float* values, int64_t begin, int64_t end, float threshold) {
  constexpr int kStride = 64;
  if (begin < end && values[begin] >= threshold) return begin;
  for (; begin + kStride <= end; begin += kStride) {
    int hits = 0;
    for (int i = 0; i < kStride; ++i) hits += values[begin + i] >= threshold;
    if (hits) break;
  }
  while (begin < end && !(values[begin] >= threshold)) ++begin;
  return begin;
}

// Reads the bytes in [begin, end), as up to four interleaved streams.
void read_memory(const ReadMemory& call, int64_t begin, int64_t end) {
  with_constant<4>(call.streams, [&](auto streams) {
    const int64_t length = (end - begin) / streams.value / 256 * 256;
    const int64_t distance = call.prefetch_distance;
    Words seen[2] = {};
    for (const char *at = call.data + begin, *stop = at + length; at < stop; at += 256) {
      UNROLL for (int stream = 0; stream < streams.value; ++stream) {
        const char* lines = at + stream * length;
        if (distance) UNROLL for (int i = 0; i < 256; i += 64) __builtin_prefetch(lines + distance + i, 0, 3);
        UNROLL for (int i = 0; i < 64 / kLanes; ++i) seen[i % 2] |= load<Words>(lines + i * sizeof(Words));
      }
    }
    // Without a use of the bytes, the compiler would drop the loads.
    volatile uint32_t keep = reduce_sum(seen[0] | seen[1]);
    (void)keep;
  });
}

}  // namespace
}  // namespace spec_exec
