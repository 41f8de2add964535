// The processor's widest vector of floats, and the functions of libm that cells need, for all its lanes at once.
//
// Nothing here includes a header: that halves the time to compile, and a bare compiler will do.

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int VECTOR_REGISTERS = 32;
#else
constexpr int VECTOR_REGISTERS = 16;
#endif

typedef float Value __attribute__((vector_size(4 * LANES)));
typedef unsigned Bits __attribute__((vector_size(4 * LANES)));
typedef float UnalignedValue __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE Value all(float x) { return x - Value{}; }  // unlike a sum, this leaves every x as it is, and so costs nothing
INLINE Value load(const float* from) { return *(const UnalignedValue*)from; }
INLINE void store(float* to, Value x) { *(UnalignedValue*)to = x; }

// A NaN comes through. GCC would make each of the two instructions a comparison and a blend.
INLINE Value clamped(Value x, float limit) {
#if defined(__AVX__) && (LANES < 16 || defined(__AVX512F__))
  asm("vmaxps %0, %1, %0; vminps %0, %2, %0" : "+&v"(x) : "v"(all(-limit)), "v"(all(limit)));
  return x;
#else
  return x < -limit ? all(-limit) : x > limit ? all(limit) : x;
#endif
}

// e^x as scale * (1 + rest), to float32's precision. It is 0 from -88 down, and stays finite above 88.
struct Exponential {
  Value scale, rest;

  INLINE explicit Exponential(Value x) {
    constexpr float ROUNDER = 0x1.8p23f + 127;  // adding it leaves a float's exponent field in the lowest bits
    x = clamped(x, 88.f);
    const Value rounded = x * 1.44269504f + ROUNDER, doublings = rounded - ROUNDER;
    const Value r = x - doublings * .693359375f + doublings * 2.12194440e-4f, square = r * r;  // ln 2 in two parts
    const Value high = 1.f / 24 + r * (1.f / 120) + square * (1.f / 720 + r * (1.f / 5040));
    rest = r + square * (.5f + r * (1.f / 6) + square * high);
    scale = (Value)((Bits)rounded << 23);
  }
};

INLINE Value expf(Value x) {
  const Exponential e(x);
  return e.scale * e.rest + e.scale;
}

INLINE Value expm1f(Value x) {
  const Exponential e(x);
  return e.scale * e.rest + (e.scale - 1.f);
}

INLINE Value quick_exp(Value x) { return expf(x); }
INLINE Value quick_inverse(Value x) { return 1.f / x; }
INLINE Value fabsf(Value x) { return (Value)((Bits)x & 0x7fffffffu); }

INLINE Value tanhf(Value x) {
  const Value grown = expm1f(x + x);
  return grown / (grown + 2.f);
}

// Only for x from 0 to 1: the series of 2 atanh(x / (2 + x)).
INLINE Value log1pf(Value x) {
  const Value s = x / (2.f + x), q = s * s;
  return 2.f * s * (1.f + q * (1.f / 3 + q * (1.f / 5 + q * (1.f / 7 + q * (1.f / 9 + q * (1.f / 11 + q / 13.f))))));
}

// Formula 7.1.26 of Abramowitz and Stegun, within 1.5e-7.
INLINE Value erff(Value x) {
  const Value t = 1.f / (1.f + .3275911f * fabsf(x));
  const Value sum = t * (.254829592f + t * (-.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const Value magnitude = 1.f - sum * expf(-x * x);
  return x < 0.f ? -magnitude : magnitude;
}

// While one lives, this thread takes denormal numbers for zero, as XLA's and TensorFlow's threads do. Gradients that
// fade over many steps would otherwise slow each multiplication a hundredfold.
class FlushDenormals {
 public:
#if defined(__x86_64__)
  FlushDenormals() : before(__builtin_ia32_stmxcsr()) { __builtin_ia32_ldmxcsr(before | 0x8040); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(before); }
#elif defined(__aarch64__)
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(before));
    asm volatile("msr fpcr, %0" ::"r"(before | 1 << 24) : "memory");
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" ::"r"(before) : "memory"); }
#endif

 private:
  unsigned long before;
};
