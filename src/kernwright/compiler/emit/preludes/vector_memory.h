// Loops, loads and stores for tuned CPU kernels.
#pragma once

namespace kw {

// The live lanes of a vector: all of them, which costs nothing, or those whose bit is set.
template <int W>
struct All {
  static constexpr int width = W;
  static constexpr uint32_t bits = (1u << W) - 1;
};

template <int W>
struct Some {
  static constexpr int width = W;
  uint32_t bits;
};

// Calls body(position, lanes, slot) for each vector of [first, last). Slots take turns, so that each can
// have running totals of its own.
template <int W, int UNROLL, class Body>
KW_INLINE void for_vectors(int64_t first, int64_t last, Body body) {
  for (; first + UNROLL * W <= last; first += UNROLL * W) {
#pragma GCC unroll 8
    for (int slot = 0; slot < UNROLL; ++slot) body(first + slot * W, All<W>{}, slot);
  }
  for (; first < last; first += W) body(first, Some<W>{last - first < W ? (1u << (last - first)) - 1 : All<W>::bits}, 0);
}

// Starts with a short vector if that aligns the others in `row`.
template <int W, int UNROLL, class T, class Body>
KW_INLINE void for_aligned_vectors(const T* row, int64_t first, int64_t last, Body body) {
  const int64_t head = smaller(int64_t(-uintptr_t(row + first) / sizeof(T) % W), last - first);
  if (head > 0) body(first, Some<W>{(1u << head) - 1}, 0);
  for_vectors<W, UNROLL>(first + head, last, body);
}

// Calls body(position, lanes, slot) with a new slot for each vector.
template <int W, class Body>
KW_INLINE void for_tile(int64_t first, int64_t last, Body body) {
  int slot = 0;
  for (; first + W <= last; first += W) body(first, All<W>{}, slot++);
  if (first < last) body(first, Some<W>{(1u << (last - first)) - 1}, slot);
}

struct Range {
  int64_t first, last;
};

// One of `pieces` even pieces of [0, size), cut at multiples of UNIT.
template <int UNIT>
inline Range share(int64_t size, int64_t piece, int64_t pieces) {
  const int64_t units = (size + UNIT - 1) / UNIT;
  return {smaller(units * piece / pieces * UNIT, size), smaller(units * (piece + 1) / pieces * UNIT, size)};
}

template <class Live>
KW_INLINE Some<Live::width> only_if(bool condition, Live live) {
  return {condition ? live.bits : 0};
}

// The lanes j in which value + STEP * j is not negative.
template <int STEP, class Live>
KW_INLINE Some<Live::width> while_nonnegative(Live live, int64_t value) {
  constexpr int64_t W = Live::width;
  if constexpr (STEP > 0) return {value >= 0 ? live.bits : live.bits & (~0u << smaller((STEP - 1 - value) / STEP, W))};
  else return {value < 0 ? 0 : live.bits & ~(~0u << smaller(value / -STEP + 1, W))};
}

template <class V, size_t... J>
KW_INLINE V lane_numbers(std::index_sequence<J...>) {
  return V{element<V>(J)...};
}

template <class V>
KW_INLINE V ramp(int64_t start, int64_t step) {
  return splat<V>(start) + lane_numbers<V>(std::make_index_sequence<lanes<V>>()) * element<V>(step);
}

// All bits set in the live lanes, in lanes as wide as T.
template <class T = int, class Live>
KW_INLINE auto mask_of(Live live) {
  using Ints = vec<int, Live::width>;
  const Ints mask = (splat<Ints>(live.bits) & (1 << ramp<Ints>(0, 1))) != 0;
  return __builtin_convertvector(mask, decltype(vec<T, Live::width>{} < 0));
}

template <class V, class Live>
KW_INLINE V or_else(V values, Live live, element<V> fill) {
  if constexpr (std::is_empty_v<Live>) return values;
#if defined(__AVX512VL__)
  if constexpr (sizeof(V) >= 16 && sizeof(element<V>) == 4) {
    asm("vpblendmd %0, %1, %0%{%2%}" : "+v"(values) : "v"(splat<V>(fill)), "Yk"(live.bits));
    return values;
  }
#endif
  return mask_of<element<V>>(live) ? values : splat<V>(fill);
}

// g++ takes a vector apart unless its integers change their size by one step at a time.
template <class To, class From>
KW_INLINE To convert(From from) {
  using Old = element<From>;
  using New = element<To>;
  constexpr int W = lanes<From>;
  constexpr bool widens = sizeof(Old) < 4 && sizeof(New) >= 4 && std::is_integral_v<Old>;
  constexpr bool narrows = sizeof(Old) == 4 && sizeof(New) == 1 && std::is_integral_v<Old>;
#if defined(__AVX2__) && !defined(__clang__)
#if defined(__AVX512F__)
  constexpr bool fills_a_register = W == 8 || W == 16;
#else
  constexpr bool fills_a_register = W == 8;
#endif
  if constexpr (widens && sizeof(Old) == 1 && fills_a_register) {
    vec<int, W> wide;
    if constexpr (std::is_signed_v<Old>) asm("vpmovsxbd %1, %0" : "=v"(wide) : "vm"(from));
    else asm("vpmovzxbd %1, %0" : "=v"(wide) : "vm"(from));
    return __builtin_convertvector(wide, To);
  } else
#endif
  if constexpr (widens) {
    const auto shorts = __builtin_convertvector(from, vec<std::conditional_t<sizeof(Old) == 1, int16_t, Old>, W>);
    return __builtin_convertvector(__builtin_convertvector(shorts, vec<int, W>), To);
  } else if constexpr (narrows)
    return __builtin_convertvector(__builtin_convertvector(from, vec<int16_t, W>), To);
  else
    return __builtin_convertvector(from, To);
}

// Lane j is lane Pick::of(j) of a followed by b.
template <class Pick, class V, size_t... J>
KW_INLINE V shuffled(V a, V b, std::index_sequence<J...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::of(J)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::of(J)...});
#endif
}

// Lane j is lane START + STEP * j of a followed by b.
template <int START, int STEP, class V>
KW_INLINE V slice(V a, V b) {
  struct Pick { static constexpr int of(int j) { return START + STEP * j; } };
  return shuffled<Pick>(a, b, std::make_index_sequence<lanes<V>>());
}

// Only a whole vector's loop is unrolled. A branch for each lane would make the code six times as large.
template <class V, class Live, class Function>
KW_INLINE V from_lanes(Live live, Function function) {
  V values = {};
  if (live.bits == All<Live::width>::bits) {
    for (int j = 0; j < Live::width; ++j) values[j] = function(j);
    return values;
  }
  element<V> some[Live::width] = {};
  for (uint32_t bits = live.bits; bits; bits &= bits - 1) some[__builtin_ctz(bits)] = function(__builtin_ctz(bits));
  std::memcpy(&values, some, sizeof values);
  return values;
}

// How memory holds an element of type T.
template <class T>
using raw = std::conditional_t<std::is_class_v<T> || std::is_same_v<T, bool>, std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>, T>;

template <class Half>
constexpr bool is_bf16 = Half::exponent_bits == 8;

template <class T, int W>
KW_INLINE auto widened(vec<raw<T>, W> held) {
  if constexpr (std::is_same_v<T, bool>) {
    return convert<vec<int, W>>(held) != 0;
  } else if constexpr (!std::is_class_v<T>) {
    return held;
  } else if constexpr (sizeof(T) == 1) {
    return T::Format::template decode<vec<float, W>>(convert<vec<uint32_t, W>>(held));
  } else {
    vec<float, W> values;
#if defined(__AVX2__) && defined(__F16C__)
    if constexpr (W >= 8) {
      if constexpr (!is_bf16<T>) asm("vcvtph2ps %1, %0" : "=v"(values) : "vm"(held));
      else asm("vpmovzxwd %1, %0\n\tvpslld $16, %0, %0" : "=v"(values) : "vm"(held));
      return values;
    }
#endif
    if constexpr (is_bf16<T>) return bit_cast<vec<float, W>>(convert<vec<uint32_t, W>>(held) << 16);
#if defined(__aarch64__)
    if constexpr (W == 4) asm("fcvtl %0.4s, %1.4h" : "=w"(values) : "w"(held));
    else values = convert<vec<float, W>>(bit_cast<vec<__fp16, W>>(held));
#else
    for (int j = 0; j < W; ++j) values[j] = float(bit_cast<T>(held[j]));
#endif
    return values;
  }
}

// The upper halves are the nearest bfloat16s.
template <class V>
KW_INLINE vec<uint32_t, lanes<V>> bf16_words(V values) {
  const auto words = bit_cast<vec<uint32_t, lanes<V>>>(values);
  return values != values ? 0x7fc00000u : words + 0x7fffu + (words >> 16 & 1u);
}

template <class T, class V>
KW_INLINE vec<raw<T>, lanes<V>> narrowed(V values) {
  constexpr int W = lanes<V>;
  vec<raw<T>, W> held;
  if constexpr (std::is_same_v<T, bool>) {
    return convert<decltype(held)>(-values);
  } else if constexpr (!std::is_class_v<T>) {
    return values;
  } else if constexpr (sizeof(T) == 1) {
    return convert<decltype(held)>(T::Format::template encode<vec<uint32_t, W>>(values));
  } else if constexpr (is_bf16<T>) {
#if defined(__AVX512BF16__) && defined(__AVX512DQ__)
    if constexpr (W == 16) {
      // The instruction takes subnormals for zero.
      if (__builtin_expect(!__builtin_ia32_fpclassps512_mask(values, /*subnormal*/ 0x20, -1), 1)) {
        asm("vcvtneps2bf16 %1, %0" : "=v"(held) : "v"(values));
        return held;
      }
    }
#endif
    const auto rounded = bf16_words(values) >> 16;
#if defined(__AVX512F__)
    if constexpr (W == 16) {
      asm("vpmovdw %1, %0" : "=v"(held) : "v"(rounded));
      return held;
    }
#endif
    return convert<decltype(held)>(rounded);
  } else {
#if defined(__F16C__)
    if constexpr (W >= 8) {
      asm("vcvtps2ph $0, %1, %0" : "=v"(held) : "v"(values));
      return held;
    }
#endif
#if defined(__aarch64__)
    if constexpr (W == 4) asm("fcvtn %0.4h, %1.4s" : "=w"(held) : "w"(values));
    else held = bit_cast<decltype(held)>(convert<vec<__fp16, W>>(values));
#else
    for (int j = 0; j < W; ++j) held[j] = T(values[j]).bits;
#endif
    return held;
  }
}

template <class T, class V>
KW_INLINE V rounded_to(V values) {
  if constexpr (sizeof(T) == 1) return widened<T, lanes<V>>(narrowed<T>(values));
  else if constexpr (is_bf16<T>) return bit_cast<V>(bf16_words(values) & 0xffff0000u);
  else return widened<T, lanes<V>>(narrowed<T>(values));
}

// The bits that the values have as From, read as To.
template <class From, class To, class V>
KW_INLINE auto reinterpreted(V values) {
  return widened<To, lanes<V>>(bit_cast<vec<raw<To>, lanes<V>>>(narrowed<From>(values)));
}

// As in PyTorch, a count that is negative or too large shifts every bit out.
template <class V>
KW_INLINE V shift_left(V values, V counts) {
  using Unsigned = vec<std::make_unsigned_t<element<V>>, lanes<V>>;
  constexpr element<V> LAST = 8 * sizeof(element<V>) - 1;
  return (counts & LAST) == counts ? bit_cast<V>(bit_cast<Unsigned>(values) << bit_cast<Unsigned>(counts & LAST)) : V{};
}

template <class V>
KW_INLINE V shift_right(V values, V counts) {
  constexpr element<V> LAST = 8 * sizeof(element<V>) - 1;
  return (counts & LAST) == counts ? values >> (counts & LAST) : values >> LAST >> 1;
}

// Dead lanes are zero, and their memory is not touched.
template <class T, class Live>
KW_INLINE vec<raw<T>, Live::width> load_raw(const T* from, Live live) {
  using Held = vec<raw<T>, Live::width>;
  Held held = {};
#if defined(__AVX512BW__) && defined(__AVX512VL__)
  if constexpr (sizeof(Held) >= 16 && sizeof(Held) <= 64 && !std::is_empty_v<Live>) {
    asm("vmovdqu%c3 %1, %0%{%2%}%{z%}"
        : "=v"(held) : "m"(*reinterpret_cast<const char(*)[sizeof(Held)]>(from)), "Yk"(live.bits), "i"(8 * sizeof(T)));
    return held;
  }
#endif
  if (live.bits == All<Live::width>::bits) {
    std::memcpy(&held, from, sizeof held);
    return held;
  }
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(Held) >= 16 && sizeof(Held) <= 32 && sizeof(T) >= 4) {
    asm("vmaskmovps %1, %2, %0"
        : "=x"(held) : "m"(*reinterpret_cast<const char(*)[sizeof(Held)]>(from)), "x"(mask_of<T>(live)));
    return held;
  }
#endif
  return from_lanes<Held>(live, [&](int j) { return bit_cast<raw<T>>(from[j]); });
}

template <class T, class Live>
KW_INLINE auto load(const T* from, Live live) {
  return widened<T, Live::width>(load_raw(from, live));
}

template <class T, class Live, class Fill>
KW_INLINE auto load(const T* from, Live live, Fill fill) {
  return or_else(load(from, live), live, std::is_same_v<T, bool> ? -fill : fill);
}

template <class T, class Live, class Fill = bool>
KW_INLINE auto load_strided(const T* from, int64_t stride, Live live, Fill fill = false) {
  const auto element_at = [&](int j) { return bit_cast<raw<T>>(from[j * stride]); };
  const auto values = widened<T, Live::width>(from_lanes<vec<raw<T>, Live::width>>(live, element_at));
  return fill ? or_else(values, live, std::is_same_v<T, bool> ? -fill : fill) : values;
}

template <class T, class Live, class Fill = bool>
KW_INLINE auto load_every_other(const T* from, Live live, Fill fill = false) {
  constexpr int W = Live::width;
  if (live.bits == All<W>::bits) {
    // The second vector starts one early, so that it ends at the last element wanted.
    struct Pick { static constexpr int of(int j) { return 2 * j + (2 * j >= W); } };
    return shuffled<Pick>(load(from, All<W>{}), load(from + W - 1, All<W>{}), std::make_index_sequence<W>());
  }
  uint32_t spread = live.bits;
  spread = (spread | spread << 8) & 0x00ff00ff, spread = (spread | spread << 4) & 0x0f0f0f0f;
  spread = (spread | spread << 2) & 0x33333333, spread = (spread | spread << 1) & 0x55555555;
  const auto values = slice<0, 2>(load(from, Some<W>{spread & All<W>::bits}), load(from + W, Some<W>{spread >> W}));
  return fill ? or_else(values, live, std::is_same_v<T, bool> ? -fill : fill) : values;
}

template <class T, class Live, class Fill = bool>
KW_INLINE auto load_reversed(const T* from, Live live, Fill fill = false) {
  constexpr int W = Live::width;
  if (live.bits != All<W>::bits) return load_strided(from, -1, live, fill);
  const auto values = load(from - (W - 1), All<W>{});
  return slice<W - 1, -1>(values, values);
}

// A table of COUNT entries, at each lane's position. One that fits two registers is shuffled.
// If COUNT is a power of two, the higher bits of a position are ignored.
template <int COUNT, class T, class Positions>
KW_INLINE auto look_up(const T* table, Positions positions) {
  constexpr int W = lanes<Positions>;
  const auto at = convert<vec<int, W>>(positions);
  if constexpr (COUNT <= 2 * W) {
    vec<T, W> halves[2] = {};
    std::memcpy(halves, table, COUNT * sizeof(T));
#if defined(__AVX2__)
    if constexpr (W >= 8 && W * sizeof(T) <= REGISTER_BYTES) {
      for (int n = 0; n * W < COUNT; ++n) asm("vpermps %2, %1, %0" : "=v"(halves[n]) : "v"(at), "v"(halves[n]));
      return COUNT <= W ? halves[0] : at << (31 - __builtin_ctz(W)) < 0 ? halves[1] : halves[0];
    }
#endif
#if !defined(__clang__)
    return COUNT <= W ? __builtin_shuffle(halves[0], at) : __builtin_shuffle(halves[0], halves[1], at);
#endif
  }
  return from_lanes<vec<T, W>>(All<W>{}, [&](int j) { return table[uint32_t(at[j]) % COUNT]; });
}

// The vectors under a stencil's taps in one row: lane j reads the elements STRIDE * j + FIRST to LAST.
// Elements outside [low, high) are `fill`, and their memory is not touched.
template <class T, int W, int STRIDE, int FIRST, int LAST>
struct Window {
  using V = decltype(load(static_cast<const T*>(nullptr), All<W>{}));
  static constexpr int COUNT = (STRIDE * (W - 1) + LAST - FIRST) / W + 1;
  V parts[COUNT];
  template <class Live>
  KW_INLINE Window(const T* base, Live live, bool wanted, int64_t low, int64_t high, element<V> fill) {
    const int64_t end = smaller(high, STRIDE * (__builtin_popcount(live.bits) - 1) + LAST + 1) - FIRST;
    const int64_t start = low < FIRST ? 0 : low - FIRST;
    const uint64_t bits = wanted && start < end ? (uint64_t(2) << (end - 1)) - (uint64_t(1) << start) : 0;
#pragma GCC unroll 4
    for (int p = 0; p < COUNT; ++p) {
      const Some<W> inside = {uint32_t(bits >> p * W) & All<W>::bits};
      parts[p] = load(base + FIRST + p * W, inside);
      if (fill != 0) parts[p] = or_else(parts[p], inside, fill);
    }
  }
  template <int SHIFT, int P = COUNT - 1>
  KW_INLINE V at() const {
    struct Pick {
      static constexpr int of(int j) {
        const int position = STRIDE * j + SHIFT - FIRST;
        return position / W == P ? W + position % W : P == 1 ? position % W : j;
      }
    };
    if constexpr (P == 1) return shuffled<Pick>(parts[0], parts[1], std::make_index_sequence<W>());
    else return shuffled<Pick>(at<SHIFT, P - 1>(), parts[P], std::make_index_sequence<W>());
  }
};

template <class V, class Live, class Place>
KW_INLINE void store_lanes(V values, Live live, Place place) {
  using T = std::remove_pointer_t<decltype(place(0))>;
  const auto held = narrowed<T>(values);
  const auto store_lane = [&](int j) { *place(j) = bit_cast<T>(raw<T>(held[j])); };
  if (live.bits == All<Live::width>::bits) for (int j = 0; j < Live::width; ++j) store_lane(j);
  else for (uint32_t bits = live.bits; bits; bits &= bits - 1) store_lane(__builtin_ctz(bits));
}

template <class T, class V, class Live>
KW_INLINE void store(T* to, V values, Live live) {
  const auto held = narrowed<T>(values);
#if defined(__AVX512BW__) && defined(__AVX512VL__)
  if constexpr (sizeof held >= 16 && !std::is_empty_v<Live>) {
    asm("vmovdqu%c3 %1, %0%{%2%}"
        : "+m"(*reinterpret_cast<char(*)[sizeof held]>(to)) : "v"(held), "Yk"(live.bits), "i"(8 * sizeof(T)));
    return;
  }
#endif
  if (live.bits == All<Live::width>::bits) std::memcpy(static_cast<void*>(to), &held, sizeof held);
  else store_lanes(values, live, [&](int j) { return to + j; });
}

// The first lane goes to `to`, and the others below it.
template <class T, class V, class Live>
KW_INLINE void store_reversed(T* to, V values, Live live) {
  constexpr int W = Live::width;
  if (live.bits == All<W>::bits) store(to - (W - 1), slice<W - 1, -1>(values, values), All<W>{});
  else store_lanes(values, live, [&](int j) { return to - j; });
}

// The columns of a block become the rows of `at`.
template <int W, class T, int SIDE, int PITCH>
KW_INLINE void transpose(T (&at)[SIDE][PITCH], const T* from, int64_t stride, int64_t rows, int64_t columns) {
  using Held = vec<raw<T>, W>;
  struct Low { static constexpr int of(int j) { return j / 2 + j % 2 * W; } };
  struct High { static constexpr int of(int j) { return W / 2 + j / 2 + j % 2 * W; } };
  for (int64_t row = 0; row < rows; row += W) {
    for_tile<W>(0, columns, [&](int64_t column, auto live, int) KW_ALWAYS {
      Held block[W], next[W];
#pragma GCC unroll 16
      for (int i = 0; i < W; ++i) {
        __builtin_prefetch(from + (row + W + i) * stride + column, 0, 2);
        block[i] = load_raw(from + smaller(row + i, rows - 1) * stride + column, live);
      }
      // Interleaving the two halves of the rows log2(W) times transposes them.
#pragma GCC unroll 4
      for (int round = 1; round < W; round *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < W / 2; ++i) {
          next[2 * i] = shuffled<Low>(block[i], block[i + W / 2], std::make_index_sequence<W>());
          next[2 * i + 1] = shuffled<High>(block[i], block[i + W / 2], std::make_index_sequence<W>());
        }
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i) block[i] = next[i];
      }
#pragma GCC unroll 16
      for (int i = 0; i < W; ++i) std::memcpy(static_cast<void*>(&at[column + i][row]), &block[i], sizeof(Held));
    });
  }
}

// A store that bypasses the cache where the vector is whole and aligned.
template <class T, class V, class Live>
KW_INLINE void stream(T* to, V values, Live live) {
#if defined(__AVX__)
  const auto held = narrowed<T>(values);
  if constexpr (sizeof held >= 16) {
    if (live.bits == All<Live::width>::bits && uintptr_t(to) % sizeof held == 0) {
      asm("vmovntps %1, %0" : "=m"(*reinterpret_cast<char(*)[sizeof held]>(to)) : "v"(held));
      return;
    }
  }
#endif
  store(to, values, live);
}

// Makes a thread's streamed stores visible to the others.
KW_INLINE void finish_streams() {
#if defined(__AVX__)
  asm volatile("sfence" ::: "memory");
#endif
}

// Into the second level of cache, which leaves the first to the row in hand.
KW_INLINE void prefetch(const void* address, int64_t bytes_ahead = 0) {
  __builtin_prefetch(static_cast<const char*>(address) + bytes_ahead, 0, 2);
}

}  // namespace kw
