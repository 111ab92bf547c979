// One row's way into and out of a hyper-connection. `streams.py` states the maths.
#pragma once

#include <algorithm>
#include <cmath>

#include "commands.h"

namespace spec_exec::streams {

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

inline void add_scaled(float* output, float weight, const float* input, int64_t width) {
  for (int64_t i = 0; i < width; ++i) output[i] += weight * input[i];
}

// Divides each line of a square matrix by its sum plus `eps`. The two steps say whether a line is a row or a column.
inline void normalise_lines(float* matrix, int64_t count, int64_t line_step, int64_t entry_step, float eps) {
  for (float* line = matrix; line < matrix + count * line_step; line += line_step) {
    float total = 0;
    for (int64_t i = 0; i < count; ++i) total += line[i * entry_step];
    for (int64_t i = 0; i < count; ++i) line[i * entry_step] /= total + eps;
  }
}

// Writes the [from, to] matrix that mixes the streams.
inline void sinkhorn(const MixStreams& call, const float* logits, float* mixing) {
  const int64_t count = call.num_streams;
  for (int64_t first = 0; first < count * count; first += count) {
    const float top = *std::max_element(logits + first, logits + first + count);
    for (int64_t i = first; i < first + count; ++i) mixing[i] = std::exp(logits[i] - top);
  }
  normalise_lines(mixing, count, count, 1, 0);
  for (int64_t i = 0; i < count * count; ++i) mixing[i] += float(call.eps);
  for (int64_t iteration = 0; iteration < call.iterations; ++iteration) {
    if (iteration > 0) normalise_lines(mixing, count, count, 1, call.eps);
    normalise_lines(mixing, count, 1, count, call.eps);
  }
}

inline void read_row(const MixStreams& call, int64_t row) {
  float* output = call.output + row * call.hidden;
  std::fill_n(output, call.hidden, 0.f);
  for (int64_t from = 0; from < call.num_streams; ++from) {
    const float weight = sigmoid(call.logits[row * call.num_logits + from]) + float(call.eps);
    add_scaled(output, weight, call.streams + (row * call.num_streams + from) * call.hidden, call.hidden);
  }
}

// `mixing` has room for the matrix.
inline void write_row(const MixStreams& call, int64_t row, float* mixing) {
  const int64_t count = call.num_streams;
  const float* logits = call.logits + row * call.num_logits;
  sinkhorn(call, logits + 2 * count, mixing);
  for (int64_t to = 0; to < count; ++to) {
    float* output = call.output + (row * count + to) * call.hidden;
    std::fill_n(output, call.hidden, 0.f);
    for (int64_t from = 0; from < count; ++from)
      add_scaled(output, mixing[from * count + to], call.streams + (row * count + from) * call.hidden, call.hidden);
    add_scaled(output, 2 * sigmoid(logits[count + to]), call.sublayer_output + row * call.hidden, call.hidden);
  }
}

}  // namespace spec_exec::streams
