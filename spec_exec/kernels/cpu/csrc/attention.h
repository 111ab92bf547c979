// Paged attention for a tile of queries that share a sequence and a KV head.
//
// A score is a running sum over features, and an output and its softmax denominator are running
// sums over keys in cache order. A masked key has weight exactly 0 and so changes neither. A query
// therefore gets the same bits alone, in a prefill chunk, or as a node of a tree.
#pragma once

#include "isa.h"
#include "rope.h"
#include "scan.h"
#include "simd.h"

namespace spec_exec {
namespace {

// One tile's attention: it scores every page, masks and exponentiates the scores, and sums the weighted values.
template <class Element, int Queries> class TileAttention {
  using Stored = typename Element::Stored;
  static constexpr int kKeyVectors = Queries <= 2 && kLanes < 16 ? 4 : 2;
  static constexpr int kValueVectors = Queries * 4 <= kRegisters * 3 / 4 ? 4 : 2;
  static constexpr int kPagesAhead = 2;
  static_assert(kKeyVectors * kLanes <= kScoreSlack);

 public:
  // `scratch` is [Queries][stride], with room for every key and kScoreSlack more.
  TileAttention(const Attention& call, QueryTile tile, int64_t kv_head, float* scratch, int64_t stride)
      : call_(call), page_size_(call.cache.page_size), kv_head_(kv_head) {
    const int64_t group = call.query_heads / call.cache.heads;
    for (int q = 0; q < Queries; ++q) {
      const int64_t row = (tile.first + q) / group;
      rows_[q] = row;
      heads_[q] = row * call.query_heads + kv_head * group + (tile.first + q) % group;
      scores_[q] = scratch + q * stride;
      begin_ = min(begin_, first_key(row));
      end_ = max(end_, call.key_end[row]);
    }
    pages_ = call.page_table + call.sequence[rows_[0]] * call.table_width;
    first_page_ = begin_ / page_size_;
    end_page_ = ceil_div(end_, page_size_);
  }

  void run() {
    for (int64_t page = first_page_; page < end_page_; ++page) score_page(page);
    float totals[Queries];
    for (int q = 0; q < Queries; ++q) {
      mask(q);
      totals[q] = exponentiate(scores_[q], call_.sinks ? call_.sinks[heads_[q] % call_.query_heads] : -kInfinity);
    }
    for (int64_t key = begin_; key < end_; ++key)
      UNROLL for (int q = 0; q < Queries; ++q) totals[q] += scores_[q][key];
    for (int64_t feature = 0; feature < call_.cache.value_dim; feature += kValueVectors * kLanes)
      mix_values(feature, totals);
  }

 private:
  // Returns the first key within a row's window.
  int64_t first_key(int64_t row) const {
    return call_.window ? max<int64_t>(0, call_.positions[row] + 1 - call_.window) : 0;
  }

  const Stored* page_of(const char* array, int64_t dim, int64_t page) const {
    return reinterpret_cast<const Stored*>(array) + (pages_[page] * call_.cache.heads + kv_head_) * page_size_ * dim;
  }
  const Stored* keys_of(int64_t page) const { return page_of(call_.cache.keys, call_.cache.head_dim, page); }
  const Stored* values_of(int64_t page) const { return page_of(call_.cache.values, call_.cache.value_dim, page); }

  // Returns what to prefetch during the n-th page that is read, counting the keys' pages and then the values'.
  const Stored* ahead_of(int64_t n) const {
    const int64_t pages = end_page_ - first_page_;
    const int64_t next = min(n + kPagesAhead, 2 * pages - 1);
    return next < pages ? keys_of(first_page_ + next) : values_of(first_page_ + next - pages);
  }

  // Scores one page's keys for every query.
  // Lanes past the page's end compute rubbish, which the next page or the mask overwrites.
  void score_page(int64_t page) {
    const Stored* keys = keys_of(page);
    const Stored* next = ahead_of(page - first_page_);
    const int64_t count = min(page_size_, end_ - page * page_size_);
    const int64_t dim = call_.cache.head_dim;
    const int64_t page_size = page_size_;
    const float* queries[Queries];
    UNROLL for (int q = 0; q < Queries; ++q) queries[q] = call_.queries + heads_[q] * dim;
    for (int64_t key = 0; key < count; key += kKeyVectors * kLanes) {
      Floats sums[Queries][kKeyVectors] = {};
      for (int64_t feature = 0; feature < dim; ++feature) {
        const int64_t at = feature * page_size + key;
        prefetch<kKeyVectors>(next + at);
        Floats lanes[kKeyVectors];
        UNROLL for (int v = 0; v < kKeyVectors; ++v) lanes[v] = Element::widen(keys + at + v * kLanes);
        UNROLL for (int q = 0; q < Queries; ++q)
          UNROLL for (int v = 0; v < kKeyVectors; ++v)
            sums[q][v] = fma(lanes[v], splat(queries[q][feature]), sums[q][v]);
      }
      UNROLL for (int q = 0; q < Queries; ++q)
        UNROLL for (int v = 0; v < kKeyVectors; ++v)
          store(scores_[q] + page * page_size + key + v * kLanes, sums[q][v] * float(call_.scale));
    }
  }

  // Sets a query's scores to -inf before its window, from its `key_end` on, and for nodes that are not its ancestors.
  void mask(int q) {
    const int64_t row = rows_[q];
    const int64_t key_end = call_.key_end[row];
    float* scores = scores_[q];
    for (int64_t key = begin_; key < min(first_key(row), end_); ++key) scores[key] = -kInfinity;
    for (int64_t key = key_end; key < end_ + kLanes; ++key) scores[key] = -kInfinity;
    if (!call_.ancestors) return;
    const int64_t start = call_.tree_start[row];
    for (int64_t node = 0; node < min(call_.tree_width, key_end - start); ++node)
      if (!call_.ancestors[row * call_.tree_width + node]) scores[start + node] = -kInfinity;
  }

  // Turns the scores into weights, and returns the weight of the sink.
  float exponentiate(float* scores, float sink) const {
    const float top = max(maximum(scores + begin_, end_ - begin_), sink);
    for (int64_t key = begin_; key < end_; key += kLanes)
      store(scores + key, exp_negative(load<Floats>(scores + key) - top));
    return exp_negative(splat(sink - top))[0];
  }

  // Writes kValueVectors vectors of each output, from `feature` on. `totals` are the softmax denominators.
  void mix_values(int64_t feature, const float* totals) {
    Floats sums[Queries][kValueVectors] = {};
    const int64_t dim = call_.cache.value_dim;
    for (int64_t page = first_page_; page < end_page_; ++page) {
      const Stored* values = values_of(page) + feature;
      const Stored* next = ahead_of(end_page_ + page - 2 * first_page_) + feature;
      const int64_t first = page * page_size_;
      const int64_t last = min(end_, first + page_size_);
      for (int64_t key = max(begin_, first); key < last; ++key) {
        const int64_t at = (key - first) * dim;
        prefetch<kValueVectors>(next + at);
        Floats lanes[kValueVectors];
        UNROLL for (int v = 0; v < kValueVectors; ++v) lanes[v] = Element::widen(values + at + v * kLanes);
        UNROLL for (int q = 0; q < Queries; ++q)
          UNROLL for (int v = 0; v < kValueVectors; ++v)
            sums[q][v] = fma(lanes[v], splat(scores_[q][key]), sums[q][v]);
      }
    }
    UNROLL for (int q = 0; q < Queries; ++q) {
      UNROLL for (int v = 0; v < kValueVectors; ++v) {
        const int64_t at = feature + v * kLanes;
        if (at < dim) store_first(call_.output + heads_[q] * dim + at, sums[q][v] / totals[q], dim - at);
      }
    }
  }

  template <int Vectors> static ALWAYS_INLINE void prefetch(const Stored* from) {
    UNROLL for (int i = 0; i < Vectors * kLanes; i += 64 / sizeof(Stored)) __builtin_prefetch(from + i, 0, 2);
  }

  const Attention& call_;
  const int64_t page_size_;
  const int64_t kv_head_;
  const int64_t* pages_;
  // The keys that any query of the tile sees are in [begin_, end_).
  int64_t begin_ = INT64_MAX;
  int64_t end_ = 0;
  int64_t first_page_;
  int64_t end_page_;
  int64_t rows_[Queries];
  int64_t heads_[Queries];  // a head's index counts those of earlier rows
  float* scores_[Queries];
};

void attend(const Attention& call, QueryTile tile, int64_t kv_head, float* scratch, int64_t stride) {
  with_element(call.cache, [&](auto element) {
    with_constant<kMaxTileQueries>(tile.count, [&](auto queries) {
      TileAttention<decltype(element), decltype(queries)::value>(call, tile, kv_head, scratch, stride).run();
    });
  });
}

}  // namespace
}  // namespace spec_exec
