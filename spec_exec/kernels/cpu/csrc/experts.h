// Choosing a row's experts and adding up their outputs. Scalar code: both are tiny beside the matmuls.
#pragma once

#include <algorithm>
#include <cmath>

#include "commands.h"

namespace spec_exec::experts {

// Sets `kept` to 1 for the `count` largest values, and to 0 for the rest. Ties go to the lower index, and
// exactly `count` are kept even among NaN.
inline void keep_largest(const float* values, int64_t size, int64_t count, float* kept) {
  std::fill_n(kept, size, 0.f);
  for (; count > 0; --count) {
    int64_t best = -1;
    for (int64_t i = 0; i < size; ++i)
      if (!kept[i] && (best < 0 || values[i] > values[best])) best = i;
    kept[best] = 1;
  }
}

// Writes the scores of one row's logits.
inline void score(const Route& call, const float* logits, float* scores) {
  if (call.sqrt_softplus) {
    for (int64_t i = 0; i < call.experts; ++i)
      scores[i] = std::sqrt(logits[i] > 20 ? logits[i] : std::log1p(std::exp(logits[i])));
    return;
  }
  const float top = *std::max_element(logits, logits + call.experts);
  float total = 0;
  for (int64_t i = 0; i < call.experts; ++i) {
    scores[i] = call.sigmoid ? 1 / (1 + std::exp(-logits[i])) : std::exp(logits[i] - top);
    total += scores[i];
  }
  if (!call.sigmoid)
    for (int64_t i = 0; i < call.experts; ++i) scores[i] /= total;
}

// Sets `ranks` to -inf for the experts outside the best groups. A group scores the sum of its best two.
inline void drop_weak_groups(const Route& call, float* ranks, float* group_scores, float* kept) {
  const int64_t size = call.experts / call.groups;
  for (int64_t group = 0; group < call.groups; ++group) {
    float first = -INFINITY;
    float second = -INFINITY;
    for (int64_t i = group * size; i < (group + 1) * size; ++i) {
      second = std::max(second, std::min(first, ranks[i]));
      first = std::max(first, ranks[i]);
    }
    group_scores[group] = first + second;
  }
  keep_largest(group_scores, call.groups, call.top_groups, kept);
  for (int64_t i = 0; i < call.experts; ++i)
    if (!kept[i / size]) ranks[i] = -INFINITY;
}

// Chooses one row's experts and their weights. `scratch` holds 4 * experts floats.
inline void route_row(const Route& call, int64_t row, float* scratch) {
  float* scores = scratch;
  float* ranks = scores + call.experts;  // the scores with the bias, which decide the choice
  float* kept = ranks + call.experts;
  float* group_scores = kept + call.experts;
  score(call, call.logits + row * call.experts, scores);
  for (int64_t i = 0; i < call.experts; ++i) ranks[i] = scores[i] + (call.bias ? call.bias[i] : 0);
  if (call.top_groups < call.groups) drop_weak_groups(call, ranks, group_scores, kept);
  if (call.given) {
    std::fill_n(ranks, call.experts, 0.f);
    for (int64_t j = 0; j < call.top_k; ++j) ranks[call.given[row * call.top_k + j]] = 1;
  }
  keep_largest(ranks, call.experts, call.top_k, kept);

  int64_t* choices = call.choices + row * call.top_k;
  float total = 0;
  for (int64_t i = 0, chosen = 0; i < call.experts; ++i) {
    if (!kept[i]) continue;
    choices[chosen++] = i;
    total += scores[i];
  }
  const float divisor = call.normalise ? total + 1e-20f : 1;
  for (int64_t j = 0; j < call.top_k; ++j)
    call.weights[row * call.top_k + j] = scores[choices[j]] / divisor * float(call.scale);
}

// Adds one row's weighted parts to its residual, in order.
inline void mix_row(const Mix& call, int64_t row) {
  float* output = call.output + row * call.width;
  if (call.residual) std::copy_n(call.residual + row * call.width, call.width, output);
  else std::fill_n(output, call.width, 0.f);
  for (int64_t part = row * call.num_parts; part < (row + 1) * call.num_parts; ++part) {
    const float weight = call.weights[part];
    const float* values = call.parts + part * call.width;
    for (int64_t i = 0; i < call.width; ++i) output[i] += weight * values[i];
  }
}

}  // namespace spec_exec::experts
