// The search for the scales with which floats are rounded to a few bits. `search_scales` in `rounding.py` explains it.
#pragma once

#include "commands.h"
#include "simd.h"

namespace spec_exec {
namespace {

// Finds the scales of kLanes groups from `first` on, one in each lane. `scratch` holds `call.group_size` vectors.
void search_lanes(const SearchScales& call, int64_t first, Floats* scratch) {
  Floats peaks{};
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    const float* group = call.weights + min(first + lane, call.groups - 1) * call.group_size;
    for (int64_t i = 0; i < call.group_size; ++i) scratch[i][lane] = group[i];
  }
  for (int64_t i = 0; i < call.group_size; ++i)
    peaks = select(abs_lanes(scratch[i]) > abs_lanes(peaks), scratch[i], peaks);
  const Floats inverses = 1.f / select(abs_lanes(peaks) > 1e-30f, peaks, splat(1));
  for (int64_t i = 0; i < call.group_size; ++i) scratch[i] *= inverses;

  const Floats lowest = splat(-(1 << (call.bits - 1)));
  const Floats highest = -lowest - 1;
  Floats best_scales{};
  Floats best_fits{};
  for (int64_t trial = 0; trial < call.num_trials; ++trial) {
    Floats products{};
    Floats squares{};
    for (int64_t i = 0; i < call.group_size; ++i) {
      const Floats nearest = fma(scratch[i], splat(call.trial_peaks[trial]), splat(kRoundingShift)) - kRoundingShift;
      const Floats integers = min_lanes(max_lanes(nearest, lowest), highest);
      const Floats weighted = integers * scratch[i] * scratch[i];
      products = fma(scratch[i], weighted, products);
      squares = fma(integers, weighted, squares);
    }
    const Floats scales = products / max_lanes(squares, splat(1));
    const Floats fits = scales * products;
    best_scales = select(fits > best_fits, scales, best_scales);
    best_fits = max_lanes(best_fits, fits);
  }
  store_first(call.scales + first, best_scales * peaks, call.groups - first);
}

// Finds the scales of groups `begin` to `end`. `begin` is a multiple of the number of lanes.
void search_scales(const SearchScales& call, int64_t begin, int64_t end, float* scratch) {
  for (int64_t first = begin; first < end; first += kLanes)
    search_lanes(call, first, reinterpret_cast<Floats*>(scratch));
}

}  // namespace
}  // namespace spec_exec
