// Passes over long arrays.
#pragma once

#include "commands.h"
#include "simd.h"

namespace spec_exec {
namespace {

// NaN if any value is.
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

// The first index in [begin, end) whose value reaches the threshold, else `end`.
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

void read_memory(const ReadMemory& call, int64_t begin, int64_t end) {
  const int64_t length = (end - begin) / call.streams;
  Words seen{};
  for (int64_t offset = 0; offset + 64 <= length; offset += 64) {
    for (int64_t stream = 0; stream < call.streams; ++stream) {
      const char* line = call.data + begin + stream * length + offset;
      if (call.prefetch_distance) __builtin_prefetch(line + call.prefetch_distance, 0, 3);
      UNROLL for (int i = 0; i < 64; i += sizeof(Words)) seen |= load<Words>(line + i);
    }
  }
  volatile uint32_t keep = reduce_sum(seen);
  (void)keep;
}

}  // namespace
}  // namespace spec_exec
