// Selection by weight on a GPU. Blocks weigh the parts of a row into buckets, and then keep the entries of the bucket
// that holds the crossing. One block searches among those. A short row needs only that block.
#pragma once

namespace kw {

// A block has a thread for each bucket. Among `FEW` entries, each adds up the weights of those before it.
struct Selecting {
  static constexpr int THREADS = EvenBuckets::COUNT, LOADS = 8, FEW = 128;
  static constexpr int SHORT_ROW = 4096, MOST_PARTS = 16, ENOUGH_BLOCKS = 256;
  static int parts(int64_t rows, int64_t length) {
    int parts = length > SHORT_ROW;
    while (parts && parts < MOST_PARTS && 2 * parts * rows <= ENOUGH_BLOCKS && parts * SHORT_ROW < length) parts *= 2;
    return parts;
  }
};

// What the blocks of one part of a row find. The `limit` is what remains of it at the start of the chosen bucket.
struct RowPart {
  uint64_t sums[EvenBuckets::COUNT], first, last;
  EvenBuckets buckets;
  int64_t limit;
  int before, kept, has_nan;
};

inline size_t crossing_scratch_bytes(int64_t rows, int64_t length) {
  const int parts = Selecting::parts(rows, length);
  return parts ? rows * (parts * sizeof(RowPart) + length * sizeof(uint64_t)) : 0;
}

// Combines a value of each thread, and gives the result to all.
template <class Combine>
KW_INLINE uint64_t over_block(uint64_t value, Combine combine) {
  __shared__ uint64_t groups[Selecting::THREADS / 32];
  for (int apart = 1; apart < 32; apart *= 2) value = combine(value, exchange_long(value, apart));
  __syncthreads();
  if (threadIdx.x % 32 == 0) groups[threadIdx.x / 32] = value;
  __syncthreads();
  value = groups[threadIdx.x % 32];
  for (int apart = 1; apart < 32; apart *= 2) value = combine(value, exchange_long(value, apart));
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
  uint32_t low[EvenBuckets::COUNT], high[EvenBuckets::COUNT];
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
  total = thread % 32 < thread / 32 ? groups[thread % 32] : 0;
  for (int apart = 1; apart < 32; apart *= 2) total += exchange_long(total, apart);
  before += total;
  if (before <= limit && limit < before + own) chosen = thread, remainder = limit - before;
  __syncthreads();
  limit = remainder;
  return chosen;
}

// Visits the entries of one part of a row with their weights, after several loads are on their way.
template <class Rows, class Visit>
KW_INLINE void for_part(const Rows& given, int64_t row, int part, int parts, Visit visit) {
  const uint32_t start = given.length * part / parts, end = given.length * (part + 1) / parts;
  for (uint32_t base = start + threadIdx.x; base < end; base += Selecting::LOADS * Selecting::THREADS) {
    uint64_t entries[Selecting::LOADS];
    float weights[Selecting::LOADS];
#pragma unroll
    for (int i = 0; i < Selecting::LOADS; ++i) {
      const uint32_t at = smaller(base + i * Selecting::THREADS, end - 1);
      entries[i] = given.entry(row, at), weights[i] = given.weight(row, at);
    }
#pragma unroll
    for (int i = 0; i < Selecting::LOADS; ++i)
      if (base + i * Selecting::THREADS < end) visit(entries[i], weights[i]);
  }
}

// The buckets span a sample of the row, which is the same for all its parts.
template <class Rows>
__global__ void __launch_bounds__(1024) weigh_parts(int64_t first_block, Rows given, int parts, RowPart* found) {
  __shared__ BucketSums sums;
  await_earlier_kernels();
  const int64_t block = first_block + blockIdx.x, row = block / parts;
  const uint64_t sample = given.entry(row, given.length * threadIdx.x / Selecting::THREADS);
  const Weighing weighing(given.thresholds[row], given.or_equal, given.length);
  const Extremes ends = Extremes{sample, sample}.of_block();
  const EvenBuckets buckets = EvenBuckets::between(ends.low, ends.high);
  bool has_nan = false;
  sums.clear();
  for_part(given, row, int(block % parts), parts, [&](uint64_t entry, float weight) {
    has_nan |= weight != weight;
    sums.add(buckets.of(entry), weighing.units(weight));
  });
  has_nan = __syncthreads_or(has_nan);
  found[block].sums[threadIdx.x] = sums.own();
  if (threadIdx.x == 0) found[block].buckets = buckets, found[block].limit = weighing.limit, found[block].has_nan = has_nan;
}

template <class Rows>
__global__ void __launch_bounds__(1024) keep_candidates(int64_t first_block, Rows given, int parts, RowPart* found,
                                                        uint64_t* candidates) {
  __shared__ int kept;
  await_earlier_kernels();
  const int64_t block = first_block + blockIdx.x, row = block / parts;
  const int part = int(block % parts);
  const EvenBuckets buckets = found[block].buckets;
  int64_t limit = found[block].limit, sum = 0, before = 0;
#pragma unroll 8
  for (int other = 0; other < parts; ++other) sum += found[row * parts + other].sums[threadIdx.x];
  if (threadIdx.x == 0) kept = 0;
  const int chosen = passing_bucket(sum, limit);
  candidates += row * given.length + given.length * part / parts;
  Extremes ends;
  for_part(given, row, part, parts, [&](uint64_t entry, float) {
    ends.add(entry);
    before += buckets.of(entry) < chosen;
    if (buckets.of(entry) == chosen) candidates[atomicAdd(&kept, 1)] = entry;
  });
  ends = ends.of_block();
  before = over_block(before, [](uint64_t a, uint64_t b) { return a + b; });
  if (threadIdx.x) return;
  RowPart& own = found[block];
  own.first = ends.low, own.last = ends.high, own.limit = limit, own.before = int(before), own.kept = kept;
}

// With no `parts`, the whole row is the candidates.
template <class Rows>
__global__ void __launch_bounds__(1024) search_candidates(int64_t first_block, Rows given, int parts,
                                                          const RowPart* found, const uint64_t* candidates,
                                                          Crossing* result) {
  constexpr int THREADS = Selecting::THREADS, FEW = Selecting::FEW;
  __shared__ BucketSums sums;
  __shared__ uint64_t few[FEW], few_units[FEW];
  __shared__ int count;
  await_earlier_kernels();
  const int64_t row = first_block + blockIdx.x;
  const int thread = threadIdx.x, shares = parts ? parts : 1, part = thread % shares;
  const Weighing weighing(given.thresholds[row], given.or_equal, given.length);
  int64_t limit = weighing.limit, size = given.length, before = 0;
  bool has_nan = given.thresholds[row] != given.thresholds[row];
  Extremes ends, range = {0, ~uint64_t(0)};
  if (parts) {
    const RowPart& own = found[row * parts + part];
    ends = {own.first, own.last}, limit = own.limit, size = own.kept, has_nan |= own.has_nan;
    candidates += row * given.length + given.length * part / parts;
  }
  const auto for_each = [&](auto visit) {
#pragma unroll 4
    for (int64_t i = thread / shares; i < size; i += THREADS / shares) {
      const uint64_t entry = parts ? candidates[i] : given.entry(row, i);
      visit(entry, given.weight(row, uint32_t(entry)));
    }
  };
  bool passes = true;
  while (passes) {
    if (thread == 0) count = 0;
    __syncthreads();
    Extremes left;
    before = thread < parts ? found[row * parts + part].before : 0;
    for_each([&](uint64_t entry, float weight) {
      ends.add(entry), has_nan |= weight != weight, before += entry < range.low;
      if (entry < range.low || entry > range.high) return;
      left.add(entry);
      if (const int slot = atomicAdd(&count, 1); slot < FEW) few[slot] = entry, few_units[slot] = weighing.units(weight);
    });
    __syncthreads();
    if (count <= FEW) break;
    range = left.of_block();
    const EvenBuckets buckets = EvenBuckets::between(range.low, range.high);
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
  if (thread == 0) result[row] = {is_first ? -int(has_nan) : given.length, is_first ? first : last, first, last};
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
  int status = run(weigh_parts<Rows>, blocks, found);
  if (!status) status = run(keep_candidates<Rows>, blocks, found, candidates);
  if (status) return status;
  return run(search_candidates<Rows>, given.rows, found, candidates, reinterpret_cast<Crossing*>(result));
}

}  // namespace kw
