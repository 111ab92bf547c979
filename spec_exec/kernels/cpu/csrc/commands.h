// The commands that Python can queue. `commands.py` mirrors each struct, and a test holds the two to the same names,
// order and types. Every field is 8 bytes wide, so no struct has padding.
// Shapes and dtypes are checked in `backend.py`; indices are checked in `runtime.cpp`.
#pragma once

#include <cstdint>

namespace spec_exec {

// How the elements of a packed weight, of one of its tables, or of a KV cache are stored.
enum class Format : int64_t { f32, bf16, f16, uint4, uint5, uint6, uint8, e2m1, e4m3, int8, e8m0 };

// A *panel* is the weights of kPanel outputs, and a *step* is 4 bytes of each of them. A packed weight is
// [panels][steps][kPanel][4 bytes], so a whole matrix is read as a single stream.
constexpr int kPanel = 32;
constexpr int kStepBytes = kPanel * 4;
// A step of floats holds 1, 2 or 4 consecutive columns; those of float16 and FP8 lie one after another, each for all
// outputs. Other codes, of b bits, fill b steps with each *run* of so many columns.
constexpr int kRun = 32;
// Columns are padded to a multiple of this.
constexpr int kColumnAlignment = 64;

// A quantised weight's scales, zero points or offsets. `QuantisedMatrix` in `quantised.py` explains them.
struct Table {
  const char* entries;  // [panels][entries_per_panel][kPanel]; null if the weight has no such table
  Format format;
  int64_t entries_per_panel;
  int64_t columns_per_entry;
};

// A packed matrix, or one of several that lie end to end.
struct Weight {
  const char* data;
  const int64_t* input_order;  // optional [columns]: the input that each column takes, or -1 for none
  Format format;
  int64_t columns;
  int64_t first_panel;  // of this matrix, in `data` and in the tables
  int64_t zero_point;
  Table scales;
  Table zero_points;
  Table offsets;
  Table super_scales;
  Table super_offsets;
};

// A matmul, with an optional RMS norm before it, and an optional bias, SwiGLU and residual after it.
struct Linear {
  Weight weight;
  const float* input;      // [rows, in_features]
  const float* bias;       // optional, in packed order
  const float* norm_gain;  // optional [in_features]: RMS-normalise the input first
  const float* residual;   // optional [rows, out_features]: added last
  float* output;           // [rows, out_features]
  int64_t rows;
  int64_t in_features;
  int64_t out_features;
  int64_t gated;             // a panel is 16 gate then 16 up outputs, and yields silu(gate) * up
  int64_t bf16_activations;  // the input may be rounded to bf16
  double norm_eps;
};

// A grouped GEMM, in which each part of each token is multiplied by one of several matrices.
struct GroupedLinear {
  Linear matmul;           // with the first matrix; each of its rows is one part of one token
  const int64_t* choices;  // optional [tokens, num_parts]; without it, part j takes matrix j
  int64_t num_parts;
  int64_t shared_input;  // all parts of a token read one input
  int64_t num_matrices;
  int64_t may_skip;  // a choice of `num_matrices` yields zeros
};

// Some rows of a packed matrix, as floats.
struct Embed {
  Weight weight;
  const int64_t* tokens;  // [rows]
  float* output;          // [rows, in_features]
  int64_t rows;
  int64_t in_features;
  int64_t out_features;
};

// A copy of each row into a part of a wider one.
struct CopyColumns {
  const float* input;  // [rows, width]
  float* output;       // [rows, output_width]
  int64_t rows;
  int64_t width;
  int64_t output_width;
  int64_t first_column;
};

// The search for each group's scale, before it is rounded to a few bits.
struct SearchScales {
  const float* weights;      // [groups, group_size]
  const float* trial_peaks;  // [num_trials]
  float* scales;             // [groups]
  int64_t groups;
  int64_t group_size;
  int64_t num_trials;
  int64_t bits;
};

// The choice of each row's experts, and of their weights. `Router` in `interface.py` explains the settings.
struct Route {
  const float* logits;  // [rows, experts]
  const float* bias;    // optional [experts]
  const int64_t* given;  // optional [rows, top_k]
  int64_t* choices;     // [rows, top_k]
  float* weights;       // [rows, top_k]
  int64_t rows;
  int64_t experts;
  int64_t top_k;
  int64_t groups;
  int64_t top_groups;
  int64_t sigmoid;
  int64_t sqrt_softplus;
  int64_t normalise;
  double scale;
};

// The weighted sum of the outputs of each row's experts.
struct Mix {
  const float* parts;     // [rows, num_parts, width]
  const float* weights;   // [rows, num_parts]
  const float* residual;  // optional [rows, width]
  float* output;
  int64_t rows;
  int64_t num_parts;
  int64_t width;
};

// An RMS norm of each row.
struct RmsNorm {
  const float* input;  // [rows, width]
  const float* gain;
  const float* residual;  // optional [rows, width]: added last
  float* output;
  int64_t rows;
  int64_t width;
  double eps;
};

// An elementwise formula. `Formula` in `combinations.py` lists them.
struct Combine {
  const float* a;  // [rows, width]
  const float* b;  // optional [rows, b_width]
  float* output;   // [rows, width]
  int64_t rows;
  int64_t width;
  int64_t b_width;  // `width`, or 1
  int64_t formula;
  double constant;
};

// Some rows of a small table.
struct TakeRows {
  const float* table;      // [table_rows, width]
  const int64_t* choices;  // [rows]
  float* output;           // [rows, width]
  int64_t rows;
  int64_t width;
  int64_t table_rows;
};

// RoPE, applied to heads that are not cached.
struct Rotate {
  const float* input;   // [rows, heads, head_dim]
  const float* rotary;  // [rows, rotary_dim]
  float* output;
  int64_t rows;
  int64_t heads;
  int64_t head_dim;
  int64_t rotary_dim;
  int64_t last_pairs;
};

// The cosines and sines of RoPE at each row's position.
struct Rotary {
  const int64_t* positions;  // [rows]
  const float* inv_freq;     // [pairs]
  float* output;             // [rows, 2 * pairs]: cosines, then sines
  int64_t rows;
  int64_t pairs;
  double scale;
};

// One layer's pages. Vector loads may run past a row's end, so both arrays are followed by readable slack.
struct KvCache {
  char* keys;    // [pages, heads, head_dim, page_size]: scores vectorise over positions
  char* values;  // [pages, heads, page_size, value_dim]: outputs vectorise over features
  int64_t pages;
  int64_t heads;
  int64_t page_size;
  int64_t head_dim;
  int64_t value_dim;
  Format format;
};

// The norms and RoPE of queries and keys, and the write of keys and values into the cache.
struct RopeAndCache {
  const float* qkv;            // [rows, (query_heads + 2 * cache.heads) * head_dim]
  const float* rotary;         // [rows, rotary_dim]
  const float* query_gain;     // optional [head_dim]
  const float* key_gain;       // optional [head_dim]
  const int64_t* write_slots;  // [rows]; negative for padding
  float* queries;              // [rows, query_heads * head_dim]
  int64_t rows;
  int64_t query_heads;
  int64_t rotary_dim;
  int64_t normalises_values;
  double norm_eps;
  KvCache cache;
};

// MLA's counterpart of `RopeAndCache`. The cache has one head: a latent of value_dim features, then the RoPE features.
struct CacheLatent {
  const float* query_latents;  // [rows, query_heads, value_dim]
  const float* query_ropes;    // [rows, query_heads, head_dim - value_dim]
  const float* key_latents;    // [rows, value_dim]
  const float* key_ropes;      // [rows, head_dim - value_dim]
  const float* gain;           // [value_dim]
  const float* rotary;         // like `key_ropes`
  const int64_t* write_slots;  // [rows]; negative for padding
  float* queries;              // [rows, query_heads * head_dim]
  int64_t rows;
  int64_t query_heads;
  double norm_eps;
  KvCache cache;
};

// Attention over the paged cache. `AttentionLayout` in `interface.py` explains the indices.
struct Attention {
  const float* queries;       // [rows, query_heads * head_dim]
  const int64_t* page_table;  // [sequences, table_width]
  const int64_t* sequence;    // [rows]
  const int64_t* positions;   // [rows]
  const int64_t* key_end;     // [rows]; 0 for padding
  const int64_t* tree_start;  // optional [rows]: index of the first key that `ancestors` describes
  const bool* ancestors;      // optional [rows, tree_width]
  const float* sinks;         // optional [query_heads]
  float* output;              // [rows, query_heads * value_dim]
  int64_t rows;
  int64_t query_heads;
  int64_t sequences;
  int64_t table_width;
  int64_t tree_width;
  int64_t window;  // 0 for none
  double scale;
  KvCache cache;
};

// One recurrent layer's states. `StateCache` in `recurrence.py` gives the shapes.
struct StateCache {
  float* states;
  float* updates;
  float* inputs;
  float* snapshot_states;
  float* snapshot_inputs;
  int64_t slots;
  int64_t snapshots;
  int64_t max_unsettled;
  int64_t key_heads;
  int64_t value_heads;
  int64_t key_dim;
  int64_t value_dim;
  int64_t kernel_size;
};

// The rows of a pass through a recurrent layer. `AttentionLayout` and `Recurrence` explain the indices.
struct RecurrentRows {
  const int64_t* sequence;  // these three are [rows]
  const int64_t* positions;
  const int64_t* key_end;
  const int64_t* slots;  // these five are [sequences]
  const int64_t* num_settled;
  const int64_t* settle_end;
  const int64_t* snapshot_positions;
  const int64_t* snapshots;
  int64_t rows;
  int64_t sequences;
};

// A causal convolution along each channel, and then SiLU.
struct ShortConvolution {
  const float* projected;  // [rows, width], which starts with the channels
  const float* taps;       // [kernel_size, channels]
  float* output;           // [rows, channels]
  int64_t width;
  int64_t channels;
  StateCache cache;
  RecurrentRows layout;
};

// The gated delta rule, with the norm and the gate of its output.
struct DeltaRule {
  const float* convolved;     // [rows, channels]
  const float* projected;     // [rows, width], whose gates follow the channels
  const float* strengths;     // [rows, 2, value_heads]
  const float* decay_rates;   // [value_heads]
  const float* decay_biases;  // [value_heads]
  const float* output_gain;   // [value_dim]
  float* output;              // [rows, value_heads, value_dim]
  int64_t width;
  int64_t channels;
  double output_eps;
  StateCache cache;
  RecurrentRows layout;
};

// A layer norm of each row.
struct LayerNorm {
  const float* input;  // [rows, width]
  const float* gain;
  const float* bias;
  float* output;
  int64_t rows;
  int64_t width;
  double eps;
};

// A cache of the entries that `sparse.py` describes, with the page table that finds them.
struct Entries {
  char* data;  // [pages, entries in a page, stride]; null if there is no such cache
  const int64_t* page_table;  // [sequences, table_width]
  int64_t pages;
  int64_t page_size;
  int64_t table_width;
  int64_t ratio;
  int64_t dim;
  int64_t stride;  // whole vectors, with zeros past `dim`
  Format format;
};

// The rows that read entries. `AttentionLayout` explains the indices.
struct EntryRows {
  const int64_t* sequence;  // these three are [rows]
  const int64_t* positions;
  const int64_t* key_end;
  int64_t rows;
  int64_t sequences;
};

// The write of each row that is the last position of an entry.
struct CacheEntries {
  const float* input;  // [rows, dim]
  const int64_t* write_slots;
  const int64_t* positions;
  int64_t rows;
  Entries entries;
};

// The pooling of the group of positions that each row ends.
struct Compress {
  const float* position_bias;  // [ratio, halves * dim]
  float* output;  // [rows, dim]
  int64_t ratio;
  int64_t halves;
  int64_t dim;
  Entries inputs;
  EntryRows layout;
};

// An indexer's choice of each row's entries.
struct SelectEntries {
  const float* queries;  // [rows, heads, dim]
  const float* weights;  // [rows, heads]
  int64_t* selection;  // [rows, top_k]
  int64_t heads;
  int64_t top_k;
  Entries keys;
  EntryRows layout;
};

// Attention over recent and distant entries.
struct AttendEntries {
  const float* queries;  // [rows, heads, value_dim]
  const float* extra_queries;  // optional [rows, heads, extra_dim]
  const float* sinks;  // optional [heads]
  const int64_t* selection;  // optional [rows, top_k]
  float* output;  // [rows, heads, value_dim]
  int64_t heads;
  int64_t value_dim;
  int64_t extra_dim;
  int64_t window;
  int64_t top_k;
  double scale;
  Entries recent;
  Entries distant;
  EntryRows layout;
};

// The logits of each row's residual streams. `streams.py` explains this and the next.
struct ProjectStreams {
  const float* streams;  // [rows, width]
  const float* matrix;  // [outputs, width]
  const float* scales;
  const float* biases;
  float* logits;  // [rows, outputs]
  int64_t rows;
  int64_t width;
  int64_t outputs;
  double norm_eps;
};

// The weighted sum of each row's streams, or with a sublayer's output the new streams.
struct MixStreams {
  const float* streams;  // [rows, num_streams, hidden]
  const float* logits;  // [rows, num_logits]
  const float* sublayer_output;  // optional [rows, hidden]
  float* output;  // [rows, hidden] without that, and like `streams` with it
  int64_t rows;
  int64_t num_streams;
  int64_t hidden;
  int64_t num_logits;
  int64_t iterations;
  double eps;
};

// Temperature, min-p, top-k and top-p, applied to each row's logits. Each setting is [rows].
struct FilterLogits {
  const float* logits;  // [rows, vocab]
  const float* temperature;
  const int64_t* top_k;
  const float* top_p;
  const float* min_p;
  float* scores;  // [rows, vocab]
  int64_t rows;
  int64_t vocab;
};

// A draw of one token from each row's scores. Seeds and offsets are [rows].
struct GumbelArgmax {
  const float* scores;  // [rows, vocab]
  const int64_t* seeds;
  const int64_t* offsets;
  int64_t* tokens;  // [rows]
  int64_t rows;
  int64_t vocab;
};

// The largest entry of the softmax of each row's noisy logits.
struct TopShare {
  const float* logits;  // [rows, vocab]
  const float* scales;  // [rows]: multiplies the noise
  const int64_t* seeds;
  const int64_t* offsets;
  float* shares;  // [rows]
  int64_t rows;
  int64_t vocab;
};

// Penalties, biases, bans and masks, applied in place. `kernels/options.py` describes the tables.
struct EditLogits {
  float* logits;     // [rows, vocab]
  float* originals;  // [rows, vocab]: written only for the slots that want scores
  const int64_t* slots;
  const int64_t* positions;
  const int64_t* drafts;  // [rows, num_drafts]
  const bool* is_edited;
  const bool* is_masked;
  const int64_t* num_scores;
  const float* repetition;
  const float* presence;
  const float* frequency;
  const int64_t* min_len;
  const int32_t* counts;  // [num_slots, vocab]
  const uint8_t* marks;   // [num_slots, vocab]
  const float* biases;    // [num_slots, vocab]
  const uint32_t* masks;  // [mask_rows, words]
  int64_t rows;
  int64_t vocab;
  int64_t num_drafts;
  int64_t num_slots;
  int64_t mask_rows;
};

// The log-probabilities and ranks of some tokens, with the likeliest in their places.
struct ScoreTokens {
  const float* logits;    // [logit_rows, vocab]
  const int64_t* rows;    // [num_tokens]
  const int64_t* tokens;  // [num_tokens]
  const int64_t* counts;  // [num_tokens]: the columns that each needs
  int64_t* scored;        // [num_tokens, width]
  float* logprobs;        // [num_tokens, width]
  int64_t* ranks;         // [num_tokens]
  int64_t num_tokens;
  int64_t width;
  int64_t logit_rows;
  int64_t vocab;
};

// Reads memory and does nothing else: the yardstick for how fast weights could stream.
struct ReadMemory {
  const char* data;
  int64_t bytes;
  int64_t streams;
  int64_t prefetch_distance;
};

}  // namespace spec_exec
