// Edits of logits and scores of tokens, one row at a time. `kernels/options.py` states the maths.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "isa.h"

namespace spec_exec::options {

constexpr float kBanned = -std::numeric_limits<float>::infinity();
// The bits of `EditLogits::marks`.
constexpr uint8_t kUncounted = 1;
constexpr uint8_t kStop = 2;
constexpr int kMaskWordBits = 32;

// Applies the penalties and `min_len` to one row. `counts` includes the drafts on the row's path.
inline void penalise(const EditLogits& call, int64_t row, const int32_t* counts) {
  constexpr int64_t kStride = 64;
  const int64_t slot = call.slots[row];
  const uint8_t* marks = call.marks + slot * call.vocab;
  const float repetition = call.repetition[slot];
  const bool is_early = call.positions[row] < call.min_len[slot];
  float* logits = call.logits + row * call.vocab;
  for (int64_t begin = 0; begin < call.vocab; begin += kStride) {
    // Few tokens have occurred, so most strides are passed over by this loop, which the compiler vectorises.
    const int64_t end = std::min(call.vocab, begin + kStride);
    int32_t any = 0;
    for (int64_t token = begin; token < end; ++token) any |= counts[token] | marks[token];
    if (!any) continue;

    for (int64_t token = begin; token < end; ++token) {
      float& logit = logits[token];
      if (counts[token] > 0 || marks[token] & kUncounted) logit = logit < 0 ? logit * repetition : logit / repetition;
      if (counts[token] > 0) logit -= counts[token] * call.frequency[slot] + call.presence[slot];
      if (is_early && marks[token] & kStop) logit = kBanned;
    }
  }
}

// Edits one row in place, after copying it if its tokens are to be scored. `scratch` holds one row.
inline void edit_row(const EditLogits& call, int64_t row, int32_t* scratch) {
  const int64_t vocab = call.vocab;
  const int64_t slot = call.slots[row];
  float* logits = call.logits + row * vocab;
  if (call.num_scores[slot] > 0) std::copy_n(logits, vocab, call.originals + row * vocab);
  if (!call.is_edited[slot]) return;

  std::copy_n(call.counts + slot * vocab, vocab, scratch);
  for (int64_t i = 0; i < call.num_drafts; ++i) {
    const int64_t draft = call.drafts[row * call.num_drafts + i];
    if (draft >= 0) ++scratch[draft];
  }
  penalise(call, row, scratch);

  const float* biases = call.biases + slot * vocab;
  for (int64_t token = 0; token < vocab; ++token) logits[token] += biases[token];

  if (!call.is_masked[slot]) return;
  const int64_t words = (vocab + kMaskWordBits - 1) / kMaskWordBits;
  for (int64_t word = 0; word < words; ++word) {
    for (uint32_t forbidden = ~call.masks[row * words + word]; forbidden; forbidden &= forbidden - 1) {
      const int64_t token = word * kMaskWordBits + __builtin_ctz(forbidden);
      if (token < vocab) logits[token] = kBanned;
    }
  }
}

// Writes the `count` likeliest tokens, best first, and of equals the lower id first. No logit may be NaN.
inline void find_best(const Isa& isa, const float* logits, int64_t vocab, int64_t count, int64_t* best) {
  auto insert = [&](int64_t token, int64_t place) {
    for (; place > 0 && logits[best[place - 1]] < logits[token]; --place) best[place] = best[place - 1];
    best[place] = token;
  };
  for (int64_t token = 0; token < count; ++token) insert(token, token);
  auto next_contender = [&](int64_t from) { return isa.find_at_least(logits, from, vocab, logits[best[count - 1]]); };
  for (int64_t token = next_contender(count); token < vocab; token = next_contender(token + 1)) {
    if (logits[token] > logits[best[count - 1]]) insert(token, count - 1);
  }
}

// Scores one token, and the likeliest in its place.
inline void score_token(const Isa& isa, const ScoreTokens& call, int64_t index) {
  const int64_t vocab = call.vocab;
  const int64_t count = call.counts[index];
  if (count == 0) return;
  const float* logits = call.logits + call.rows[index] * vocab;
  int64_t* scored = call.scored + index * call.width;
  scored[0] = call.tokens[index];
  if (count > 1) find_best(isa, logits, vocab, count - 1, scored + 1);

  const float top = isa.maximum(logits, vocab);
  const float log_total = std::log(isa.sum_exp(logits, vocab, top));
  for (int64_t i = 0; i < count; ++i) call.logprobs[index * call.width + i] = logits[scored[i]] - top - log_total;

  const float own = logits[scored[0]];
  int32_t num_likelier = 0;
  for (int64_t token = 0; token < vocab; ++token) num_likelier += logits[token] > own;
  call.ranks[index] = num_likelier + 1;
}

}  // namespace spec_exec::options
