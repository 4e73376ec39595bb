// Sorts and top-k on a GPU. A block selects and sorts the best of a chunk. Longer rows take a sample sort, or merges.
#pragma once

namespace kw {

KW_INLINE uint64_t exchange_long(uint64_t bits, int lanes) {
  const uint64_t high = exchange_word(uint32_t(bits >> 32), lanes);
  return high << 32 | exchange_word(uint32_t(bits), lanes);
}

// A key and its position, which compare as a stable sort orders them. All ones is past every real entry.
template <class T, bool WIDE = (sizeof(T) > 4)>
struct Entry {
  uint64_t bits;
  KW_INLINE static Entry of(uint64_t rank, uint32_t position) { return {rank << 32 | position}; }
  KW_INLINE uint32_t position() const { return uint32_t(bits); }
  KW_INLINE Entry exchanged(int lanes) const { return {exchange_long(bits, lanes)}; }
  KW_INLINE bool operator<(Entry other) const { return bits < other.bits; }
};
template <class T>
struct Entry<T, true> {
  uint64_t rank;
  uint32_t place;
  KW_INLINE static Entry of(uint64_t rank, uint32_t position) { return {rank, position}; }
  KW_INLINE uint32_t position() const { return place; }
  KW_INLINE Entry exchanged(int lanes) const { return {exchange_long(rank, lanes), exchange_word(place, lanes)}; }
  KW_INLINE bool operator<(Entry other) const {
    return rank < other.rank || (rank == other.rank && place < other.place);
  }
};

template <bool DESCENDING, class T>
KW_INLINE Entry<T> entry_of(T key, uint32_t position) {
  return Entry<T>::of(rank_of<DESCENDING>(key), position);
}

// A block's threads, the entries that it takes, and the rows that are short enough to need no block.
template <class T>
struct SortChunk {
  static constexpr int THREADS = 512, SIZE = 32768 / sizeof(Entry<T>), SHORT_ROW = 128;
};

// A sample sort. Splitters from a sample cut a row into buckets, each chunk of the row is grouped by bucket, and
// a block sorts each bucket. Entries differ even where keys tie, so a bucket outgrows a block once in 10^9.
struct Buckets {
  static constexpr int THREADS = 256, CHUNK = 2048, USUAL = 512, CAPACITY = 4096, MOST = 1024, SAMPLES_EACH = 4;
  int length, count, chunks;
  explicit Buckets(int64_t length)
      : length(int(length)), count(int(ceil_div(length, USUAL))), chunks(int(ceil_div(length, CHUNK))) {}
  template <class T>
  static bool suit(int64_t length, int64_t wanted) {
    return sizeof(T) <= 4 && wanted > SortChunk<T>::THREADS && length > SortChunk<T>::SIZE && length <= MOST * USUAL;
  }
};

// The best k keys of a row lie in the k strips whose own best keys are the best. A strip is one thread's part of
// a chunk. Finding those strips first takes more launches, and far less work for each key.
struct Strips {
  static constexpr int THREADS = 256, ITEMS = 32, CHUNK = THREADS * ITEMS, FEWEST_KEYS = 1 << 20;
  static int64_t in_row(int64_t length) { return ceil_div(length, CHUNK) * THREADS; }
  static int64_t entries(int64_t length, int64_t wanted) {
    return in_row(length) > wanted * ITEMS ? in_row(length) : wanted * ITEMS;
  }
  static bool suit(int64_t rows, int64_t length, int64_t wanted) {
    return wanted <= 2 * THREADS && length >= CHUNK && length >= 4 * wanted * ITEMS && rows * length >= FEWEST_KEYS;
  }
};

// For a sample sort, the entries, the splitters and where each chunk's buckets start. Otherwise two halves,
// which the launches read and write in turn, after the entries of any strips.
template <class T>
inline size_t sort_scratch_bytes(int64_t rows, int64_t length, int64_t count) {
  if (Buckets::suit<T>(length, count)) {
    const Buckets buckets(length);
    return rows * (sizeof(Entry<T>) * length + (sizeof(Entry<T>) + sizeof(int) * buckets.chunks) * (buckets.count + 1));
  }
  const int64_t of_strips = Strips::suit(rows, length, count) ? Strips::entries(length, count) : 0;
  const int64_t chunks = ceil_div(of_strips ? of_strips : length, SortChunk<T>::SIZE);
  const int64_t half = chunks == 1 ? 0 : count <= SortChunk<T>::THREADS ? chunks * count : length;
  return sizeof(Entry<T>) * rows * (of_strips + 2 * half);
}

// A bitonic sort of `count` entries in shared memory, which is a power of two.
template <class T>
KW_INLINE void sort_in_block(Entry<T>* entries, int count) {
  __syncthreads();
  for (int run = 2; run <= count; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      for (int pair = threadIdx.x; 2 * pair < count; pair += SortChunk<T>::THREADS) {
        const int low = 2 * pair - (pair & (gap - 1));
        const Entry<T> a = entries[low], b = entries[low + gap];
        if ((b < a) == !(low & run)) entries[low] = b, entries[low + gap] = a;
      }
      __syncthreads();
    }
  }
}

// Each element of a short row counts those that come before it.
template <bool DESCENDING, class T>
__global__ void __launch_bounds__(256) place_by_counting(const T* keys, int64_t* order, int64_t rows, int length,
                                                         int count) {
  const int64_t first = int64_t(blockIdx.x) * 256 + threadIdx.x;
  for (int64_t element = first; element < rows * length; element += int64_t(gridDim.x) * 256) {
    const int64_t row = element / length;
    const int at = int(element - row * length);
    const Entry<T> own = entry_of<DESCENDING>(keys[element], at);
    int before = 0;
    for (int i = 0; i < length; ++i) before += entry_of<DESCENDING>(keys[row * length + i], i) < own;
    if (before < count) order[row * count + before] = at;
  }
}

// For a few of many short rows, as a router picks experts: 32 threads find the best, then the next, and so on.
template <bool DESCENDING, class T>
__global__ void __launch_bounds__(256) select_in_turn(int64_t first_block, const T* keys, int64_t* order,
                                                      int64_t rows, int length, int count) {
  const int64_t own_row = (first_block + blockIdx.x) * 8 + threadIdx.x / 32, row = smaller(own_row, rows - 1);
  const int lane = threadIdx.x % 32;
  const Entry<T> last = Entry<T>::of(~uint64_t(0), ~uint32_t(0));
  Entry<T> taken = last;
  for (int place = 0; place < count; ++place) {
    Entry<T> best = last;
    for (int at = lane; at < length; at += 32) {
      const Entry<T> entry = entry_of<DESCENDING>(keys[row * length + at], at);
      if ((place == 0 || taken < entry) && entry < best) best = entry;
    }
    for (int apart = 16; apart > 0; apart /= 2) {
      const Entry<T> other = best.exchanged(apart);
      if (other < best) best = other;
    }
    taken = best;
    if (lane == 0 && own_row < rows) order[row * count + place] = best.position();
  }
}

// Sorts the best `count` of each chunk of the `keys`, or of the entries `from` an earlier launch. A row of one
// chunk gives its `order`. Otherwise each row goes `to` a row of `stride` entries.
template <bool DESCENDING, class T>
__global__ void __launch_bounds__(512) sort_chunks(int64_t first_block, const T* keys, const Entry<T>* from,
                                                   Entry<T>* to, int64_t* order, int64_t length, int count,
                                                   int64_t stride) {
  constexpr int THREADS = SortChunk<T>::THREADS, SIZE = SortChunk<T>::SIZE, ITEMS = SIZE / THREADS;
  __shared__ Entry<T> entries[SIZE];
  __shared__ int found;
  const int64_t block = first_block + blockIdx.x, chunks = (length + SIZE - 1) / SIZE;
  const int64_t row = block / chunks, chunk = block % chunks, start = row * length + chunk * SIZE;
  const int thread = threadIdx.x, size = int(smaller(length - chunk * SIZE, int64_t(SIZE)));
  const Entry<T> last = Entry<T>::of(~uint64_t(0), ~uint32_t(0));
  Entry<T> own[ITEMS], best = last, worst = last;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const int at = i * THREADS + thread;
    own[i] = at >= size ? last : from ? from[start + at] : entry_of<DESCENDING>(keys[start + at], chunk * SIZE + at);
    if (own[i] < best) best = own[i];
  }
  // Among the threads' best entries, `count` are as good as the one at that place. So no worse entry is needed.
  if (count <= THREADS && size > THREADS) {
    entries[thread] = best;
    sort_in_block(entries, THREADS);
    worst = entries[count - 1];
  }
  if (thread == 0) found = 0;
  __syncthreads();
  const bool takes_all = !(worst < last);
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    if (takes_all) entries[i * THREADS + thread] = own[i];
    else if (!(worst < own[i])) entries[atomicAdd(&found, 1)] = own[i];
  }
  __syncthreads();
  const int taken = takes_all ? size : found;
  int padded = 1;
  while (padded < taken) padded *= 2;
  for (int at = taken + thread; at < padded; at += THREADS) entries[at] = last;
  sort_in_block(entries, padded);
  for (int at = thread; at < count && chunk * count + at < stride; at += THREADS) {
    if (chunks == 1) order[row * stride + at] = entries[at].position();
    else to[row * stride + chunk * count + at] = at < taken ? entries[at] : last;
  }
}

// Each round keeps the best `count` of each chunk, until a row is one chunk.
template <bool DESCENDING, class T>
inline int sort_in_rounds(const T* keys, const Entry<T>* from, Entry<T>* scratch, int64_t* order, int64_t rows,
                          int64_t length, int count, Stream stream) {
  Entry<T>* halves[2] = {scratch, scratch + rows * ceil_div(length, SortChunk<T>::SIZE) * count};
  for (int round = 0;; ++round) {
    const int64_t chunks = ceil_div(length, SortChunk<T>::SIZE);
    const int status = launch_grid(sort_chunks<DESCENDING, T>, rows * chunks, SortChunk<T>::THREADS, stream, keys, from,
                                   halves[round % 2], order, length, count, chunks * count);
    if (status || chunks == 1) return status;
    from = halves[round % 2], length = chunks * count;
  }
}

template <bool DESCENDING, class T>
__global__ void __launch_bounds__(256) best_of_strips(int64_t first_block, const T* keys, Entry<T>* to, int64_t length) {
  const int64_t block = first_block + blockIdx.x, chunks = (length + Strips::CHUNK - 1) / Strips::CHUNK;
  const uint32_t first = uint32_t(block % chunks) * Strips::CHUNK + threadIdx.x, end = uint32_t(length);
  keys += block / chunks * length;
  T own[Strips::ITEMS];
#pragma unroll
  for (int i = 0; i < Strips::ITEMS; ++i) own[i] = keys[smaller(first + i * Strips::THREADS, end - 1)];
  Entry<T> best = Entry<T>::of(~uint64_t(0), ~uint32_t(0));
#pragma unroll
  for (int i = 0; i < Strips::ITEMS; ++i) {
    const Entry<T> entry = entry_of<DESCENDING>(own[i], first + i * Strips::THREADS);
    if (entry.position() < end && entry < best) best = entry;
  }
  to[block * Strips::THREADS + threadIdx.x] = best;
}

// All entries of the strips that hold the `chosen` positions.
template <bool DESCENDING, class T>
__global__ void __launch_bounds__(256) gather_strips(const T* keys, const int64_t* chosen, Entry<T>* to, int64_t rows,
                                                     int64_t length, int count) {
  const int64_t first = int64_t(blockIdx.x) * 256 + threadIdx.x;
  for (int64_t element = first; element < rows * count * Strips::ITEMS; element += int64_t(gridDim.x) * 256) {
    const int64_t strip = element / Strips::ITEMS, best = chosen[strip];
    const int64_t at = best - best % Strips::CHUNK + element % Strips::ITEMS * Strips::THREADS + best % Strips::THREADS;
    to[element] = at < length ? entry_of<DESCENDING>(keys[strip / count * length + at], uint32_t(at))
                              : Entry<T>::of(~uint64_t(0), ~uint32_t(0));
  }
}

template <bool DESCENDING, class T>
inline int select_by_strips(const T* keys, int64_t* order, int64_t rows, int64_t length, int count, Entry<T>* entries,
                            Stream stream) {
  Entry<T>* scratch = entries + rows * Strips::entries(length, count);
  const int64_t strips = Strips::in_row(length), kept = count * Strips::ITEMS;
  int status = launch_grid(best_of_strips<DESCENDING, T>, rows * strips / 256, 256, stream, keys, entries, length);
  if (!status) status = sort_in_rounds<DESCENDING>(keys, entries, scratch, order, rows, strips, count, stream);
  if (!status)
    status = launch(gather_strips<DESCENDING, T>, blocks_for(rows * kept, 256), 256, stream, keys, order, entries, rows,
                    length, count);
  return status ? status : sort_in_rounds<DESCENDING>(keys, entries, scratch, order, rows, kept, count, stream);
}

// Merges sorted runs of `run` entries in pairs: each finds its own place. Only the first `count` of each are
// kept, and the last round writes `order`.
template <class T>
__global__ void __launch_bounds__(256) merge_runs(const Entry<T>* from, Entry<T>* to, int64_t* order, int64_t rows,
                                                  int64_t length, int64_t count, int64_t run) {
  const int64_t first = int64_t(blockIdx.x) * 256 + threadIdx.x;
  for (int64_t element = first; element < rows * length; element += int64_t(gridDim.x) * 256) {
    const int64_t row = element / length, at = element % length, rank = at & (run - 1), other = (at - rank) ^ run;
    if (rank >= count) continue;
    const Entry<T> own = from[element];
    const Entry<T>* rivals = from + row * length + other;
    int low = 0, high = int(smaller(smaller(run, count), length - other));
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (rivals[middle] < own) low = middle + 1;
      else high = middle;
    }
    if (rank + low >= count) continue;
    if (2 * run >= length) order[row * count + rank + low] = own.position();
    else to[row * length + (at & ~(2 * run - 1)) + rank + low] = own;
  }
}

// Replaces a block's `Buckets::MOST` counts by the sums of those before each. The total follows them.
KW_INLINE void to_starts(int* counts) {
  constexpr int EACH = Buckets::MOST / Buckets::THREADS;
  __shared__ int totals[Buckets::THREADS / 32];
  const int thread = threadIdx.x;
  int own[EACH], before = 0, total = 0;
  __syncthreads();
  for (int i = 0; i < EACH; ++i) total += own[i] = counts[thread * EACH + i];
  for (int apart = 1; apart < 32; apart *= 2) {
    const int other = int(exchange_word(uint32_t(total), apart));
    before += thread & apart ? other : 0;
    total += other;
  }
  if (thread % 32 == 0) totals[thread / 32] = total;
  __syncthreads();
  for (int group = 0; group < thread / 32; ++group) before += totals[group];
  for (int i = 0; i < EACH; ++i) counts[thread * EACH + i] = before, before += own[i];
  if (thread == Buckets::THREADS - 1) counts[Buckets::MOST] = before;
  __syncthreads();
}

// Eight threads count the samples that come before one of them. The first and the last splitter are the extremes.
template <bool DESCENDING, class T>
__global__ void __launch_bounds__(256) choose_splitters(int64_t first_block, const T* keys, Entry<T>* splitters,
                                                        Buckets buckets) {
  __shared__ Entry<T> samples[Buckets::SAMPLES_EACH * Buckets::MOST];
  const int count = Buckets::SAMPLES_EACH * buckets.count, blocks = (count + 31) / 32, thread = threadIdx.x;
  const int64_t row = (first_block + blockIdx.x) / blocks;
#pragma unroll 4
  for (int i = thread; i < count; i += Buckets::THREADS) {
    // One from each stretch of the row, at a place that no period of the keys follows.
    const uint32_t stretch = buckets.length / count, hash = i * 0x9E3779B9u;
    const uint32_t at = uint32_t(i) * buckets.length / count + ((hash ^ hash >> 15) * 0x85EBCA6Bu >> 16) * stretch / 65536;
    samples[i] = entry_of<DESCENDING>(keys[row * buckets.length + at], at);
  }
  __syncthreads();
  const int number = int((first_block + blockIdx.x) % blocks) * 32 + thread / 8;
  const Entry<T> own = samples[smaller(number, count - 1)];
  uint32_t rank = 0;
#pragma unroll 8
  for (int i = thread % 8; i < count; i += 8) rank += samples[i] < own;
  for (int apart = 1; apart < 8; apart *= 2) rank += exchange_word(rank, apart);
  rank += int(rank) == count - 1;
  if (thread % 8 == 0 && number < count && rank % Buckets::SAMPLES_EACH == 0)
    splitters[row * (buckets.count + 1) + rank / Buckets::SAMPLES_EACH] = own;
}

// Writes a chunk's entries in the order of their buckets, and where in the chunk each bucket `starts`.
template <bool DESCENDING, class T>
__global__ void __launch_bounds__(256) group_by_bucket(int64_t first_block, const T* keys, const Entry<T>* splitters,
                                                       Entry<T>* grouped, int* starts, Buckets buckets) {
  constexpr int THREADS = Buckets::THREADS, ITEMS = Buckets::CHUNK / THREADS;
  __shared__ Entry<T> entries[Buckets::CHUNK];
  __shared__ int counts[Buckets::MOST + 1];
  const int64_t block = first_block + blockIdx.x, row = block / buckets.chunks;
  const int thread = threadIdx.x, first = int(block % buckets.chunks) * Buckets::CHUNK;
  const int size = smaller(buckets.length - first, int(Buckets::CHUNK));
  Entry<T> own[ITEMS];
  int bucket[ITEMS] = {}, place[ITEMS], reach = 1;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const int at = first + smaller(i * THREADS + thread, size - 1);
    own[i] = entry_of<DESCENDING>(keys[row * buckets.length + at], at);
  }
  while (reach < buckets.count) reach *= 2;
  for (int i = thread; i < Buckets::MOST; i += THREADS) {
    entries[i] = i < buckets.count ? splitters[row * (buckets.count + 1) + i] : Entry<T>{~uint64_t(0)};
    counts[i] = 0;
  }
  __syncthreads();
  while (reach /= 2) {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) bucket[i] += own[i] < entries[bucket[i] + reach] ? 0 : reach;
  }
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) place[i] = i * THREADS + thread < size ? atomicAdd(&counts[bucket[i]], 1) : -1;
  to_starts(counts);
#pragma unroll
  for (int i = 0; i < ITEMS; ++i)
    if (place[i] >= 0) entries[counts[bucket[i]] + place[i]] = own[i];
  __syncthreads();
  for (int i = thread; i < size; i += THREADS) grouped[row * buckets.length + first + i] = entries[i];
  for (int i = thread; i <= buckets.count; i += THREADS) starts[block * (buckets.count + 1) + i] = counts[i];
}

// Between two splitters the entries are about evenly spread. So a bucket is cut into even cells, and an entry only
// counts those of its own cell that come before it. A crowded cell of equal keys is cut again, by their positions.
template <class T>
__global__ void __launch_bounds__(256) sort_buckets(int64_t first_block, const Entry<T>* splitters,
                                                    const Entry<T>* grouped, const int* starts, int64_t* order,
                                                    int wanted, Buckets buckets) {
  constexpr int THREADS = Buckets::THREADS, CELLS = Buckets::MOST, CROWD = 32;
  __shared__ Entry<T> entries[Buckets::CAPACITY];
  __shared__ int cells[CELLS + 1], finer[CELLS + 1], begins[THREADS], ends[THREADS], skipped;
  __shared__ uint32_t is_mixed[CELLS / 32];
  const int64_t row = (first_block + blockIdx.x) / buckets.count;
  const int thread = threadIdx.x, bucket = int((first_block + blockIdx.x) % buckets.count);
  grouped += row * buckets.length, splitters += row * (buckets.count + 1) + bucket;
  const uint64_t low = splitters[0].bits;
  const float scale = CELLS / float(splitters[1].bits - low + 1);
  const auto cell_of = [&](Entry<T> entry) {
    return entry.bits < low ? 0 : int(fminf(float(entry.bits - low) * scale, CELLS - 1));
  };
  const auto for_each = [&](int first_chunk, int chunk_step, int first, int step, auto visit) {
    for (int chunk = first_chunk; chunk < buckets.chunks; chunk += chunk_step)
      for (int i = begins[chunk] + first; i < ends[chunk]; i += step) visit(grouped[chunk * Buckets::CHUNK + i]);
  };
  const auto for_own = [&](auto visit) { for_each(thread / 4, THREADS / 4, thread % 4, 4, visit); };
  const int* own = starts + (row * buckets.chunks + thread) * (buckets.count + 1) + bucket;
  uint32_t before = begins[thread] = thread < buckets.chunks ? own[0] : 0;
  ends[thread] = thread < buckets.chunks ? own[1] : 0;
  for (int i = thread; i < CELLS; i += THREADS) cells[i] = 0;
  if (thread == 0) skipped = 0;
  for (int apart = 1; apart < 32; apart *= 2) before += exchange_word(before, apart);
  __syncthreads();
  if (thread % 32 == 0) atomicAdd(&skipped, int(before));
  for_own([&](Entry<T> entry) { atomicAdd(&cells[cell_of(entry)], 1); });
  to_starts(cells);
  const int size = cells[CELLS];
  if (skipped >= wanted) return;
  const auto write = [&](Entry<T> entry, int place) {
    if (skipped + place < wanted) order[row * wanted + skipped + place] = entry.position();
  };
  if (size > Buckets::CAPACITY) {
    for_own([&](Entry<T> entry) {
      int place = 0;
      for_each(0, 1, 0, 1, [&](Entry<T> other) { place += other < entry; });
      write(entry, place);
    });
    return;
  }
  // Each cell's start moves on to its end.
  const auto gather = [&](int* bounds, auto own_cell) {
    for_own([&](Entry<T> entry) { entries[atomicAdd(&bounds[own_cell(entry)], 1)] = entry; });
    __syncthreads();
  };
  const auto begin_of = [](const int* bounds, int cell) { return cell ? bounds[cell - 1] : 0; };
  const auto write_all = [&](const int* bounds, auto own_cell) {
    for (int at = thread; at < size; at += THREADS) {
      const Entry<T> entry = entries[at];
      const int cell = own_cell(entry), begin = begin_of(bounds, cell), end = bounds[cell];
      int place = begin;
      for (int i = begin; i < end; ++i) place += entries[i] < entry;
      write(entry, place);
    }
  };
  bool is_crowded = false;
  for (int i = thread; i < CELLS; i += THREADS) is_crowded |= cells[i + 1] - cells[i] > CROWD, finer[i] = 0;
  if (thread < CELLS / 32) is_mixed[thread] = 0;
  is_crowded = __syncthreads_or(is_crowded);
  gather(cells, cell_of);
  if (!is_crowded) return write_all(cells, cell_of);
  for (int at = thread; at < size; at += THREADS) {
    const int cell = cell_of(entries[at]);
    if ((entries[at].bits ^ entries[begin_of(cells, cell)].bits) >> 32) atomicOr(&is_mixed[cell / 32], 1u << cell % 32);
  }
  __syncthreads();
  const float per_position = 1.0f / buckets.length, per_place = float(CELLS) / size;
  const auto finer_cell_of = [&](Entry<T> entry) {
    const int cell = cell_of(entry), begin = begin_of(cells, cell);
    const int others = is_mixed[cell / 32] >> cell % 32 & 1 ? 0 : cells[cell] - begin - 1;
    return smaller(int((begin + int(entry.position() * per_position * others)) * per_place), CELLS - 1);
  };
  for (int at = thread; at < size; at += THREADS) atomicAdd(&finer[finer_cell_of(entries[at])], 1);
  to_starts(finer);
  gather(finer, finer_cell_of);
  write_all(finer, finer_cell_of);
}

template <bool DESCENDING, class T>
inline int sample_sort(const T* keys, int64_t* order, int64_t rows, Buckets buckets, int wanted, void* scratch,
                       Stream stream) {
  Entry<T>*grouped = static_cast<Entry<T>*>(scratch), *splitters = grouped + rows * buckets.length;
  int* starts = reinterpret_cast<int*>(splitters + rows * (buckets.count + 1));
  const int64_t choosers = rows * ceil_div(Buckets::SAMPLES_EACH * buckets.count, 32);
  int status = launch_grid(choose_splitters<DESCENDING, T>, choosers, 256, stream, keys, splitters, buckets);
  if (!status)
    status = launch_grid(group_by_bucket<DESCENDING, T>, rows * buckets.chunks, 256, stream, keys, splitters, grouped,
                         starts, buckets);
  if (status) return status;
  return launch_grid(sort_buckets<T>, rows * buckets.count, 256, stream, splitters, grouped, starts, order, wanted,
                     buckets);
}

// Writes the first `count` positions of each row's stable sort. A row has fewer than 2^31 keys.
template <bool DESCENDING, class T>
inline int sort_rows(const T* keys, int64_t* order, int64_t rows, int64_t length, int64_t count, void* scratch,
                     Stream stream) {
  constexpr int THREADS = SortChunk<T>::THREADS, SIZE = SortChunk<T>::SIZE;
  if (count <= 16 && 2 * count < length && length <= 1024)
    return launch_grid(select_in_turn<DESCENDING, T>, ceil_div(rows, 8), 256, stream, keys, order, rows, int(length),
                       int(count));
  if (length <= SortChunk<T>::SHORT_ROW)
    return launch(place_by_counting<DESCENDING, T>, blocks_for(rows * length, 256), 256, stream, keys, order, rows,
                  int(length), int(count));
  if constexpr (sizeof(T) <= 4) {
    if (Buckets::suit<T>(length, count))
      return sample_sort<DESCENDING>(keys, order, rows, Buckets(length), int(count), scratch, stream);
  }
  Entry<T>* entries = static_cast<Entry<T>*>(scratch);
  if (Strips::suit(rows, length, count))
    return select_by_strips<DESCENDING>(keys, order, rows, length, int(count), entries, stream);
  if (count <= THREADS || length <= SIZE)
    return sort_in_rounds<DESCENDING, T>(keys, nullptr, entries, order, rows, length, int(count), stream);
  Entry<T>* halves[2] = {entries, entries + rows * length};
  int status = launch_grid(sort_chunks<DESCENDING, T>, rows * ceil_div(length, SIZE), THREADS, stream, keys,
                           nullptr, halves[0], order, length, SIZE, length);
  for (int64_t run = SIZE, round = 0; !status && run < length; run *= 2, ++round)
    status = launch(merge_runs<T>, blocks_for(rows * length, 256), 256, stream, halves[round % 2],
                    halves[1 - round % 2], order, rows, length, count, run);
  return status;
}

}  // namespace kw
