// Matrix products of int8 or bfloat16 on a CPU, by its widening dot products.
#pragma once

namespace kw {

// Operands are packed into words, each with the GROUP neighbours along the sum that one lane multiplies at once.
// Without an instruction for bytes, x86 multiplies pairs of int16, which cannot saturate.
template <class T, int LANES, int ROWS, int VECTORS, int DEPTH, int CACHE_KB>
struct DotTiling {
  using Element = T;
  using Sum = std::conditional_t<std::is_integral_v<T>, int, float>;
  using Words = vec<int, LANES>;
  using Sums = vec<Sum, LANES>;
#if defined(__x86_64__)
  static constexpr int GROUP = sizeof(T) == 1 && BYTE_DOT ? 4 : 2;
#else
  static constexpr int GROUP = 4 / sizeof(T);
#endif
  static constexpr bool HAS_SQUARES = LANES == 4 && ROWS % 2 == 0 && (false
#if defined(__ARM_FEATURE_MATMUL_INT8)
      || sizeof(T) == 1
#endif
#if defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
      || sizeof(T) == 2
#endif
  );
  // VNNI takes the right operand as unsigned, so 128 is added to it, and each row's sums start that much lower.
  static constexpr bool IS_BIASED = GROUP == 4 && BYTE_DOT == 'u';
  static constexpr int width = LANES, rows = ROWS, vectors = VECTORS, columns = VECTORS * LANES, depth = DEPTH / 2 * 2;
  static constexpr int64_t cached = CACHE_KB * 256;
  static KW_INLINE Sums dot(Sums sums, Words left, Words right) {
    if constexpr (GROUP == 4) return dot_of_bytes(sums, right, left);
    else if constexpr (sizeof(T) == 1) return dot_of_shorts(sums, left, right);
#if defined(__AVX512BF16__) && defined(__AVX512VL__)
    else asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
#else
#if defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
    else if constexpr (LANES == 4) asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(left), "w"(right));
#endif
    else sums += bit_cast<Sums>(left << 16) * bit_cast<Sums>(right << 16) + bit_cast<Sums>(left & ~0xffff) * bit_cast<Sums>(right & ~0xffff);
#endif
    return sums;
  }
  // The words of one line, of which `count` elements exist.
  static KW_INLINE Words along_sum(const T* from, int64_t stride, int64_t count) {
    using Part = std::conditional_t<GROUP == 4, int8_t, int16_t>;
    using Held = vec<std::conditional_t<sizeof(T) == 1, int8_t, int16_t>, GROUP * LANES>;
    Held held = {};
    if (stride == 1 && count >= GROUP * LANES) std::memcpy(&held, from, sizeof held);
    else for (int j = 0; j < smaller(count, GROUP * LANES); ++j) held[j] = bit_cast<element<Held>>(from[j * stride]);
    return bit_cast<Words>(convert<vec<Part, GROUP * LANES>>(held));
  }
  // One word of each of `lines` neighbouring lines.
  static KW_INLINE Words across_lines(const T* from, int64_t stride, int64_t count, int64_t lines) {
    using Bits = std::conditional_t<sizeof(T) == 1, int8_t, int16_t>;
    Words words = {};
    for (int j = 0; j < smaller(count, GROUP); ++j) {
      const Words part = convert<Words>(load(reinterpret_cast<const Bits*>(from + j * stride), first_lanes<LANES>(lines)));
      words |= (part & ((1 << 32 / GROUP) - 1)) << 32 / GROUP * j;
    }
    return words;
  }
};

// What a thread works through at once, in words and sums, and its scratch for that.
template <class Tile>
struct DotBlocks {
  // The last word of a packed row is what its sums start from.
  static constexpr int64_t pitch = (Tile::depth + 2 * Tile::width - 1) / Tile::width * Tile::width;
  int64_t rows, columns;
  explicit DotBlocks(const Product& shape)
      : rows(round_up(smaller(shape.m, 512), Tile::rows)), columns(round_up(smaller(shape.n, 1024), Tile::columns)) {}
  int64_t packed_columns() const { return smaller(columns, round_up(Tile::cached / pitch, Tile::columns)); }
  int64_t size() const { return (rows + packed_columns()) * pitch + rows * columns; }
};

template <class Tile>
inline size_t dots_product_scratch(const Product& shape) {
  return most_threads() * DotBlocks<Tile>(shape).size() * 4;
}

template <class Tile>
inline void pack_dot_rows(int* to, const typename Tile::Element* from, Strides strides, int64_t rows, int64_t depth) {
  using Words = typename Tile::Words;
  constexpr int64_t W = Tile::width, PITCH = DotBlocks<Tile>::pitch;
  std::fill(to + rows * PITCH, to + round_up(rows, Tile::rows) * PITCH, 0);
  for (int64_t i = 0; i < rows; ++i, to += PITCH, from += strides.row) {
    Words bias = {};
    for (int64_t k = 0; k < depth; k += W * Tile::GROUP) {
      const Words words = Tile::along_sum(from + k * strides.column, strides.column, depth - k);
      store(to + k / Tile::GROUP, words, All<W>{});
      if constexpr (Tile::IS_BIASED) bias = dot_of_bytes(bias, Words{} + int(0x80808080), words);
    }
    to[PITCH - 1] = -across_lanes<Plus>(bias);
  }
}

// Into panels of a tile's columns, each DotBlocks::pitch words deep.
template <class Tile>
inline void pack_dot_columns(int* to, const typename Tile::Element* from, Strides strides, int64_t depth, int64_t columns) {
  using Words = typename Tile::Words;
  constexpr int64_t W = Tile::width, GROUP = Tile::GROUP, COLUMNS = Tile::columns;
  for (int64_t j = 0; j < columns; j += W)
    for (int64_t k = 0; k < depth; k += W * GROUP) {
      const auto* corner = from + k * strides.row + j * strides.column;
      Words square[W];
      if (strides.row == 1) {
#pragma GCC unroll 16
        for (int n = 0; n < W; ++n) {
          // Past the last column, that column again: its sums are never stored.
          const auto* line = corner + smaller(n, columns - 1 - j) * strides.column;
          prefetch(line + W * strides.column);
          square[n] = Tile::along_sum(line, 1, depth - k);
        }
        transpose_square(square);
      } else {
        for (int n = 0; n < W; ++n)
          square[n] = Tile::across_lines(corner + n * GROUP * strides.row, strides.row, depth - k - n * GROUP, columns - j);
      }
      int* panel = to + j / COLUMNS * COLUMNS * DotBlocks<Tile>::pitch + k / GROUP * COLUMNS + j % COLUMNS;
#pragma GCC unroll 16
      for (int n = 0; n < W; ++n) {
        // A square of sums takes two words of each of two columns.
        if constexpr (Tile::HAS_SQUARES) store(panel + n * COLUMNS, n % 2 ? zipped<1>(square[n & ~1], square[n]) : zipped<0>(square[n], square[n | 1]), All<W>{});
        else store(panel + n * COLUMNS, square[n] ^ (Tile::IS_BIASED ? int(0x80808080) : 0), All<W>{});
      }
    }
}

// A tile of ROWS x VECTORS vectors of sums. With smmla or bfmmla, each vector is a square of two rows and two columns.
template <class Tile, int VECTORS>
KW_INLINE void dot_tile(typename Tile::Sums (&sums)[Tile::rows][VECTORS], const int* left, const int* right, int64_t words) {
  using Words = typename Tile::Words;
  constexpr int64_t W = Tile::width, PITCH = DotBlocks<Tile>::pitch, STEP = 1 + Tile::HAS_SQUARES;
#pragma GCC unroll 2
  for (int64_t k = 0; k < words; k += STEP) {
    Words across[STEP][VECTORS];
#pragma GCC unroll 16
    for (int v = 0; v < STEP * VECTORS; ++v) across[v / VECTORS][v % VECTORS] = load(right + (k + v / VECTORS) * Tile::columns + v % VECTORS * W, All<W>{});
#pragma GCC unroll 16
    for (int i = 0; i < Tile::rows; i += STEP) {
      const int* own = left + i * PITCH + k;
      Words factor;
      if constexpr (Tile::HAS_SQUARES) std::memcpy(&factor, own, 8), std::memcpy(reinterpret_cast<char*>(&factor) + 8, own + PITCH, 8);
      else factor = splat<Words>(*own);
#pragma GCC unroll 16
      for (int v = 0; v < STEP * VECTORS; ++v) {
        auto& sum = sums[i + v / VECTORS][v % VECTORS];
#if defined(__aarch64__)
        const Words other = across[v / VECTORS][v % VECTORS];
        if constexpr (Tile::HAS_SQUARES && Tile::GROUP == 4) asm("smmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(factor), "w"(other));
        else if constexpr (Tile::HAS_SQUARES) asm("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(factor), "w"(other));
        else
#endif
        sum = Tile::dot(sum, factor, across[0][v]);
      }
    }
  }
  if constexpr (Tile::HAS_SQUARES) {
    using Pairs = vec<int64_t, 2>;
    for (int i = 0; i < Tile::rows; i += 2)
      for (int v = 0; v < VECTORS; ++v) {
        const Pairs first = bit_cast<Pairs>(sums[i][v]), second = bit_cast<Pairs>(sums[i + 1][v]);
        sums[i][v] = bit_cast<typename Tile::Sums>(zipped<0>(first, second));
        sums[i + 1][v] = bit_cast<typename Tile::Sums>(zipped<1>(first, second));
      }
  }
}

// Multiplies packed rows by packed columns, into whole tiles of `sums` or, if `adds`, onto them.
template <class Tile, class Sum>
static __attribute__((noinline)) void dot_packed(const int* left, const int* right, Sum* sums, int64_t pitch, int64_t rows,
                                                 int64_t columns, int64_t words, bool adds) {
  constexpr int64_t W = Tile::width, PITCH = DotBlocks<Tile>::pitch;
  const auto tile = [&](int64_t i, int64_t j, auto vectors) KW_ALWAYS {
    typename Tile::Sums own[Tile::rows][vectors] = {};
    dot_tile<Tile>(own, left + i * PITCH, right + j / Tile::columns * Tile::columns * PITCH + j % Tile::columns, words);
#pragma GCC unroll 16
    for (int row = 0; row < Tile::rows; ++row)
#pragma GCC unroll 16
      for (int v = 0; v < vectors; ++v) {
        Sum* to = sums + (i + row) * pitch + j + v * W;
        if constexpr (Tile::IS_BIASED) own[row][v] += left[(i + row + 1) * PITCH - 1];
        store(to, adds ? own[row][v] + load(to, All<W>{}) : own[row][v], All<W>{});
      }
  };
  for (int64_t i = 0; i < rows; i += Tile::rows) {
    int64_t j = 0;
    for (; j + Tile::columns <= columns; j += Tile::columns) tile(i, j, std::integral_constant<int, Tile::vectors>());
    for (; j < columns; j += W) tile(i, j, std::integral_constant<int, 1>());
  }
}

template <class Tile, class T, class R>
inline int dots_product(const Product& shape, const T* a, const T* b, R* result, void* scratch) {
  constexpr int64_t DEPTH = Tile::depth * Tile::GROUP, PITCH = DotBlocks<Tile>::pitch;
  const DotBlocks<Tile> blocks(shape);
  const int threads = threads_for(double(shape.batch) * shape.m * shape.n * shape.k / Tile::GROUP);
  for_pieces<Tile::rows, Tile::width>(shape, threads, [&](int64_t matrix, Range rows, Range columns) {
    int *left = static_cast<int*>(scratch) + omp_get_thread_num() * blocks.size(), *right = left + blocks.rows * PITCH;
    auto* sums = reinterpret_cast<typename Tile::Sum*>(right + blocks.packed_columns() * PITCH);
    for (int64_t i = rows.first; i < rows.last; i += blocks.rows)
      for (int64_t j = columns.first; j < columns.last; j += blocks.columns) {
        const int64_t height = smaller(rows.last - i, blocks.rows), width = smaller(columns.last - j, blocks.columns);
        for (int64_t k = 0; k < shape.k; k += DEPTH) {
          const int64_t depth = smaller(shape.k - k, DEPTH);
          pack_dot_rows<Tile>(left, a + matrix * shape.a.batch + i * shape.a.row + k * shape.a.column, shape.a, height, depth);
          for (int64_t first = 0; first < width; first += blocks.packed_columns()) {
            const int64_t count = smaller(width - first, blocks.packed_columns());
            const T* corner = b + matrix * shape.b.batch + k * shape.b.row + (j + first) * shape.b.column;
            pack_dot_columns<Tile>(right, corner, shape.b, depth, count);
            dot_packed<Tile>(left, right, sums + first, blocks.columns, height, count, divide_up(depth, Tile::GROUP), k > 0);
          }
        }
        for (int64_t row = 0; row < height; ++row)
          copy_sums<Tile>(result + (matrix * shape.m + i + row) * shape.n + j, sums + row * blocks.columns, width);
      }
  });
  return Status::OK;
}

}  // namespace kw
