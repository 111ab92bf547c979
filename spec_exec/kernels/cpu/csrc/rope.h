// Per-head norms, RoPE, and the write into the paged cache.
#pragma once

#include "commands.h"
#include "norm.h"
#include "simd.h"

namespace spec_exec {
namespace {

// Calls `body` with the cache's element type.
template <class Body> ALWAYS_INLINE void with_element(const KvCache& cache, Body body) {
  switch (cache.format) {
    case Format::bf16: return body(Bf16());
    case Format::f16: return body(F16());
    default: return body(F32());
  }
}

// Applies RoPE to `dim` features, pairing feature i with feature i + dim / 2. The output may be the input.
void rotate(const float* input, const float* rotary, int64_t dim, float* output) {
  const int64_t half = dim / 2;
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t left = half - i;
    Floats a = load_first(input + i, left);
    Floats b = load_first(input + half + i, left);
    Floats cos = load_first(rotary + i, left);
    Floats sin = load_first(rotary + half + i, left);
    store_first(output + i, a * cos - b * sin, left);
    store_first(output + half + i, b * cos + a * sin, left);
  }
}

// Returns whether a value would be finite in the cache. Only float16 saturates.
bool stays_finite(const KvCache& cache, const float* value) {
  const float limit = cache.format == Format::f16 ? kInfinity : 0x1.fep127f;  // the largest bfloat16
  Ints num_beyond{};
  for (int64_t i = 0; i < cache.value_dim; i += kLanes)
    num_beyond -= ~(abs_lanes(load_first(value + i, cache.value_dim - i)) <= limit);
  return reduce_sum(num_beyond) == 0;
}

// Rounds one head's key and value to the cache's element type, and stores them.
// A value that is not finite is stored as zeros, and its key as NaN; `KvCache` in `interface.py` says why.
void write_cache(const KvCache& cache, int64_t cache_slot, int64_t kv_head, const float* key, const float* value) {
  const int64_t key_dim = cache.head_dim;
  const int64_t value_dim = cache.value_dim;
  const int64_t page_size = cache.page_size;
  const int64_t page = (cache_slot / page_size * cache.heads + kv_head) * page_size;
  const int64_t offset = cache_slot % page_size;
  with_element(cache, [&](auto element) {
    using Stored = typename decltype(element)::Stored;
    Stored* keys = reinterpret_cast<Stored*>(cache.keys) + page * key_dim + offset;
    Stored* values = reinterpret_cast<Stored*>(cache.values) + (page + offset) * value_dim;
    for (int64_t i = 0; i < key_dim; ++i) keys[i * page_size] = element.narrow(key[i]);
    if (stays_finite(cache, value)) {
      for (int64_t i = 0; i < value_dim; ++i) values[i] = element.narrow(value[i]);
    } else {
      __builtin_memset(values, 0, value_dim * sizeof(Stored));
      keys[(key_dim - 1) * page_size] = element.narrow(__builtin_nanf(""));
    }
  });
}

// Handles one KV head and its query heads, for every row. `scratch` holds two heads.
void rope_and_cache(const RopeAndCache& call, int64_t kv_head, float* scratch) {
  const KvCache& cache = call.cache;
  const int64_t dim = cache.head_dim;
  const int64_t group = call.query_heads / cache.heads;
  for (int64_t row = 0; row < call.rows; ++row) {
    const float* heads = call.qkv + row * (call.query_heads + 2 * cache.heads) * dim;
    auto norm_and_rotate = [&](int64_t head, const float* gain, float* output) {
      if (gain) rms_norm(heads + head * dim, gain, dim, call.norm_eps, output);
      else __builtin_memcpy(output, heads + head * dim, dim * sizeof(float));
      rotate(output, call.rotary + row * call.rotary_dim, call.rotary_dim, output);
    };
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head)
      norm_and_rotate(head, call.query_gain, call.queries + (row * call.query_heads + head) * dim);

    if (call.write_slots[row] < 0) continue;
    const int64_t key = call.query_heads + kv_head;
    norm_and_rotate(key, call.key_gain, scratch);
    const float* value = heads + (key + cache.heads) * dim;
    if (call.normalises_values) {
      rms_norm(value, nullptr, dim, call.norm_eps, scratch + dim);
      value = scratch + dim;
    }
    write_cache(cache, call.write_slots[row], kv_head, scratch, value);
  }
}

// Handles one row of MLA: joins the two parts of each query head, and caches the key. `scratch` holds one head.
void cache_latent(const CacheLatent& call, int64_t row, float* scratch) {
  const int64_t dim = call.cache.head_dim;
  const int64_t latent_dim = call.cache.value_dim;
  const int64_t rope_dim = dim - latent_dim;
  const float* rotary = call.rotary + row * rope_dim;
  for (int64_t head = row * call.query_heads; head < (row + 1) * call.query_heads; ++head) {
    __builtin_memcpy(call.queries + head * dim, call.query_latents + head * latent_dim, latent_dim * sizeof(float));
    rotate(call.query_ropes + head * rope_dim, rotary, rope_dim, call.queries + head * dim + latent_dim);
  }
  if (call.write_slots[row] < 0) return;
  rms_norm(call.key_latents + row * latent_dim, call.gain, latent_dim, call.norm_eps, scratch);
  rotate(call.key_ropes + row * rope_dim, rotary, rope_dim, scratch + latent_dim);
  write_cache(call.cache, call.write_slots[row], 0, scratch, scratch);
}

}  // namespace
}  // namespace spec_exec
