// Sampling filters and the Gumbel draw, one row at a time. `kernels/reference.py` states the maths.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>

#include "isa.h"

namespace spec_exec::sampling {

constexpr float kExcluded = -std::numeric_limits<float>::infinity();

// Returns the lowest score among the best ones that together hold `top_p` of the mass. Scores are at most 0.
// A histogram finds the bin that holds it, so that only that bin is sorted.
inline float nucleus_floor(float* scores, int64_t count, float top_p) {
  constexpr int kBins = 1024;
  constexpr int kBinsPerUnit = 32;
  auto bin_of = [](float score) { return static_cast<int>(std::min(-score * kBinsPerUnit, kBins - 1.f)); };
  std::array<double, kBins> mass{};
  double total = 0;
  for (int64_t i = 0; i < count; ++i) mass[bin_of(scores[i])] += std::exp(scores[i]);
  for (double part : mass) total += part;

  double missing = top_p * total;
  int bin = 0;
  while (bin < kBins - 1 && mass[bin] < missing) missing -= mass[bin++];
  float* end = std::partition(scores, scores + count, [&](float score) { return bin_of(score) == bin; });
  std::sort(scores, end, std::greater<>());
  for (float* score = scores; score < end; ++score) {
    missing -= std::exp(*score);
    if (missing <= 0 || score + 1 == end) return *score;
  }
  return kExcluded;
}

// Writes one row's scores, with kExcluded for the tokens that its filters drop. `scratch` holds one row.
inline void filter_row(const Isa& isa, const FilterLogits& call, int64_t row, float* scratch) {
  const int64_t vocab = call.vocab;
  const int64_t top_k = call.top_k[row];
  const float* logits = call.logits + row * vocab;
  float* scores = call.scores + row * vocab;
  const float top = isa.maximum(logits, vocab);
  const float temperature = call.temperature[row];
  const float top_p = call.top_p[row];
  // A greedy row keeps its first maximum, and a row without a finite maximum keeps nothing.
  if (!std::isfinite(top) || !(temperature > 0)) {
    std::fill(scores, scores + vocab, kExcluded);
    if (std::isfinite(top)) scores[isa.find_at_least(logits, 0, vocab, top)] = 0;
    return;
  }
  for (int64_t i = 0; i < vocab; ++i) scores[i] = (logits[i] - top) / temperature;

  float floor = std::log(call.min_p[row]);
  const bool limited = top_k > 0 && top_k < vocab;
  if (limited) {
    std::partial_sort_copy(scores, scores + vocab, scratch, scratch + top_k, std::greater<>());
    floor = std::max(floor, scratch[top_k - 1]);
  }
  if (top_p < 1) {
    float* end = std::copy_if(scores, scores + vocab, scratch, [&](float score) { return score >= floor; });
    floor = std::max(floor, nucleus_floor(scratch, end - scratch, top_p));
  }
  for (int64_t i = 0; i < vocab; ++i) scores[i] = scores[i] >= floor ? scores[i] : kExcluded;
}

// Returns four random words from Philox4x32-10 (Salmon et al., 2011).
inline std::array<uint32_t, 4> philox(uint64_t seed, std::array<uint32_t, 4> counter) {
  uint32_t key0 = seed;
  uint32_t key1 = seed >> 32;
  for (int round = 0; round < 10; ++round) {
    const uint64_t a = uint64_t{0xd2511f53} * counter[0];
    const uint64_t b = uint64_t{0xcd9e8d57} * counter[2];
    counter = {uint32_t(b >> 32) ^ counter[1] ^ key0, uint32_t(b), uint32_t(a >> 32) ^ counter[3] ^ key1, uint32_t(a)};
    key0 += 0x9e3779b9;
    key1 += 0xbb67ae85;
  }
  return counter;
}

inline float gumbel(uint32_t bits) { return -std::log(-std::log1p(-(bits + 0.5) * 0x1p-32)); }

// Returns a cheap upper bound on `gumbel(bits)`.
// Noise is below -log(u), which the leading zeros of its bits bound; most tokens lose on that alone.
inline float gumbel_bound(uint32_t bits) { return ((bits ? __builtin_clz(bits) : 32) + 1) * 0.6932f; }

// Returns the token with the best noisy score, or -1 if no score is finite. It skips those that no noise could lift
// above the best so far.
inline int64_t draw_row(const Isa& isa, const GumbelArgmax& call, int64_t row) {
  const float* scores = call.scores + row * call.vocab;
  const uint64_t offset = call.offsets[row];
  float best = std::numeric_limits<float>::lowest();
  int64_t winner = -1;
  auto next_contender = [&](int64_t from) {
    return isa.find_at_least(scores, from, call.vocab, best - gumbel_bound(0));
  };
  for (int64_t token = next_contender(0); token < call.vocab; token = next_contender(token)) {
    // One counter gives the noise of four adjacent tokens.
    const auto bits = philox(call.seeds[row], {uint32_t(token / 4), uint32_t(offset), uint32_t(offset >> 32), 0});
    do {
      if (!(scores[token] + gumbel_bound(bits[token % 4]) >= best)) continue;
      const float value = scores[token] + gumbel(bits[token % 4]);
      if (value > best) {
        best = value;
        winner = token;
      }
    } while (++token % 4 != 0 && token < call.vocab);
  }
  return winner;
}

// Estimates the largest entry of the softmax of one row's noisy logits.
// Noise is computed only for the tokens near the top. The many far below count with its mean effect, which is enough
// for an estimate, and takes a hundredth of the time. `scratch` holds one row.
inline float top_share(const Isa& isa, const TopShare& call, int64_t row, float* scratch) {
  constexpr float kNear = 9;
  const int64_t vocab = call.vocab;
  const uint64_t offset = call.offsets[row];
  const float* logits = call.logits + row * vocab;
  const float top = isa.maximum(logits, vocab);
  const float scale = call.scales[row];
  if (!std::isfinite(top)) return 0;
  const float total = isa.sum_exp(logits, vocab, top);
  if (!(scale > 0)) return 1 / total;

  int64_t count = 0;
  float far = total;
  auto next_near = [&](int64_t from) { return isa.find_at_least(logits, from, vocab, top - kNear); };
  for (int64_t token = next_near(0); token < vocab; token = next_near(token + 1)) {
    const auto bits = philox(call.seeds[row], {uint32_t(token / 4), uint32_t(offset), uint32_t(offset >> 32), 0});
    scratch[count++] = logits[token] - top + scale * gumbel(bits[token % 4]);
    far -= std::exp(logits[token] - top);
  }
  const float best = isa.maximum(scratch, count);
  const float lift = std::tgamma(1 - std::min(scale, 0.8f));  // E[e^(scale g)]
  return 1 / (isa.sum_exp(scratch, count, best) + std::max(far, 0.f) * lift * std::exp(-best));
}

}  // namespace spec_exec::sampling
