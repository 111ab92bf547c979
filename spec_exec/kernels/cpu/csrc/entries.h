// The arithmetic of sparse attention, for one row whose entries have been found. `sparse.py` states the maths.
#pragma once

#include "isa.h"
#include "scan.h"
#include "simd.h"

namespace spec_exec {
namespace {

constexpr int kTileEntries = kRegisters >= 32 ? 4 : 2;

template <class Body> ALWAYS_INLINE void with_element_of(const Entries& entries, Body body) {
  switch (entries.format) {
    case Format::bf16: return body(Bf16());
    case Format::f16: return body(F16());
    default: return body(F32());
  }
}

template <class Element> ALWAYS_INLINE Floats features_of(const char* entry, int64_t first) {
  return Element::widen(entry + first * sizeof(typename Element::Stored));
}

void write_entry(const Entries& entries, const float* input, char* entry) {
  with_element_of(entries, [&](auto element) {
    auto* stored = reinterpret_cast<typename decltype(element)::Stored*>(entry);
    for (int64_t i = 0; i < entries.dim; ++i) stored[i] = element.narrow(input[i]);
  });
}

// Pools one group. `members` are its positions' inputs, with null for those before the text.
void pool_group(const Compress& call, const char* const* members, float* output) {
  const int64_t width = call.halves * call.dim;
  with_element_of(call.inputs, [&](auto element) {
    using Element = decltype(element);
    for (int64_t feature = 0; feature < call.dim; feature += kLanes) {
      const int64_t left = call.dim - feature;
      auto column_of = [&](int64_t member) { return member / call.ratio * call.dim + feature; };
      auto score_of = [&](int64_t member) {
        const Floats bias = load_first(call.position_bias + member % call.ratio * width + column_of(member), left);
        return features_of<Element>(members[member], width + column_of(member)) + bias;
      };
      Floats top = splat(-kInfinity);
      for (int64_t member = 0; member < call.halves * call.ratio; ++member)
        if (members[member]) top = max_lanes(top, score_of(member));
      Floats total{};
      Floats sum{};
      for (int64_t member = 0; member < call.halves * call.ratio; ++member) {
        if (!members[member]) continue;
        const Floats weight = exp_negative(score_of(member) - top);
        total += weight;
        sum = fma(weight, features_of<Element>(members[member], column_of(member)), sum);
      }
      store_first(output + feature, sum / total, left);
    }
  });
}

// Calls `body(head, entry, product)` for kTileHeads queries, each of which is padded to the entries' stride.
template <class Element, class Body>
ALWAYS_INLINE void for_each_product(const float* queries, int64_t stride, EntryList list, Body body) {
  for (int64_t first = 0; first < list.count; first += kTileEntries) {
    const char* entries[kTileEntries];
    UNROLL for (int e = 0; e < kTileEntries; ++e) entries[e] = list.entries[min(first + e, list.count - 1)];
    Floats sums[kTileHeads][kTileEntries] = {};
    for (int64_t feature = 0; feature < stride; feature += kLanes) {
      Floats keys[kTileEntries];
      UNROLL for (int e = 0; e < kTileEntries; ++e) keys[e] = features_of<Element>(entries[e], feature);
      UNROLL for (int h = 0; h < kTileHeads; ++h) {
        const Floats query = load<Floats>(queries + h * stride + feature);
        UNROLL for (int e = 0; e < kTileEntries; ++e) sums[h][e] = fma(keys[e], query, sums[h][e]);
      }
    }
    UNROLL for (int e = 0; e < kTileEntries; ++e)
      UNROLL for (int h = 0; h < kTileHeads; ++h)
        if (first + e < list.count) body(h, first + e, reduce_sum(sums[h][e]));
  }
}

// Writes the indexer's score of each listed key. `queries` and `weights` are padded to whole tiles with zeros.
void score_entries(const Entries& keys, const float* queries, const float* weights, int64_t heads, EntryList list,
                   float* scores) {
  for (int64_t i = 0; i < list.count; ++i) scores[i] = 0;
  with_element_of(keys, [&](auto element) {
    for (int64_t first = 0; first < heads; first += kTileHeads) {
      for_each_product<decltype(element)>(queries + first * keys.stride, keys.stride, list,
                                          [&](int head, int64_t entry, float product) __attribute__((always_inline)) {
                                            scores[entry] += weights[first + head] * max(product, 0.f);
                                          });
    }
  });
}

// Attends from the tile of one row's heads that starts at `first_head`, whose `queries` are padded as above.
// `scratch` holds a score for each head and entry, and kScoreSlack more for each head.
void attend_entries(const AttendEntries& call, const Entries& kind, const float* queries, int64_t first_head,
                    EntryList list, float* scratch, float* output) {
  constexpr int kVectors = kTileEntries;
  const int64_t num_heads = min<int64_t>(kTileHeads, call.heads - first_head);
  const int64_t stride = list.count + kScoreSlack;
  with_element_of(kind, [&](auto element) {
    using Element = decltype(element);
    for_each_product<Element>(queries, kind.stride, list,
                              [&](int head, int64_t entry, float product) __attribute__((always_inline)) {
                                scratch[head * stride + entry] = product * float(call.scale);
                              });

    float totals[kTileHeads];
    for (int h = 0; h < kTileHeads; ++h) {
      float* weights = scratch + h * stride;
      const float sink = call.sinks && h < num_heads ? call.sinks[first_head + h] : -kInfinity;
      store(weights + list.count, splat(-kInfinity));
      const float top = max(maximum(weights, list.count), sink);
      Floats total{};
      for (int64_t i = 0; i < list.count; i += kLanes) {
        store(weights + i, exp_negative(load<Floats>(weights + i) - top));
        total += load<Floats>(weights + i);
      }
      totals[h] = reduce_sum(total) + exp_negative(splat(sink - top))[0];
    }

    for (int64_t feature = 0; feature < call.value_dim; feature += kVectors * kLanes) {
      Floats sums[kTileHeads][kVectors] = {};
      for (int64_t i = 0; i < list.count; ++i) {
        Floats values[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v)
          values[v] = features_of<Element>(list.entries[i], feature + v * kLanes);
        UNROLL for (int h = 0; h < kTileHeads; ++h)
          UNROLL for (int v = 0; v < kVectors; ++v)
            sums[h][v] = fma(values[v], splat(scratch[h * stride + i]), sums[h][v]);
      }
      UNROLL for (int h = 0; h < kTileHeads; ++h) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const int64_t at = feature + v * kLanes;
          if (h < num_heads && at < call.value_dim)
            store_first(output + h * call.value_dim + at, sums[h][v] / totals[h], call.value_dim - at);
        }
      }
    }
  });
}

}  // namespace
}  // namespace spec_exec
