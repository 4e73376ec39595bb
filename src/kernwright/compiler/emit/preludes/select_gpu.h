// Selection by weight on a GPU. Blocks weigh the parts of a row into buckets, and then keep the entries of the bucket
// that holds the crossing. One block searches among those. A short row needs only that block.
#pragma once

namespace kw {

// A block has a thread for each bucket. Among `FEW` entries, each adds up the weights of those before it.
struct Selecting {
  static constexpr int BITS = 8, THREADS = 1 << BITS, LOADS = 8, FEW = 64;
  static constexpr int SHORT_ROW = 4096, MOST_PARTS = 32, ENOUGH_BLOCKS = 1024;
  // A power of two, or 0 for a short row.
  static int parts(int64_t rows, int64_t length) {
    int parts = length > SHORT_ROW;
    while (parts && parts < MOST_PARTS && 2 * parts * rows <= ENOUGH_BLOCKS && parts * SHORT_ROW < length) parts *= 2;
    return parts;
  }
};

// Buckets between two finite keys, in which each power of two has as many. The outer two take all that is beyond.
// Keys of both signs are first moved away from zero, around which most buckets would be empty.
struct KeyBuckets {
  float least, most, offset;
  int start, shift;
  KW_INLINE static KeyBuckets between(float least, float most, bool is_descending) {
    const float offset = least < 0 && most > 0 ? fminf(2 * (most - least), 1e38f) : 0;
    const int low = bit_cast<int>(least + offset), high = bit_cast<int>(most + offset);
    const int span = low < high ? high - low : low - high;
    return {least, most, offset, is_descending ? high : low, bit_width(span >> Selecting::BITS)};
  }
  KW_INLINE int of(float key) const {
    const int distance = bit_cast<int>(fmaxf(key < most ? key : most, least) + offset) - start;
    return (distance < 0 ? -distance : distance) >> shift;
  }
};

// What the blocks of one part of a row find. The `limit` is what remains of it at the start of the chosen bucket.
struct RowPart {
  uint64_t sums[Selecting::THREADS], first, last;
  int64_t limit;
  KeyBuckets buckets;
  int before, kept, has_nan;
};

inline size_t crossing_scratch_bytes(int64_t rows, int64_t length) {
  const int parts = Selecting::parts(rows, length);
  return parts ? rows * (parts * sizeof(RowPart) + length * sizeof(uint64_t)) : 0;
}

// The row of a block, and its positions there.
struct Stretch {
  int64_t row;
  uint32_t start, end;
  KW_INLINE Stretch(int64_t block, int parts, int64_t length) {
    const int bits = bit_width(parts) - 1, part = int(block & (parts - 1));
    row = block >> bits, start = length * part >> bits, end = length * (part + 1) >> bits;
  }
};

// Combines a value of each thread, and gives the result to all.
template <class Combine>
KW_INLINE uint64_t over_block(uint64_t value, Combine combine) {
  __shared__ uint64_t groups[Selecting::THREADS / 32];
  for (int apart = 1; apart < 32; apart *= 2) value = combine(value, exchange_long(value, apart));
  __syncthreads();
  if (threadIdx.x % 32 == 0) groups[threadIdx.x / 32] = value;
  __syncthreads();
  value = groups[0];
  for (int group = 1; group < Selecting::THREADS / 32; ++group) value = combine(value, groups[group]);
  return value;
}

// The least and the greatest of some entries.
struct Extremes {
  uint64_t low = ~uint64_t(0), high = 0;
  KW_INLINE void add(uint64_t entry) { low = entry < low ? entry : low, high = entry > high ? entry : high; }
  KW_INLINE Extremes of_block() const {
    return {over_block(low, [](uint64_t a, uint64_t b) { return a < b ? a : b; }),
            over_block(high, [](uint64_t a, uint64_t b) { return a < b ? b : a; })};
  }
};

// Sums in shared memory, whose atomics are fast only for 32 bits.
struct BucketSums {
  uint32_t low[Selecting::THREADS], high[Selecting::THREADS];
  KW_INLINE void clear() {
    low[threadIdx.x] = high[threadIdx.x] = 0;
    __syncthreads();
  }
  KW_INLINE void add(int bucket, uint64_t units) {
    if (!units) return;
    const uint32_t carried = (units + atomicAdd(&low[bucket], uint32_t(units))) >> 32;
    if (carried) atomicAdd(&high[bucket], carried);
  }
  KW_INLINE uint64_t own() const {
    __syncthreads();
    return uint64_t(high[threadIdx.x]) << 32 | low[threadIdx.x];
  }
};

// Each thread gives its bucket's sum. The result is the bucket in which the running sum passes the limit, or -1.
// The sums before that bucket are taken off the limit.
KW_INLINE int passing_bucket(int64_t own, int64_t& limit) {
  __shared__ int64_t groups[Selecting::THREADS / 32], remainder;
  __shared__ int chosen;
  const int thread = threadIdx.x;
  int64_t before = 0, total = own;
  for (int apart = 1; apart < 32; apart *= 2) {
    const int64_t other = exchange_long(total, apart);
    before += thread & apart ? other : 0, total += other;
  }
  __syncthreads();
  if (thread % 32 == 0) groups[thread / 32] = total;
  if (thread == 0) chosen = -1, remainder = limit;
  __syncthreads();
  for (int group = 0; group < thread / 32; ++group) before += groups[group];
  if (before <= limit && limit < before + own) chosen = thread, remainder = limit - before;
  __syncthreads();
  limit = remainder;
  return chosen;
}

// Visits the keys of a part with their weights and positions, after several loads are on their way.
template <bool DESCENDING, class T, class Visit>
KW_INLINE void for_part(const WeightedRows<DESCENDING, T>& own, Stretch part, Visit visit) {
  for (uint32_t base = part.start + threadIdx.x; base < part.end; base += Selecting::LOADS * Selecting::THREADS) {
    T keys[Selecting::LOADS];
    float weights[Selecting::LOADS];
#pragma unroll
    for (int i = 0; i < Selecting::LOADS; ++i) {
      const uint32_t at = smaller(base + i * Selecting::THREADS, part.end - 1);
      keys[i] = own.keys[at], weights[i] = own.weight(at);
    }
#pragma unroll
    for (int i = 0; i < Selecting::LOADS; ++i)
      if (const uint32_t at = base + i * Selecting::THREADS; at < part.end) visit(keys[i], weights[i], at);
  }
}

// The buckets span a sample of the row, which is the same for all its parts. Zeros and infinities, as masks leave
// them, would only stretch it.
template <bool DESCENDING, class T>
__global__ void __launch_bounds__(256) weigh_parts(int64_t first_block, WeightedRows<DESCENDING, T> given, int parts,
                                                   RowPart* found) {
  __shared__ BucketSums sums;
  const Stretch part(first_block + blockIdx.x, parts, given.length);
  const auto own = given.only(part.row);
  await_earlier_kernels();
  const float sample(own.keys[own.length * threadIdx.x / Selecting::THREADS]);
  const Weighing weighing(*own.thresholds, own.or_equal, own.length);
  Extremes ends;
  if (fabsf(sample) > 1e-37f && fabsf(sample) < 1e37f)
    ends.add(uint64_t(rank_of<false>(sample)) << 32 | bit_cast<uint32_t>(sample));
  ends = ends.of_block();
  const auto key_of = [&](uint64_t end) { return ends.high ? bit_cast<float>(uint32_t(end)) : 1.0f; };
  const KeyBuckets buckets = KeyBuckets::between(key_of(ends.low), key_of(ends.high), DESCENDING);
  bool has_nan = false;
  sums.clear();
  for_part(own, part, [&](T key, float weight, uint32_t) {
    has_nan |= weight != weight;
    sums.add(buckets.of(float(key)), weighing.units(weight));
  });
  has_nan = __syncthreads_or(has_nan);
  RowPart& summary = found[first_block + blockIdx.x];
  summary.sums[threadIdx.x] = sums.own();
  if (threadIdx.x == 0) summary.buckets = buckets, summary.limit = weighing.limit, summary.has_nan = has_nan;
}

template <bool DESCENDING, class T>
__global__ void __launch_bounds__(256) keep_candidates(int64_t first_block, WeightedRows<DESCENDING, T> given,
                                                       int parts, RowPart* found, uint64_t* candidates) {
  __shared__ int kept;
  const Stretch part(first_block + blockIdx.x, parts, given.length);
  const auto own = given.only(part.row);
  await_earlier_kernels();
  RowPart& summary = found[first_block + blockIdx.x];
  const KeyBuckets buckets = summary.buckets;
  int64_t limit = summary.limit, sum = 0;
#pragma unroll 16
  for (int other = 0; other < parts; ++other) sum += found[part.row * parts + other].sums[threadIdx.x];
  if (threadIdx.x == 0) kept = 0;
  const int chosen = passing_bucket(sum, limit);
  candidates += part.row * own.length + part.start;
  Extremes ends;
  int before = 0;
  for_part(own, part, [&](T key, float, uint32_t at) {
    const int bucket = buckets.of(float(key));
    ends.add(own.packed(key, at)), before += bucket < chosen;
    if (bucket == chosen) candidates[atomicAdd(&kept, 1)] = own.packed(key, at);
  });
  ends = ends.of_block();
  before = int(over_block(before, [](uint64_t a, uint64_t b) { return a + b; }));
  if (threadIdx.x) return;
  summary.first = ends.low, summary.last = ends.high, summary.limit = limit;
  summary.before = before, summary.kept = kept;
}

// With no `parts`, the whole row is the candidates.
template <class Rows>
__global__ void __launch_bounds__(256) search_candidates(int64_t first_block, Rows given, int parts,
                                                         const RowPart* found, const uint64_t* candidates,
                                                         Crossing* result) {
  constexpr int THREADS = Selecting::THREADS, FEW = Selecting::FEW;
  __shared__ BucketSums sums;
  __shared__ uint64_t few[FEW], few_units[FEW];
  __shared__ int count;
  const int64_t row = first_block + blockIdx.x;
  const int thread = threadIdx.x, shares = parts ? parts : 1, part = thread % shares;
  const uint32_t start = thread / shares, step = THREADS / shares;
  const Rows own = given.only(row);
  await_earlier_kernels();
  const Weighing weighing(*own.thresholds, own.or_equal, own.length);
  int64_t limit = weighing.limit, size = own.length, before = 0, in_earlier_buckets = 0;
  bool has_nan = *own.thresholds != *own.thresholds;
  Extremes ends, range = {0, ~uint64_t(0)};
  if (parts) {
    const RowPart& summary = found[row * parts + part];
    ends = {summary.first, summary.last}, limit = summary.limit, size = summary.kept, has_nan |= summary.has_nan;
    in_earlier_buckets = thread < parts ? summary.before : 0;
    candidates += row * own.length + Stretch(part, parts, own.length).start;
  }
  const auto for_each = [&](auto visit) {
    for (uint32_t base = start; base < size; base += Selecting::LOADS * step) {
      uint64_t entries[Selecting::LOADS];
      float weights[Selecting::LOADS];
#pragma unroll
      for (int i = 0; i < Selecting::LOADS; ++i) {
        const uint32_t at = smaller(base + i * step, uint32_t(size - 1));
        entries[i] = parts ? candidates[at] : own.entry(at);
      }
#pragma unroll
      for (int i = 0; i < Selecting::LOADS; ++i) weights[i] = own.weight(uint32_t(entries[i]));
#pragma unroll
      for (int i = 0; i < Selecting::LOADS; ++i)
        if (base + i * step < size) visit(entries[i], weights[i]);
    }
  };
  bool passes = true;
  while (passes) {
    if (thread == 0) count = 0;
    __syncthreads();
    Extremes left;
    before = in_earlier_buckets;
    for_each([&](uint64_t entry, float weight) {
      ends.add(entry), has_nan |= weight != weight, before += entry < range.low;
      if (entry < range.low || entry > range.high) return;
      left.add(entry);
      if (const int slot = atomicAdd(&count, 1); slot < FEW) few[slot] = entry, few_units[slot] = weighing.units(weight);
    });
    __syncthreads();
    if (count <= FEW) break;
    range = left.of_block();
    const EvenBuckets<Selecting::BITS> buckets(range.low, range.high);
    sums.clear();
    for_each([&](uint64_t entry, float weight) {
      if (entry >= range.low && entry <= range.high) sums.add(buckets.of(entry), weighing.units(weight));
    });
    const int chosen = passing_bucket(sums.own(), limit);
    passes = chosen >= 0;
    range.low += uint64_t(chosen) << buckets.shift;
    range.high = range.low + smaller((uint64_t(1) << buckets.shift) - 1, range.high - range.low);
  }
  ends = ends.of_block();
  before = over_block(before, [](uint64_t a, uint64_t b) { return a + b; });
  has_nan = __syncthreads_or(has_nan);
  const int64_t first = uint32_t(ends.low), last = uint32_t(ends.high);
  const bool is_first = has_nan || weighing.limit < 0;
  if (thread == 0) result[row] = {is_first ? -int(has_nan) : own.length, is_first ? first : last, first, last};
  __syncthreads();
  if (is_first || !passes || thread >= count) return;
  for (int i = 0; i < count; ++i)
    if (few[i] < few[thread]) limit -= few_units[i], ++before;
  if (uint64_t(limit) < few_units[thread]) result[row].place = before, result[row].position = uint32_t(few[thread]);
}

// A row has fewer than 2^31 keys.
template <bool DESCENDING, class T>
inline int find_crossings(WeightedRows<DESCENDING, T> given, int64_t* result, void* scratch, Stream stream) {
  using Rows = WeightedRows<DESCENDING, T>;
  const int parts = Selecting::parts(given.rows, given.length);
  const int64_t blocks = given.rows * parts;
  RowPart* found = static_cast<RowPart*>(scratch);
  uint64_t* candidates = reinterpret_cast<uint64_t*>(found + blocks);
  const auto run = [&](auto kernel, int64_t count, auto... arguments) {
    if (fits_one_launch(count, Selecting::THREADS))
      return launch_early(kernel, count, Selecting::THREADS, 0, stream, given, parts, arguments...);
    return launch_grid(kernel, count, Selecting::THREADS, stream, given, parts, arguments...);
  };
  int status = run(weigh_parts<DESCENDING, T>, blocks, found);
  if (!status) status = run(keep_candidates<DESCENDING, T>, blocks, found, candidates);
  if (status) return status;
  return run(search_candidates<Rows>, given.rows, found, candidates, reinterpret_cast<Crossing*>(result));
}

}  // namespace kw
