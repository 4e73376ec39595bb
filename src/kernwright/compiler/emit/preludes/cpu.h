// What C++ source needs where CUDA and HIP have their own.
#pragma once

namespace kw {

// The workspace of solve: one for each calling thread, grown when a call needs more.
static void* kept_workspace(size_t bytes) {
  static thread_local struct Kept {
    void* memory = nullptr;
    size_t size = 0;
    ~Kept() { std::free(memory); }
  } kept;
  if (bytes > kept.size) {
    std::free(kept.memory);
    kept.memory = std::malloc(kept.size = bytes);
    if (!kept.memory) std::fprintf(stderr, "solve: no memory for %zu bytes of workspace\n", bytes), std::abort();
  }
  return kept.memory;
}

// Code built for one SVE vector length is wrong at any other, and each thread has a length of its own.
// The compiler would fold svcntb() into the length that it was told.
inline bool has_sve_of(int bytes) {
#if defined(__ARM_FEATURE_SVE)
  constexpr unsigned long hwcap_sve = 1ul << 22;
  if (!(getauxval(AT_HWCAP) & hwcap_sve)) return false;
  int64_t length;
  asm volatile("cntb %0" : "=r"(length));
  return length == bytes;
#else
  return true;
#endif
}

template <class To, class From>
KW_INLINE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

KW_INLINE int bit_width(uint64_t value) {
  return value ? 64 - __builtin_clzll(value) : 0;
}

struct bf16 {
  static constexpr int exponent_bits = 8;
  uint16_t bits;
  bf16() = default;
  explicit bf16(float value) {
    const uint32_t word = bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return bit_cast<float>(uint32_t(bits) << 16); }
};

struct f16 {
  static constexpr int exponent_bits = 5;
  uint16_t bits;
  f16() = default;
  explicit f16(float value) {
    const uint32_t word = bit_cast<uint32_t>(value), size = word & 0x7fffffff;
    if (size >= 0x47800000) bits = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    // Adding 0.5 leaves a subnormal's bits, rounded, at the bottom of the float.
    else if (size < 0x38800000) bits = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3f000000;
    else bits = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    bits |= word >> 16 & 0x8000;
  }
  explicit operator float() const {
    const uint32_t size = bits & 0x7fff, rebias = size >= 0x7c00 ? 0x70000000 : 0x38000000;
    const float magnitude = size < 0x400 ? size * 0x1p-24f : bit_cast<float>((size << 13) + rebias);
    return bits & 0x8000 ? -magnitude : magnitude;
  }
};

// An index that is out of range sets the status and reads element 0.
KW_INLINE int64_t checked(int64_t index, int64_t size, int& status) {
  if (uint64_t(index) < uint64_t(size)) return index;
  __atomic_store_n(&status, Status::BAD_INDEX, __ATOMIC_RELAXED);
  return 0;
}

KW_INLINE int fail_if(int is_bad, Status cause, int& status) {
  if (is_bad) __atomic_store_n(&status, cause, __ATOMIC_RELAXED);
  return is_bad;
}

#if defined(__AVX512F__)
constexpr size_t REGISTER_BYTES = 64;
#elif defined(__AVX__)
constexpr size_t REGISTER_BYTES = 32;
#elif __ARM_FEATURE_SVE_BITS && !defined(__clang__)
constexpr size_t REGISTER_BYTES = __ARM_FEATURE_SVE_BITS / 8;
#else
constexpr size_t REGISTER_BYTES = 16;
#endif

// A product that the compiler cannot fuse into an addition, whatever its flags say.
template <class A, class B>
KW_INLINE auto mul_rounded(A a, B b) {
  auto product = a * b;
  using T = decltype(product);
#if defined(__x86_64__)
  if constexpr (std::is_scalar_v<T> || (sizeof(T) >= 16 && sizeof(T) <= REGISTER_BYTES)) asm("" : "+v"(product));
  else
#elif defined(__aarch64__)
  if constexpr (sizeof(T) <= 16 || sizeof(T) == REGISTER_BYTES) asm("" : "+w"(product));
  else
#endif
  asm("" : "+m"(product));
  return product;
}

// a * b + c, rounded once where the processor has an instruction for that.
template <class T>
KW_INLINE std::enable_if_t<std::is_scalar_v<T>, T> multiply_add(T a, T b, T c) {
#if defined(__FMA__) || defined(__aarch64__)
  return std::fma(a, b, c);
#else
  return mul_rounded(a, b) + c;
#endif
}

template <class T>
KW_INLINE T inverse_root(T x) {
  return 1 / std::sqrt(x);
}

}  // namespace kw
