// The commands of sparse attention: it finds and checks each row's entries, and divides the row among threads.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "checks.h"
#include "isa.h"
#include "thread_pool.h"

namespace spec_exec {

class SparseRuntime {
 public:
  SparseRuntime(const Isa& isa, ThreadPool& pool) : isa_(isa), pool_(pool) {}

  void execute(const LayerNorm& call) {
    for (int64_t row = 0; row < call.rows; ++row) {
      const float* input = call.input + row * call.width;
      float* output = call.output + row * call.width;
      const float mean = std::accumulate(input, input + call.width, 0.f) / call.width;
      for (int64_t i = 0; i < call.width; ++i) output[i] = input[i] - mean;
      isa_.rms_norm(output, call.gain, call.width, call.eps, output);
      for (int64_t i = 0; i < call.width; ++i) output[i] += call.bias[i];
    }
  }

  void execute(const CacheEntries& call) {
    const Entries& entries = call.entries;
    for (int64_t row = 0; row < call.rows; ++row) {
      const int64_t slot = call.write_slots[row];
      if (slot < 0 || (call.positions[row] + 1) % entries.ratio != 0) continue;
      char* entry = entry_at(entries, slot / entries.page_size, slot % entries.page_size);
      isa_.write_entry(entries, call.input + row * entries.dim, entry);
    }
  }

  void execute(const Compress& call) {
    for (int64_t row = 0; row < call.layout.rows; ++row) {
      float* output = call.output + row * call.dim;
      const int64_t end = call.layout.positions[row] + 1;
      if (call.layout.key_end[row] <= 0 || end % call.ratio != 0) {
        std::fill_n(output, call.dim, 0.f);
        continue;
      }
      found_.clear();
      for (int64_t position = end - call.halves * call.ratio; position < end; ++position)
        found_.push_back(position < 0 ? nullptr : find(call.inputs, call.layout, row, position));
      isa_.pool_group(call, found_.data(), output);
    }
  }

  void execute(const SelectEntries& call) {
    for (int64_t row = 0; row < call.layout.rows; ++row) {
      const int64_t count = std::max<int64_t>(0, call.layout.key_end[row]) / call.keys.ratio;
      int64_t* selection = call.selection + row * call.top_k;
      std::fill_n(selection, call.top_k, -1);
      if (count <= call.top_k) {
        std::iota(selection, selection + count, 0);
      } else {
        score(call, row, count);
        keep_best(call.top_k, selection);
      }
    }
  }

  void execute(const AttendEntries& call) {
    const Entries& kind = call.recent.data ? call.recent : call.distant;
    for (int64_t row = 0; row < call.layout.rows; ++row) {
      float* output = call.output + row * call.heads * call.value_dim;
      find_seen(call, row);
      if (found_.empty()) {
        std::fill_n(output, call.heads * call.value_dim, 0.f);
        continue;
      }
      clear_queries(call.heads, kind.stride);
      stage_queries(call.queries, row, call.heads, call.value_dim, kind.stride, 0);
      if (call.extra_queries)
        stage_queries(call.extra_queries, row, call.heads, call.extra_dim, kind.stride, call.value_dim);

      const EntryList list{found_.data(), int64_t(found_.size())};
      const int64_t floats_per_thread = kTileHeads * (list.count + kScoreSlack);
      scores_.resize(floats_per_thread * pool_.size());
      pool_.run(count_tiles(call.heads), [&](int64_t tile, int thread) {
        const int64_t head = tile * kTileHeads;
        isa_.attend_entries(call, kind, queries_.data() + head * kind.stride, head, list,
                            scores_.data() + thread * floats_per_thread, output + head * call.value_dim);
      });
    }
  }

 private:
  static constexpr int64_t kKeysPerTask = 64;  // they stay in the L1 cache while all heads score them

  static int64_t count_tiles(int64_t heads) { return (heads + kTileHeads - 1) / kTileHeads; }

  // Returns the entry whose last position is at this offset of this page.
  static char* entry_at(const Entries& entries, int64_t page, int64_t offset) {
    require(page >= 0 && page < entries.pages, "a page is outside the cache of entries");
    const int64_t per_page = (entries.page_size + entries.ratio - 1) / entries.ratio;
    const int64_t element_bytes = entries.format == Format::f32 ? 4 : 2;
    return entries.data + (page * per_page + offset / entries.ratio) * entries.stride * element_bytes;
  }

  // Returns the index-th entry of a row's sequence.
  static const char* find(const Entries& entries, const EntryRows& layout, int64_t row, int64_t index) {
    const int64_t sequence = layout.sequence[row];
    const int64_t position = (index + 1) * entries.ratio - 1;
    const int64_t column = position / entries.page_size;
    require(sequence >= 0 && sequence < layout.sequences && index >= 0 && column < entries.table_width,
            "an entry is outside the page table");
    return entry_at(entries, entries.page_table[sequence * entries.table_width + column], position % entries.page_size);
  }

  // Lists the entries that a row attends to.
  void find_seen(const AttendEntries& call, int64_t row) {
    const EntryRows& layout = call.layout;
    const int64_t key_end = layout.key_end[row];
    found_.clear();
    if (call.recent.data) {
      for (int64_t index = std::max<int64_t>(0, layout.positions[row] + 1 - call.window); index < key_end; ++index)
        found_.push_back(find(call.recent, layout, row, index));
    }
    if (!call.distant.data) return;
    for (int64_t i = 0; i < (call.selection ? call.top_k : key_end / call.distant.ratio); ++i) {
      const int64_t index = call.selection ? call.selection[row * call.top_k + i] : i;
      if (index >= 0) found_.push_back(find(call.distant, layout, row, index));
    }
  }

  // A row's queries are staged with zeros up to whole tiles of heads, and up to the entries' stride.
  void clear_queries(int64_t heads, int64_t stride) { queries_.assign(count_tiles(heads) * kTileHeads * stride, 0.f); }

  void stage_queries(const float* queries, int64_t row, int64_t heads, int64_t dim, int64_t stride, int64_t first) {
    for (int64_t head = 0; head < heads; ++head)
      std::copy_n(queries + (row * heads + head) * dim, dim, queries_.data() + head * stride + first);
  }

  // Fills `scores_` for a row's first `count` keys.
  void score(const SelectEntries& call, int64_t row, int64_t count) {
    found_.clear();
    for (int64_t index = 0; index < count; ++index) found_.push_back(find(call.keys, call.layout, row, index));
    clear_queries(call.heads, call.keys.stride);
    stage_queries(call.queries, row, call.heads, call.keys.dim, call.keys.stride, 0);
    weights_.assign(call.weights + row * call.heads, call.weights + (row + 1) * call.heads);
    weights_.resize(count_tiles(call.heads) * kTileHeads, 0.f);
    scores_.resize(count);
    pool_.run((count + kKeysPerTask - 1) / kKeysPerTask, [&](int64_t task, int) {
      const int64_t first = task * kKeysPerTask;
      const EntryList list{found_.data() + first, std::min(kKeysPerTask, count - first)};
      isa_.score_entries(call.keys, queries_.data(), weights_.data(), call.heads, list, scores_.data() + first);
    });
  }

  // Writes the indices of the best of `scores_`, in rising order.
  void keep_best(int64_t top_k, int64_t* selection) {
    std::replace_if(scores_.begin(), scores_.end(), [](float score) { return std::isnan(score); }, INFINITY);
    ranked_ = scores_;
    std::nth_element(ranked_.begin(), ranked_.begin() + top_k - 1, ranked_.end(), std::greater<float>());
    const float lowest = ranked_[top_k - 1];
    int64_t ties_left = std::count(ranked_.begin(), ranked_.begin() + top_k, lowest);
    for (size_t index = 0; index < scores_.size(); ++index)
      if (scores_[index] > lowest || (scores_[index] == lowest && ties_left-- > 0)) *selection++ = index;
  }

  const Isa& isa_;
  ThreadPool& pool_;
  std::vector<const char*> found_;
  std::vector<float> queries_;
  std::vector<float> weights_;
  std::vector<float> scores_;
  std::vector<float> ranked_;
};

}  // namespace spec_exec
