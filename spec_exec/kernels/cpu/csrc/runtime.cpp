// The C entry points: choose an instruction set, check indices, and divide each command among threads.
// Threads split outputs, never a sum, so results do not depend on how many there are.
#include <cmath>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "checks.h"
#include "experts.h"
#include "isa.h"
#include "options.h"
#include "sampling.h"
#include "sparse.h"
#include "streams.h"
#include "thread_pool.h"

namespace spec_exec {
namespace {

struct NamedIsa {
  const char* name;
  const Isa* isa;
};

// Returns the instruction sets that this processor can run, best first.
std::vector<NamedIsa> runnable_isas() {
  std::vector<NamedIsa> isas;
#if defined(SPEC_EXEC_X86)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512_bw = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool avx512 = avx512_bw && __builtin_cpu_supports("avx512vnni");
  if (avx512) isas.push_back({"avx512", &isa_avx512});
  // The bf16 dot matmul is known to beat two fp32 FMAs only on AMD.
  if (avx512 && __builtin_cpu_supports("avx512bf16"))
    isas.insert(__builtin_cpu_is("amd") ? isas.begin() : isas.end(), {"avx512_bf16", &isa_avx512_bf16});
  if (avx512_bw) isas.push_back({"avx512_bw", &isa_avx512_bw});
  if (avx2) isas.push_back({"avx2", &isa_avx2});
#endif
  isas.push_back({"generic", &isa_generic});
  return isas;
}

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Cache-line-aligned memory that only grows.
class Scratch {
 public:
  template <class T> T* reserve(int64_t count) {
    lines_.resize(std::max<size_t>(lines_.size(), ceil_div(count * sizeof(T), sizeof(Line))));
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

// Up to kMaxSlabRows rows of a `GroupedLinear` that share a matrix.
struct Slab {
  Linear matmul;
  const int64_t* rows;  // their indices in the whole command
  int64_t staged_at;    // the byte offset of their staged inputs
};

// Runs programs on one instruction set and one thread pool. It has an `execute` for each command.
class Runtime {
 public:
  Runtime(const Isa& isa, int threads) : isa_(isa), pool_(threads), sparse_(isa, pool_) {}

  // A program is a run of (opcode, size, command). An opcode is a place in the list below, and in `commands.Command`.
  void run(const char* program, const char* end) {
    while (program < end) {
      int64_t header[2];
      std::memcpy(header, program, sizeof header);
      const auto [opcode, size] = header;
      program += sizeof header;
      dispatch<Linear, RmsNorm, Rotary, RopeAndCache, Attention, FilterLogits, GumbelArgmax, ReadMemory, GroupedLinear,
               Route, Mix, CacheLatent, TopShare, Embed, CopyColumns, SearchScales, EditLogits, ScoreTokens, Combine,
               TakeRows, Rotate, ShortConvolution, DeltaRule, LayerNorm, CacheEntries, Compress, SelectEntries,
               AttendEntries, ProjectStreams, MixStreams>(opcode, program, size);
      program += size;
    }
  }

  std::string error;

 private:
  // Below this many elements, a second thread costs more than it saves.
  static constexpr int64_t kParallelElements = 16384;

  // Executes the bytes as the opcode-th of the listed command types.
  template <class Command, class... Rest> void dispatch(int64_t opcode, const char* bytes, int64_t size) {
    if constexpr (sizeof...(Rest) > 0) {
      if (opcode > 0) return dispatch<Rest...>(opcode - 1, bytes, size);
    }
    require(opcode == 0 && size == sizeof(Command), "the compiled kernels are out of date; reinstall spec_exec");
    Command command;
    std::memcpy(&command, bytes, sizeof command);
    execute(command);
  }

  // Calls `body(task, scratch)`, where each thread's scratch holds `floats` floats.
  template <class Body> void for_each(int64_t tasks, bool parallel, int64_t floats, const Body& body) {
    const int64_t stride = ceil_div(floats, 32) * 32;
    float* scratch = per_thread_.reserve<float>(stride * pool_.size());
    if (parallel) return pool_.run(tasks, [&](int64_t task, int thread) { body(task, scratch + thread * stride); });
    for (int64_t task = 0; task < tasks; ++task) body(task, scratch);
  }

  // Rows are taken in even slabs. A slab's rows are staged, and then the threads divide the panels.
  void execute(const Linear& whole) {
    if (whole.rows == 0) return;
    const int64_t slab_rows = ceil_div(whole.rows, ceil_div(whole.rows, kMaxSlabRows));
    for (int64_t first = 0; first < whole.rows; first += slab_rows) {
      Linear call = whole;
      call.rows = std::min(slab_rows, whole.rows - first);
      call.input += first * call.in_features;
      call.output += first * call.out_features;
      if (call.residual) call.residual += first * call.out_features;
      char* staged = staged_.reserve<char>(isa_.staged_bytes(call));
      for_each(call.rows, call.rows * call.in_features >= kParallelElements, staging_floats(call),
               [&](int64_t row, float* scratch) {
                 isa_.stage_row(call, call.input + row * call.in_features, row, scratch, staged);
               });
      pool_.run(count_panels(call), [&](int64_t panel, int) { isa_.multiply_panel(call, panel, staged, nullptr); });
    }
  }

  // Returns the size of the scratch that `stage_row` needs.
  static int64_t staging_floats(const Linear& call) {
    return call.in_features + call.weight.columns + kColumnAlignment;
  }

  static int64_t count_panels(const Linear& call) {
    return ceil_div(call.out_features, call.gated ? kPanel / 2 : kPanel);
  }

  // Rows are gathered by matrix, so that each chosen matrix is streamed once, and no other is touched.
  void execute(const GroupedLinear& call) {
    const Linear& whole = call.matmul;
    char* staged = staged_.reserve<char>(plan_slabs(call));
    const int64_t slabs = slabs_.size();
    const int64_t panels = count_panels(whole);
    for_each(slabs, whole.rows * whole.in_features >= kParallelElements, staging_floats(whole),
             [&](int64_t index, float* scratch) {
               const Slab& slab = slabs_[index];
               for (int64_t row = 0; row < slab.matmul.rows; ++row) {
                 const int64_t input_row = slab.rows[row] / (call.shared_input ? call.num_parts : 1);
                 const float* input = whole.input + input_row * whole.in_features;
                 isa_.stage_row(slab.matmul, input, row, scratch, staged + slab.staged_at);
               }
             });
    pool_.run(slabs * panels, [&](int64_t task, int) {
      const Slab& slab = slabs_[task / panels];
      isa_.multiply_panel(slab.matmul, task % panels, staged + slab.staged_at, slab.rows);
    });
  }

  // Sorts the rows into slabs by their matrix. Returns the bytes that all slabs take once staged.
  int64_t plan_slabs(const GroupedLinear& call) {
    rows_by_matrix_.resize(std::max<size_t>(rows_by_matrix_.size(), call.num_matrices));
    for (std::vector<int64_t>& rows : rows_by_matrix_) rows.clear();
    for (int64_t row = 0; row < call.matmul.rows; ++row) {
      const int64_t matrix = call.choices ? call.choices[row] : row % call.num_parts;
      if (call.may_skip && matrix == call.num_matrices) {
        std::fill_n(call.matmul.output + row * call.matmul.out_features, call.matmul.out_features, 0.f);
        continue;
      }
      require(matrix >= 0 && matrix < call.num_matrices, "a chosen matrix is outside the grouped weight");
      rows_by_matrix_[matrix].push_back(row);
    }
    slabs_.clear();
    int64_t bytes = 0;
    for (int64_t matrix = 0; matrix < call.num_matrices; ++matrix) {
      const std::vector<int64_t>& rows = rows_by_matrix_[matrix];
      for (size_t first = 0; first < rows.size(); first += kMaxSlabRows) {
        Linear matmul = call.matmul;
        matmul.rows = std::min<int64_t>(kMaxSlabRows, rows.size() - first);
        matmul.weight.first_panel = matrix * count_panels(matmul);
        if (matmul.weight.input_order) matmul.weight.input_order += matrix * matmul.weight.columns;
        slabs_.push_back({matmul, &rows[first], bytes});
        bytes += ceil_div(isa_.staged_bytes(matmul), 64) * 64;
      }
    }
    return bytes;
  }

  void execute(const Embed& call) {
    for (int64_t row = 0; row < call.rows; ++row)
      require(call.tokens[row] >= 0 && call.tokens[row] < call.out_features, "a token is outside the embedding");
    for_each(call.rows, call.rows > 1, 0, [&](int64_t row, float*) {
      isa_.embed_row(call.weight, call.tokens[row], call.output + row * call.in_features);
    });
  }

  void execute(const CopyColumns& call) {
    for (int64_t row = 0; row < call.rows; ++row)
      std::copy_n(call.input + row * call.width, call.width, call.output + row * call.output_width + call.first_column);
  }

  void execute(const SearchScales& call) {
    constexpr int64_t kGroupsPerTask = 16 * kMaxLanes;
    const int64_t tasks = ceil_div(call.groups, kGroupsPerTask);
    for_each(tasks, true, call.group_size * kMaxLanes, [&](int64_t task, float* scratch) {
      isa_.search_scales(call, task * kGroupsPerTask, std::min(call.groups, (task + 1) * kGroupsPerTask), scratch);
    });
  }

  void execute(const Route& call) {
    require(call.top_k <= call.experts && call.groups > 0 && call.experts % call.groups == 0,
            "a router does not suit its experts");
    for (int64_t i = 0; call.given && i < call.rows * call.top_k; ++i)
      require(call.given[i] >= 0 && call.given[i] < call.experts, "a given expert does not exist");
    for_each(call.rows, call.rows * call.experts * call.top_k >= kParallelElements, 4 * call.experts,
             [&](int64_t row, float* scratch) { experts::route_row(call, row, scratch); });
  }

  void execute(const Mix& call) {
    for_each(call.rows, call.rows * call.num_parts * call.width >= kParallelElements, 0,
             [&](int64_t row, float*) { experts::mix_row(call, row); });
  }

  void execute(const RmsNorm& call) {
    for_each(call.rows, call.rows * call.width >= kParallelElements, 0, [&](int64_t row, float*) {
      float* output = call.output + row * call.width;
      isa_.rms_norm(call.input + row * call.width, call.gain, call.width, call.eps, output);
      if (call.residual)
        for (int64_t i = 0; i < call.width; ++i) output[i] += call.residual[row * call.width + i];
    });
  }

  void execute(const Combine& call) {
    const int64_t blocks = ceil_div(call.width, kParallelElements);
    for_each(call.rows * blocks, call.rows * call.width >= kParallelElements, 0, [&](int64_t task, float*) {
      const int64_t begin = task % blocks * kParallelElements;
      isa_.combine(call, task / blocks, begin, std::min(call.width, begin + kParallelElements));
    });
  }

  void execute(const TakeRows& call) {
    for (int64_t row = 0; row < call.rows; ++row) {
      require(call.choices[row] >= 0 && call.choices[row] < call.table_rows, "a choice is outside the table");
      std::copy_n(call.table + call.choices[row] * call.width, call.width, call.output + row * call.width);
    }
  }

  void execute(const Rotate& call) {
    for_each(call.rows, call.rows * call.heads * call.head_dim >= kParallelElements, 0, [&](int64_t row, float*) {
      for (int64_t head = row * call.heads; head < (row + 1) * call.heads; ++head) {
        float* output = call.output + head * call.head_dim;
        std::copy_n(call.input + head * call.head_dim, call.head_dim, output);
        const float* rotary = call.rotary + row * call.rotary_dim;
        if (call.last_pairs) rotate_pairs(output + call.head_dim - call.rotary_dim, rotary, call.rotary_dim / 2);
        else isa_.rotate(output, rotary, call.rotary_dim, output);
      }
    });
  }

  static void rotate_pairs(float* features, const float* rotary, int64_t pairs) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const float even = features[2 * pair];
      const float odd = features[2 * pair + 1];
      features[2 * pair] = even * rotary[pair] - odd * rotary[pairs + pair];
      features[2 * pair + 1] = odd * rotary[pair] + even * rotary[pairs + pair];
    }
  }

  void execute(const LayerNorm& call) { sparse_.execute(call); }
  void execute(const CacheEntries& call) { sparse_.execute(call); }
  void execute(const Compress& call) { sparse_.execute(call); }
  void execute(const SelectEntries& call) { sparse_.execute(call); }
  void execute(const AttendEntries& call) { sparse_.execute(call); }

  void execute(const ProjectStreams& call) {
    constexpr int64_t kOutputsPerTask = 12;
    const int64_t blocks = ceil_div(call.outputs, kOutputsPerTask);
    pool_.run(call.rows * blocks, [&](int64_t task, int) {
      const int64_t row = task / blocks;
      const int64_t first = task % blocks * kOutputsPerTask;
      const float* input = call.streams + row * call.width;
      const float inverse_rms = 1 / std::sqrt(isa_.dot(input, input, call.width) / call.width + float(call.norm_eps));
      for (int64_t i = first; i < std::min(call.outputs, first + kOutputsPerTask); ++i) {
        const float product = isa_.dot(input, call.matrix + i * call.width, call.width);
        call.logits[row * call.outputs + i] = product * inverse_rms * call.scales[i] + call.biases[i];
      }
    });
  }

  void execute(const MixStreams& call) {
    for_each(call.rows, call.rows > 1, call.num_streams * call.num_streams, [&](int64_t row, float* scratch) {
      if (call.sublayer_output) streams::write_row(call, row, scratch);
      else streams::read_row(call, row);
    });
  }

  void execute(const Rotary& call) {
    for (int64_t row = 0; row < call.rows; ++row) {
      float* output = call.output + row * 2 * call.pairs;
      for (int64_t pair = 0; pair < call.pairs; ++pair) {
        const float angle = call.positions[row] * call.inv_freq[pair];
        output[pair] = std::cos(angle) * float(call.scale);
        output[call.pairs + pair] = std::sin(angle) * float(call.scale);
      }
    }
  }

  template <class Command> static void check_write_slots(const Command& call) {
    for (int64_t row = 0; row < call.rows; ++row)
      require(call.write_slots[row] < call.cache.pages * call.cache.page_size, "a write slot is outside the KV cache");
  }

  void execute(const CacheLatent& call) {
    check_write_slots(call);
    for_each(call.rows, call.rows * call.query_heads * call.cache.head_dim >= kParallelElements, call.cache.head_dim,
             [&](int64_t row, float* scratch) { isa_.cache_latent(call, row, scratch); });
  }

  void execute(const RopeAndCache& call) {
    check_write_slots(call);
    for_each(call.cache.heads, true, 2 * call.cache.head_dim,
             [&](int64_t head, float* scratch) { isa_.rope_and_cache(call, head, scratch); });
  }

  void execute(const Attention& call) {
    const int64_t longest = plan_tiles(call);
    const int64_t stride = ceil_div(longest + kScoreSlack, 16) * 16;
    const int64_t tiles = tiles_.size();
    // Neighbouring tasks share a head, and so find its keys in the cache.
    for_each(tiles * call.cache.heads, true, stride * kMaxTileQueries, [&](int64_t task, float* scratch) {
      isa_.attend(call, tiles_[task % tiles], task / tiles, scratch, stride);
    });
  }

  // Cuts each run of one sequence's rows into even tiles, and zeroes padding rows. Returns the most keys seen.
  int64_t plan_tiles(const Attention& call) {
    const int64_t group = call.query_heads / call.cache.heads;
    const int64_t width = call.query_heads * call.cache.value_dim;
    int64_t longest = 0;
    tiles_.clear();
    for (int64_t first = 0, last; first < call.rows; first = last) {
      last = first + 1;
      if (call.key_end[first] <= 0) {
        std::fill_n(call.output + first * width, width, 0.f);
        continue;
      }
      while (last < call.rows && call.sequence[last] == call.sequence[first] && call.key_end[last] > 0) ++last;
      longest = std::max(longest, check_run(call, first, last));
      const int64_t queries = (last - first) * group;
      const int64_t size = ceil_div(queries, ceil_div(queries, kMaxTileQueries));
      for (int64_t query = 0; query < queries; query += size)
        tiles_.push_back({first * group + query, std::min(size, queries - query)});
    }
    return longest;
  }

  // Checks the indices of rows `first` to `last`, which are of one sequence. Returns the most keys that one sees.
  static int64_t check_run(const Attention& call, int64_t first, int64_t last) {
    const int64_t sequence = call.sequence[first];
    require(sequence >= 0 && sequence < call.sequences, "a row's sequence is outside the page table");
    int64_t keys = 0;
    for (int64_t row = first; row < last; ++row) {
      require(call.positions[row] >= 0 && call.positions[row] < call.key_end[row], "a row cannot see its own position");
      require(!call.ancestors || call.tree_start[row] >= 0, "a tree starts before its sequence");
      keys = std::max(keys, call.key_end[row]);
    }
    require(keys <= call.table_width * call.cache.page_size, "a row sees keys beyond the page table");
    for (int64_t i = 0; i < ceil_div(keys, call.cache.page_size); ++i) {
      const int64_t page = call.page_table[sequence * call.table_width + i];
      require(page >= 0 && page < call.cache.pages, "a page is outside the KV cache");
    }
    return keys;
  }

  void execute(const ShortConvolution& call) {
    constexpr int64_t kChannelsPerTask = 512;
    plan_runs(call.layout, call.cache, call.output, call.channels);
    const int64_t blocks = ceil_div(call.channels, kChannelsPerTask);
    pool_.run(runs_.size() * blocks, [&](int64_t task, int) {
      const int64_t begin = task % blocks * kChannelsPerTask;
      isa_.convolve(call, runs_[task / blocks], begin, std::min(call.channels, begin + kChannelsPerTask));
    });
  }

  void execute(const DeltaRule& call) {
    const StateCache& cache = call.cache;
    plan_runs(call.layout, cache, call.output, cache.value_heads * cache.value_dim);
    const int64_t scratch_floats = (cache.key_dim + 2) * (cache.value_dim + 2);
    for_each(runs_.size() * cache.value_heads, true, scratch_floats, [&](int64_t task, float* scratch) {
      isa_.run_delta_rule(call, runs_[task / cache.value_heads], task % cache.value_heads, scratch);
    });
  }

  // Finds each sequence's run of rows, and zeroes the `width` outputs of each padding row.
  void plan_runs(const RecurrentRows& layout, const StateCache& cache, float* output, int64_t width) {
    runs_.clear();
    for (int64_t first = 0, last; first < layout.rows; first = last) {
      last = first + 1;
      if (layout.key_end[first] <= 0) {
        std::fill_n(output + first * width, width, 0.f);
        continue;
      }
      for (; last < layout.rows && layout.sequence[last] == layout.sequence[first] && layout.key_end[last] > 0; ++last)
        require(layout.positions[last] == layout.positions[last - 1] + 1, "a recurrent layer's rows are no chain");
      runs_.push_back(checked_run(layout, cache, first, last));
    }
  }

  static Run checked_run(const RecurrentRows& layout, const StateCache& cache, int64_t first, int64_t last) {
    const int64_t sequence = layout.sequence[first];
    require(sequence >= 0 && sequence < layout.sequences, "a row's sequence has no state");
    Run run;
    run.slot = layout.slots[sequence];
    run.first_row = first;
    run.start = layout.positions[first];
    run.end = run.start + last - first;
    run.settle_end = layout.settle_end[sequence];
    run.state_at = run.start < run.settle_end ? layout.num_settled[sequence] : run.settle_end;
    run.snapshot_position = layout.snapshot_positions[sequence];
    const bool takes_snapshot = run.state_at < run.snapshot_position && run.snapshot_position <= run.settle_end;
    run.snapshot = takes_snapshot ? layout.snapshots[sequence] : -1;

    require(run.slot >= 0 && run.slot < cache.slots, "a slot is outside the states");
    require(run.snapshot < cache.snapshots, "a snapshot is outside the states");
    require(run.state_at >= 0 && run.state_at <= run.start, "a pass starts before its state");
    require(run.settle_end <= run.end, "a state is to settle beyond its rows");
    require(run.start - run.state_at <= cache.max_unsettled && run.end - run.settle_end <= cache.max_unsettled,
            "a pass goes too far beyond its state");
    return run;
  }

  void execute(const EditLogits& call) {
    for (int64_t row = 0; row < call.rows; ++row) {
      const int64_t slot = call.slots[row];
      require(slot >= 0 && slot < call.num_slots, "a slot is outside the tables of options");
      require(row < call.mask_rows || !(call.is_edited[slot] && call.is_masked[slot]), "a masked row has no mask");
    }
    for (int64_t i = 0; i < call.rows * call.num_drafts; ++i) {
      require(call.drafts[i] < call.vocab, "a draft is outside the vocabulary");
    }
    for_each(call.rows, true, call.vocab,
             [&](int64_t row, float* scratch) { options::edit_row(call, row, reinterpret_cast<int32_t*>(scratch)); });
  }

  void execute(const ScoreTokens& call) {
    const int64_t max_count = std::min(call.width, call.vocab + 1);
    for (int64_t i = 0; i < call.num_tokens; ++i) {
      if (call.counts[i] == 0) continue;
      require(call.counts[i] > 0 && call.counts[i] <= max_count, "too many scores are asked for");
      require(call.rows[i] >= 0 && call.rows[i] < call.logit_rows, "a row is outside the logits");
      require(call.tokens[i] >= 0 && call.tokens[i] < call.vocab, "a token is outside the vocabulary");
    }
    pool_.run(call.num_tokens, [&](int64_t index, int) { options::score_token(isa_, call, index); });
  }

  void execute(const FilterLogits& call) {
    for_each(call.rows, true, call.vocab,
             [&](int64_t row, float* scratch) { sampling::filter_row(isa_, call, row, scratch); });
  }

  void execute(const GumbelArgmax& call) {
    pool_.run(call.rows, [&](int64_t row, int) { call.tokens[row] = sampling::draw_row(isa_, call, row); });
  }

  void execute(const TopShare& call) {
    for_each(call.rows, true, call.vocab,
             [&](int64_t row, float* scratch) { call.shares[row] = sampling::top_share(isa_, call, row, scratch); });
  }

  void execute(const ReadMemory& call) {
    constexpr int64_t kChunk = 2 << 20;
    pool_.run(ceil_div(call.bytes, kChunk), [&](int64_t chunk, int) {
      isa_.read_memory(call, chunk * kChunk, std::min(call.bytes, (chunk + 1) * kChunk));
    });
  }

  const Isa& isa_;
  ThreadPool pool_;
  SparseRuntime sparse_;
  Scratch staged_;
  Scratch per_thread_;
  std::vector<QueryTile> tiles_;
  std::vector<Run> runs_;
  std::vector<std::vector<int64_t>> rows_by_matrix_;
  std::vector<Slab> slabs_;
};

}  // namespace
}  // namespace spec_exec

using spec_exec::Runtime;

#pragma GCC visibility push(default)
extern "C" {

// Returns the name of the index-th instruction set that can run here, best first; null past the last.
const char* spec_exec_isa_name(int index) {
  const auto isas = spec_exec::runnable_isas();
  return static_cast<size_t>(index) < isas.size() ? isas[index].name : nullptr;
}

// Returns a new runtime, or null if the threads cannot be started.
void* spec_exec_create(int isa_index, int threads) {
  try {
    return new Runtime(*spec_exec::runnable_isas().at(isa_index).isa, threads);
  } catch (const std::exception&) {
    return nullptr;
  }
}

void spec_exec_destroy(void* runtime) { delete static_cast<Runtime*>(runtime); }

// Runs a program. Returns null on success, else a message that lasts until the next call.
const char* spec_exec_run(void* handle, const char* program, int64_t size) {
  Runtime& runtime = *static_cast<Runtime*>(handle);
  try {
    runtime.run(program, program + size);
    return nullptr;
  } catch (const std::exception& error) {
    runtime.error = error.what();
    return runtime.error.c_str();
  }
}

}  // extern "C"
#pragma GCC visibility pop
