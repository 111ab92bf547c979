// The calls that Python can queue. Every field is 8 bytes wide, so `library.py` packs a command with
// one format string. Shapes and dtypes are checked there; indices are checked in `runtime.cpp`.
#pragma once

#include <cstdint>

namespace spec_exec {

enum class Format : int64_t { f32, bf16, f16, int8 };

// A packed weight is [panels][steps][kPanel outputs][4 bytes]: one step holds 1, 2 or 4 consecutive
// inputs of each output, so a whole matrix is read as a single stream.
constexpr int kPanel = 32;
constexpr int kStepBytes = kPanel * 4;
// Inputs are padded to a multiple of this, and int8 values share a scale in groups of this size.
constexpr int kGroup = 64;

struct Linear {
  const float* input;      // [rows, inputs]
  const char* weight;      // packed
  const uint16_t* scales;  // int8 only: bf16 [panels, groups, kPanel]
  const float* bias;       // optional, in packed order
  const float* norm_gain;  // optional [inputs]: RMS-normalise the input first
  const float* residual;   // optional [rows, outputs]: added last
  float* output;           // [rows, outputs]
  int64_t rows, inputs, outputs;
  Format format;
  int64_t gated;            // a panel is 16 gate then 16 up outputs, and yields silu(gate) * up
  int64_t bf16_activations; // the input may be rounded to bf16
  double norm_eps;
};

// Products with matrices from a bank. A row of `product` is one part of one token.
struct BankLinear {
  Linear product;          // with the bank's first matrix
  const int64_t* choices;  // optional [tokens, parts]; without it, part j takes matrix j
  int64_t parts;
  int64_t shared_input;  // all parts of a token read one input
  int64_t matrices, matrix_bytes, matrix_scales;
};

struct Route {
  const float* logits;  // [rows, experts]
  const float* bias;    // optional [experts]
  int64_t* choices;     // [rows, top_k]
  float* weights;       // [rows, top_k]
  int64_t rows, experts, top_k, groups, top_groups, sigmoid, normalise;
  double scale;
};

struct Mix {
  const float* parts;     // [rows, count, width]
  const float* weights;   // [rows, count]
  const float* residual;  // optional [rows, width]
  float* output;
  int64_t rows, count, width;
};

struct RmsNorm {
  const float* input;  // [rows, width]
  const float* gain;
  float* output;
  int64_t rows, width;
  double eps;
};

struct Rotary {
  const int64_t* positions;  // [rows]
  const float* inv_freq;     // [pairs]
  float* output;             // [rows, 2 * pairs]: cosines, then sines
  int64_t rows, pairs;
  double scale;
};

// Vector loads may run past a row's end, so both arrays are followed by readable slack.
struct KvCache {
  char* keys;    // [pages, heads, head_dim, page_size]: scores vectorise over positions
  char* values;  // [pages, heads, page_size, value_dim]: outputs vectorise over features
  int64_t pages, heads, page_size, head_dim, value_dim;
  Format format;
};

struct RopeAndCache {
  const float* qkv;            // [rows, (query_heads + 2 * cache.heads) * head_dim]
  const float* rotary;         // [rows, rotary_dim]
  const float* query_gain;     // optional [head_dim]
  const float* key_gain;       // optional [head_dim]
  const int64_t* write_slots;  // [rows]; negative for padding
  float* queries;              // [rows, query_heads * head_dim]
  int64_t rows, query_heads, rotary_dim;
  double norm_eps;
  KvCache cache;
};

// The cache has one head: a latent of value_dim features, then those that RoPE turns.
struct CacheLatent {
  const float* query_latents;  // [rows, query_heads, value_dim]
  const float* query_ropes;    // [rows, query_heads, head_dim - value_dim]
  const float* key_latents;    // [rows, value_dim]
  const float* key_ropes;      // [rows, head_dim - value_dim]
  const float* gain;           // [value_dim]
  const float* rotary;         // like `key_ropes`
  const int64_t* write_slots;  // [rows]; negative for padding
  float* queries;              // [rows, query_heads * head_dim]
  int64_t rows, query_heads;
  double norm_eps;
  KvCache cache;
};

struct Attention {
  const float* queries;       // [rows, query_heads * head_dim]
  const int64_t* page_table;  // [sequences, table_width]
  const int64_t* sequence;    // [rows]
  const int64_t* positions;   // [rows]
  const int64_t* key_end;     // [rows]; 0 for padding
  const int64_t* tree_start;  // optional [rows]: index of the first key that `ancestors` describes
  const bool* ancestors;      // optional [rows, tree_width]
  float* output;              // [rows, query_heads * value_dim]
  int64_t rows, query_heads, sequences, table_width, tree_width;
  int64_t window;  // 0 for none
  double scale;
  KvCache cache;
};

struct FilterLogits {
  const float* logits;  // [rows, vocab]
  const float* temperature;
  const int64_t* top_k;
  const float* top_p;
  const float* min_p;
  float* scores;  // [rows, vocab]
  int64_t rows, vocab;
};

struct GumbelArgmax {
  const float* scores;  // [rows, vocab]
  const int64_t* seeds;
  const int64_t* offsets;
  int64_t* tokens;  // [rows]
  int64_t rows, vocab;
};

struct TopShare {
  const float* logits;  // [rows, vocab]
  const float* scales;  // of the noise
  const int64_t* seeds;
  const int64_t* offsets;
  float* shares;  // [rows]
  int64_t rows, vocab;
};

// Reads memory and does nothing else: the yardstick for how fast weights could stream.
struct ReadMemory {
  const char* data;
  int64_t bytes, streams, prefetch_distance;
};

}  // namespace spec_exec
