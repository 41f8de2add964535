// The types in which arrays are stored, and the one that cells compute with. All arithmetic is float32.

struct float32 {
  float value;
  __device__ __forceinline__ float widened() const { return value; }
  __device__ __forceinline__ static float32 nearest(float x) { return {x}; }
};

struct float16 {
  unsigned short bits;
  __device__ __forceinline__ float widened() const { return half_to_float(bits); }
  __device__ __forceinline__ static float16 nearest(float x) { return {float_to_half(x)}; }
};

// GPUs before sm_80 have no instruction for it.
struct bfloat16 {
  unsigned short bits;
  __device__ __forceinline__ float widened() const { return __uint_as_float((unsigned)bits << 16); }
  __device__ __forceinline__ static bfloat16 nearest(float x) {
    const unsigned all = __float_as_uint(x), ties_to_even = 0x7fff + (all >> 16 & 1);
    return {(unsigned short)(x != x ? 0x7fff : (all + ties_to_even) >> 16)};
  }
};

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
using Value = float;

INLINE Value all(float x) { return x; }
INLINE Value quick_exp(Value x) { return __expf(x); }
INLINE Value quick_inverse(Value x) { return __fdividef(1.f, x); }
