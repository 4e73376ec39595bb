// What CUDA and HIP source share.
#pragma once

namespace kw {

inline int64_t ceil_div(int64_t count, int64_t size) {
  return (count + size - 1) / size;
}

// Blocks for a loop that strides over the grid. One launch can have this many, of any size.
inline unsigned blocks_for(int64_t count, int threads) {
  constexpr int64_t most = (1 << 22) - 1;
  return unsigned(count < most * threads ? ceil_div(count, threads) : most);
}

inline bool fits_one_launch(int64_t blocks, int threads) {
  return blocks <= most_blocks(threads);
}

struct Grid {
  int64_t x;
  int y;
  Grid(int64_t x, int y = 1) : x(x), y(y) {}
};

// Runs a grid of any size, in as many launches as it needs. The kernel's first parameter is the number of
// the launch's first block.
template <class Index, class... Parameters>
inline int launch_grid(void (*kernel)(Index, Parameters...), Grid grid, int threads, Stream stream,
                       std::common_type_t<Parameters>... arguments) {
  const int64_t most = most_blocks(threads);
  for (int64_t first = 0; first < grid.x; first += most) {
    const dim3 part(unsigned(grid.x - first < most ? grid.x - first : most), grid.y);
    if (const int status = launch(kernel, part, threads, stream, Index(first), arguments...)) return status;
  }
  return Status::OK;
}

// blockIdx.x within the whole grid. An instance with 32-bit indices is only given grids of one launch.
template <class Index>
KW_INLINE std::make_unsigned_t<Index> block_in_grid(Index first_block) {
  if constexpr (sizeof(Index) == 4) return blockIdx.x;
  else return first_block + blockIdx.x;
}

KW_INLINE int bit_width(uint64_t value) {
  return 64 - __clzll(value);
}

// Takes the innermost coordinate off a flat position. Unsigned division is the cheaper one.
template <class Index>
KW_INLINE Index peel(Index& position, std::common_type_t<Index> size) {
  using Unsigned = std::make_unsigned_t<Index>;
  const Index coordinate = Unsigned(position) % Unsigned(size);
  position = Unsigned(position) / Unsigned(size);
  return coordinate;
}

// An index that is out of range stops the kernel, as it does in PyTorch.
KW_INLINE int64_t checked(int64_t index, int64_t size) {
  if (uint64_t(index) >= uint64_t(size)) {
    printf("solve: index %lld is out of range for size %lld\n", (long long)index, (long long)size);
    stop();
  }
  return index;
}

// So does a value on which PyTorch raises.
KW_INLINE int stop_if(int is_bad, const char* cause) {
  if (is_bad) printf("solve: %s\n", cause), stop();
  return is_bad;
}

// The nearest half, as a float. Converting a pair is four times as fast as converting one.
template <class Half>
KW_INLINE float rounded(float value) {
  const uint32_t pair = pack_pair(static_cast<Half*>(nullptr), 0.0f, value);
  return widen_high(static_cast<Half*>(nullptr), pair);
}

// a * b + c, rounded once.
template <class T>
KW_INLINE T multiply_add(T a, T b, T c) {
  if constexpr (sizeof(T) == 4) return fmaf(a, b, c);
  else return fma(a, b, c);
}

template <class T>
KW_INLINE T inverse_root(T x) {
  if constexpr (sizeof(T) == 4) return rsqrtf(x);
  else return rsqrt(x);
}

// Good to a few float ULP: enough where the result is rounded to a half type. The instruction gives zero for
// a subnormal, which a square does not.
KW_INLINE float fast_exp(float x) {
  const float root = fast_exp2(x * 0.72134752f);
  return mul_rounded(root, root);
}

// Scaled by a quarter, since the fast reciprocal gives zero for a divisor past 2^126.
KW_INLINE float fast_logistic(float x) {
  return 0.25f * fast_reciprocal(0.25f + fast_exp2(fmaf(x, -1.44269504f, -2.0f)));
}

// a / b, for a magnitude of b between 2^-60 and 2^60. These are the steps of nvcc's own division, with no branch.
KW_INLINE float divide_by_moderate(float a, float b) {
#if defined(__NVCC__) && !defined(KERNWRIGHT_EMULATOR)
  const float rough = fast_reciprocal(b), inverse = fmaf(fmaf(-b, rough, 1.0f), rough, rough);
  const float first = mul_rounded(a, inverse), rest = fmaf(-b, first, a), second = fmaf(rest, inverse, first);
  return rest != 0 && second == second ? second : first;
#else
  return a / b;
#endif
}

// Within 5e-7 of erf. The polynomial is a minimax fit of log2(erfc(x)) on [0, 4].
KW_INLINE float fast_erf(float x) {
  const float t = fabsf(x) > 4.0f ? 4.0f : fabsf(x);
  const float high = fmaf(fmaf(0.000225225216f, t, -0.00403227052f), t, 0.0314696133f);
  const float fit = fmaf(fmaf(fmaf(high, t, -0.150081351f), t, -0.918061674f), t, -1.6279335f);
  return copysignf(1.0f - fast_exp2(fit * t), x);
}

template <class Op, class T>
KW_INLINE void combine_atomically(T* place, T value) {
  if constexpr (Op::is_sum && sizeof(T) == 4) {
    atomicAdd(place, value);
  } else {
    using Word = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;
    Word* word = reinterpret_cast<Word*>(place);
    for (Word guess = 0, seen;; guess = seen) {
      seen = atomicCAS(word, guess, bit_cast<Word>(Op::of(bit_cast<T>(guess), value)));
      if (seen == guess) return;
    }
  }
}

}  // namespace kw
