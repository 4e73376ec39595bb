// Widening dot products on a CPU. Each uses an instruction only where the compiler was told that the target has it.
#pragma once

namespace kw {

// Adds to each lane the two products of its 16-bit halves.
template <class Ints>
KW_INLINE Ints dot_of_shorts(Ints sums, Ints a, Ints b) {
#if defined(__AVX2__)
  if constexpr (sizeof(Ints) >= 16) {
    asm("vpmaddwd %2, %1, %0" : "=v"(a) : "v"(a), "vm"(b));
    sums += a;
    asm("" : "+v"(sums));  // Or the compiler regroups the additions, and runs out of registers.
    return sums;
  }
#elif defined(__SSE2__)
  if constexpr (sizeof(Ints) == 16) {
    asm("pmaddwd %1, %0" : "+x"(a) : "x"(b));
    return sums + a;
  }
#endif
  return sums + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}

#if defined(__AVX2__)
// The saturating sums of two products of unsigned bytes by signed ones.
template <class Ints>
KW_INLINE auto pairs_of_bytes(Ints a, Ints b) {
  asm("vpmaddubsw %2, %1, %0" : "=v"(a) : "v"(a), "vm"(b));
  return bit_cast<vec<int16_t, 2 * lanes<Ints>>>(a);
}
#endif

// Whether one instruction multiplies four bytes, and whether that takes one side as unsigned.
#if defined(__AVX512VNNI__) && defined(__AVX512VL__) || defined(__AVXVNNI__)
constexpr int BYTE_DOT = 'u';
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr int BYTE_DOT = 's';
#else
constexpr int BYTE_DOT = 0;
#endif

// Adds to each lane the four products of its bytes. Those of b are signed. Those of a are as BYTE_DOT says, or else
// below 128, since AVX2's pairs of products would saturate.
template <class Ints>
KW_INLINE Ints dot_of_bytes(Ints sums, Ints a, Ints b) {
  if constexpr (sizeof(Ints) >= 16) {
#if defined(__AVX512VNNI__) && defined(__AVX512VL__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "vm"(b));
    return sums;
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "xm"(b));
    return sums;
#elif defined(__AVX2__)
    return dot_of_shorts(sums, bit_cast<Ints>(pairs_of_bytes(a, b)), Ints{} + 0x10001);
#elif defined(__aarch64__)
    if constexpr (sizeof(Ints) > 16 && sizeof(Ints) == REGISTER_BYTES) {
      asm("sdot %0.s, %1.b, %2.b" : "+w"(sums) : "w"(a), "w"(b));
      return sums;
    } else if constexpr (sizeof(Ints) > 16) {
      struct Halves { vec<int, lanes<Ints> / 2> low, high; };
      const Halves own = bit_cast<Halves>(sums), left = bit_cast<Halves>(a), right = bit_cast<Halves>(b);
      return bit_cast<Ints>(Halves{dot_of_bytes(own.low, left.low, right.low), dot_of_bytes(own.high, left.high, right.high)});
    } else if constexpr (BYTE_DOT == 's') {
      asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
      return sums;
    } else {
      Ints low, high;
      asm("smull %0.8h, %2.8b, %3.8b\n\tsmull2 %1.8h, %2.16b, %3.16b\n\tsaddlp %0.4s, %0.8h\n\tsaddlp %1.4s, %1.8h\n\t"
          "addp %0.4s, %0.4s, %1.4s" : "=&w"(low), "=&w"(high) : "w"(a), "w"(b));
      return sums + low;
    }
#endif
  }
  for (int shift = 0; shift < 32; shift += 8)
    sums += (BYTE_DOT == 'u' ? a >> shift & 255 : a << (24 - shift) >> 24) * (b << (24 - shift) >> 24);
  return sums;
}

// The same for any signed bytes.
template <class Ints>
KW_INLINE Ints dot_of_signed_bytes(Ints sums, Ints a, Ints b) {
#if defined(__x86_64__)
  if constexpr (BYTE_DOT == 'u') {
    const Ints bias = Ints{} + int(0x80808080);
    return dot_of_bytes(sums, a ^ bias, b) - dot_of_bytes(Ints{}, bias, b);
  }
  using Shorts = vec<int16_t, 2 * lanes<Ints>>;
#if defined(__AVX2__)
  if constexpr (sizeof(Ints) >= 16) {
    // Neither part saturates. Two products sum to between -32512 and 32768, so their negative fits 16 bits.
    const Shorts negated = pairs_of_bytes(a & int(0x80808080), b) - pairs_of_bytes(a & 0x7f7f7f7f, b);
    return dot_of_shorts(sums, bit_cast<Ints>(negated), Ints{} - 1);
  }
#endif
  const auto odd = [](Ints bytes) KW_ALWAYS { return bit_cast<Ints>(bit_cast<Shorts>(bytes) >> 8); };
  return dot_of_shorts(dot_of_shorts(sums, odd(a), odd(b)), odd(a << 8), odd(b << 8));
#else
  return dot_of_bytes(sums, a, b);
#endif
}

// Some bits of each byte of the weights, XORed with FLIP. A whole byte is signed, and any other field is not.
template <int SHIFT, int WIDTH, int FLIP>
struct Bits {
  static KW_INLINE int of(uint8_t byte) { return int8_t((byte >> SHIFT & ((1 << WIDTH) - 1)) ^ FLIP); }
  static constexpr int most = (1 << WIDTH) - 1;
  template <class Ints>
  static KW_INLINE Ints codes(Ints bytes) { return (bytes >> SHIFT & int(most * 0x1010101u)) ^ int(FLIP * 0x1010101u); }
};

// Adds to each lane the products of each Field of its bytes with that field's plane.
template <class... Field, class Ints, class... Plane>
KW_INLINE Ints dot_of_fields(Ints sums, Ints bytes, Plane... planes) {
#if defined(__AVX2__)
  if constexpr (!BYTE_DOT && sizeof(Ints) >= 16 && (Field::most + ...) <= 128)
    return dot_of_shorts(sums, bit_cast<Ints>((pairs_of_bytes(Field::codes(bytes), planes) + ...)), Ints{} + 0x10001);
#endif
  ((sums = Field::most == 255 ? dot_of_signed_bytes(sums, Field::codes(bytes), planes)
                              : dot_of_bytes(sums, Field::codes(bytes), planes)), ...);
  return sums;
}

// The sum over COUNT bytes of the weights of each Field times the int8 of its own plane.
template <int COUNT, class... Field, class... Plane>
KW_INLINE int sum_of_bytes(const void* weights, const Plane*... planes) {
  int sum = 0;
  for (int j = 0; j < COUNT; ++j) sum += ((Field::of(static_cast<const uint8_t*>(weights)[j]) * planes[j]) + ...);
  return sum;
}

// A vector of words at any address, of which only the first `count` are read.
template <int W>
KW_INLINE vec<int, W> load_words(const void* from, int64_t count) {
  vec<int, W> words = {};
#if defined(__AVX512VL__)
  if constexpr (W >= 4) {
    if (count < W) {
      asm("vmovdqu32 %1, %0%{%2%}%{z%}"
          : "=v"(words) : "m"(*static_cast<const char(*)[4 * W]>(from)), "Yk"(count > 0 ? (1u << count) - 1 : 0));
      return words;
    }
  }
#endif
  if (count >= W) std::memcpy(&words, from, sizeof words);
  else if (count > 0) std::memcpy(&words, from, 4 * count);
  return words;
}

// The sums of neighbouring lanes, of a followed by b.
template <class Ints>
KW_INLINE Ints add_neighbours(Ints a, Ints b) {
#if defined(__aarch64__)
  if constexpr (sizeof(Ints) == 16) {
    asm("addp %0.4s, %0.4s, %1.4s" : "+w"(a) : "w"(b));
    return a;
  }
#endif
  return slice<0, 2>(a, b) + slice<1, 2>(a, b);
}

// Lane j gets the sum of words WORDS j to WORDS (j + 1), where add(sums, first) adds those from `first` on.
template <int W, int WORDS, int RUN, class Add>
KW_INLINE vec<int, W> sums_of_words(int first, Add add) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (W == 8 && WORDS == 4 * RUN) {
    // Shuffles within 16 bytes are the cheap ones, so the lanes are put in order only at the end.
    const auto within = [](vec<int, W> a, vec<int, W> b) KW_ALWAYS {
      vec<int, W> even, odd;
      asm("vshufps $0x88, %3, %2, %0\n\tvshufps $0xdd, %3, %2, %1" : "=&x"(even), "=x"(odd) : "x"(a), "x"(b));
      return even + odd;
    };
    struct InOrder { static constexpr int of(int j) { return j % 2 * 4 + j / 2; } };
    const auto run = [&](int n) KW_ALWAYS { return sums_of_words<W, RUN, RUN>(first + n * RUN * W, add); };
    const auto sums = within(within(run(0), run(1)), within(run(2), run(3)));
    return shuffled<InOrder>(sums, sums, std::make_index_sequence<W>());
  }
#endif
  if constexpr (WORDS > RUN) {
    const auto low = sums_of_words<W, WORDS / 2, RUN>(first, add);
    return add_neighbours(low, sums_of_words<W, WORDS / 2, RUN>(first + WORDS / 2 * W, add));
  } else {
    vec<int, W> sums = {};
#pragma GCC unroll 8
    for (int vector = 0; vector < RUN; ++vector) sums = add(sums, first + vector * W);
    return sums;
  }
}

// A sum_of_bytes in each lane, of runs that follow each other. COUNT is a power of two.
template <int COUNT, class... Field, class Live, class... Plane>
KW_INLINE auto sums_of_bytes(Live live, const void* weights, const Plane*... planes) {
  constexpr int W = Live::width, WORDS = COUNT / 4;
  const int words = __builtin_popcount(live.bits) * WORDS;
  return sums_of_words<W, WORDS, (WORDS > W ? WORDS / W : 1)>(0, [&](vec<int, W> sums, int first) KW_ALWAYS {
    const char* from = static_cast<const char*>(weights) + 4 * first;
    if (W >= 8 && first % 16 == 0) __builtin_prefetch(from + 4096);
    return dot_of_fields<Field...>(sums, load_words<W>(from, words - first), load_words<W>(planes + 4 * first, words - first)...);
  });
}

}  // namespace kw
