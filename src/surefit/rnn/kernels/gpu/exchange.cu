// How the blocks of a group pass values to each other, and where everything lies in shared memory.
//
// A group of BLOCKS blocks runs up to MOST_ROWS rows. Each block owns UNITS units and the weights that lead to them.
// Forward, a block sends its units' states to all. Backward, it sends each block that block's partial sums. Either way
// every block hears from every block, so none is more than one exchange ahead, and two buffers in turn are enough.
// Sizes and offsets count chunks of four floats.

constexpr int WIDTH = BLOCKS * UNITS;   // H, padded with units that are always zero
constexpr int SLICES = BLOCKS * PARTS;  // the partial sums that make up one product
constexpr int ALONE = 0, CLUSTER = 1, COOPERATIVE = 2;

constexpr int OWN_CHUNKS = MOST_ROWS * G * UNITS / 4;
constexpr int PARTIAL_CHUNKS = OWN_CHUNKS * SLICES;
constexpr int STATE_CHUNKS = MOST_ROWS * (RECURRENT_DROPOUT ? G : 1) * WIDTH / 4;
static_assert(STATE_CHUNKS <= PARTIAL_CHUNKS, "a box in global memory holds either");

// In order: two mailboxes, what this block's units give to a product, the inboxes, the forward pass's partial sums, and
// the weights that registers can't hold.
constexpr int INBOXES = LINK == CLUSTER ? 2 : 1;
constexpr int OWN_AT = 1, INBOX_AT = OWN_AT + OWN_CHUNKS, PARTIALS_AT = INBOX_AT + INBOXES * STATE_CHUNKS;
constexpr int FORWARD_END = PARTIALS_AT + PARTIAL_CHUNKS, BACKWARD_END = INBOX_AT + INBOXES * PARTIAL_CHUNKS;
constexpr int WEIGHTS_AT = FORWARD_END > BACKWARD_END ? FORWARD_END : BACKWARD_END;

constexpr int COUNTER_SPACING = 32;  // a cache line each

// Global memory for a cooperative launch; otherwise null.
struct Scratch {
  unsigned* counters;  // [groups, COUNTER_SPACING], zero at the launch
  float4* boxes;       // [groups, 2, BLOCKS, PARTIAL_CHUNKS]
};

template <int INBOX_CHUNKS>
class Exchange {
 public:
  __device__ __forceinline__ explicit Exchange(Scratch scratch) : scratch(scratch) {
    if constexpr (LINK == CLUSTER) {
      if (threadIdx.x < 2) open_mailbox((Mailbox*)shared_memory() + threadIdx.x);
      cluster_sync();
    }
  }

  // A block's shared memory must outlast what is on its way from there or to there.
  __device__ __forceinline__ void close() {
    if constexpr (LINK == CLUSTER) cluster_sync();
  }

  __device__ __forceinline__ void send(int block, int slot, float4 value) {
    if constexpr (LINK == CLUSTER) post(block, inbox() + slot, value, mailbox());
    else if constexpr (LINK == COOPERATIVE) box(block)[slot] = value;
    else inbox()[slot] = value;
  }

  // Waits for the `chunks` that all blocks together sent to `block`. It is a barrier for this block's threads.
  __device__ __forceinline__ const float4* receive(int block, int chunks) {
    float4* const received = inbox();
    if constexpr (LINK == CLUSTER) {
      if (threadIdx.x == 0) await_delivery(mailbox(), chunks * sizeof(float4), finished / 2 % 2);
    } else if constexpr (LINK == COOPERATIVE) {
      __syncthreads();
      if (threadIdx.x == 0) meet(scratch.counters + blockIdx.y * COUNTER_SPACING, (finished + 1) * BLOCKS);
      __syncthreads();
      fetch(box(block), received, chunks);
    }
    __syncthreads();
    ++finished;
    return received;
  }

  // From each block's own [vectors, UNITS] to the whole [vectors, WIDTH].
  __device__ __forceinline__ const float4* gather(int vectors) {
    const float4* const own = shared_memory() + OWN_AT;
    __syncthreads();
    if constexpr (LINK == ALONE) return own;
    constexpr unsigned LENGTH = UNITS / 4, COPIES = LINK == CLUSTER ? BLOCKS : 1;  // all can read one global box
#pragma unroll 1
    for (unsigned job = threadIdx.x; job < vectors * COPIES * LENGTH; job += THREADS) {
      const unsigned vector = job / (COPIES * LENGTH), at = job % LENGTH;
      send(job / LENGTH % COPIES, (vector * BLOCKS + blockIdx.x) * LENGTH + at, own[vector * LENGTH + at]);
    }
    return receive(0, vectors * WIDTH / 4);
  }

 private:
  const Scratch scratch;
  unsigned finished = 0;

  __device__ __forceinline__ float4* inbox() const {
    return shared_memory() + INBOX_AT + finished % INBOXES * INBOX_CHUNKS;
  }

  __device__ __forceinline__ Mailbox* mailbox() const { return (Mailbox*)shared_memory() + finished % 2; }

  __device__ __forceinline__ float4* box(int block) const {
    return scratch.boxes + ((blockIdx.y * 2 + finished % 2) * BLOCKS + block) * PARTIAL_CHUNKS;
  }

  // Several loads at a time, as each takes as long as a small step.
  __device__ __forceinline__ static void fetch(const float4* from, float4* to, int chunks) {
    constexpr int IN_FLIGHT = 4;
#pragma unroll 1
    for (int first = threadIdx.x; first < chunks; first += IN_FLIGHT * THREADS) {
      float4 values[IN_FLIGHT] = {};
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i)
        if (first + i * THREADS < chunks) values[i] = load_past_l1(from + first + i * THREADS);
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i)
        if (first + i * THREADS < chunks) to[first + i * THREADS] = values[i];
    }
  }
};

