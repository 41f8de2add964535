// A thread's share of the recurrent kernel, which stays on the chip: DEPTH inputs by COLUMNS outputs of one gate.
//
// Shared memory delivers a quarter of what the multipliers can take, so each input that a thread reads serves four or
// eight outputs. Forward, the inputs are all units and the outputs this block's; backward, it is the other way round.

using Real = DTYPE;
constexpr int DEPTH = UNITS / PARTS, QUADS = COLUMNS / 4, CHUNKS = DEPTH * QUADS;
static_assert(WIDTH >= H && DEPTH % 4 == 0 && UNITS % COLUMNS == 0, "every thread reads and writes whole chunks");
static_assert(THREADS >= G * WIDTH / COLUMNS * PARTS && THREADS >= MOST_ROWS * UNITS, "every job has a thread");
static_assert(SHARED_BYTES == 16 * (WEIGHTS_AT + (CHUNKS - REGISTER_CHUNKS) * THREADS), "plan.py counts alike");

template <bool BACKWARD>
class Weights {
  static constexpr unsigned LANES = (BACKWARD ? WIDTH : UNITS) / COLUMNS, INPUT_SLICES = BACKWARD ? PARTS : SLICES;

 public:
  // `kernel` is [H, G * H], or for the backward pass its transpose: neighbouring threads read neighbouring outputs.
  __device__ __forceinline__ explicit Weights(const Real* kernel) {
    constexpr int INPUT_STRIDE = BACKWARD ? H : G * H, GATE_STRIDE = BACKWARD ? H * H : H;
    const int input = (BACKWARD ? blockIdx.x * UNITS : 0) + 4 * slice();
    const int output = (BACKWARD ? 0 : blockIdx.x * UNITS) + 4 * output_chunk(0);
    const Real* const first = kernel + gate() * GATE_STRIDE + input * INPUT_STRIDE + output;
    const int inputs_left = gate() >= G ? 0 : WIDTH == H ? H : H - input, outputs_left = WIDTH == H ? H : H - output;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const int depth = chunk / QUADS, down = depth / 4 * 4 * INPUT_SLICES + depth % 4;
      const int across = chunk % QUADS * 4 * LANES;
      const float4 four = load(first + down * INPUT_STRIDE + across, down < inputs_left ? outputs_left - across : 0);
      if (chunk < REGISTER_CHUNKS) in_registers[chunk] = four;
      else in_shared_memory(chunk) = four;
    }
  }

  // G or more for a thread that only fills up a warp.
  __device__ __forceinline__ static int gate() { return threadIdx.x / (LANES * INPUT_SLICES); }
  __device__ __forceinline__ static int slice() { return threadIdx.x / LANES % INPUT_SLICES; }
  __device__ __forceinline__ static unsigned output_chunk(int quad) { return quad * LANES + threadIdx.x % LANES; }

  __device__ __forceinline__ void multiply(const float4* vector, float4 (&sums)[QUADS]) const {
    asm volatile("" ::: "memory");  // or the compiler may lift the shared weights out of the loop over rows, and spill
#pragma unroll
    for (int step = 0; step < DEPTH / 4; ++step) {
      const float4 four = vector[step * INPUT_SLICES + slice()];  // so the slices in a warp read different banks
      const float inputs[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int within = 0; within < 4 * QUADS; ++within) {
        const int chunk = step * 4 * QUADS + within;
        float4 w;
        if (chunk < REGISTER_CHUNKS) w = in_registers[chunk];
        else w = in_shared_memory(chunk);
        const float x = inputs[within / QUADS];
        float4& sum = sums[within % QUADS];
        sum.x += w.x * x, sum.y += w.y * x, sum.z += w.z * x, sum.w += w.w * x;
      }
    }
  }

 private:
  float4 in_registers[REGISTER_CHUNKS];

  __device__ __forceinline__ static float4& in_shared_memory(int chunk) {
    return shared_memory()[WEIGHTS_AT + (chunk - REGISTER_CHUNKS) * THREADS + threadIdx.x];
  }

  // Four weights, of which those from `present` on are padding.
  __device__ __forceinline__ static float4 load(const Real* first, int present) {
    struct alignas(4 * sizeof(Real)) Four { Real at[4]; } four = {};
    if constexpr (H % 4 == 0) {
      if (present > 0) four = *(const Four*)first;
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (i < present) four.at[i] = first[i];
    }
    return {four.at[0].widened(), four.at[1].widened(), four.at[2].widened(), four.at[3].widened()};
  }
};

