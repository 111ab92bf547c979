// Per-head norms, the rotation, and the write into the paged cache.
#pragma once

#include "commands.h"
#include "norm.h"
#include "simd.h"

namespace spec_exec {
namespace {

template <class Body> ALWAYS_INLINE void with_element(const KvCache& cache, Body body) {
  switch (cache.format) {
    case Format::bf16: return body(Bf16());
    case Format::f16: return body(F16());
    default: return body(F32());
  }
}

// Feature i turns with feature i + dim / 2.
void norm_and_rotate(const float* head, const float* gain, float eps, const float* rotary, int64_t dim,
                     float* output) {
  if (gain) rms_norm(head, gain, dim, eps, output);
  else __builtin_memcpy(output, head, dim * sizeof(float));
  const int64_t half = dim / 2;
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t left = half - i;
    Floats a = load_first(output + i, left), b = load_first(output + half + i, left);
    Floats cos = load_first(rotary + i, left), sin = load_first(rotary + half + i, left);
    store_first(output + i, a * cos - b * sin, left);
    store_first(output + half + i, b * cos + a * sin, left);
  }
}

// Handles one KV head and its query heads, for every row. `scratch` holds one head.
void rope_and_cache(const RopeAndCache& call, int64_t kv_head, float* scratch) {
  const KvCache& cache = call.cache;
  const int64_t dim = cache.head_dim, group = call.query_heads / cache.heads, page_size = cache.page_size;
  for (int64_t row = 0; row < call.rows; ++row) {
    const float* heads = call.qkv + row * (call.query_heads + 2 * cache.heads) * dim;
    const float* rotary = call.rotary + row * dim;
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head)
      norm_and_rotate(heads + head * dim, call.query_gain, call.norm_eps, rotary, dim,
                      call.queries + (row * call.query_heads + head) * dim);

    const int64_t slot = call.write_slots[row];
    if (slot < 0) continue;
    const float* key = heads + (call.query_heads + kv_head) * dim;
    const float* value = key + cache.heads * dim;
    norm_and_rotate(key, call.key_gain, call.norm_eps, rotary, dim, scratch);
    with_element(cache, [&](auto element) {
      using Stored = typename decltype(element)::Stored;
      const int64_t page = (slot / page_size * cache.heads + kv_head) * page_size * dim, offset = slot % page_size;
      Stored* keys = reinterpret_cast<Stored*>(cache.keys) + page + offset;
      Stored* values = reinterpret_cast<Stored*>(cache.values) + page + offset * dim;
      for (int64_t i = 0; i < dim; ++i) keys[i * page_size] = element.narrow(scratch[i]);
      for (int64_t i = 0; i < dim; ++i) values[i] = element.narrow(value[i]);
    });
  }
}

}  // namespace
}  // namespace spec_exec
