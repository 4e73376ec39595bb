// What sorts and selections share between a CPU and a GPU.
#pragma once

namespace kw {

// An unsigned word that rises as a sort goes on. NaN is the largest key, and the two zeros are equal.
template <bool DESCENDING, class T>
KW_INLINE auto rank_of(T key) {
  using Word = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  constexpr Word SIGN = Word(1) << (8 * sizeof(Word) - 1);
  Word rank;
  if constexpr (std::is_integral_v<T>) {
    rank = std::is_signed_v<T> ? Word(key) ^ SIGN : Word(key);
  } else {
    const std::conditional_t<sizeof(T) == 8, double, float> value(key);
    const Word bits = value == 0 ? 0 : bit_cast<Word>(value);
    rank = value != value ? ~Word(0) : bits & SIGN ? ~bits : bits | SIGN;
  }
  return DESCENDING ? Word(~rank) : rank;
}

// Selection finds where a running sum of weights, taken in the sorted order of the keys, first passes a threshold.
// Without `weights`, each is 1. With `or_equal`, reaching the threshold is enough.
template <bool DESCENDING, class T>
struct WeightedRows {
  const T* keys;
  const float* weights;
  const double* thresholds;
  int64_t rows, length;
  bool or_equal;
  // Entries compare as a stable sort orders them. The low word is the position.
  KW_INLINE static uint64_t packed(T key, uint32_t at) { return uint64_t(rank_of<DESCENDING>(key)) << 32 | at; }
  KW_INLINE uint64_t entry(uint32_t at) const { return packed(keys[at], at); }
  KW_INLINE float weight(uint32_t at) const { return weights ? weights[at] : 1.0f; }
  KW_INLINE WeightedRows only(int64_t row) const {
    return {keys + row * length, weights ? weights + row * length : nullptr, thresholds + row, 1, length, or_equal};
  }
};

// Weights rounded up to whole units, about 2^40 to the threshold. No order of adding changes their sums.
struct Weighing {
  float scale, further, most;
  int64_t limit;  // the greatest sum that has not passed
  KW_INLINE Weighing(double threshold, bool or_equal, int64_t length) {
    const int room = 62 - bit_width(length), bits = room < 40 ? room : 40;
    const double size = fmin(fmax(threshold, 0x1p-150), 0x1p150);
    const int shift = bits - (int(bit_cast<uint64_t>(size) >> 52) - 1022);
    scale = ldexpf(1, shift / 2), further = ldexpf(1, shift - shift / 2), most = ldexpf(1, bits);
    const double scaled = fmin(fmax(threshold * scale * further, -1.0), most - 1.0);
    limit = int64_t(or_equal ? ceil(scaled) - 1 : floor(scaled));
  }
  KW_INLINE uint64_t units(float weight) const {
    const float scaled = weight * scale * further;
    return int64_t(ceilf(scaled < most ? scaled : most));
  }
};

// Even buckets from one entry to another.
template <int BITS>
struct EvenBuckets {
  static constexpr int COUNT = 1 << BITS;
  uint64_t low;
  int shift;
  KW_INLINE EvenBuckets(uint64_t low, uint64_t high) : low(low), shift(bit_width((high - low) >> BITS)) {}
  KW_INLINE int of(uint64_t entry) const { return int((entry - low) >> shift); }
};

// The place of the first sum to pass, and the positions of the elements at that place and at the order's two ends.
// The place is the row's length if no sum passes, and -1 if a weight or the threshold is NaN.
struct Crossing {
  int64_t place, position, first, last;
};

}  // namespace kw
