// Reads the codes and the tables of a packed quantised weight. `quantised.py` defines those terms, and `commands.h`
// gives the layout.
#pragma once

#include "commands.h"
#include "simd.h"

namespace spec_exec {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kRunSteps = kRun / 4;  // once its codes are unpacked to bytes

constexpr int64_t padded_columns(const Weight& weight) {
  return ceil_div(weight.columns, kColumnAlignment) * kColumnAlignment;
}

// Each of the next structs is one type of code. Its `unpack` returns a run's codes `4 * step` to `4 * step + 3` as
// bytes, with a lane for each output. `run` points at the first of those outputs.

// Unsigned integers, in the planes that `bit_planes.py` describes.
template <int Bits> struct Unsigned {
  static constexpr int kBits = Bits;
  static constexpr int kLargest = (1 << Bits) - 1;
  // A byte from `unpack` stands for (byte - kZero) * kUnit.
  static constexpr int kZero = 0;
  static constexpr float kUnit = 1;

  static ALWAYS_INLINE Words unpack(const char* run, int step) {
    if constexpr (Bits == 8) return load<Words>(run + step * kStepBytes);
    const Words low = plane<4>(run, step, 0);
    if constexpr (Bits == 5 || Bits == 6) return low | plane<Bits - 4>(run + 4 * kStepBytes, step, 4);
    return low;
  }

  // Returns one step's bits from a plane that has `Width` of each code, moved to bit `position` of each byte.
  template <int Width> static ALWAYS_INLINE Words plane(const char* start, int step, int position) {
    const Words fields = load<Words>(start + step % Width * kStepBytes);
    const int shift = step / Width * Width - position;
    const Words moved = shift >= 0 ? fields >> shift : fields << -shift;
    return moved & (((1 << Width) - 1) * 0x01010101u << position);
  }
};

// FP4. Its values are halves from -6 to 6, so a table turns them into small integers.
struct E2m1 {
  static constexpr int kBits = 4;
  static constexpr int kLargest = 24;
  static constexpr int kZero = 12;
  static constexpr float kUnit = 0.5f;

  static ALWAYS_INLINE Words unpack(const char* run, int step) {
    constexpr Bytes16 kIntegers = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return look_up_bytes(kIntegers, Unsigned<4>::unpack(run, step));
  }
};

// Calls `body` with the type of an integer or FP4 weight's codes.
template <class Body> ALWAYS_INLINE auto with_codes(const Weight& weight, Body body) {
  switch (weight.format) {
    case Format::uint4: return body(Unsigned<4>());
    case Format::uint5: return body(Unsigned<5>());
    case Format::uint6: return body(Unsigned<6>());
    case Format::e2m1: return body(E2m1());
    default: return body(Unsigned<8>());
  }
}

// The one-byte types of a table's entries. The wider ones are in simd.h.
struct Uint8 {
  using Stored = uint8_t;
  static ALWAYS_INLINE Floats widen(const void* from) { return __builtin_convertvector(widen_bytes(from), Floats); }
};

struct Int8 {
  using Stored = int8_t;
  static ALWAYS_INLINE Floats widen(const void* from) {
    return __builtin_convertvector((Ints)((Words)widen_bytes(from) << 24) >> 24, Floats);
  }
};

// FP8. Its bits go where float16 has the same fields, which leaves it kFactor times too small, subnormals included.
// Going straight to float32 would make float32 subnormals, which are very slow to multiply. NaN's code reads as 480.
struct E4m3 {
  using Stored = uint8_t;
  static constexpr float kFactor = 256;

  template <int Count> static ALWAYS_INLINE void to_halves(const void* from, uint16_t (&halves)[Count]) {
    for (int i = 0; i < Count; ++i) halves[i] = static_cast<const int8_t*>(from)[i] * 128 & 0xbf80;
  }

  static ALWAYS_INLINE Floats widen(const void* from) {
    uint16_t halves[kLanes];
    to_halves(from, halves);
    return F16::widen(halves) * kFactor;
  }
};

// A bare exponent. The least, 2^-127, reads as zero.
struct E8m0 {
  using Stored = uint8_t;
  static ALWAYS_INLINE Floats widen(const void* from) { return (Floats)(widen_bytes(from) << 23); }
};

// Reads one panel's entries of a table in order, for one *span* after another. A span is a fixed number of columns,
// which divides the number that share an entry.
class TableReader {
 public:
  TableReader(const Table& table, int64_t panel, int span) : table_(table), span_(span) {
    next_ = panel * table.entries_per_panel;
  }

  bool exists() const { return table_.entries != nullptr; }

  // Calls `body(index, vector, entries)` for each vector of outputs, in each of the next `count` spans.
  template <class Body> ALWAYS_INLINE void read(int count, Body body) {
    switch (table_.format) {
      case Format::f32: return read_as<F32>(count, body);
      case Format::bf16: return read_as<Bf16>(count, body);
      case Format::f16: return read_as<F16>(count, body);
      case Format::int8: return read_as<Int8>(count, body);
      case Format::e4m3: return read_as<E4m3>(count, body);
      case Format::e8m0: return read_as<E8m0>(count, body);
      default: return read_as<Uint8>(count, body);
    }
  }

 private:
  static constexpr int kEntriesAhead = 16;

  template <class Element, class Body> ALWAYS_INLINE void read_as(int count, Body body) {
    using Stored = typename Element::Stored;
    const Stored* entry = reinterpret_cast<const Stored*>(table_.entries) + next_ * kPanel;
    if (table_.columns_per_entry == span_) {
      for (int index = 0; index < count; ++index, entry += kPanel) {
        prefetch(entry);
        UNROLL for (int v = 0; v < kPanelVectors; ++v) body(index, v, Element::widen(entry + v * kLanes));
      }
      next_ += count;
      return;
    }
    int64_t columns_read = columns_read_;
    for (int index = 0; index < count; entry += kPanel) {
      prefetch(entry);
      Floats values[kPanelVectors];
      UNROLL for (int v = 0; v < kPanelVectors; ++v) values[v] = Element::widen(entry + v * kLanes);
      do {
        UNROLL for (int v = 0; v < kPanelVectors; ++v) body(index, v, values[v]);
        columns_read += span_;
      } while (++index < count && columns_read < table_.columns_per_entry);
      if (columns_read == table_.columns_per_entry) {
        columns_read = 0;
        ++next_;
      }
    }
    columns_read_ = columns_read;
  }

  template <class Stored> static ALWAYS_INLINE void prefetch(const Stored* entry) {
    UNROLL for (int i = 0; i < kPanel; i += 64 / sizeof(Stored)) __builtin_prefetch(entry + kEntriesAhead * kPanel + i);
  }

  const Table table_;
  const int span_;
  int64_t next_;              // the entry that the next span takes
  int64_t columns_read_ = 0;  // of those that share it
};

// Reduces all of one panel's tables to a scale and an offset for each span, such that a weight is
// `scale * value of its code + offset`. It works a few spans at a time, so that the results stay in L1.
class SpanScales {
 public:
  static constexpr int kMaxSpans = 8;

  SpanScales(const Weight& weight, int64_t panel, int span)
      : scales_(weight.scales, panel, span),
        super_scales_(weight.super_scales, panel, span),
        zero_points_(weight.zero_points, panel, span),
        offsets_(weight.offsets, panel, span),
        super_offsets_(weight.super_offsets, panel, span) {}

  // Returns whether the offsets are more than a zero point that all weights share.
  static bool has_offsets(const Weight& weight) { return weight.zero_points.entries || weight.offsets.entries; }

  // Fills `scales` for the next `count` spans.
  NEVER_INLINE void read_scales(int count) {
    scales_.read(count, [&](int span, int v, Floats entries) { scales[span][v] = entries; });
    if (super_scales_.exists())
      super_scales_.read(count, [&](int span, int v, Floats entries) { scales[span][v] *= entries; });
  }

  // Fills `offsets` for the same spans. `zero` is taken from every code, besides its group's own zero point.
  NEVER_INLINE void read_offsets(int count, float zero) {
    if (offsets_.exists()) offsets_.read(count, [&](int span, int v, Floats entries) { offsets[span][v] = entries; });
    else __builtin_memset(offsets, 0, sizeof offsets);
    if (super_offsets_.exists())
      super_offsets_.read(count, [&](int span, int v, Floats entries) { offsets[span][v] *= entries; });

    if (zero_points_.exists()) {
      zero_points_.read(count, [&](int span, int v, Floats entries) {
        offsets[span][v] -= scales[span][v] * (entries + zero);
      });
    } else if (zero != 0) {
      for (int span = 0; span < count; ++span)
        UNROLL for (int v = 0; v < kPanelVectors; ++v) offsets[span][v] -= scales[span][v] * zero;
    }
  }

  Floats scales[kMaxSpans][kPanelVectors];
  Floats offsets[kMaxSpans][kPanelVectors];

 private:
  TableReader scales_;
  TableReader super_scales_;
  TableReader zero_points_;
  TableReader offsets_;
  TableReader super_offsets_;
};

}  // namespace
}  // namespace spec_exec
