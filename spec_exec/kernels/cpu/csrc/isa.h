// The table of functions that each instruction set supplies. All are single-threaded, and allocate nothing.
#pragma once

#include "commands.h"

namespace spec_exec {

// A linear call works on at most this many rows at once, so that their sums fit on the stack.
constexpr int kMaxSlabRows = 128;
// Queries (rows times grouped heads) that share one pass over a sequence's keys and values.
constexpr int kMaxTileQueries = 6;
// Floats past the last key that a row of attention scores must have room for.
constexpr int kScoreSlack = 64;

// No instruction set has more lanes than this.
constexpr int kMaxLanes = 16;

// Consecutive queries of one sequence and one KV head. Query q is row q / group, head q % group.
struct QueryTile {
  int64_t first;
  int64_t count;
};

// One sequence's rows in a pass through a recurrent layer, and what they do to its state.
struct Run {
  int64_t slot;
  int64_t first_row;
  int64_t start;  // the position of that row
  int64_t end;
  int64_t state_at;  // the position of the stored state before the pass
  int64_t settle_end;
  int64_t snapshot;  // -1 if the pass takes none
  int64_t snapshot_position;

  __attribute__((always_inline)) int64_t row_at(int64_t position) const { return first_row + position - start; }
};

// Query heads that share one pass over a row's entries.
constexpr int kTileHeads = 4;

// The addresses of some cached entries.
struct EntryList {
  const char* const* entries;
  int64_t count;
};

struct Isa {
  // linear.h
  int64_t (*staged_bytes)(const Linear&);
  void (*stage_row)(const Linear&, const float* input, int64_t row, float* scratch, char* staged);
  void (*multiply_panel)(const Linear&, int64_t panel, const char* staged, const int64_t* output_rows);
  // embed.h
  void (*embed_row)(const Weight&, int64_t row, float* output);
  // rounding.h
  void (*search_scales)(const SearchScales&, int64_t begin, int64_t end, float* scratch);
  // norm.h
  void (*rms_norm)(const float* input, const float* gain, int64_t width, float eps, float* output);
  float (*dot)(const float* a, const float* b, int64_t width);
  // entries.h
  void (*write_entry)(const Entries&, const float* input, char* entry);
  void (*pool_group)(const Compress&, const char* const* members, float* output);
  void (*score_entries)(const Entries&, const float* queries, const float* weights, int64_t heads, EntryList,
                        float* scores);
  void (*attend_entries)(const AttendEntries&, const Entries& kind, const float* queries, int64_t first_head, EntryList,
                         float* scratch, float* output);
  // combine.h
  void (*combine)(const Combine&, int64_t row, int64_t begin, int64_t end);
  // delta_net.h
  void (*convolve)(const ShortConvolution&, const Run&, int64_t begin, int64_t end);
  void (*run_delta_rule)(const DeltaRule&, const Run&, int64_t head, float* scratch);
  // rope.h
  void (*rotate)(const float* input, const float* rotary, int64_t dim, float* output);
  void (*rope_and_cache)(const RopeAndCache&, int64_t kv_head, float* scratch);
  void (*cache_latent)(const CacheLatent&, int64_t row, float* scratch);
  // attention.h
  void (*attend)(const Attention&, QueryTile, int64_t kv_head, float* scratch, int64_t stride);
  // scan.h
  float (*maximum)(const float* values, int64_t count);
  float (*sum_exp)(const float* values, int64_t count, float top);
  int64_t (*find_at_least)(const float* values, int64_t begin, int64_t end, float threshold);
  void (*read_memory)(const ReadMemory&, int64_t begin, int64_t end);
};

extern const Isa isa_generic;
extern const Isa isa_avx2;
extern const Isa isa_avx512_bw;  // AVX-512 without VNNI, as on Skylake
extern const Isa isa_avx512;
extern const Isa isa_avx512_bf16;

}  // namespace spec_exec
