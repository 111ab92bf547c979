// The convolution and the delta rule of a gated DeltaNet. `recurrence.py` explains the state.
//
// Rows are taken one at a time, and a kept update is applied with the arithmetic of a new one. So a row has the same
// bits in any chunk, and whether or not the rows before it were once drafts.
#pragma once

#include "combine.h"
#include "isa.h"
#include "norm.h"

namespace spec_exec {
namespace {

ALWAYS_INLINE void copy_floats(float* to, const float* from, int64_t count) {
  __builtin_memcpy(to, from, count * sizeof(float));
}

// Convolves the channels from `begin` to `end` of one run, and keeps its latest inputs.
void convolve(const ShortConvolution& call, const Run& run, int64_t begin, int64_t end) {
  const int64_t history = call.cache.kernel_size - 1;
  const int64_t ring_size = call.cache.max_unsettled + history;
  float* ring = call.cache.inputs + run.slot * ring_size * call.channels;
  auto input_at = [&](int64_t position, int64_t channel) {
    if (position < 0) return Floats{};
    if (position < run.start) return load_first(ring + position % ring_size * call.channels + channel, end - channel);
    return load_first(call.projected + run.row_at(position) * call.width + channel, end - channel);
  };
  auto copy_input = [&](int64_t position, float* to) {
    for (int64_t channel = begin; channel < end; channel += kLanes)
      store_first(to + channel, input_at(position, channel), end - channel);
  };

  for (int64_t position = run.start; position < run.end; ++position) {
    for (int64_t channel = begin; channel < end; channel += kLanes) {
      Floats sum{};
      for (int64_t tap = 0; tap <= history; ++tap) {
        const Floats weight = load_first(call.taps + tap * call.channels + channel, end - channel);
        sum = fma(input_at(position - history + tap, channel), weight, sum);
      }
      store_first(call.output + run.row_at(position) * call.channels + channel, silu(sum), end - channel);
    }
  }

  if (run.snapshot >= 0) {
    float* kept = call.cache.snapshot_inputs + run.snapshot * history * call.channels;
    for (int64_t i = 0; i < history; ++i) copy_input(run.snapshot_position - history + i, kept + i * call.channels);
  }
  for (int64_t position = max(run.start, run.end - ring_size); position < run.end; ++position)
    copy_input(position, ring + position % ring_size * call.channels);
}

// One value head's way through one run.
class DeltaHead {
  static constexpr int kVectors = 4;  // of a state's columns at a time, so that their sums do not wait for each other
  static constexpr float kL2NormEps = 1e-6f;

 public:
  // `scratch` holds a state, an update, a query and a value.
  DeltaHead(const DeltaRule& call, const Run& run, int64_t head, float* scratch)
      : call_(call),
        run_(run),
        head_(head),
        key_dim_(call.cache.key_dim),
        value_dim_(call.cache.value_dim),
        working_(scratch),
        update_(working_ + key_dim_ * value_dim_),
        query_(update_ + update_size()),
        recalled_(query_ + key_dim_) {}

  void run() {
    state_ = stored_state();
    if (run_.state_at == 0) {
      __builtin_memset(working_, 0, key_dim_ * value_dim_ * sizeof(float));
      state_ = working_;
    }
    for (int64_t position = run_.state_at; position < run_.start; ++position)
      advance<false>(kept_update(position - run_.state_at), position + 1);
    for (int64_t position = run_.start; position < run_.end; ++position) {
      const int64_t row = run_.row_at(position);
      make_update(row);
      advance<true>(update_, position + 1);
      if (position >= run_.settle_end) copy_floats(kept_update(position - run_.settle_end), update_, update_size());
      write_output(row);
    }
  }

 private:
  // An update is the key, then the delta, then the decay.
  int64_t update_size() const { return key_dim_ + value_dim_ + 1; }
  int64_t head_in(int64_t slot) const { return slot * call_.cache.value_heads + head_; }
  float* stored_state() const { return call_.cache.states + head_in(run_.slot) * key_dim_ * value_dim_; }
  float* kept_update(int64_t index) const {
    return call_.cache.updates + (head_in(run_.slot) * call_.cache.max_unsettled + index) * update_size();
  }

  // Fills `query_` and `update_` for a row.
  void make_update(int64_t row) {
    const StateCache& cache = call_.cache;
    const float* features = call_.convolved + row * call_.channels;
    const int64_t key_head = head_ / (cache.value_heads / cache.key_heads);
    // An L2 norm is an RMS norm that is smaller by the root of the width.
    const float unit = 1.f / __builtin_sqrtf(key_dim_);
    scaled_rms_norm(features + key_head * key_dim_, unit * unit, query_);
    scaled_rms_norm(features + (cache.key_heads + key_head) * key_dim_, unit, update_);

    const float* strengths = call_.strengths + 2 * row * cache.value_heads + head_;
    const float beta = 1.f / (1.f + __builtin_expf(-strengths[0]));
    const float a = strengths[cache.value_heads] + call_.decay_biases[head_];
    const float softplus = a > 20.f ? a : __builtin_log1pf(__builtin_expf(a));
    const float decay = __builtin_expf(-call_.decay_rates[head_] * softplus);

    recall(update_);
    const float* value = features + 2 * cache.key_heads * key_dim_ + head_ * value_dim_;
    for (int64_t i = 0; i < value_dim_; ++i) update_[key_dim_ + i] = beta * (value[i] - decay * recalled_[i]);
    update_[key_dim_ + value_dim_] = decay;
  }

  void scaled_rms_norm(const float* input, float scale, float* output) const {
    rms_norm(input, nullptr, key_dim_, kL2NormEps / key_dim_, output);
    for (int64_t i = 0; i < key_dim_; ++i) output[i] *= scale;
  }

  // Calls `body(first column, number of vectors, columns left)` for each block of a state's columns.
  template <class Body> ALWAYS_INLINE void for_each_block(Body body) const {
    int64_t column = 0;
    for (; column + kVectors * kLanes <= value_dim_; column += kVectors * kLanes)
      body(column, Constant<kVectors>(), kLanes);
    for (; column < value_dim_; column += kLanes) body(column, Constant<1>(), value_dim_ - column);
  }

  // Sets `recalled_` to `key @ state`.
  void recall(const float* key) {
    for_each_block([&](int64_t column, auto vectors, int64_t left) __attribute__((always_inline)) {
      Floats sums[vectors.value] = {};
      for (int64_t k = 0; k < key_dim_; ++k)
        UNROLL for (int v = 0; v < vectors.value; ++v)
          sums[v] = fma(load_first(state_ + k * value_dim_ + column + v * kLanes, left), splat(key[k]), sums[v]);
      UNROLL for (int v = 0; v < vectors.value; ++v) store_first(recalled_ + column + v * kLanes, sums[v], left);
    });
  }

  // Applies an update, which brings the state to `position`. If `Reads`, it also sets `recalled_` to `query @ state`.
  // Up to where it settles, the state changes in its slot, and from there on in the scratch.
  template <bool Reads> void advance(const float* update, int64_t position) {
    const float* before = state_;
    float* after = position <= run_.settle_end ? stored_state() : working_;
    const float* query = query_;
    const int64_t key_dim = key_dim_;
    const int64_t value_dim = value_dim_;
    const Floats decay = splat(update[key_dim + value_dim]);
    for_each_block([&](int64_t column, auto vectors, int64_t left) __attribute__((always_inline)) {
      Floats deltas[vectors.value];
      Floats sums[vectors.value] = {};
      UNROLL for (int v = 0; v < vectors.value; ++v)
        deltas[v] = load_first(update + key_dim + column + v * kLanes, left);
      for (int64_t k = 0; k < key_dim; ++k) {
        const Floats key = splat(update[k]);
        const Floats weight = splat(query[k]);
        UNROLL for (int v = 0; v < vectors.value; ++v) {
          const int64_t at = k * value_dim + column + v * kLanes;
          const Floats entries = fma(key, deltas[v], decay * load_first(before + at, left));
          store_first(after + at, entries, left);
          if (Reads) sums[v] = fma(entries, weight, sums[v]);
        }
      }
      if (!Reads) return;
      UNROLL for (int v = 0; v < vectors.value; ++v) store_first(recalled_ + column + v * kLanes, sums[v], left);
    });
    state_ = after;
    const int64_t size = key_dim * value_dim;
    if (run_.snapshot >= 0 && position == run_.snapshot_position)
      copy_floats(call_.cache.snapshot_states + head_in(run_.snapshot) * size, after, size);
  }

  void write_output(int64_t row) {
    rms_norm(recalled_, call_.output_gain, value_dim_, call_.output_eps, recalled_);
    const float* gate = call_.projected + row * call_.width + call_.channels + head_ * value_dim_;
    float* output = call_.output + (row * call_.cache.value_heads + head_) * value_dim_;
    for (int64_t i = 0; i < value_dim_; i += kLanes) {
      const int64_t left = value_dim_ - i;
      store_first(output + i, load_first(recalled_ + i, left) * silu(load_first(gate + i, left)), left);
    }
  }

  const DeltaRule& call_;
  const Run& run_;
  const int64_t head_;
  const int64_t key_dim_;
  const int64_t value_dim_;
  float* const working_;
  float* const update_;
  float* const query_;
  float* const recalled_;
  const float* state_ = nullptr;  // the newest: in the slot, or `working_`
};

void run_delta_rule(const DeltaRule& call, const Run& run, int64_t head, float* scratch) {
  DeltaHead(call, run, head, scratch).run();
}

}  // namespace
}  // namespace spec_exec
