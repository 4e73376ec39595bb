// Selection by weight on a CPU: a histogram finds the bucket that holds the crossing, and the search goes on in that.
#pragma once

namespace kw {

inline size_t crossing_scratch_bytes(int64_t rows, int64_t length) {
  return sizeof(uint64_t) * rows * length;
}

template <class Rows>
inline Crossing crossing_of(const Rows& given, uint64_t* kept) {
  const Weighing weighing(*given.thresholds, given.or_equal, given.length);
  uint64_t low = ~uint64_t(0), high = 0;
  int has_nan = *given.thresholds != *given.thresholds;
  for (int64_t at = 0; at < given.length; ++at) {
    low = std::min(low, given.entry(at)), high = std::max(high, given.entry(at));
    has_nan |= given.weight(at) != given.weight(at);
  }
  const int64_t first = uint32_t(low), last = uint32_t(high);
  if (has_nan || weighing.limit < 0) return {-has_nan, first, first, last};
  int64_t count = given.length, place = 0, limit = weighing.limit;
  const auto narrow = [&](auto entry_at) {
    const EvenBuckets<10> buckets(low, high);
    int64_t sums[EvenBuckets<10>::COUNT] = {}, found = 0;
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t entry = entry_at(i);
      sums[buckets.of(entry)] += weighing.units(given.weight(uint32_t(entry)));
    }
    int chosen = 0;
    while (chosen < buckets.COUNT && sums[chosen] <= limit) limit -= sums[chosen++];
    low = ~uint64_t(0), high = 0;
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t entry = entry_at(i);
      place += buckets.of(entry) < chosen;
      if (buckets.of(entry) == chosen) kept[found++] = entry, low = std::min(low, entry), high = std::max(high, entry);
    }
    count = found;
  };
  narrow([&](int64_t at) { return given.entry(at); });
  while (count > 1) narrow([&](int64_t i) { return kept[i]; });
  return {place, count ? uint32_t(low) : last, first, last};
}

template <bool DESCENDING, class T>
inline void find_crossings(WeightedRows<DESCENDING, T> given, int64_t* result, void* scratch) {
#pragma omp parallel for if (given.rows * given.length > 4096)
  for (int64_t row = 0; row < given.rows; ++row) {
    const Crossing found = crossing_of(given.only(row), static_cast<uint64_t*>(scratch) + row * given.length);
    std::memcpy(result + 4 * row, &found, sizeof found);
  }
}

}  // namespace kw
